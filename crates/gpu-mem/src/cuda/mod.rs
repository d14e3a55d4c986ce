//! The CUDA backend.

mod api;
mod fence;

use std::sync::Arc;

use gpu_attr::Attributes;
use rankwire_core::Fault;

use crate::backend::{Driver, Gpu};

pub use self::fence::Fence;

/// The backend's entry points.
pub(crate) struct Cuda;

impl Driver for Cuda {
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
    Fault::Gpu("this build has no Cuda backend".into())
}
