//! A reliable-datagram endpoint behind a safe interface.
//!
//! An operation owns its memory, its registration and its context from when it is posted until its completion is read
//! or the endpoint has closed. Meanwhile only the provider touches them. Every call on the domain goes through
//! `&mut Endpoint`, which is what `FI_THREAD_DOMAIN` asks for.

use std::{
    collections::VecDeque,
    ffi::{c_char, c_int, c_void},
    io,
    mem::{self, ManuallyDrop},
    os::fd::{BorrowedFd, OwnedFd},
    ptr,
};

use ofi_libfabric_sys::bindgen as fi;
use slab::Slab;

use super::{
    object::{Domain, Object, Queue, check, error, text},
    provider::{Facts, Info},
    registry::{Registration, Registry},
};
use crate::memory::{Region, Span};

/// Beyond any provider's address.
const LONGEST_NAME: usize = 512;
const COMPLETIONS_PER_READ: usize = 16;
const CONTEXT: usize = size_of::<fi::fi_context2>();
/// EFA can report one failed send many times. So its context is not reused before this many more have failed.
const RETIRED: usize = 1024;
const AGAIN: isize = -(fi::FI_EAGAIN as isize);

/// A peer's place in the address vector.
#[derive(Clone, Copy)]
pub struct Address(fi::fi_addr_t);

const ANYONE: fi::fi_addr_t = fi::fi_addr_t::MAX;

/// A buffer that stays registered with the endpoint that made it.
pub struct Packet {
    pub bytes: Region,
    descriptor: *mut c_void,
}

// SAFETY: only its endpoint uses the descriptor.
unsafe impl Send for Packet {}

pub enum Work {
    Receive(Packet),
    Send { packet: Packet, len: usize, to: Address },
    ReceiveTagged { destination: Region, tag: u64 },
    SendTagged { payload: Span, tag: u64, to: Address },
}

impl Work {
    pub fn into_packet(self) -> Option<Packet> {
        match self {
            Self::Receive(packet) | Self::Send { packet, .. } => Some(packet),
            Self::ReceiveTagged { .. } | Self::SendTagged { .. } => None,
        }
    }
}

/// Names an operation until it has completed.
pub type Key = usize;

/// `note` is the poster's own.
pub struct Completion<N> {
    pub key: Key,
    pub work: Work,
    pub note: N,
    /// For a receive, the bytes that came.
    pub outcome: io::Result<usize>,
}

struct Operation<N> {
    registration: Registration,
    work: Work,
    note: N,
}

/// The fields are in the order in which they must close.
pub struct Endpoint<N> {
    endpoint: ManuallyDrop<Object<fi::fid_ep>>,
    /// `None` is a key that is retired.
    operations: Slab<Option<Operation<N>>>,
    retired: VecDeque<Key>,
    registry: Registry,
    /// EFA aborts the process if it has none to report a fault to. Other providers may refuse one.
    faults: Option<Object<fi::fid_eq>>,
    queue: Queue,
    addresses: Object<fi::fid_av>,
    domain: Domain,
    fabric: Object<fi::fid_fabric>,
    /// An `fi_context2` for each key.
    contexts: Region,
    _info: Info,
}

// SAFETY: libfabric ties no object to a thread, and `&mut self` keeps calls from overlapping.
unsafe impl<N: Send> Send for Endpoint<N> {}

impl<N> Endpoint<N> {
    /// `depth` operations can be unfinished at once. The descriptor, if the provider has one, is for
    /// [`Self::try_wait`].
    pub fn open(info: Info, facts: &Facts, depth: usize) -> io::Result<(Self, Option<OwnedFd>)> {
        let contexts = Region::zeroed((depth + RETIRED) * CONTEXT, CONTEXT).ok_or(io::ErrorKind::OutOfMemory)?;
        let none = ptr::null_mut();
        // SAFETY: each object is made from open ones, which are dropped after it both here and in `Self`.
        unsafe {
            let fabric = Object::open("fi_fabric", |new| fi::fi_fabric((*info.raw()).fabric_attr, new, none))?;
            let domain = Object::open("fi_domain", |new| fi::fi_domain(fabric.raw(), info.raw(), new, none))?;
            let mut attributes = fi::fi_av_attr { type_: fi::fi_av_type_FI_AV_TABLE, ..Default::default() };
            let addresses = Object::open("fi_av_open", |new| fi::fi_av_open(domain.raw(), &mut attributes, new, none))?;
            let (queue, descriptor) = match open_waitable_queue(&domain, depth) {
                Some((queue, descriptor)) => (queue, Some(descriptor?)),
                None => (open_queue(&domain, depth, fi::fi_wait_obj_FI_WAIT_NONE)?, None),
            };
            let mut attributes = fi::fi_eq_attr::default();
            let faults =
                Object::open("fi_eq_open", |new| fi::fi_eq_open(fabric.raw(), &mut attributes, new, none)).ok();
            let endpoint = Object::open("fi_endpoint", |new| fi::fi_endpoint(domain.raw(), info.raw(), new, none))?;
            check("fi_ep_bind", fi::fi_ep_bind(endpoint.raw(), addresses.fid(), 0))?;
            check("fi_ep_bind", fi::fi_ep_bind(endpoint.raw(), queue.fid(), (fi::FI_TRANSMIT | fi::FI_RECV).into()))?;
            let faults = faults.filter(|faults| fi::fi_ep_bind(endpoint.raw(), faults.fid(), 0) == 0);
            check("fi_enable", fi::fi_enable(endpoint.raw()))?;
            let opened = Self {
                endpoint: ManuallyDrop::new(endpoint),
                operations: Slab::new(),
                retired: VecDeque::new(),
                registry: Registry::new(facts),
                faults,
                queue,
                addresses,
                domain,
                fabric,
                contexts,
                _info: info,
            };
            Ok((opened, descriptor))
        }
    }

    /// What a peer passes to [`Self::insert`].
    pub fn name(&mut self) -> io::Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; LONGEST_NAME], LONGEST_NAME);
        // SAFETY: there is room for `len` bytes.
        check("fi_getname", unsafe { fi::fi_getname(self.endpoint.fid(), name.as_mut_ptr().cast(), &mut len) })?;
        name.truncate(len);
        Ok(name)
    }

    pub fn insert(&mut self, name: &[u8]) -> io::Result<Address> {
        // The provider decides how long a name is. Whatever it makes of this one, it finds memory and an ending zero.
        let mut padded = [0u64; LONGEST_NAME / 8 + 1];
        let front = bytemuck::cast_slice_mut(&mut padded)[..LONGEST_NAME].get_mut(..name.len());
        front.ok_or_else(|| io::Error::other("its fabric address is too long"))?.copy_from_slice(name);
        let mut address = ANYONE;
        // SAFETY: as above.
        let count = unsafe {
            fi::fi_av_insert(self.addresses.raw(), padded.as_ptr().cast(), 1, &mut address, 0, ptr::null_mut())
        };
        check("fi_av_insert", count)?;
        if count == 1 { Ok(Address(address)) } else { Err(io::Error::other("the provider refuses its address")) }
    }

    /// For an address from which no receive is under way. Says whether it is gone. It stays while a send to it is
    /// unfinished, which may be for good.
    pub fn remove(&mut self, Address(mut address): Address) -> bool {
        let mut unfinished = self.operations.iter().filter_map(|(_, operation)| Some(&operation.as_ref()?.work));
        let is_busy =
            unfinished.any(|it| matches!(it, Work::Send { to, .. } | Work::SendTagged { to, .. } if to.0 == address));
        // SAFETY: the vector has given this address. No send uses it, and the router has seen to the receives.
        !is_busy && unsafe { fi::fi_av_remove(self.addresses.raw(), &mut address, 1, 0) } == 0
    }

    pub fn new_packet(&mut self, len: usize) -> io::Result<Packet> {
        let bytes = Region::zeroed(len, 64).ok_or(io::ErrorKind::OutOfMemory)?;
        let owners = (&self.domain, &*self.endpoint);
        // SAFETY: the bytes are allocated. Should they be freed first, the registration is not used again.
        let registration = unsafe { self.registry.register(owners, &bytes, fi::FI_SEND | fi::FI_RECV) }?;
        let descriptor = registration.descriptor();
        self.registry.keep(registration);
        Ok(Packet { bytes, descriptor })
    }

    /// Sends at most `inject_size` bytes, with no completion. Returns false if the provider is busy.
    pub fn inject(&mut self, bytes: &[u8], to: Address) -> io::Result<bool> {
        // SAFETY: the provider has copied the bytes when it returns.
        accepted("fi_inject", unsafe { fi::fi_inject(self.endpoint.raw(), bytes.as_ptr().cast(), bytes.len(), to.0) })
    }

    fn context(&self, key: Key) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.contexts.address() + key * CONTEXT)
    }

    /// If the work comes back without an error, the provider is busy.
    pub fn post(&mut self, mut work: Work, note: N) -> Result<Key, (Work, Option<io::Error>)> {
        let key = self.operations.vacant_key();
        if key >= self.contexts.len() / CONTEXT {
            return Err((work, None));
        }
        let owners = (&self.domain, &*self.endpoint);
        // SAFETY: the bytes are allocated, and outlive the registration.
        let registered = unsafe {
            match &mut work {
                Work::Receive(_) | Work::Send { .. } => Ok(Registration::NONE),
                Work::ReceiveTagged { destination, .. } => self.registry.register(owners, destination, fi::FI_RECV),
                Work::SendTagged { payload, .. } => {
                    let mut register = |bytes: &[u8]| self.registry.register(owners, bytes, fi::FI_SEND);
                    // verbs asks for write access whatever it is told, and so cannot register read-only memory.
                    register(payload).or_else(|_| {
                        *payload = Span::copy_of(payload);
                        register(payload)
                    })
                }
            }
        };
        let registration = match registered {
            Ok(registration) => registration,
            Err(error) => return Err((work, Some(error))),
        };
        let (endpoint, context, descriptor) = (self.endpoint.raw(), self.context(key), registration.descriptor());
        // SAFETY: the context is vacant. Moving a region or a span does not move its bytes, which stay in `operations`.
        let posted = unsafe {
            match &mut work {
                Work::Receive(Packet { bytes, descriptor }) => {
                    let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len());
                    accepted("fi_recv", fi::fi_recv(endpoint, start, len, *descriptor, ANYONE, context))
                }
                Work::Send { packet: Packet { bytes, descriptor }, len, to } => {
                    let start = bytes[..*len].as_ptr().cast();
                    accepted("fi_send", fi::fi_send(endpoint, start, *len, *descriptor, to.0, context))
                }
                Work::ReceiveTagged { destination, tag } => {
                    let (start, len) = (destination.as_mut_ptr().cast(), destination.len());
                    accepted("fi_trecv", fi::fi_trecv(endpoint, start, len, descriptor, ANYONE, *tag, 0, context))
                }
                Work::SendTagged { payload, tag, to } => {
                    let (start, len) = (payload.as_ptr().cast(), payload.len());
                    accepted("fi_tsend", fi::fi_tsend(endpoint, start, len, descriptor, to.0, *tag, context))
                }
            }
        };
        if let Ok(true) = posted {
            return Ok(self.operations.insert(Some(Operation { registration, work, note })));
        }
        self.registry.release(registration);
        Err((work, posted.err()))
    }

    /// If the operation has not begun, it then completes with an error.
    pub fn cancel(&mut self, key: Key) {
        if let Some(Some(_)) = self.operations.get(key) {
            // SAFETY: the context is that of an unfinished operation.
            unsafe { fi::fi_cancel(self.endpoint.fid(), self.context(key)) };
        }
    }

    /// Lets the provider work, and appends some of what has completed. Says whether there may be more.
    pub fn read_completions(&mut self, completions: &mut Vec<Completion<N>>) -> io::Result<bool> {
        let mut entries = [fi::fi_cq_msg_entry::default(); COMPLETIONS_PER_READ];
        // SAFETY: the queue has this format, and there is room for that many entries.
        let count = unsafe { fi::fi_cq_read(self.queue.raw(), entries.as_mut_ptr().cast(), entries.len()) };
        if count == -(fi::FI_EAVAIL as isize) {
            completions.extend(self.read_failure()?);
            return Ok(true);
        }
        accepted("fi_cq_read", count)?;
        let entries = &entries[..count.max(0) as usize];
        completions.extend(entries.iter().filter_map(|entry| self.finish(entry.op_context, Ok(entry.len))));
        Ok(entries.len() == COMPLETIONS_PER_READ)
    }

    fn read_failure(&mut self) -> io::Result<Option<Completion<N>>> {
        let mut entry = fi::fi_cq_err_entry::default();
        // SAFETY: with `err_data_size` at zero, the provider lends a buffer of its own until the next read.
        if !accepted("fi_cq_readerr", unsafe { fi::fi_cq_readerr(self.queue.raw(), &mut entry, 0) })? {
            return Ok(None);
        }
        let mut buffer = [0 as c_char; 256];
        let (start, len) = (buffer.as_mut_ptr(), buffer.len() - 1);
        // SAFETY: the string is the provider's own or in the buffer, whose last zero stays.
        let detail =
            unsafe { text(fi::fi_cq_strerror(self.queue.raw(), entry.prov_errno, entry.err_data, start, len)) };
        let failure =
            io::Error::other(format!("{} ({detail})", error("an operation on the fabric", entry.err as isize)));
        if entry.op_context.is_null() {
            tracing::warn!(%failure, "libfabric has lost a message, and does not say to which rank");
        } else {
            tracing::debug!(%failure, "libfabric reports an error");
        }
        Ok(self.finish(entry.op_context, Err(failure)))
    }

    /// `None` for an injected message, which has no context.
    fn finish(&mut self, context: *mut c_void, outcome: io::Result<usize>) -> Option<Completion<N>> {
        let key = context.addr().checked_sub(self.contexts.address())? / CONTEXT;
        let Operation { registration, work, note } = self.operations.get_mut(key)?.take()?;
        let vacant = if outcome.is_ok() {
            Some(key)
        } else {
            self.retired.push_back(key);
            (self.retired.len() > RETIRED).then(|| self.retired.pop_front()).flatten()
        };
        if let Some(key) = vacant {
            self.operations.remove(key);
        }
        self.registry.release(registration);
        Some(Completion { key, work, note, outcome })
    }

    /// Logs a fault that belongs to no operation, if there is one.
    pub fn log_fault(&mut self) {
        let mut entry = fi::fi_eq_err_entry::default();
        // SAFETY: the queue is open, and with `err_data_size` at zero only the entry is written.
        if self.faults.as_ref().is_some_and(|faults| unsafe { fi::fi_eq_readerr(faults.raw(), &mut entry, 0) } > 0) {
            let fault = error("the endpoint", entry.err as isize);
            tracing::warn!(%fault, code = entry.prov_errno, "libfabric reports a fault");
        }
    }

    /// Says whether the descriptor will tell of the next completion. If not, there is work already.
    pub fn try_wait(&mut self) -> io::Result<bool> {
        // SAFETY: the one object is an open queue of this fabric.
        accepted("fi_trywait", unsafe { fi::fi_trywait(self.fabric.raw(), &mut self.queue.fid(), 1) } as isize)
    }
}

impl<N> Drop for Endpoint<N> {
    fn drop(&mut self) {
        // On the provider `shm` the receiver reads the source, and one that was stopped may resume after the close.
        for (_, operation) in &self.operations {
            if let Some(Operation { work: Work::SendTagged { payload, .. }, .. }) = operation {
                mem::forget(payload.clone());
            }
        }
        // SAFETY: the field is not used again.
        if let Err(endpoint) = unsafe { ManuallyDrop::take(&mut self.endpoint) }.close() {
            // The provider may go on using all of these.
            mem::forget((endpoint, mem::take(&mut self.operations), mem::take(&mut self.contexts)));
        }
    }
}

/// False for `FI_EAGAIN`.
fn accepted(what: &str, code: isize) -> io::Result<bool> {
    match code {
        0.. => Ok(true),
        AGAIN => Ok(false),
        _ => Err(error(what, code)),
    }
}

/// # Safety
/// As for [`Object::open`].
unsafe fn open_queue(domain: &Domain, size: usize, wait_obj: fi::fi_wait_obj) -> io::Result<Queue> {
    let mut attributes =
        fi::fi_cq_attr { size, format: fi::fi_cq_format_FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
    // SAFETY: as the caller says.
    unsafe { Object::open("fi_cq_open", |new| fi::fi_cq_open(domain.raw(), &mut attributes, new, ptr::null_mut())) }
}

/// A queue and a copy of its descriptor, or `None` if the provider has no such thing.
///
/// # Safety
/// As for [`Object::open`].
unsafe fn open_waitable_queue(domain: &Domain, size: usize) -> Option<(Queue, io::Result<OwnedFd>)> {
    let mut descriptor: c_int = -1;
    // SAFETY: for this kind of wait object `FI_GETWAIT` stores a descriptor, which is open while the queue is.
    unsafe {
        let queue = open_queue(domain, size, fi::fi_wait_obj_FI_WAIT_FD).ok()?;
        let code = fi::fi_control(queue.fid(), fi::FI_GETWAIT as c_int, (&raw mut descriptor).cast());
        (code == 0 && descriptor >= 0).then(|| (queue, BorrowedFd::borrow_raw(descriptor).try_clone_to_owned()))
    }
}
