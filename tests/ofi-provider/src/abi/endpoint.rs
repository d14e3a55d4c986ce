//! Opens, sets up and closes an endpoint.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use ofi_sys::*;

use super::domain::DomainObject;
use super::{Object, closed_by, header, table, transfers};
use crate::endpoint::Endpoint;
use crate::require;
use crate::sockets::{Name, unique_name};

pub(super) type EndpointObject = Object<fid_ep, Name>;

static FID: fi_ops = fi_ops { bind: Some(bind), control: Some(enable), ..closed_by(close) };
static OPERATIONS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: None,
    rx_ctx: None,
    rx_size_left: None,
    tx_size_left: None,
};
static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    getname: Some(name),
    setname: None,
    getpeer: None,
    connect: None,
    listen: None,
    accept: None,
    reject: None,
    shutdown: None,
    join: None,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    _info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a domain's table has this function.
    let domain = &unsafe { DomainObject::of(domain) }.domain;
    if !domain.lock().claim(FI_CLASS_EP) {
        return -FI_ENOSPC;
    }
    let public = fid_ep {
        fid: header(FI_CLASS_EP, context, &FID),
        ops: table(&OPERATIONS),
        cm: table(&NAMING),
        msg: table(&transfers::MESSAGES),
        tagged: table(&transfers::TAGGED),
        rma: null_mut(),
        atomic: null_mut(),
        collective: null_mut(),
    };
    // SAFETY: `out` is writable.
    unsafe { EndpointObject::open(out, public, domain, unique_name()) }
}

/// Unfinished operations are dropped without a completion.
unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
    // SAFETY: only endpoints have this table.
    let object = unsafe { EndpointObject::close(endpoint) };
    let mut state = object.domain.lock();
    state.endpoint = None;
    state.bound.clear();
    state.release(FI_CLASS_EP);
    0
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: only endpoints have this table, and `other` is an open object.
    let (object, class) = unsafe { (EndpointObject::of(endpoint), (*other).fclass as u32) };
    match class {
        FI_CLASS_CQ if flags != FI_TRANSMIT | FI_RECV => return -FI_EBADFLAGS,
        FI_CLASS_CQ | FI_CLASS_AV => object.domain.lock().bound.push(class),
        _ => return -FI_ENOSYS,
    }
    0
}

unsafe extern "C" fn enable(endpoint: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    if command != FI_ENABLE as c_int {
        return -FI_ENOSYS;
    }
    // SAFETY: only endpoints have this table.
    let object = unsafe { EndpointObject::of(endpoint) };
    let state = &mut *object.domain.lock();
    for (class, code) in [(FI_CLASS_CQ, FI_ENOCQ), (FI_CLASS_AV, FI_ENOAV)] {
        if !state.bound.contains(&class) {
            return -code;
        }
    }
    let start = || Endpoint::new(object.own, state.min_multi_receive, &state.resources);
    state.endpoint.get_or_insert_with(start);
    0
}

unsafe extern "C" fn name(endpoint: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only endpoints have this table, and `out` has room for `*len` bytes.
    unsafe {
        let object = EndpointObject::of(endpoint);
        require!(object.domain.lock().endpoint.is_some(), "fi_getname came before fi_enable");
        if len.replace(size_of::<Name>()) < size_of::<Name>() {
            return -FI_ETOOSMALL;
        }
        out.cast::<Name>().write_unaligned(object.own);
    }
    0
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: only endpoints have this table.
    let state = &mut *unsafe { EndpointObject::of(endpoint) }.domain.lock();
    if let Some(endpoint) = &mut state.endpoint {
        endpoint.cancel(&mut state.resources, context.addr());
    }
    0
}

fn is_min_multi_receive(level: c_int, option: c_int) -> bool {
    (level, option) == (FI_OPT_ENDPOINT as c_int, FI_OPT_MIN_MULTI_RECV as c_int)
}

unsafe extern "C" fn get_option(
    endpoint: *mut fid,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    if !is_min_multi_receive(level, option) {
        return -FI_ENOPROTOOPT;
    }
    // SAFETY: only endpoints have this table, and `out` has room for `*len` bytes.
    unsafe {
        if len.replace(size_of::<usize>()) < size_of::<usize>() {
            return -FI_ETOOSMALL;
        }
        let value = EndpointObject::of(endpoint).domain.lock().min_multi_receive;
        out.cast::<usize>().write_unaligned(value);
    }
    0
}

unsafe extern "C" fn set_option(
    endpoint: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    if !is_min_multi_receive(level, option) {
        return -FI_ENOPROTOOPT;
    }
    require!(len == size_of::<usize>(), "FI_OPT_MIN_MULTI_RECV takes a size_t");
    // SAFETY: only endpoints have this table.
    let mut state = unsafe { EndpointObject::of(endpoint) }.domain.lock();
    require!(state.endpoint.is_none(), "FI_OPT_MIN_MULTI_RECV was set after fi_enable");
    // SAFETY: the value has `len` bytes.
    state.min_multi_receive = unsafe { value.cast::<usize>().read_unaligned() };
    0
}
