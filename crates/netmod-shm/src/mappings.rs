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
/// A copy fills the page tables for this much at a time, which costs an eighth of its page faults.
const BLOCK: usize = 1 << 20;

struct Mapping {
    region: Arc<Region>,
    last_use: u64,
    /// By block: whether its pages are in this process's page tables.
    is_populated: Vec<bool>,
}

pub struct Mappings {
    locator: Locator,
    /// By member: whether it has been sent this process's arena.
    has_arena: Vec<bool>,
    /// By member and arena offset.
    regions: FxHashMap<(usize, u64), Mapping>,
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
        let mapping = self.map(node, owner, memory)?;
        Some((mapping.address_of(memory), Some(&mapping.region)))
    }

    /// The same address, for a range that is about to be copied.
    pub fn attach_for_copy(
        &mut self,
        node: &mut Node,
        owner: usize,
        memory: &Mappable,
    ) -> Option<usize> {
        if node.shares_process(owner) {
            return Some(memory.address);
        }
        let (mapping, start) = (self.map(node, owner, memory)?, memory.address - memory.base);
        let address = mapping.address_of(memory);
        for block in start / BLOCK..(start + memory.len).div_ceil(BLOCK) {
            if !std::mem::replace(&mut mapping.is_populated[block], true) {
                let offset = block * BLOCK;
                mapping.region.prefault_existing(offset, BLOCK.min(memory.size - offset));
            }
        }
        Some(address)
    }

    fn map(&mut self, node: &mut Node, owner: usize, memory: &Mappable) -> Option<&mut Mapping> {
        let key = (owner, memory.key);
        if !self.regions.contains_key(&key) {
            if self.regions.len() >= KEPT {
                let recent = self.uses - KEPT as u64 / 2;
                self.regions.retain(|_, it| it.last_use > recent);
            }
            let region = Arc::new(Region::map(node.arena(owner)?, memory.key, memory.size).ok()?);
            let is_populated = vec![false; memory.size.div_ceil(BLOCK)];
            self.regions.insert(key, Mapping { region, last_use: 0, is_populated });
        }
        self.uses += 1;
        let mapping = self.regions.get_mut(&key)?;
        mapping.last_use = self.uses;
        Some(mapping)
    }
}

impl Mapping {
    fn address_of(&self, memory: &Mappable) -> usize {
        self.region.at(memory.address - memory.base, memory.len).as_ptr().expose_provenance()
    }
}
