//! Pinning host memory that is not the runtime's own.
//!
//! The runtime does not count registrations: it accepts a second one of a range, and forgets both
//! at the first `hipHostUnregister`. So the process's lanes share one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hip_sys::hipHostRegisterPortable;
use rankwire_core::Fault;

use super::gpu::HipGpu;

struct Registration {
    len: usize,
    /// 0 while it is being undone.
    pins: usize,
}

fn registrations() -> MutexGuard<'static, BTreeMap<usize, Registration>> {
    static BY_ADDRESS: Mutex<BTreeMap<usize, Registration>> = Mutex::new(BTreeMap::new());
    BY_ADDRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a range pinned for every device. Dropping the last waits for a GPU's other work.
pub(super) struct Pin {
    pub address: usize,
    gpu: Arc<HipGpu>,
}

impl Pin {
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub unsafe fn new(gpu: Arc<HipGpu>, address: usize, len: usize) -> Result<Self, Fault> {
        let mut registrations = registrations();
        match registrations.get_mut(&address) {
            Some(known) if known.pins > 0 && known.len >= len => known.pins += 1,
            Some(_) => return Err(Fault::Gpu("HIP cannot pin the same host memory twice".into())),
            None => {
                // SAFETY: the caller keeps the range mapped.
                gpu.call("pin host memory", |hip| unsafe {
                    (hip.hipHostRegister)(address, len, hipHostRegisterPortable)
                })?;
                registrations.insert(address, Registration { len, pins: 1 });
            }
        }
        Ok(Self { address, gpu })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let left = registrations().get_mut(&self.address).map(|known| {
            known.pins -= 1;
            known.pins
        });
        if left == Some(0) {
            // Unlocked, since the work that this waits for may itself wait for a pin elsewhere.
            // SAFETY: we registered the range, and no copy is using it.
            let _ = self
                .gpu
                .call("unpin host memory", |hip| unsafe { (hip.hipHostUnregister)(self.address) });
            registrations().remove(&self.address);
        }
    }
}
