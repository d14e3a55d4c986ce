//! The copies of a stream call that are decided after it has been queued.
//!
//! The *early* list runs once the CPU says so, while the call's messages are still under way. It
//! pulls from peers' buffers, and saves to the relay the sends that no peer pulls. The *late* list
//! runs after the release. It takes what has come through the relay, or pulls a lone message.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use gpu_mem::{CopyList, DirectStream, Flag};
use netmod_shm::Offered;
use rankwire_core::Fault;

use super::Stream;

/// About what a kernel of ours would cost the receiver, if it took the GPU from that process.
const PROMISE_WAIT: Duration = Duration::from_micros(150);

pub(super) struct Early {
    pub list: CopyList,
    pub start: Box<dyn Flag>,
    pub end: Box<dyn Flag>,
}

pub(super) struct Lists {
    early: Option<Early>,
    pub late: Option<CopyList>,
    /// The call's offers, if nothing else needs the early list.
    only_offers: Vec<Arc<Offered>>,
    skips_early: AtomicBool,
}

impl Lists {
    /// For a call that offers `sent` bytes and may pull `received` bytes.
    pub fn new(
        (stream, direct): (&Stream, &DirectStream),
        offers: Vec<Arc<Offered>>,
        [sent, received]: [usize; 2],
        is_lone: bool,
    ) -> Result<Self, Fault> {
        let flag = || stream.commands().flag();
        let early =
            || Ok(Early { list: direct.copy_list(sent + received)?, start: flag()?, end: flag()? });
        Ok(Self {
            early: (sent > 0 || !is_lone).then(early).transpose()?,
            late: (received > 0).then(|| direct.copy_list(received)).transpose()?,
            only_offers: if received == 0 { offers } else { Vec::new() },
            skips_early: AtomicBool::new(false),
        })
    }

    /// `None` if the stream has none. That is settled once the stream has arrived.
    pub fn early(&self) -> Option<&Early> {
        self.early.as_ref().filter(|_| !self.skips_early.load(Acquire))
    }

    /// Leaves the early list out if every receiver promises to pull. A promise comes from a receive
    /// that was called before this send has returned, so such sends cannot wait in a circle.
    pub fn await_promises(&self) {
        let (start, offers) = (Instant::now(), &self.only_offers);
        let are_promised = || offers.iter().all(|it| it.offer().standing().is_promised());
        let are_expected = offers.iter().all(|it| it.expects_promise);
        while !are_promised() && are_expected && start.elapsed() < PROMISE_WAIT {
            std::thread::yield_now();
        }
        self.skips_early.store(!offers.is_empty() && are_promised(), Release);
    }

    /// # Safety
    /// This value lives until the stream has run the commands.
    pub unsafe fn queue_early(&self, stream: &Stream) -> Result<(), Fault> {
        let (Some(Early { list, start, end }), commands) = (self.early(), stream.commands()) else {
            return Ok(());
        };
        // SAFETY: the flags are this stream's, and the list is complete once `start` is set.
        unsafe { commands.wait(&**start).and_then(|()| list.queue()).and(commands.signal(&**end)) }
    }
}
