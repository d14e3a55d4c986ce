//! Device memory that another rank of the node maps for good, as for a window.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Device, HANDLE_LEN, Handle, Mapping};
use netmod_shm::ShmTransport;

use crate::Communicator;
use crate::buffer::Span;
use crate::progress::Worker;

/// The transport to a peer, if that is the node's.
pub(crate) fn node_of(worker: &mut Worker, peer: u32) -> Option<&mut ShmTransport> {
    worker.engine.transport(peer)?.as_any()?.downcast_mut()
}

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
    /// The key under which its descriptor has been passed, or 0.
    descriptor: u64,
    handle: [[u8; 8]; HANDLE_LEN / 8],
}

impl PeerMemory {
    /// For any rank of the node. Memory whose handle needs a descriptor is not exported.
    pub fn describe(ranks: &Communicator, memory: Span) -> Self {
        Self::export(ranks, memory, |_| None)
    }

    /// For one peer, which must [take its descriptor](Self::take_descriptor).
    pub fn describe_to(ranks: &Communicator, memory: Span, peer: u32) -> Self {
        static KEYS: AtomicU64 = AtomicU64::new(1);
        Self::export(ranks, memory, |descriptor| {
            let (mut entered, key) = (ranks.context.progress.enter(), KEYS.fetch_add(1, Relaxed));
            let node = node_of(&mut entered.worker, peer)?;
            node.pass_descriptor(peer as usize, key, descriptor).then_some(key)
        })
    }

    pub fn take_descriptor(&self, ranks: &Communicator, owner: u32) -> Option<OwnedFd> {
        let key = Some(self.descriptor).filter(|&key| key != 0)?;
        let mut entered = ranks.context.progress.enter();
        node_of(&mut entered.worker, owner)?.take_descriptor(owner as usize, key)
    }

    fn export(
        ranks: &Communicator,
        memory: Span,
        pass: impl FnOnce(BorrowedFd<'_>) -> Option<u64>,
    ) -> Self {
        let may_map = ranks.membership.allows_ipc() && memory.is_device() && !memory.is_empty();
        let Some(device) = may_map.then(|| Device::of(memory.attributes()).ok()).flatten() else {
            return Self::default();
        };
        let export = gpu_mem::export(memory.attributes()).ok();
        let descriptor = export.as_ref().and_then(|it| pass(it.fd.as_ref()?.as_fd()));
        let export = export.filter(|it| it.fd.is_some() == descriptor.is_some());
        Self {
            process: std::process::id() as usize,
            context: device.context(),
            address: memory.address(),
            len: memory.len(),
            in_allocation: memory.address() - memory.attributes().base(),
            is_exported: export.is_some().into(),
            descriptor: descriptor.unwrap_or(0),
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
        descriptor: Option<OwnedFd>,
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
            let mapping = Mapping::open(device, &handle, descriptor.as_ref().map(AsFd::as_fd))
                .inspect_err(|refusal| tracing::info!("cannot map a peer's memory: {refusal}"))
                .ok()?;
            let start = mapping.address() + self.in_allocation;
            Some((Span::new(start, self.len, true, *mapping.attributes()), Some(mapping)))
        }
    }
}
