//! The streams that our own copies run on, and queueing a copy on any stream.

use std::ptr::without_provenance;
use std::sync::{Arc, PoisonError};

use gpu_attr::MemoryKind;
use hip_sys::*;
use rankwire_core::Fault;

use super::check;
use super::gpu::{Current, HipGpu};
use crate::Rect;

/// A stream of ours. Making one takes milliseconds, so it is used again after this is dropped.
pub(super) struct Queue {
    pub stream: usize,
    pub gpu: Arc<HipGpu>,
}

impl Queue {
    pub fn take(gpu: Arc<HipGpu>) -> Result<Self, Fault> {
        if let Some(stream) = gpu.idle_streams.lock().unwrap_or_else(PoisonError::into_inner).pop()
        {
            return Ok(Self { stream, gpu: gpu.clone() });
        }
        let (mut priority, mut stream) = (0, 0);
        // Streams of one priority share a few hardware queues. With the highest, our copies do not
        // stand behind the kernels of ordinary streams.
        // SAFETY: the outputs are ours.
        gpu.call("create a stream", |hip| unsafe {
            (hip.hipDeviceGetStreamPriorityRange)(&mut 0, &mut priority);
            (hip.hipStreamCreateWithPriority)(&mut stream, hipStreamNonBlocking, priority)
        })?;
        Ok(Self { stream, gpu })
    }

    pub fn synchronize(&self) -> Result<(), Fault> {
        // SAFETY: the stream is ours.
        self.gpu.call("finish a copy", |hip| unsafe { (hip.hipStreamSynchronize)(self.stream) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.gpu.idle_streams.lock().unwrap_or_else(PoisonError::into_inner).push(self.stream);
    }
}

/// Queues a copy, and counts the calls. It waits for the stream if an end is pageable memory.
///
/// # Safety
/// The stream is the current device's. The rows stay allocated until it has run what was queued,
/// which may be some of them even if this fails.
pub(super) unsafe fn copy_rect(
    current: &Current,
    stream: usize,
    rect: &Rect,
    calls: &mut u64,
) -> Result<(), Fault> {
    const LONGEST_PITCH: usize = i32::MAX as usize;
    let (hip, &Rect { to, from, to_pitch, from_pitch, width, height }) = (current.hip, rect);
    let mut queued = |code| {
        *calls += 1;
        check(hip, "queue a copy", code)
    };
    // Between pinned and managed memory, a 2-D copy would wait for the stream.
    let is_on_device = |address| {
        gpu_attr::query(without_provenance(address), 1)
            .is_ok_and(|it| it.kind() == MemoryKind::HipDevice)
    };
    if height > 1
        && to_pitch.max(from_pitch) < LONGEST_PITCH
        && [to, from].into_iter().any(is_on_device)
    {
        // SAFETY: the caller's promise.
        return queued(unsafe {
            (hip.hipMemcpy2DAsync)(
                to,
                to_pitch,
                from,
                from_pitch,
                width,
                height,
                hipMemcpyDefault,
                stream,
            )
        });
    }
    rect.rows().try_for_each(|row| {
        // SAFETY: the caller's promise.
        queued(unsafe { (hip.hipMemcpyAsync)(row.to, row.from, width, hipMemcpyDefault, stream) })
    })
}
