//! The communicator of a request or a message, which lives on for them once it has been freed.

use crate::args::Handle;
use crate::comm::{self, Comm};
use crate::error::Error;
use crate::registry::{FIRST_SLOT, Shared};

/// Whose error handler hears of a failure.
#[derive(Clone, Default)]
pub struct Origin {
    handle: Handle,
    /// `None` for a predefined communicator.
    kept: Option<Shared<Comm>>,
}

impl From<Handle> for Origin {
    #[inline(always)]
    fn from(handle: Handle) -> Self {
        Self { handle, kept: if handle < FIRST_SLOT { None } else { comm::get(handle).ok() } }
    }
}

impl Origin {
    /// A communicator of the worker that its requests belong to.
    pub fn ranks(&self) -> Option<&rankwire::Communicator> {
        self.kept.as_ref().map_or_else(|| comm::any(), |comm| Some(&comm.ranks))
    }

    /// The same communicator, with errors going to the handler of a window or a file.
    pub fn on_behalf_of(&self, handle: Handle) -> Self {
        Self { handle, kept: self.kept.clone() }
    }

    /// Addresses an error to the communicator.
    pub fn blame(&self, error: Error) -> Error {
        error.on(self.handle)
    }
}
