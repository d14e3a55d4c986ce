//! Learning, without blocking, that the work queued on a stream has ended.

use gpu_attr::Backend;
use gpu_mem::Flag;
use rankwire_core::Fault;

use super::{Stream, keeper};
use crate::progress::Gate;
use crate::{Error, Result};

/// A flag that a stream will set. If it is dropped before, the keeper waits for that.
struct Signalled(Option<Box<dyn Flag>>);

impl Gate for Signalled {
    fn is_open(&mut self) -> Result<bool, Fault> {
        self.0.as_ref().map_or(Ok(true), |flag| flag.is_set())
    }
}

impl Drop for Signalled {
    fn drop(&mut self) {
        if let Some(flag) = self.0.take().filter(|flag| flag.is_set() == Ok(false)) {
            keeper::repeat(move || flag.is_set() != Ok(false));
        }
    }
}

/// An event on a CUDA stream. It may outlive the buffer, as a part from `split` does.
struct Recorded {
    event: gpu_mem::Fence,
    /// Keeps the context in which the event is destroyed.
    _stream: Stream,
}

impl Gate for Recorded {
    fn is_open(&mut self) -> Result<bool, Fault> {
        self.event.is_open()
    }
}

impl Stream {
    /// The work queued so far, unless it is known to have ended.
    pub(crate) fn gate(&self) -> Result<Option<Box<dyn Gate>>> {
        let commands = self.commands();
        if self.backend() == Backend::Cuda {
            let (context, handle) = commands.handles();
            // SAFETY: whoever made this value vouched for the handles, and the gate keeps it.
            let fence = unsafe { gpu_mem::Fence::after_stream(context, handle) };
            let gate = |event| Box::new(Recorded { event, _stream: self.clone() }) as Box<dyn Gate>;
            return Ok(fence.map_err(Error::of_fault)?.map(gate));
        }
        let flag = commands.flag().map_err(Error::of_fault)?;
        // SAFETY: `Signalled` keeps the flag until it is set.
        unsafe { commands.signal(&*flag) }.map_err(Error::of_fault)?;
        Ok(Some(Box::new(Signalled(Some(flag)))))
    }
}

/// The work queued on a stream, for a free that cannot fail. A GPU that fails has ended its work.
pub(crate) struct Fence {
    pub stream: Stream,
    /// `None` while a capture keeps the stream from being asked.
    gate: Option<Option<Box<dyn Gate>>>,
}

impl Fence {
    pub fn new(stream: Stream) -> Self {
        let mut fence = Self { stream, gate: None };
        fence.has_passed();
        fence
    }

    pub fn has_passed(&mut self) -> bool {
        if self.gate.is_none() {
            let answer = self.stream.gate();
            if answer.is_ok() || self.stream.commands().is_capturing() != Ok(true) {
                self.gate = Some(answer.ok().flatten());
            }
        }
        let is_open = |gate: &mut Box<dyn Gate>| gate.is_open() != Ok(false);
        self.gate.as_mut().is_some_and(|gate| gate.as_mut().is_none_or(is_open))
    }
}
