//! Buffers from the CUDA driver's own pools.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use gpu_mem::{DriverPool, PoolMemory};

use super::HandleType;
use crate::buffer::Memory;
use crate::stream::{Fence, keeper};
use crate::{Device, Error, Result, Stream};

/// How much longer a peer gets to unmap a buffer, if it did not when asked.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Driver {
    pub pool: DriverPool,
    device: Device,
}

impl Driver {
    pub fn new(
        device: &Device,
        handle: HandleType,
        initial: usize,
        threshold: usize,
    ) -> Result<Self> {
        let pool = DriverPool::new(&device.0, handle.kind(), initial, threshold);
        Ok(Self { pool: pool.map_err(Error::of_fault)?, device: device.clone() })
    }

    pub fn take(self: &Arc<Self>, len: usize, stream: Option<&Stream>) -> Result<Memory> {
        let Some(stream) = stream else {
            let own = self.device.new_stream()?;
            let memory = self.take(len, Some(&own))?;
            return own.synchronize().map(|()| memory);
        };
        // The driver refuses length 0, and an empty buffer should still have a kind.
        let held = len.max(1);
        let owned = self.pool.allocate(held, stream.commands()).map_err(Error::of_fault)?;
        let address = owned.address();
        let attributes = gpu_attr::query(std::ptr::with_exposed_provenance(address), held)
            .map_err(Error::from)
            .and_then(|attributes| {
                // SAFETY: the memory is new, and is freed after the stream's work.
                unsafe { stream.commands().zero(address, held) }.map_err(Error::of_fault)?;
                Ok(attributes)
            });
        let attributes = match attributes {
            Ok(attributes) => attributes,
            Err(error) => {
                free(owned, Attributes::HOST, Some(stream.clone()));
                return Err(error);
            }
        };
        let give_back = Box::new(move |stream| free(owned, attributes, stream));
        let device = Some(self.device.clone());
        Ok(Memory { address, len, attributes, device, pool: None, give_back: Some(give_back) })
    }
}

/// Never waits. Importers must free first, so memory that was exported is left to the keeper.
fn free(mut owned: PoolMemory, attributes: Attributes, stream: Option<Stream>) {
    match (&stream, owned.was_exported()) {
        (None, false) => return,
        (Some(stream), false) => match owned.free_after(stream.commands()) {
            Ok(()) => return,
            Err(kept) => owned = kept,
        },
        (_, true) => {}
    }
    let (mut fence, mut due) = (stream.map(Fence::new), None);
    keeper::repeat(move || {
        let _freed_with_the_chore = &owned;
        let recall = || match netmod_shm::take_back(&attributes) {
            true => Instant::now(),
            false => Instant::now() + GRACE,
        };
        fence.as_mut().is_none_or(Fence::has_passed)
            && *due.get_or_insert_with(recall) <= Instant::now()
    });
}
