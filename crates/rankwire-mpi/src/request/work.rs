//! An operation under way.

use rankwire::{ErrorKind, Pending, RawBuffer, Request};

use crate::error::Result;
use crate::memory::Delivery;
use crate::status::Outcome;

/// Any work but a single message. Those are kept unboxed, since they must cost no allocation.
pub trait Task: Send {
    /// Makes progress, and says whether it has ended.
    fn test(&mut self) -> bool;

    /// May be asked again, once `test` has said yes.
    fn outcome(&mut self) -> Outcome;

    /// What to block on, if the engine alone ends it.
    fn pending(&mut self) -> Option<&mut dyn Pending> {
        None
    }

    fn cancel(&mut self) -> Result {
        Ok(())
    }

    /// Called once, when the program is done with it.
    fn release(&mut self) -> Result {
        Ok(())
    }
}

pub enum Work {
    Ended(Outcome),
    Message { request: Request<RawBuffer>, room: usize, delivery: Delivery },
    Other(Box<dyn Task>),
}

impl Work {
    #[inline]
    pub fn pending(&mut self) -> Option<&mut dyn Pending> {
        match self {
            Self::Ended(_) => None,
            Self::Message { request, .. } => Some(request),
            Self::Other(task) => task.pending(),
        }
    }

    #[inline]
    pub fn test(&mut self) -> bool {
        match self {
            Self::Ended(_) => true,
            Self::Message { request, .. } => request.test(),
            Self::Other(task) => task.test(),
        }
    }

    #[inline]
    pub fn wait(&mut self) {
        match self.pending() {
            Some(pending) => rankwire::wait_all(&mut [pending]),
            None => poll_until(|| self.test()),
        }
    }

    pub fn cancel(&mut self) -> Result {
        match self {
            Self::Ended(_) => {}
            Self::Message { request, .. } => {
                // A peer may finalize first, which fails the request. Nothing has moved then.
                if !request.try_cancel()
                    && request.test()
                    && let Some(Err(error)) = request.outcome()
                    && error.kind() == ErrorKind::PeerFinalized
                {
                    *self = Self::Ended(Outcome::CANCELLED);
                }
            }
            Self::Other(task) => task.cancel()?,
        }
        Ok(())
    }

    /// The outcome of work that has ended.
    #[inline]
    pub fn outcome(&mut self) -> Outcome {
        match self {
            Self::Ended(outcome) => outcome.clone(),
            Self::Message { request, room, delivery } => {
                let Outcome { status, result } =
                    Outcome::of(request.outcome().expect("it has ended"), *room);
                Outcome { status, result: result.and(delivery.finish(status.bytes)) }
            }
            Self::Other(task) => task.outcome(),
        }
    }

    /// The outcome of work that has ended, for the last time.
    #[inline]
    pub fn conclude(&mut self) -> Outcome {
        let mut outcome = self.outcome();
        if let Self::Other(task) = self {
            outcome.result = outcome.result.and(task.release());
        }
        outcome
    }

    pub fn finish(mut self) -> Outcome {
        self.wait();
        self.conclude()
    }
}

/// Waits for what the engine cannot block on, without holding a core for long.
pub fn poll_until(mut is_done: impl FnMut() -> bool) {
    const EAGER_POLLS: u32 = 20_000;
    let mut polls = 0_u32;
    while !is_done() {
        polls = polls.saturating_add(1);
        if polls > EAGER_POLLS {
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
    }
}
