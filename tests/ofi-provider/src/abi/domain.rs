//! The fabric, the domain, its address vector and its memory regions.

use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Mutex};

use ofi_sys::*;

use super::endpoint::{self, EndpointObject};
use super::{Domain, Object, State, closed_by, header, queue, table};
use crate::endpoint::Resources;
use crate::regions::{Descriptor, Regions, Request, Stage};
use crate::require;
use crate::settings::{Condition, Settings, UNIVERSE};
use crate::sockets::{Name, Waiter};

pub type DomainObject = Object<fid_domain, ()>;
type Addresses = Object<fid_av, ()>;
type Region = Object<fid_mr, Descriptor>;

static FABRIC_FID: fi_ops = closed_by(close_fabric);
static FABRIC: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(open_domain),
    trywait: Some(queue::try_wait),
    passive_ep: None,
    eq_open: None,
    wait_open: None,
    domain2: None,
};
static DOMAIN_FID: fi_ops = closed_by(close_domain);
static DOMAIN: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(open_addresses),
    cq_open: Some(queue::open),
    endpoint: Some(endpoint::open),
    scalable_ep: None,
    cntr_open: None,
    poll_open: None,
    stx_ctx: None,
    srx_ctx: None,
    query_atomic: None,
    query_collective: None,
    endpoint2: None,
};
static ADDRESSES_FID: fi_ops = closed_by(close_addresses);
static ADDRESSES: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: None,
    insertsym: None,
    remove: None,
    lookup: None,
    straddr: None,
    av_set: None,
};
static REGISTRATION: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register_host),
    regv: None,
    regattr: Some(register),
};
static REGION_FID: fi_ops =
    fi_ops { bind: Some(bind_region), control: Some(enable_region), ..closed_by(close_region) };

pub unsafe extern "C" fn open_fabric(
    _attributes: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_FABRIC, context, &FABRIC_FID);
    let fabric = Box::new(fid_fabric { fid, ops: table(&FABRIC), api_version: API_VERSION });
    // SAFETY: `out` is writable.
    unsafe { out.write(Box::into_raw(fabric)) };
    0
}

unsafe extern "C" fn close_fabric(fabric: *mut fid) -> c_int {
    // SAFETY: `open_fabric` made it from a box, and it is closed once.
    drop(unsafe { Box::from_raw(fabric.cast::<fid_fabric>()) });
    0
}

unsafe extern "C" fn open_domain(
    _fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the info is a copy of what `getinfo` gave.
    let (caps, &fi_domain_attr { name, threading, mr_mode, .. }) =
        unsafe { ((*info).caps, &*(*info).domain_attr) };
    // SAFETY: as above.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let mut settings = Settings::from_environment();
    let condition = settings.nics.iter().find(|nic| nic.name == name).map(|nic| nic.condition);
    require!(condition != Some(Condition::Down), "{name} was opened, though its link is down");
    if condition == Some(Condition::Locked) {
        return -FI_ENOSYS;
    }
    settings.mr_local = mr_mode & FI_MR_LOCAL != 0;
    settings.hmem &= caps & FI_HMEM != 0;
    let (regions, waiter) = (Regions::new(&settings, &name), Waiter::new());
    let state = Mutex::new(State {
        resources: Resources { settings, regions, addresses: Vec::new(), waiter },
        endpoint: None,
        open: Vec::new(),
        bound: Vec::new(),
        min_multi_receive: 64,
    });
    let domain = Arc::new(Domain { state, serialised: threading == FI_THREAD_DOMAIN, caps });
    let fid = header(FI_CLASS_DOMAIN, context, &DOMAIN_FID);
    let public = fid_domain { fid, ops: table(&DOMAIN), mr: table(&REGISTRATION) };
    // SAFETY: `out` is writable.
    unsafe { DomainObject::open(out, public, &domain, ()) }
}

unsafe extern "C" fn close_domain(domain: *mut fid) -> c_int {
    // SAFETY: only domains have this table.
    let object = unsafe { DomainObject::close(domain) };
    let state = object.domain.lock();
    let (regions, others) = (state.resources.regions.count(), state.open.len());
    require!(
        regions + others == 0,
        "a domain was closed with {regions} regions and {others} other objects still open"
    );
    0
}

unsafe extern "C" fn open_addresses(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only domains have this table.
    let domain = &unsafe { DomainObject::of(domain) }.domain;
    // SAFETY: the attributes are valid.
    let (peers, universe) = (unsafe { (*attributes).count } as u64, *UNIVERSE);
    require!(peers <= universe, "{peers} peers would overrun queues made for {universe}");
    if !domain.lock().claim(FI_CLASS_AV) {
        return -FI_ENOSPC;
    }
    let fid = header(FI_CLASS_AV, context, &ADDRESSES_FID);
    // SAFETY: `out` is writable.
    unsafe { Addresses::open(out, fid_av { fid, ops: table(&ADDRESSES) }, domain, ()) }
}

unsafe extern "C" fn close_addresses(addresses: *mut fid) -> c_int {
    // SAFETY: only address vectors have this table.
    let object = unsafe { Addresses::close(addresses) };
    let mut state = object.domain.lock();
    state.release(FI_CLASS_AV);
    state.resources.addresses.clear();
    0
}

unsafe extern "C" fn insert(
    addresses: *mut fid_av,
    names: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    _flags: u64,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: only address vectors have this table.
    let mut state = unsafe { Addresses::of(addresses) }.domain.lock();
    let known = &mut state.resources.addresses;
    for index in 0..count {
        // SAFETY: there are `count` names, and as many places in `out` unless it is null.
        unsafe {
            if !out.is_null() {
                out.add(index).write(known.len() as fi_addr_t);
            }
            known.push(names.cast::<Name>().add(index).read_unaligned());
        }
    }
    count as c_int
}

unsafe extern "C" fn register_host(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    _requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let mr_iov = &iovec { iov_base: start.cast_mut(), iov_len: len };
    let attributes =
        fi_mr_attr { mr_iov, iov_count: 1, access, offset, context, ..Default::default() };
    // SAFETY: the arguments are our caller's, in another shape.
    unsafe { register(domain, &attributes, flags, out) }
}

unsafe extern "C" fn register(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    _flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: only domains have this table, and the attributes are valid.
    let (domain, attributes) = unsafe { (&DomainObject::of(domain).domain, &*attributes) };
    require!(attributes.iov_count == 1, "a region must have one range, as mr_iov_limit says");
    require!(attributes.offset == 0, "a region's offset must be 0");
    // SAFETY: there is one range, and any bits make an integer.
    let (range, device) = unsafe { (*attributes.mr_iov, attributes.device.ze) };
    let request = Request {
        address: range.iov_base.addr(),
        len: range.iov_len,
        access: attributes.access,
        // The interface counts only if FI_HMEM was asked for.
        interface: if domain.caps & FI_HMEM != 0 { attributes.iface } else { FI_HMEM_SYSTEM },
        device,
    };
    let descriptor = match domain.lock().resources.regions.register(&request) {
        Ok(descriptor) => descriptor,
        Err(code) => return -code,
    };
    let public = fid_mr {
        fid: header(FI_CLASS_MR, attributes.context, &REGION_FID),
        mem_desc: std::ptr::without_provenance_mut(descriptor),
        key: FI_KEY_NOTAVAIL,
    };
    // SAFETY: `out` is writable.
    unsafe { Region::open(out, public, domain, descriptor) }
}

unsafe extern "C" fn bind_region(region: *mut fid, to: *mut fid, flags: u64) -> c_int {
    // SAFETY: only regions have this table, and `to` is an open object.
    let (region, class) = unsafe { (Region::of(region), (*to).fclass) };
    require!(
        class == FI_CLASS_EP as usize && flags == 0,
        "a region binds to an endpoint, no flags"
    );
    // SAFETY: the class says that it is an endpoint.
    let endpoint = unsafe { EndpointObject::of(to) };
    require!(Arc::ptr_eq(&endpoint.domain, &region.domain), "a region was bound across domains");
    region.domain.lock().resources.regions.advance(region.own, Stage::Registered, Stage::Bound);
    0
}

unsafe extern "C" fn enable_region(handle: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    if command != FI_ENABLE as c_int {
        return -FI_ENOSYS;
    }
    // SAFETY: only regions have this table, and nobody else uses one while it is being enabled.
    let region = unsafe { &mut *handle.cast::<Region>() };
    region.domain.lock().resources.regions.advance(region.own, Stage::Bound, Stage::Enabled);
    region.public.key = region.own as u64;
    0
}

unsafe extern "C" fn close_region(region: *mut fid) -> c_int {
    // SAFETY: only regions have this table.
    let region = unsafe { Region::close(region) };
    let mut state = region.domain.lock();
    require!(
        !state.endpoint.as_ref().is_some_and(|endpoint| endpoint.completions.uses(region.own)),
        "a region was closed while in use: an operation's completion has not been read"
    );
    state.resources.regions.close(region.own);
    0
}
