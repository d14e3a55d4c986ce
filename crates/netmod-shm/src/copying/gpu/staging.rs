//! A sender's device staging, for buffers that cannot be exported: one block on each of its GPUs.

use gpu_attr::{Attributes, Backend};
use gpu_mem::{Allocation, Device};
use rankwire_core::StagingPool;
use rankwire_core::single_copy::NoStaging;

use super::recall::take_back;
use crate::Span;

struct Block {
    owner: (Option<Backend>, Option<u32>),
    /// `None` if the allocation was refused.
    memory: Option<(Allocation, StagingPool<Attributes>)>,
}

pub struct DeviceStaging {
    capacity: usize,
    blocks: Vec<Block>,
}

impl DeviceStaging {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, blocks: Vec::new() }
    }

    /// Takes room for the first bytes of `from`, or `None` while there is too little.
    pub fn take(&mut self, from: &Span) -> Result<Option<Span>, NoStaging> {
        // Each further part of a message costs two turns at the GPU, so scraps are not worth it.
        let least = from.len().min(self.capacity.div_ceil(4));
        Ok(self.pool_for(from.attributes()).ok_or(NoStaging)?.take_between(least, from.len()))
    }

    pub fn give_back(&mut self, room: Span) {
        self.pool_for(room.attributes()).into_iter().for_each(|pool| pool.give_back(room));
    }

    fn pool_for(&mut self, memory: &Attributes) -> Option<&mut StagingPool<Attributes>> {
        let owner = (memory.backend(), memory.device());
        let place =
            self.blocks.iter().position(|block| block.owner == owner).unwrap_or_else(|| {
                let allocation = Device::of(memory)
                    .and_then(|device| Allocation::for_scratch(&device, self.capacity))
                    .inspect_err(|fault| tracing::info!("no device bounce buffer: {fault}"));
                let memory = allocation.ok().map(|allocation| {
                    // SAFETY: the pool lends each range once, and the block outlives every copy.
                    let pool = StagingPool::new(unsafe { allocation.span() });
                    (allocation, pool)
                });
                self.blocks.push(Block { owner, memory });
                self.blocks.len() - 1
            });
        self.blocks[place].memory.as_mut().map(|(_, pool)| pool)
    }

    /// Frees the blocks. No copy is in flight.
    pub fn close(&mut self) {
        for (allocation, _) in self.blocks.drain(..).filter_map(|block| block.memory) {
            take_back(allocation.attributes());
        }
    }
}
