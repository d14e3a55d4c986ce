//! Lets ranks map each other's shared buffers.

use std::os::fd::AsFd;
use std::sync::Arc;

use rankwire_core::Mappable;
use rustc_hash::FxHashMap;

use crate::Span;
use crate::descriptors::Label;
use crate::node::Node;
use crate::region::Region;
use crate::shared_buffer::{self, Locator};

/// The most shared buffers of peers that stay mapped. A mapping holds no memory of its own.
const KEPT: usize = 512;

pub struct Mappings {
    locator: Locator,
    /// By member: whether it has been sent this process's arena.
    has_arena: Vec<bool>,
    /// By member and arena offset, each with the time of its last use.
    regions: FxHashMap<(usize, u64), (Arc<Region>, u64)>,
    uses: u64,
}

impl Mappings {
    pub fn new(node: &Node) -> Self {
        let (locator, regions) = Default::default();
        Self { locator, has_arena: vec![false; node.members.len()], regions, uses: 0 }
    }

    #[inline]
    pub fn locate(&mut self, span: &Span) -> Option<Mappable> {
        let (address, len) = (span.address(), span.len());
        let it = self.locator.locate(address, len)?;
        Some(Mappable { address, len, base: it.base, size: it.size, key: it.offset as u64 })
    }

    /// Sees to it that a member has the arena, which must exist, and says whether it does.
    #[inline]
    pub fn expose_to(&mut self, node: &Node, peer: usize) -> bool {
        let send = |file: Arc<_>| node.send(peer, Label::Arena, AsFd::as_fd(&file)).is_ok();
        self.has_arena[peer] = self.has_arena[peer]
            || node.shares_process(peer)
            || shared_buffer::arena_file().is_some_and(send);
        self.has_arena[peer]
    }

    /// The address of a member's range in this process, and the region that it needs.
    pub fn attach(
        &mut self,
        node: &mut Node,
        owner: usize,
        memory: &Mappable,
    ) -> Option<(usize, Option<&Arc<Region>>)> {
        if node.shares_process(owner) {
            return Some((memory.address, None));
        }
        let key = (owner, memory.key);
        if !self.regions.contains_key(&key) {
            if self.regions.len() >= KEPT {
                let recent = self.uses - KEPT as u64 / 2;
                self.regions.retain(|_, (_, used)| *used > recent);
            }
            let region = Region::map(node.arena(owner)?, memory.key, memory.size).ok()?;
            self.regions.insert(key, (Arc::new(region), 0));
        }
        self.uses += 1;
        let (region, used) = self.regions.get_mut(&key)?;
        *used = self.uses;
        let start = region.at(memory.address - memory.base, memory.len);
        Some((start.as_ptr().expose_provenance(), Some(region)))
    }
}
