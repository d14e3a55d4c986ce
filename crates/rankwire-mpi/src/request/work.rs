//! An operation under way.

use rankwire::tickets::{self, Ticket};
use rankwire::{Pending, RawBuffer, Request};

use super::sleep::Waiter;
use crate::comm::Comm;
use crate::error::Result;
use crate::memory::Delivery;
use crate::registry::Shared;
use crate::status::{Outcome, Status};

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
        self.is_cancelled |= self.room.is_some() && self.request.try_cancel();
        Ok(())
    }
}

pub enum Work {
    Ended(Outcome),
    /// A send that ended as it was posted.
    Sent {
        to: i32,
        tag: i32,
        len: usize,
    },
    /// A dense receive, or a GPU send. It becomes a `Message` for anything but a plain wait.
    Brief {
        comm: Shared<Comm>,
        ticket: Ticket,
    },
    Message {
        request: Request<RawBuffer>,
        room: usize,
    },
    Other(Box<dyn Task>),
}

impl Work {
    #[inline(always)]
    pub fn sent(to: usize, tag: u32, len: usize) -> Self {
        Self::Sent { to: to as i32, tag: tag as i32, len }
    }

    pub fn running<B: Send>(request: Request<B>, room: Option<usize>, delivery: Delivery) -> Self {
        Self::Other(Box::new(Running { request, room, delivery, is_cancelled: false }))
    }

    #[inline(always)]
    fn expand(&mut self) {
        #[inline(never)]
        fn expand_brief(work: &mut Work) {
            if let Work::Brief { comm, ticket } =
                std::mem::replace(work, Work::Ended(Outcome::EMPTY))
            {
                let room = ticket.room();
                *work = Work::Message { request: ticket.into_request(&comm.ranks), room };
            }
        }
        if matches!(self, Self::Brief { .. }) {
            expand_brief(self);
        }
    }

    #[inline(always)]
    pub fn pending(&mut self) -> Option<&mut dyn Pending> {
        self.expand();
        match self {
            Self::Ended(_) | Self::Sent { .. } | Self::Brief { .. } => None,
            Self::Message { request, .. } => Some(request),
            Self::Other(task) => task.pending(),
        }
    }

    #[inline(always)]
    pub fn test(&mut self) -> bool {
        self.expand();
        match self {
            Self::Brief { .. } => false,
            Self::Ended(_) | Self::Sent { .. } => true,
            Self::Message { request, .. } => request.test(),
            Self::Other(task) => task.test(),
        }
    }

    #[inline(always)]
    pub fn wait(&mut self) {
        self.expand();
        if let Self::Message { request, .. } = self {
            return rankwire::wait_all(std::slice::from_mut(request));
        }
        loop {
            let waiter = Waiter::new();
            if let Some(part) = self.pending() {
                rankwire::wait_all(&mut [part]);
            }
            if self.test() {
                return;
            } else if self.pending().is_none() {
                waiter.block(&mut [], true);
            }
        }
    }

    /// As `test`, without a poll for a part that was still under way at the last one.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        self.pending().is_none_or(|mut part| tickets::has_ended(&mut part)) && self.test()
    }

    pub fn cancel(&mut self) -> Result {
        self.expand();
        match self {
            Self::Ended(_) | Self::Sent { .. } | Self::Brief { .. } => {}
            Self::Message { request, .. } => {
                if request.try_cancel() {
                    *self = Self::Ended(Outcome::CANCELLED);
                }
            }
            Self::Other(task) => task.cancel()?,
        }
        Ok(())
    }

    /// The outcome of work that has ended.
    #[inline(always)]
    pub fn outcome(&mut self) -> Outcome {
        match self {
            Self::Ended(outcome) => outcome.clone(),
            &mut Self::Sent { to, tag, len } => {
                Outcome { status: Status::new(to, tag, len), result: Ok(()) }
            }
            Self::Brief { .. } => unreachable!("it has been waited for"),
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
