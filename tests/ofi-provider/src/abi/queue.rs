//! The completion queue and its wait object.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use ofi_sys::*;

use super::domain::DomainObject;
use super::{Object, closed_by, header, table};
use crate::completions::Completion;
use crate::require;

struct Shape {
    /// Each format is a prefix of the tagged one.
    entry_size: usize,
    waits: bool,
}

type Queue = Object<fid_cq, Shape>;

static FID: fi_ops = fi_ops { control: Some(control), ..closed_by(close) };
static OPERATIONS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(read_from),
    readerr: Some(read_error),
    strerror: Some(error_text),
    sread: None,
    sreadfrom: None,
    signal: None,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a domain's table has this function, and the attributes are valid.
    let (domain, attributes) = unsafe { (&DomainObject::of(domain).domain, &*attributes) };
    let entry_size = match attributes.format {
        FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
        FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
        FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
        _ => size_of::<fi_cq_entry>(),
    };
    if !matches!(attributes.wait_obj, FI_WAIT_NONE | FI_WAIT_FD) {
        return -FI_ENOSYS;
    }
    if !domain.lock().claim(FI_CLASS_CQ) {
        return -FI_ENOSPC;
    }
    let public = fid_cq { fid: header(FI_CLASS_CQ, context, &FID), ops: table(&OPERATIONS) };
    let shape = Shape { entry_size, waits: attributes.wait_obj == FI_WAIT_FD };
    // SAFETY: `out` is writable.
    unsafe { Queue::open(out, public, domain, shape) }
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    // SAFETY: only queues have this table.
    unsafe { Queue::close(queue) }.domain.lock().release(FI_CLASS_CQ);
    0
}

unsafe extern "C" fn control(queue: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    // SAFETY: only queues have this table.
    let queue = unsafe { Queue::of(queue) };
    let answer = match command {
        _ if !queue.own.waits => return -FI_ENODATA,
        _ if command == FI_GETWAIT as c_int => queue.domain.lock().resources.waiter.descriptor(),
        _ if command == FI_GETWAITOBJ as c_int => FI_WAIT_FD as c_int,
        _ => return -FI_ENOSYS,
    };
    // SAFETY: both commands give an `int`.
    unsafe { out.cast::<c_int>().write(answer) };
    0
}

pub unsafe extern "C" fn try_wait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    for index in 0..count as usize {
        // SAFETY: there are `count` open objects, and the class says which are queues.
        let queue = unsafe {
            let fid = *fids.add(index);
            require!((*fid).fclass == FI_CLASS_CQ as usize, "fi_trywait takes completion queues");
            Queue::of(fid)
        };
        require!(queue.own.waits, "fi_trywait on a completion queue without FI_WAIT_FD");
        let state = &mut *queue.domain.lock();
        if state.endpoint.as_mut().is_some_and(|it| !it.try_wait(&mut state.resources)) {
            return -FI_EAGAIN;
        }
    }
    0
}

fn entry(completion: &Completion) -> fi_cq_tagged_entry {
    fi_cq_tagged_entry {
        op_context: with_exposed_provenance_mut(completion.context),
        flags: completion.flags,
        len: completion.len,
        buf: with_exposed_provenance_mut(completion.address),
        data: completion.data,
        tag: completion.tag,
    }
}

unsafe extern "C" fn read(queue: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the arguments are our caller's.
    unsafe { read_from(queue, out, count, null_mut()) }
}

unsafe extern "C" fn read_from(
    queue: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: only queues have this table.
    let queue = unsafe { Queue::of(queue) };
    let state = &mut *queue.domain.lock();
    let Some(endpoint) = &mut state.endpoint else { return -FI_EAGAIN as isize };
    endpoint.progress(&mut state.resources);
    let completions = &mut endpoint.completions;
    if completions.has_error() {
        return -FI_EAVAIL as isize;
    }
    let mut taken = 0;
    // Entries held back get mixed with later ones.
    while taken < count && !completions.is_empty() && !completions.one_in(4) {
        let Some(completion) = completions.take() else { break };
        let (entry, size) = (entry(&completion), queue.own.entry_size);
        let source = if queue.domain.caps & FI_SOURCE != 0 { completion.source } else { !0 };
        // SAFETY: `out` has room for `count` entries, and so has `sources` unless it is null.
        unsafe {
            out.cast::<u8>().add(taken * size).copy_from((&raw const entry).cast(), size);
            if !sources.is_null() {
                sources.add(taken).write(source);
            }
        }
        taken += 1;
    }
    if taken == 0 { -FI_EAGAIN as isize } else { taken as isize }
}

unsafe extern "C" fn read_error(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: only queues have this table.
    let mut state = unsafe { Queue::of(queue) }.domain.lock();
    let Some(completion) = state.endpoint.as_mut().and_then(|it| it.completions.take_error())
    else {
        return -FI_EAGAIN as isize;
    };
    let fi_cq_tagged_entry { op_context, flags, .. } = entry(&completion);
    let error = fi_cq_err_entry { op_context, flags, err: completion.error, ..Default::default() };
    // SAFETY: `out` is writable.
    unsafe { out.write(error) };
    1
}

unsafe extern "C" fn error_text(
    _queue: *mut fid_cq,
    _code: c_int,
    _data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = c"no further detail";
    if !out.is_null() {
        // SAFETY: `out` has `len` bytes, and the text has no conversions.
        unsafe { libc::snprintf(out, len, text.as_ptr()) };
    }
    text.as_ptr()
}
