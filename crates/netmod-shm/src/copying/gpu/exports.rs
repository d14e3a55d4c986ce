//! Remembers the IPC handles of this rank's allocations, and which have none.

use std::hash::BuildHasher;

use gpu_attr::{Attributes, Backend};
use gpu_mem::{Device, Handle, Uuid};
use rankwire_core::Reason;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::recall::Lender;
use crate::node::Node;

/// The most allocations remembered. Forgetting costs only another export.
const REMEMBERED: usize = 4096;
const NO_ID: Reason = Reason("the driver gives this allocation no id");

/// A number for a backend that means the same in every process, or 0 for none.
pub fn backend_number(memory: &Attributes) -> u8 {
    memory.backend().map_or(0, |backend: Backend| backend as u8 + 1)
}

/// Names an allocation for the life of its process. 0 if it has no name.
pub fn key(memory: &Attributes) -> u64 {
    const BACKEND_BITS: u32 = Backend::ALL.len().ilog2() + 1;
    memory.id().map_or(0, |id| id << BACKEND_BITS | u64::from(backend_number(memory)))
}

/// The digest of an allocation's GPU or 0, and its handle or why it has none.
type Known = (u32, Result<Handle, Reason>);

#[derive(Default)]
pub struct Exports {
    known: FxHashMap<u64, Known>,
    /// The key of the allocation that was last asked for and has a handle, and what is known of it.
    latest: Option<(u64, Handle, u32)>,
    lender: Option<Lender>,
}

impl Exports {
    /// The digest of the allocation's GPU, and whether it has a handle. That is then [`Self::handle`].
    #[inline]
    pub fn get(&mut self, node: &Node, memory: &Attributes) -> (u32, Result<(), Reason>) {
        match (key(memory), &self.latest) {
            (0, _) => (0, Err(NO_ID)),
            (key, &Some((latest, _, gpu))) if key == latest => (gpu, Ok(())),
            (key, _) => self.look_up(node, key, memory),
        }
    }

    /// The handle that [`Self::get`] last found.
    #[inline]
    pub fn handle(&self) -> Option<&Handle> {
        self.latest.as_ref().map(|(_, handle, _)| handle)
    }

    #[inline(never)]
    fn look_up(&mut self, node: &Node, key: u64, memory: &Attributes) -> (u32, Result<(), Reason>) {
        let known = self.known.get(&key).copied();
        let (gpu, handle) = known.unwrap_or_else(|| self.export(node, key, memory));
        (gpu, handle.map(|handle| self.latest = Some((key, handle, gpu))))
    }

    #[cold]
    fn export(&mut self, node: &Node, key: u64, memory: &Attributes) -> Known {
        let digest = |uuid: Uuid| FxBuildHasher.hash_one(uuid) as u32 | 1;
        // The export's descriptor is closed here, since it would keep freed memory alive.
        // A peer that needs one asks for it.
        let outcome = match gpu_mem::export(memory) {
            Ok(export) => {
                self.lender.get_or_insert_with(|| Lender::new(node)).note(key);
                (digest(export.handle.uuid()), Ok(export.handle))
            }
            Err(refusal) => {
                let (kind, base) = (memory.kind(), memory.base());
                tracing::debug!("{kind} memory at {base:#x} is not exported: {refusal}");
                (Device::of(memory).map_or(0, |it| digest(it.uuid())), Err(Reason(refusal.reason)))
            }
        };
        if self.known.len() >= REMEMBERED {
            self.known.clear();
        }
        self.known.insert(key, outcome);
        outcome
    }
}
