//! Brings the many forms of `fi_send` and `fi_recv` down to one of each.

use std::ffi::c_void;
use std::ptr::null_mut;

use ofi_sys::*;

use super::endpoint::EndpointObject;
use crate::endpoint::{Busy, Transfer};
use crate::memory::Lent;
use crate::{require, violation};

/// The narrowest remote CQ data that libfabric allows.
pub type RemoteData = u32;
/// Real fabrics have a limit, which the packaged providers do not.
pub const MAX_MESSAGE: usize = 1 << 30;

type Pointer = *mut c_void;

pub static MESSAGES: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendmsg: Some(sendmsg),
    senddata: Some(senddata),
    inject: Some(inject),
    injectdata: Some(injectdata),
    recvv: None,
    sendv: None,
};
pub static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendmsg: Some(tsendmsg),
    senddata: Some(tsenddata),
    inject: Some(tinject),
    injectdata: Some(tinjectdata),
    recvv: None,
    sendv: None,
};

/// The arguments of any of the calls.
struct Call {
    start: *const c_void,
    len: usize,
    descriptor: Pointer,
    peer: fi_addr_t,
    context: Option<Pointer>,
    tag: Option<u64>,
    data: Option<u64>,
    flags: u64,
}

impl Call {
    fn new(start: *const c_void, len: usize, descriptor: Pointer, peer: u64, it: Pointer) -> Self {
        Self { start, len, descriptor, peer, context: Some(it), tag: None, data: None, flags: 0 }
    }

    fn inject(start: *const c_void, len: usize, peer: fi_addr_t) -> Self {
        let call = Self::new(start, len, null_mut(), peer, null_mut());
        Self { context: None, flags: FI_INJECT, ..call }
    }

    /// # Safety
    /// The message's arrays have `iov_count` entries, though `desc` may be null.
    unsafe fn from_message(message: &fi_msg, flags: u64) -> Self {
        require!(message.iov_count <= 1, "a message has several ranges, but iov_limit is 1");
        let (range, descriptor) = match message.iov_count {
            0 => (iovec::default(), None),
            // SAFETY: passed on from the caller.
            _ => unsafe { (*message.msg_iov, message.desc.as_ref().copied()) },
        };
        let (start, descriptor) = (range.iov_base, descriptor.unwrap_or(null_mut()));
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
        let call = Self::new(start, range.iov_len, descriptor, message.addr, message.context);
        Self { data, flags, ..call }
    }

    /// # Safety
    /// As for [`Self::from_message`].
    unsafe fn from_tagged(message: &fi_msg_tagged, flags: u64) -> Self {
        let &fi_msg_tagged { msg_iov, desc, iov_count, addr, context, data, tag, .. } = message;
        let untagged = fi_msg { msg_iov, desc, iov_count, addr, context, data };
        // SAFETY: passed on from the caller.
        unsafe { Self::from_message(&untagged, flags) }.tag(tag)
    }

    fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// # Safety
    /// The user lends the buffer and the context until the operation completes.
    unsafe fn transfer(&self, caps: u64, allowed_flags: u64) -> Transfer {
        let unknown = self.flags & !(allowed_flags | FI_COMPLETION | FI_MORE);
        require!(unknown == 0, "flags {unknown:#x} are not supported by this operation");
        let family = if self.tag.is_some() { FI_TAGGED } else { FI_MSG };
        require!(caps & family != 0, "an operation needs capability {family:#x}, not asked for");
        require!(self.len <= MAX_MESSAGE, "{} bytes are more than max_msg_size", self.len);
        // SAFETY: passed on from the caller.
        let (memory, context) = unsafe {
            let context = self.context.map(|start| Lent::new(start, size_of::<fi_context2>()));
            (Lent::new(self.start, self.len), context)
        };
        let descriptor = self.descriptor.addr();
        Transfer { memory, descriptor, peer: self.peer, tag: self.tag, context }
    }

    /// # Safety
    /// `endpoint` is an open endpoint, and as for [`Self::transfer`].
    unsafe fn send(self, endpoint: *mut fid_ep) -> isize {
        let levels = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
        // SAFETY: passed on from the caller.
        let domain = &unsafe { EndpointObject::of(endpoint) }.domain;
        // SAFETY: passed on from the caller.
        let transfer =
            unsafe { self.transfer(domain.caps, FI_INJECT | FI_REMOTE_CQ_DATA | levels) };
        require!(
            self.data.is_none_or(|data| RemoteData::try_from(data).is_ok()),
            "remote CQ data is wider than cq_data_size"
        );
        let state = &mut *domain.lock();
        let endpoint = state.endpoint.as_mut().unwrap_or_else(|| violation(NOT_ENABLED));
        code(endpoint.send(&mut state.resources, transfer, self.data, self.flags & FI_INJECT != 0))
    }

    /// # Safety
    /// As for [`Self::send`].
    unsafe fn receive(self, endpoint: *mut fid_ep, ignore: u64) -> isize {
        let allowed = if self.tag.is_none() { FI_MULTI_RECV } else { 0 };
        // SAFETY: passed on from the caller.
        let domain = &unsafe { EndpointObject::of(endpoint) }.domain;
        // SAFETY: passed on from the caller.
        let mut transfer = unsafe { self.transfer(domain.caps, allowed) };
        if domain.caps & FI_DIRECTED_RECV == 0 {
            transfer.peer = FI_ADDR_UNSPEC;
        }
        let state = &mut *domain.lock();
        let endpoint = state.endpoint.as_mut().unwrap_or_else(|| violation(NOT_ENABLED));
        let multi = self.flags & FI_MULTI_RECV != 0;
        code(endpoint.receive(&mut state.resources, transfer, ignore, multi))
    }
}

const NOT_ENABLED: &str = "an operation was posted before fi_enable";

fn code(posted: Result<(), Busy>) -> isize {
    posted.map_or(-FI_EAGAIN as isize, |()| 0)
}

/// Defines the tables' entries, each of which only rearranges its arguments.
macro_rules! entries {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> isize {
            // SAFETY: libfabric's caller lends what the arguments point at, and only endpoints
            // have these tables.
            unsafe { $body }
        }
    )*};
}

type Ep = *mut fid_ep;
type Source = *const c_void;

entries! {
    fn recv(ep: Ep, start: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer) {
        Call::new(start, len, desc, peer, context).receive(ep, 0)
    }
    fn recvmsg(ep: Ep, message: *const fi_msg, flags: u64) {
        Call::from_message(&*message, flags).receive(ep, 0)
    }
    fn send(ep: Ep, start: Source, len: usize, desc: Pointer, peer: u64, context: Pointer) {
        Call::new(start, len, desc, peer, context).send(ep)
    }
    fn sendmsg(ep: Ep, message: *const fi_msg, flags: u64) {
        Call::from_message(&*message, flags).send(ep)
    }
    fn senddata(
        ep: Ep, start: Source, len: usize, desc: Pointer, data: u64, peer: u64, context: Pointer
    ) {
        Call::new(start, len, desc, peer, context).data(data).send(ep)
    }
    fn inject(ep: Ep, start: Source, len: usize, peer: u64) {
        Call::inject(start, len, peer).send(ep)
    }
    fn injectdata(ep: Ep, start: Source, len: usize, data: u64, peer: u64) {
        Call::inject(start, len, peer).data(data).send(ep)
    }
    fn trecv(
        ep: Ep, start: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, ignore: u64,
        context: Pointer
    ) {
        Call::new(start, len, desc, peer, context).tag(tag).receive(ep, ignore)
    }
    fn trecvmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) {
        Call::from_tagged(&*message, flags).receive(ep, (*message).ignore)
    }
    fn tsend(
        ep: Ep, start: Source, len: usize, desc: Pointer, peer: u64, tag: u64, context: Pointer
    ) {
        Call::new(start, len, desc, peer, context).tag(tag).send(ep)
    }
    fn tsendmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) {
        Call::from_tagged(&*message, flags).send(ep)
    }
    fn tsenddata(
        ep: Ep, start: Source, len: usize, desc: Pointer, data: u64, peer: u64, tag: u64,
        context: Pointer
    ) {
        Call::new(start, len, desc, peer, context).tag(tag).data(data).send(ep)
    }
    fn tinject(ep: Ep, start: Source, len: usize, peer: u64, tag: u64) {
        Call::inject(start, len, peer).tag(tag).send(ep)
    }
    fn tinjectdata(ep: Ep, start: Source, len: usize, data: u64, peer: u64, tag: u64) {
        Call::inject(start, len, peer).tag(tag).data(data).send(ep)
    }
}
