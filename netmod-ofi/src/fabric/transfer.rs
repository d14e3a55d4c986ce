//! Posts sends and receives, and reads their completions.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use ofi_sys::*;
use rankwire_core::{Posted, Remote};

use super::{Fabric, call};

/// The provider's handle for registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor(pub(super) usize);

impl Descriptor {
    /// For host memory, where the provider needs no registration.
    pub const NONE: Self = Self(0);
}

/// The memory of one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub address: usize,
    pub len: usize,
    pub descriptor: Descriptor,
}

/// An operation that has ended well.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub operation: usize,
    /// The bytes received.
    pub len: usize,
}

/// An error from the completion queue.
#[derive(Debug)]
pub(crate) struct Failure {
    /// An inject has no number.
    pub operation: Option<usize>,
    pub text: String,
}

/// What the provider may use until an operation ends.
#[derive(Default)]
#[repr(C)]
struct Scratch {
    context: fi_context2,
    vector: iovec,
    remote: fi_rma_iov,
    descriptor: usize,
}

/// Scratch space for each operation number. No reference to it is made, as the provider writes it.
pub(super) struct Operations(*mut [Scratch]);

impl Operations {
    pub fn new(count: usize) -> Self {
        Self(Box::into_raw((0..count).map(|_| Scratch::default()).collect()))
    }

    fn scratch(&self, operation: usize) -> *mut Scratch {
        assert!(operation < self.0.len());
        self.0.cast::<Scratch>().wrapping_add(operation)
    }

    fn number(&self, context: *mut c_void) -> Option<usize> {
        let number = context.addr().wrapping_sub(self.0.addr()) / size_of::<Scratch>();
        (number < self.0.len()).then_some(number)
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        // SAFETY: this is the box from `new`, and `Fabric` has closed the endpoint.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// The most completions that one read returns.
const BATCH: usize = 64;

impl Fabric {
    /// Sends bytes that the provider copies at once. No completion follows.
    #[inline]
    pub fn inject(&mut self, to: fi_addr_t, bytes: &[u8]) -> Result<Posted, c_int> {
        let endpoint = self.endpoint;
        // SAFETY: the endpoint is open, and the provider does not keep the pointer.
        posted(unsafe {
            call!((*endpoint).msg, inject(endpoint, bytes.as_ptr().cast(), bytes.len(), to))
        })
    }

    /// Posts a send. If `confirmed`, it completes only once the peer's provider has the bytes.
    ///
    /// # Safety
    /// `operation` is not pending. Until it completes or the fabric is dropped, the buffer stays
    /// allocated, unchanged and registered under its descriptor.
    #[inline]
    pub unsafe fn send(
        &mut self,
        operation: usize,
        buffer: Buffer,
        to: fi_addr_t,
        tag: Option<u64>,
        confirmed: bool,
    ) -> Result<Posted, c_int> {
        let (endpoint, scratch) = (self.endpoint, self.operations.scratch(operation));
        let (start, descriptor) = buffer.pointers();
        let (len, context) = (buffer.len, scratch.cast());
        let tag = tag.map(|lane| lane ^ self.tag_mask);
        // SAFETY: the endpoint is open, the scratch space is free, and the buffer is lent.
        posted(unsafe {
            if confirmed {
                (*scratch).vector = iovec { iov_base: start, iov_len: len };
                (*scratch).descriptor = buffer.descriptor.0;
                let msg_iov = &raw const (*scratch).vector;
                let desc = (&raw mut (*scratch).descriptor).cast();
                let (iov_count, addr, data, ignore) = (1, to, 0, 0);
                let flags = FI_COMPLETION | FI_TRANSMIT_COMPLETE;
                if let Some(tag) = tag {
                    let message = fi_msg_tagged {
                        msg_iov,
                        desc,
                        iov_count,
                        addr,
                        tag,
                        ignore,
                        context,
                        data,
                    };
                    call!((*endpoint).tagged, sendmsg(endpoint, &message, flags))
                } else {
                    let message = fi_msg { msg_iov, desc, iov_count, addr, context, data };
                    call!((*endpoint).msg, sendmsg(endpoint, &message, flags))
                }
            } else if let Some(tag) = tag {
                call!((*endpoint).tagged, send(endpoint, start, len, descriptor, to, tag, context))
            } else {
                call!((*endpoint).msg, send(endpoint, start, len, descriptor, to, context))
            }
        })
    }

    /// Posts a write to a peer's memory, or a read. Either completes once the bytes are in place.
    ///
    /// # Safety
    /// As for [`Self::send`] or [`Self::receive`], and the provider has RMA.
    pub unsafe fn access(
        &mut self,
        operation: usize,
        buffer: Buffer,
        (addr, remote): (fi_addr_t, Remote),
        writes: bool,
    ) -> Result<Posted, c_int> {
        let (endpoint, scratch) = (self.endpoint, self.operations.scratch(operation));
        // SAFETY: the endpoint is open, the scratch space is free, and the buffer is lent.
        posted(unsafe {
            (*scratch).vector = iovec { iov_base: buffer.pointers().0, iov_len: buffer.len };
            (*scratch).remote =
                fi_rma_iov { addr: remote.address, len: buffer.len, key: remote.key };
            (*scratch).descriptor = buffer.descriptor.0;
            let message = fi_msg_rma {
                msg_iov: &raw const (*scratch).vector,
                desc: (&raw mut (*scratch).descriptor).cast(),
                iov_count: 1,
                addr,
                rma_iov: &raw const (*scratch).remote,
                rma_iov_count: 1,
                context: scratch.cast(),
                data: 0,
            };
            match writes {
                true => call!(
                    (*endpoint).rma,
                    writemsg(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                ),
                false => call!((*endpoint).rma, readmsg(endpoint, &message, FI_COMPLETION)),
            }
        })
    }

    /// Posts a receive from any peer.
    ///
    /// # Safety
    /// `operation` is not pending. Until it completes or the fabric is dropped, the buffer stays
    /// allocated, untouched and registered under its descriptor.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        operation: usize,
        buffer: Buffer,
        tag: Option<u64>,
    ) -> Result<Posted, c_int> {
        let (endpoint, context) = (self.endpoint, self.operations.scratch(operation).cast());
        let (start, descriptor) = buffer.pointers();
        let (len, any) = (buffer.len, FI_ADDR_UNSPEC);
        let tag = tag.map(|lane| lane ^ self.tag_mask);
        // SAFETY: the endpoint is open, the scratch space is free, and the buffer is lent.
        posted(unsafe {
            match tag {
                Some(tag) => call!(
                    (*endpoint).tagged,
                    recv(endpoint, start, len, descriptor, any, tag, 0, context)
                ),
                None => {
                    call!((*endpoint).msg, recv(endpoint, start, len, descriptor, any, context))
                }
            }
        })
    }

    /// Has a pending operation end with an error, unless the provider has begun it.
    pub fn cancel(&mut self, operation: usize) {
        let context = self.operations.scratch(operation).cast();
        // SAFETY: the endpoint is open, and the context is only compared.
        unsafe {
            let endpoint = self.endpoint;
            let _: isize = call!((*endpoint).ops, cancel(&raw mut (*endpoint).fid, context));
        }
    }

    /// Lets the provider work, and appends some of the operations that have ended.
    #[inline]
    pub fn read(&mut self, completions: &mut Vec<Completion>) -> Result<(), Failure> {
        let mut entries = [const { MaybeUninit::<fi_cq_tagged_entry>::uninit() }; BATCH];
        let queue = self.queue;
        // SAFETY: the queue is open, and has this format of entry.
        let count = unsafe { call!((*queue).ops, read(queue, entries.as_mut_ptr().cast(), BATCH)) };
        let Ok(count) = usize::try_from(count) else {
            return match -count as c_int {
                FI_EAGAIN | FI_EINTR => Ok(()),
                FI_EAVAIL => Err(self.read_failure()),
                code => Err(Failure { operation: None, text: self.error_text(code) }),
            };
        };
        for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
            // SAFETY: the provider has filled in these fields of the first `count` entries.
            let (context, len) = unsafe { ((*entry).op_context, (*entry).len) };
            if let Some(operation) = self.operations.number(context) {
                completions.push(Completion { operation, len });
            }
        }
        Ok(())
    }

    #[cold]
    fn read_failure(&mut self) -> Failure {
        let (queue, mut entry) = (self.queue, fi_cq_err_entry::default());
        // SAFETY: the queue is open, and the zeroed entry asks for the provider's own error data.
        let count = unsafe { call!((*queue).ops, readerr(queue, &mut entry, 0)) };
        if count < 1 {
            return Failure { operation: None, text: self.error_text(FI_EAVAIL) };
        }
        let mut text = self.error_text(entry.err);
        let mut room = [0_u8; 256];
        // SAFETY: the error data lasts until the next read, and the last byte of `room` stays 0.
        let detail = unsafe {
            let (start, len) = (room.as_mut_ptr().cast(), room.len() - 1);
            (*(*queue).ops)
                .strerror
                .map(|strerror| strerror(queue, entry.prov_errno, entry.err_data, start, len))
                .filter(|detail| !detail.is_null())
                .map(|detail| CStr::from_ptr(detail).to_string_lossy())
        };
        if let Some(detail) = detail.filter(|detail| entry.prov_errno != 0 && *detail != text) {
            text = format!("{text} ({detail})");
        }
        Failure { operation: self.operations.number(entry.op_context), text }
    }
}

impl Buffer {
    fn pointers(&self) -> (*mut c_void, *mut c_void) {
        let descriptor = match self.descriptor {
            Descriptor::NONE => null_mut(),
            Descriptor(address) => with_exposed_provenance_mut(address),
        };
        (with_exposed_provenance_mut(self.address), descriptor)
    }
}

#[inline]
fn posted(code: isize) -> Result<Posted, c_int> {
    match -code as c_int {
        0 => Ok(Posted::Taken),
        FI_EAGAIN => Ok(Posted::Busy),
        code => Err(code),
    }
}
