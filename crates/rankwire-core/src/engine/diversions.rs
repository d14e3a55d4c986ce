//! Lets a caller use a packet's payload where the transport has it, which saves a copy.

use rustc_hash::FxHashMap;

use super::{Engine, Operation};

/// Takes a payload in place of its receive. It runs within a poll, and must not panic.
type Diversion = Box<dyn FnOnce(&[u8]) + Send>;

/// The diversions that have not run, by receive.
#[derive(Default)]
pub(super) struct Diversions(FxHashMap<u32, Diversion>);

impl Diversions {
    /// Says whether a diversion took the payload, which must fill the receive's `room`.
    #[inline(always)]
    pub fn take(&mut self, receive: u32, room: usize, payload: &[u8]) -> bool {
        !self.0.is_empty() && payload.len() == room && self.run(receive, payload)
    }

    #[inline(never)]
    fn run(&mut self, receive: u32, payload: &[u8]) -> bool {
        self.0.remove(&receive).map(|diversion| diversion(payload)).is_some()
    }
}

impl<A: Copy> Engine<A> {
    /// If a pending receive is filled exactly by a packet that takes the short way, `diversion` gets
    /// the payload and the buffer is not written. [`Self::end_diversion`] must follow as soon as the
    /// report is taken.
    pub fn divert(&mut self, operation: Operation, diversion: Diversion) {
        if let Operation::Receive(id) = operation {
            self.diversions.0.insert(id, diversion);
        }
    }

    /// Forgets a receive's diversion, and says whether it had run.
    pub fn end_diversion(&mut self, operation: Operation) -> bool {
        matches!(operation, Operation::Receive(id) if self.diversions.0.remove(&id).is_none())
    }
}
