//! Makes a lenient libfabric provider behave as the most demanding hardware would.
//!
//! A test program that includes this defines `fi_getinfo` and `fi_fabric` itself, and so stands between allhands and
//! the library. It passes everything on, unless `STRICT_FABRIC` gives a number of bytes. Then the provider:
//!
//! - fails any longer operation, and admits to that limit only if `STRICT_FABRIC_TELLS` is set;
//! - demands `FI_CONTEXT2`, `FI_MR_LOCAL` and `FI_MR_ENDPOINT`, and has short queues and 48-bit tags;
//! - often says `FI_EAGAIN`, and reports completions out of order.
//!
//! A breach of these terms aborts the process.

#![allow(unsafe_op_in_unsafe_fn, reason = "every function here is called by libfabric's rules, and by those alone")]

pub mod ledger;

use std::{
    cell::Cell,
    env,
    ffi::{CStr, c_char, c_int, c_void},
    iter, mem,
    ptr::{self, NonNull},
    sync::LazyLock,
};

use ofi_libfabric_sys::bindgen::{self as fi, fi_addr_t, fid, fid_cq, fid_domain, fid_ep, fid_fabric, fid_mr};

use self::ledger::{DEPTH, Operation, ledger};

static LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| Some(env::var("STRICT_FABRIC").ok()?.parse().unwrap()));
const INJECT_SIZE: usize = 64;
const TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa;
const MR_MODE: c_int = (fi::FI_MR_LOCAL | fi::FI_MR_ENDPOINT) as c_int;
const AGAIN: isize = -(fi::FI_EAGAIN as isize);

type Context = *mut c_void;

/// The library's own function.
unsafe fn real<F>(name: &CStr) -> F {
    mem::transmute_copy(&NonNull::new(libc::dlsym(libc::RTLD_NEXT, name.as_ptr())).expect("libfabric is loaded"))
}

/// Gives an object a changed copy of one of its tables of functions, with the original behind it.
unsafe fn patch<T: Copy>(table: &mut *mut T, change: impl FnOnce(&mut T)) {
    let copies = Box::leak(Box::new([**table; 2]));
    change(&mut copies[0]);
    *table = copies.as_mut_ptr();
}

unsafe fn original<T: Copy>(table: *mut T) -> T {
    *table.add(1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi::fi_info,
    found: *mut *mut fi::fi_info,
) -> c_int {
    // Providers that are built on others call this too.
    thread_local!(static IS_NESTED: Cell<bool> = const { Cell::new(false) });
    let is_nested = IS_NESTED.replace(true);
    let code = real::<unsafe extern "C" fn(_, _, _, _, _, _) -> c_int>(c"fi_getinfo")(
        version, node, service, flags, hints, found,
    );
    IS_NESTED.set(is_nested);
    let (Some(limit), 0, false) = (*LIMIT, code, is_nested) else { return code };
    let asked = &*(*hints).domain_attr;
    assert!((*hints).mode & fi::FI_CONTEXT2 != 0 && asked.mr_mode & MR_MODE == MR_MODE, "a mode is not supported");
    assert_eq!(asked.resource_mgmt, fi::fi_resource_mgmt_FI_RM_ENABLED);
    for info in iter::successors((*found).as_mut(), |info| info.next.as_mut()) {
        info.mode |= fi::FI_CONTEXT2;
        (*info.domain_attr).mr_mode |= MR_MODE;
        ((*info.tx_attr).size, (*info.rx_attr).size) = (DEPTH, DEPTH);
        ((*info.tx_attr).inject_size, (*info.ep_attr).mem_tag_format) = (INJECT_SIZE, TAG_FORMAT);
        if env::var_os("STRICT_FABRIC_TELLS").is_some() {
            (*info.ep_attr).max_msg_size = limit;
        }
    }
    code
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attributes: *mut fi::fi_fabric_attr,
    new: *mut *mut fid_fabric,
    context: Context,
) -> c_int {
    let code = real::<unsafe extern "C" fn(_, _, _) -> c_int>(c"fi_fabric")(attributes, new, context);
    if code == 0 && LIMIT.is_some() {
        patch(&mut (**new).ops, |ops| ops.domain = Some(open_domain));
    }
    code
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi::fi_info,
    new: *mut *mut fid_domain,
    context: Context,
) -> c_int {
    (*(*info).domain_attr).mr_mode &= !MR_MODE;
    let code = original((*fabric).ops).domain.unwrap()(fabric, info, new, context);
    if code == 0 {
        patch(&mut (**new).ops, |ops| (ops.endpoint, ops.cq_open) = (Some(open_endpoint as _), Some(open_queue as _)));
        patch(&mut (**new).mr, |ops| ops.reg = Some(register));
    }
    code
}

unsafe extern "C" fn register(
    _: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    _: u64,
    _: u64,
    _: u64,
    new: *mut *mut fid_mr,
    _: Context,
) -> c_int {
    unsafe extern "C" fn bind(region: *mut fid, endpoint: *mut fid, _: u64) -> c_int {
        ledger().region(region.addr()).endpoint = endpoint.addr();
        0
    }
    unsafe extern "C" fn control(region: *mut fid, command: c_int, _: *mut c_void) -> c_int {
        assert_eq!(command, fi::FI_ENABLE as c_int);
        let mut ledger = ledger();
        let region = ledger.region(region.addr());
        region.is_enabled = region.endpoint != 0;
        0
    }
    unsafe extern "C" fn close(region: *mut fid) -> c_int {
        ledger().deregister(region.addr());
        drop((Box::from_raw((*region).ops), Box::from_raw(region.cast::<fid_mr>())));
        0
    }
    if ledger().read_only.contains(&start.addr()) {
        return -libc::EFAULT;
    }
    let ops = fi::fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..Default::default() };
    *new = Box::into_raw(Box::default());
    ((**new).fid.ops, (**new).mem_desc) = (Box::into_raw(Box::new(ops)), (*new).cast());
    ledger().register((*new).addr(), start.addr()..start.addr() + len, access);
    0
}

unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi::fi_info,
    new: *mut *mut fid_ep,
    context: Context,
) -> c_int {
    unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
        ledger().forget_operations(endpoint.addr());
        original((*endpoint).ops).close.unwrap()(endpoint)
    }
    let code = original((*domain).ops).endpoint.unwrap()(domain, info, new, context);
    if code == 0 {
        patch(&mut (**new).fid.ops, |ops| ops.close = Some(close));
        patch(&mut (**new).msg, |ops| {
            (ops.recv, ops.send, ops.inject) = (Some(receive as _), Some(send as _), Some(inject as _))
        });
        patch(&mut (**new).tagged, |ops| (ops.recv, ops.send) = (Some(receive_tagged as _), Some(send_tagged as _)));
    }
    code
}

/// Checks an operation, and has `pass_on` post it.
unsafe fn post(
    (endpoint, access): (*mut fid_ep, u32),
    (start, len, descriptor): (*const c_void, usize, *mut c_void),
    context: Context,
    pass_on: impl FnOnce() -> isize,
) -> isize {
    if access == fi::FI_SEND && Some(len) > *LIMIT {
        return -(libc::EMSGSIZE as isize);
    }
    let bytes = start.addr()..start.addr() + len;
    let operation = Operation { endpoint: endpoint.addr(), access: access.into(), bytes, region: descriptor.addr() };
    ledger().begin(context.addr(), operation);
    context.cast::<[usize; 8]>().write([context.addr(); 8]);
    if access == fi::FI_SEND && ledger().swallows_sends {
        return 0;
    }
    let code = if fastrand::u8(..8) == 0 { AGAIN } else { pass_on() };
    if code != 0 {
        ledger().end(context.addr());
    }
    code
}

unsafe fn complete(context: Context) {
    if !context.is_null() {
        ledger().end(context.addr());
        assert_eq!(context.cast::<[usize; 8]>().read(), [context.addr(); 8], "a context was touched");
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, start: *const c_void, len: usize, to: fi_addr_t) -> isize {
    assert!(len <= INJECT_SIZE, "{len} bytes are over inject_size");
    if fastrand::u8(..8) == 0 { AGAIN } else { original((*ep).msg).inject.unwrap()(ep, start, len, to) }
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    to: fi_addr_t,
    context: Context,
) -> isize {
    let pass_on = || original((*ep).msg).send.unwrap()(ep, start, len, ptr::null_mut(), to, context);
    post((ep, fi::FI_SEND), (start, len, descriptor), context, pass_on)
}

unsafe extern "C" fn receive(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    from: fi_addr_t,
    context: Context,
) -> isize {
    let pass_on = || original((*ep).msg).recv.unwrap()(ep, start, len, ptr::null_mut(), from, context);
    post((ep, fi::FI_RECV), (start, len, descriptor), context, pass_on)
}

unsafe extern "C" fn send_tagged(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    to: fi_addr_t,
    tag: u64,
    context: Context,
) -> isize {
    assert_eq!(tag.leading_zeros().min(16), TAG_FORMAT.leading_zeros(), "the tag has too many bits");
    let pass_on = || original((*ep).tagged).send.unwrap()(ep, start, len, ptr::null_mut(), to, tag, context);
    post((ep, fi::FI_SEND), (start, len, descriptor), context, pass_on)
}

unsafe extern "C" fn receive_tagged(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let pass_on = || original((*ep).tagged).recv.unwrap()(ep, start, len, ptr::null_mut(), from, tag, ignore, context);
    let code = post((ep, fi::FI_RECV), (start, len, descriptor), context, pass_on);
    if code == 0 {
        ledger().tagged_receives.push(start.addr()..start.addr() + len);
    }
    code
}

unsafe extern "C" fn open_queue(
    domain: *mut fid_domain,
    attributes: *mut fi::fi_cq_attr,
    new: *mut *mut fid_cq,
    context: Context,
) -> c_int {
    unsafe extern "C" fn read(queue: *mut fid_cq, entries: *mut c_void, room: usize) -> isize {
        let count = original((*queue).ops).read.unwrap()(queue, entries, room);
        let entries = std::slice::from_raw_parts_mut(entries.cast::<fi::fi_cq_msg_entry>(), count.max(0) as usize);
        fastrand::shuffle(entries);
        entries.iter().for_each(|entry| complete(entry.op_context));
        count
    }
    unsafe extern "C" fn read_error(queue: *mut fid_cq, entry: *mut fi::fi_cq_err_entry, flags: u64) -> isize {
        let count = original((*queue).ops).readerr.unwrap()(queue, entry, flags);
        if count == 1 {
            complete((*entry).op_context);
        }
        count
    }
    assert_eq!((*attributes).format, fi::fi_cq_format_FI_CQ_FORMAT_MSG);
    let code = original((*domain).ops).cq_open.unwrap()(domain, attributes, new, context);
    if code == 0 {
        patch(&mut (**new).ops, |ops| (ops.read, ops.readerr) = (Some(read as _), Some(read_error as _)));
    }
    code
}
