//! An operation under way.

use rankwire::{Pending, RawBuffer, Request};

use crate::error::Result;
use crate::memory::Delivery;
use crate::status::Outcome;

/// Any work but a dense message. Those are kept unboxed, since they must cost no allocation.
pub trait Task: Send {
    /// Makes progress, and says whether it has ended.
    fn test(&mut self) -> bool;

    /// May be asked again, once `test` has said yes.
    fn outcome(&mut self) -> Outcome;

    /// The part that must end next. After a fruitless `test`, only a generalized request has none.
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

/// A request on buffers of any type, and what remains to be done when it has ended.
struct Running<B: Send + 'static> {
    request: Request<B>,
    /// The bytes that a message's buffer holds. A collective has no status.
    room: Option<usize>,
    delivery: Delivery,
    is_cancelled: bool,
}

impl<B: Send + 'static> Task for Running<B> {
    fn test(&mut self) -> bool {
        self.request.test()
    }

    fn outcome(&mut self) -> Outcome {
        if self.is_cancelled {
            return Outcome::CANCELLED;
        }
        let ended = self.request.outcome().expect("it has ended");
        let Outcome { status, result } = Outcome::of(ended, self.room.unwrap_or(0));
        match self.room {
            Some(_) => Outcome { status, result: result.and(self.delivery.finish(status.bytes)) },
            None => result.and_then(|()| self.delivery.finish(usize::MAX)).into(),
        }
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        Some(&mut self.request)
    }

    fn cancel(&mut self) -> Result {
        self.request.cancel_send();
        self.is_cancelled |= self.room.is_some() && self.request.try_cancel();
        Ok(())
    }
}

pub enum Work {
    Ended(Outcome),
    Message { request: Request<RawBuffer>, room: usize },
    Other(Box<dyn Task>),
}

impl Work {
    pub fn running<B: Send>(request: Request<B>, room: Option<usize>, delivery: Delivery) -> Self {
        Self::Other(Box::new(Running { request, room, delivery, is_cancelled: false }))
    }

    pub fn pending(&mut self) -> Option<&mut dyn Pending> {
        match self {
            Self::Ended(_) => None,
            Self::Message { request, .. } => Some(request),
            Self::Other(task) => task.pending(),
        }
    }

    pub fn test(&mut self) -> bool {
        match self {
            Self::Ended(_) => true,
            Self::Message { request, .. } => request.test(),
            Self::Other(task) => task.test(),
        }
    }

    /// A generalized request's work must have been declared complete.
    pub fn wait(&mut self) {
        while !self.test() {
            rankwire::wait_all(self.pending().as_mut_slice());
        }
    }

    pub fn cancel(&mut self) -> Result {
        match self {
            Self::Ended(_) => {}
            // Its outcome will say so.
            Self::Message { request, .. } => {
                request.cancel_send();
                request.try_cancel();
            }
            Self::Other(task) => task.cancel()?,
        }
        Ok(())
    }

    /// The outcome of work that has ended.
    pub fn outcome(&mut self) -> Outcome {
        match self {
            Self::Ended(outcome) => outcome.clone(),
            Self::Message { request, room } => {
                Outcome::of(request.outcome().expect("it has ended"), *room)
            }
            Self::Other(task) => task.outcome(),
        }
    }

    /// The outcome of work that has ended, for the last time.
    #[inline(always)]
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
