//! The Level Zero backend.

use std::sync::Arc;

use gpu_attr::Attributes;
use rankwire_core::Fault;

use crate::backend::{Driver, Gpu};

/// The backend's entry points.
pub(crate) struct LevelZero;

impl Driver for LevelZero {
    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn open(&self, _ordinal: u32) -> Result<Arc<dyn Gpu>, Fault> {
        Err(unbuilt())
    }

    fn owner(&self, _memory: &Attributes) -> Result<Arc<dyn Gpu>, Fault> {
        Err(unbuilt())
    }
}

fn unbuilt() -> Fault {
    Fault::Gpu("this build has no LevelZero backend".into())
}

/// # Safety
/// As for [`crate::Device::from_level_zero`].
pub(crate) unsafe fn adopt(_context: usize, _device: usize) -> Result<Arc<dyn Gpu>, Fault> {
    Err(unbuilt())
}
