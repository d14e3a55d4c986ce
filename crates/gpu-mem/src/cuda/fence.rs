//! Waiting for the user's CUDA work without blocking.

use rankwire_core::Fault;

use super::api::{Api, Current, EVENT_WITHOUT_TIMING, api};

/// Work that was queued on a user's CUDA stream or event and had not yet finished.
pub struct Fence {
    api: &'static Api,
    context: usize,
    event: usize,
    owns_event: bool,
}

impl Fence {
    /// The work queued so far on a stream, or `None` if it is idle. Later work is not waited for.
    ///
    /// # Safety
    /// `stream` is a `CUstream` of the `CUcontext` `context`, which outlives the fence.
    pub unsafe fn after_stream(context: usize, stream: usize) -> Result<Option<Self>, Fault> {
        let api = api()?;
        // SAFETY: the caller vouches for both handles, and the outputs are ours.
        unsafe {
            let _current = Current::enter(api, context)?;
            // Querying a stream under capture would spoil the capture.
            let mut capture = 0;
            api.stream_is_capturing(stream, &mut capture).check("inspect a stream")?;
            if capture != 0 {
                return Err(Fault::Gpu(
                    "the buffer's stream is being captured into a graph; end the capture first"
                        .into(),
                ));
            }
            if api.stream_query(stream).is_done()? {
                return Ok(None);
            }
            let mut event = 0;
            api.event_create(&mut event, EVENT_WITHOUT_TIMING).check("create an event")?;
            let fence = Self { api, context, event, owns_event: true };
            api.event_record(event, stream).check("record an event")?;
            Ok(Some(fence))
        }
    }

    /// The work that an event was last recorded after, or `None` if that has finished.
    /// Recording the event again moves the fence with it.
    ///
    /// # Safety
    /// `event` is a `CUevent` of the `CUcontext` `context`, and both outlive the fence.
    pub unsafe fn after_event(context: usize, event: usize) -> Result<Option<Self>, Fault> {
        let fence = Self { api: api()?, context, event, owns_event: false };
        Ok((!fence.is_done()?).then_some(fence))
    }

    /// Whether the work has finished. Never blocks.
    pub fn is_done(&self) -> Result<bool, Fault> {
        // SAFETY: the constructors' callers keep the context and a borrowed event alive.
        unsafe {
            let _current = Current::enter(self.api, self.context)?;
            self.api.event_query(self.event).is_done()
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.owns_event {
            // SAFETY: the event is ours and its context is alive. A pending one may be destroyed.
            unsafe {
                let _current = Current::enter(self.api, self.context);
                let _ = self.api.event_destroy(self.event);
            }
        }
    }
}

impl std::fmt::Debug for Fence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "fence on event {:#x}", self.event)
    }
}
