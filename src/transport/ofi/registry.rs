//! Registering memory, for the providers that touch no other (`FI_MR_LOCAL`).

use std::{ffi::c_void, io, ptr};

use ofi_libfabric_sys::bindgen as fi;

use super::{
    object::{Domain, Object, check},
    provider::Facts,
};

type Owners<'a> = (&'a Domain, &'a Object<fi::fid_ep>);

pub struct Registration(Option<Object<fi::fid_mr>>);

impl Registration {
    pub const NONE: Self = Self(None);

    /// What goes with the memory into an operation.
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: it is open.
        self.0.as_ref().map_or(ptr::null_mut(), |region| unsafe { fi::fi_mr_desc(region.raw()) })
    }
}

/// It must be dropped after its endpoint and before its domain, as must its registrations unless they are released.
pub struct Registry {
    mode: u32,
    key_mask: u64,
    last_key: u64,
    /// Those that last as long as the endpoint.
    kept: Vec<Registration>,
}

impl Registry {
    pub fn new(facts: &Facts) -> Self {
        Self { mode: facts.mr_mode, key_mask: facts.key_mask, last_key: 0, kept: Vec::new() }
    }

    /// `access` is `FI_SEND`, `FI_RECV` or both.
    ///
    /// # Safety
    /// The endpoint is of the domain.
    pub unsafe fn register(&mut self, owners: Owners, bytes: &[u8], access: u32) -> io::Result<Registration> {
        if self.mode & fi::FI_MR_LOCAL == 0 {
            return Ok(Registration::NONE);
        }
        // Under `FI_MR_PROV_KEY` it is ignored.
        self.last_key += 1;
        let key = self.last_key & self.key_mask;
        let ((domain, endpoint), start, len) = (owners, bytes.as_ptr(), bytes.len());
        // SAFETY: as the caller says, and the bytes are allocated.
        unsafe {
            let region = Object::open("fi_mr_reg", |region| {
                fi::fi_mr_reg(domain.raw(), start.cast(), len, access.into(), 0, key, 0, region, ptr::null_mut())
            })?;
            if self.mode & fi::FI_MR_ENDPOINT != 0 {
                check("fi_mr_bind", fi::fi_mr_bind(region.raw(), endpoint.fid(), 0))?;
                check("fi_mr_enable", fi::fi_mr_enable(region.raw()))?;
            }
            Ok(Registration(Some(region)))
        }
    }

    pub fn keep(&mut self, registration: Registration) {
        self.kept.push(registration);
    }

    /// A provider may refuse to close a registration that is bound to an open endpoint.
    pub fn release(&mut self, registration: Registration) {
        if let Some(Err(region)) = registration.0.map(Object::close) {
            self.keep(Registration(Some(region)));
        }
    }
}
