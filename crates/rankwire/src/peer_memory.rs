//! Device memory that another rank of the node maps for good, as for a window.

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Device, HANDLE_LEN, Handle, Mapping};

use crate::Communicator;
use crate::buffer::Span;

/// What an owner says of a range of device memory.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerMemory {
    /// 0 if it may not be mapped.
    process: usize,
    context: usize,
    address: usize,
    len: usize,
    in_allocation: usize,
    is_exported: usize,
    handle: [[u8; 8]; HANDLE_LEN / 8],
}

impl PeerMemory {
    pub fn describe(ranks: &Communicator, memory: Span) -> Self {
        let may_map = ranks.membership.allows_ipc() && memory.is_device() && !memory.is_empty();
        let Some(device) = may_map.then(|| Device::of(memory.attributes()).ok()).flatten() else {
            return Self::default();
        };
        let export = gpu_mem::export(memory.attributes()).ok().filter(|it| it.fd.is_none());
        Self {
            process: std::process::id() as usize,
            context: device.context(),
            address: memory.address(),
            len: memory.len(),
            in_allocation: memory.address() - memory.attributes().base(),
            is_exported: export.is_some().into(),
            handle: export.map_or_else(Default::default, |it| bytemuck::cast(it.handle.0)),
        }
    }

    /// Whether another process can map it.
    pub fn is_exported(&self) -> bool {
        self.is_exported != 0
    }

    /// The range in this process as `device` reaches it, and what keeps it there.
    ///
    /// # Safety
    /// A rank of this node has described it, and keeps it for as long as the span is used.
    pub unsafe fn open(
        &self,
        ranks: &Communicator,
        device: &Device,
    ) -> Option<(Span, Option<Mapping>)> {
        ranks.membership.allows_ipc().then_some(())?;
        // SAFETY: passed on. Each span lies inside the owner's allocation.
        unsafe {
            if (self.process, self.context) == (std::process::id() as usize, device.context()) {
                let memory =
                    gpu_attr::query(std::ptr::with_exposed_provenance(self.address), self.len);
                return Some((Span::new(self.address, self.len, true, memory.ok()?), None));
            }
            let handle = self.is_exported().then(|| Handle(bytemuck::cast(self.handle)))?;
            let mapping = Mapping::open(device, &handle, None)
                .inspect_err(|refusal| tracing::info!("cannot map a peer's memory: {refusal}"))
                .ok()?;
            let start = mapping.address() + self.in_allocation;
            Some((Span::new(start, self.len, true, *mapping.attributes()), Some(mapping)))
        }
    }
}
