//! Pinning host memory that is not the driver's own.

use std::sync::Arc;

use rankwire_core::Fault;

use super::api::{PORTABLE_AND_MAPPED, Status};
use super::context::Context;

/// Host ranges that the driver has pinned, unpinned on drop.
pub(super) struct Pins {
    context: Arc<Context>,
    /// Where each starts, in order, and whether it was we who pinned it.
    starts: Vec<(usize, bool)>,
}

impl Pins {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, starts: Vec::new() }
    }

    /// As [`Context::maps`].
    pub fn is_mapped(&self, address: usize) -> bool {
        self.context.maps(address)
    }

    fn find(&self, address: usize) -> Result<usize, usize> {
        self.starts.binary_search_by_key(&address, |&(start, _)| start)
    }

    /// # Safety
    /// The range stays mapped until it is removed or `self` is dropped.
    pub unsafe fn add(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        let _current = self.context.enter()?;
        // SAFETY: the context is current, and the caller keeps the range mapped.
        let status = unsafe { self.context.api.host_register(address, len, PORTABLE_AND_MAPPED) };
        // Another lane's pin is portable, and so serves this one too.
        if status != Status::ALREADY_REGISTERED {
            status.check("pin host memory")?;
        }
        match self.find(address) {
            Ok(at) => self.starts[at].1 |= status.is_ok(),
            Err(at) => self.starts.insert(at, (address, status.is_ok())),
        }
        Ok(())
    }

    pub fn remove(&mut self, address: usize) {
        let ours = self.find(address).is_ok_and(|at| self.starts.remove(at).1);
        if ours && let Ok(_current) = self.context.enter() {
            // SAFETY: we pinned the range in this context, and no copy is using it.
            let _ = unsafe { self.context.api.host_unregister(address) };
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        while let Some(&(address, _)) = self.starts.last() {
            self.remove(address);
        }
    }
}
