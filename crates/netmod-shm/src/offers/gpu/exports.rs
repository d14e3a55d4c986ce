//! Remembers the IPC handles of this rank's allocations, and which have none.

use std::hash::BuildHasher;

use gpu_attr::{Attributes, Backend};
use gpu_mem::Handle;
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
    memory.id().map_or(0, |id| id << 2 | u64::from(backend_number(memory)))
}

#[derive(Default)]
pub struct Exports {
    /// The handle and a digest of its GPU's UUID.
    known: FxHashMap<u64, Result<(Handle, u32), Reason>>,
    lender: Option<Lender>,
}

impl Exports {
    #[inline]
    pub fn get(&mut self, node: &Node, memory: &Attributes) -> Result<(Handle, u32), Reason> {
        match key(memory) {
            0 => Err(NO_ID),
            key => self.known.get(&key).copied().unwrap_or_else(|| self.export(node, key, memory)),
        }
    }

    #[cold]
    fn export(
        &mut self,
        node: &Node,
        key: u64,
        memory: &Attributes,
    ) -> Result<(Handle, u32), Reason> {
        // The export's descriptor is closed here, since it would keep freed memory alive.
        // A peer that needs one asks for it.
        let outcome = match gpu_mem::export(memory) {
            Ok(export) => {
                self.lender.get_or_insert_with(|| Lender::new(node)).note(key);
                Ok((export.handle, FxBuildHasher.hash_one(export.handle.uuid()) as u32))
            }
            Err(refusal) => {
                let (kind, base) = (memory.kind(), memory.base());
                tracing::debug!("{kind} memory at {base:#x} is not exported: {refusal}");
                Err(Reason(refusal.reason))
            }
        };
        if self.known.len() >= REMEMBERED {
            self.known.clear();
        }
        self.known.insert(key, outcome);
        outcome
    }
}
