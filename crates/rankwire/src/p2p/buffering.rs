//! Ends a blocking send of a middling size without its receiver, if that is late.
//!
//! The sender waits about as long as a copy would take, and then makes one in memory that the
//! receiver can map. So a prompt receiver still gets a single copy, and a late one holds nobody up.

use std::time::{Duration, Instant};

use netmod_shm::SharedBuffer;
use rankwire_core::{Path, RequestId, Route};

use crate::buffer::{Span, host_span};
use crate::progress::{Engine, Entered, Worker};

/// The longest message that is buffered. A longer copy would push too much out of the cache.
const LONGEST: usize = 256 << 10;
const BUFFERS: usize = 16;
/// About the speed of a copy into memory that another core has read.
const BYTES_PER_NANOSECOND: usize = 8;
/// A look at the clock takes longer than a poll.
const POLLS_PER_CLOCK: u32 = 16;

/// A peer always has the same buffer, so it maps only one, and a stream of sends is not all copied.
#[derive(Default)]
pub(crate) struct SendBuffers([SendBuffer; BUFFERS]);

#[derive(Default)]
struct SendBuffer {
    memory: Option<SharedBuffer>,
    /// The send that goes on from it.
    send: Option<RequestId>,
    /// A receiver has not copied from it by itself, and so has had to wait for this rank.
    is_shunned: bool,
}

impl SendBuffer {
    /// Its first `len` bytes, if it is free.
    fn room(&mut self, engine: &mut Engine, len: usize) -> Option<Span> {
        if let Some(id) = self.send {
            let route = engine.take_report(id)?.path.route;
            (self.send, self.is_shunned) =
                (None, !matches!(route, Route::Cooperative | Route::Ipc));
        }
        if self.memory.is_none() {
            self.memory = SharedBuffer::new(LONGEST).ok();
        }
        let memory = self.memory.as_ref().filter(|_| !self.is_shunned)?;
        // SAFETY: no send has the memory, and it outlives the engine.
        Some(unsafe { host_span(memory.address(), LONGEST) }.part(0, len))
    }
}

/// Waits for a standard send until it has ended or has been buffered. Gives the path of a buffered
/// one, whose request is then no longer the caller's. With `None`, the caller must still wait.
#[inline(always)]
pub(super) fn buffer_if_late(entered: &mut Entered<'_>, id: RequestId) -> Option<Path> {
    let engine = &entered.worker.engine;
    let len = engine.requests()[id].report().len;
    (len <= LONGEST && engine.can_buffer(id)).then(|| wait_or_buffer(entered, id, len))?
}

#[inline(never)]
fn wait_or_buffer(entered: &mut Entered<'_>, id: RequestId, len: usize) -> Option<Path> {
    let patience = Duration::from_nanos((len / BYTES_PER_NANOSECOND) as u64);
    let (mut polls, mut since) = (0_u32, None);
    entered.wait(|state| {
        polls += 1;
        let is_late = polls.is_multiple_of(POLLS_PER_CLOCK)
            && since.get_or_insert_with(Instant::now).elapsed() >= patience;
        (is_late || state.worker.engine.requests()[id].has_ended()).then_some(()).into()
    });
    let Worker { engine, send_buffers, .. } = &mut entered.worker;
    let peer = engine.requests()[id].report().envelope.peer;
    let buffer = &mut send_buffers.0[peer as usize % BUFFERS];
    engine.buffer(id, |engine| buffer.room(engine, len)).inspect(|_| buffer.send = Some(id))
}
