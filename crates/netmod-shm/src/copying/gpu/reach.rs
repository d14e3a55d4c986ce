//! Makes a peer's buffer reachable by this rank's GPU.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use gpu_attr::Attributes;
use gpu_mem::{Copies, Handle};
use rankwire_core::single_copy::{Side, Slot};

use super::exports;
use super::mappings::{Key, Mapped, Mappings};
use crate::copying::Transfer;
use crate::descriptors::Label;
use crate::node::Node;
use crate::region::Region;
use crate::{Config, Span};

/// How long a copy waits for the unmapping thread, which may be held up by the user's kernels.
pub const UNMAPPING_WAIT: Duration = Duration::from_millis(100);

/// How a peer's buffer will be reached, once its bytes are claimed.
pub enum Way {
    InProcess,
    Cached(Arc<Mapped>),
    ToMap(Option<OwnedFd>),
    Refused,
}

pub struct Reach {
    pub mappings: Mappings,
    pub opened: u64,
    /// The members and allocations whose descriptor some transfer has asked for.
    asked: Vec<(usize, u64)>,
    /// The allocation that a rank of this process last offered.
    neighbour: Attributes,
}

impl Reach {
    pub fn new(config: &Config) -> Self {
        Self {
            mappings: Mappings::new(config),
            opened: 0,
            asked: Vec::new(),
            neighbour: Attributes::HOST,
        }
    }

    /// Does all that may need a wait, so that a claim is never held across one. `None` if it must wait.
    pub fn prepare(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        transfer: &mut Transfer,
        may_wait: bool,
    ) -> Option<Way> {
        let (peer, theirs) = (transfer.peer, transfer.theirs);
        if node.shares_process(peer) {
            return Some(Way::InProcess);
        }
        let key = Key::new(peer, &theirs, transfer.span.attributes());
        if let Some(mapped) = self.mappings.find(&key) {
            return Some(Way::Cached(mapped));
        }
        if self.mappings.is_refused(&key) {
            return Some(Way::Refused);
        }
        if !self.mappings.make_way(&key, &theirs) && may_wait {
            return None;
        }
        if theirs.is(Side::SHARED) || !Handle(slot.handle(transfer.end.other())).needs_fd() {
            return Some(Way::ToMap(None));
        }
        if transfer.asked_for == Some(theirs.key) {
            if slot.work().wants_descriptor(transfer.end) {
                return None;
            }
            return Some(Way::ToMap(self.end_request(node, transfer)));
        }
        if !self.asked.contains(&(peer, theirs.key)) {
            self.end_request(node, transfer);
            self.asked.push((peer, theirs.key));
            transfer.asked_for = Some(theirs.key);
            slot.ask_for_descriptor(transfer.end);
            node.wake(peer);
        }
        None
    }

    /// The descriptor that the transfer asked for, if it did and one came.
    #[inline]
    pub fn end_request(&mut self, node: &mut Node, transfer: &mut Transfer) -> Option<OwnedFd> {
        let key = transfer.asked_for.take()?;
        self.asked.retain(|&request| request != (transfer.peer, key));
        node.take_descriptor(transfer.peer, Label::Allocation(key))
    }

    /// The peer's span in this process, and what keeps it mapped. The caller holds a claim, so the
    /// peer keeps its buffer. `pinning` is given for a shared host buffer.
    pub fn open(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        transfer: &Transfer,
        way: Way,
        pinning: Option<(&mut Copies, &Arc<std::sync::Mutex<Copies>>)>,
    ) -> Option<(Span, Option<Arc<Mapped>>)> {
        let theirs = &transfer.theirs;
        let mapped = match way {
            Way::InProcess => return Some((self.span_in_process(theirs)?, None)),
            Way::Refused => return None,
            Way::Cached(mapped) => mapped,
            Way::ToMap(descriptor) => {
                let key = Key::new(transfer.peer, theirs, transfer.span.attributes());
                let started = self.mappings.start(node).map_err(|error| error.to_string());
                let mapped = started.and_then(|()| match pinning {
                    Some((copies, owner)) => map_host(node, transfer, copies, owner),
                    None => {
                        let handle = Handle(slot.handle(transfer.end.other()));
                        Mapped::open(transfer.span.attributes(), &handle, descriptor)
                            .inspect_err(|why| node.tell_of_refused_ipc(why))
                    }
                });
                let mapped = mapped.map_err(|why| self.mappings.refuse(key, theirs, &why)).ok()?;
                self.opened += 1;
                let is_staging = slot.work().is_bouncing() || transfer.is_fragment();
                self.mappings.insert(key, theirs, mapped, is_staging)
            }
        };
        let (start, attributes) = mapped.start();
        let address = start + (theirs.address - theirs.base);
        let extent = theirs.shape.extent(theirs.len);
        // SAFETY: the peer lent this part of what `mapped` maps, and the caller keeps that.
        let span = unsafe { Span::new(address, extent, theirs.is(Side::DEVICE), attributes) };
        Some((span, Some(mapped)))
    }

    fn span_in_process(&mut self, theirs: &Side) -> Option<Span> {
        let extent = theirs.shape.extent(theirs.len);
        if theirs.backend == 0 {
            self.neighbour = Attributes::HOST;
        } else if theirs.key == 0 || theirs.key != exports::key(&self.neighbour) {
            let start = std::ptr::with_exposed_provenance(theirs.address);
            self.neighbour = gpu_attr::query(start, extent).ok()?;
        }
        let is_device = theirs.is(Side::DEVICE);
        // SAFETY: a rank of this process lent exactly this span.
        let span = unsafe { Span::new(theirs.address, extent, is_device, self.neighbour) };
        (self.neighbour.is_device() == is_device).then_some(span)
    }
}

fn map_host(
    node: &mut Node,
    transfer: &Transfer,
    copies: &mut Copies,
    owner: &Arc<std::sync::Mutex<Copies>>,
) -> Result<Mapped, String> {
    let arena = node.arena(transfer.peer).ok_or("its file descriptor did not arrive")?;
    let (offset, size) = (transfer.theirs.key, transfer.theirs.size);
    let region = Region::map(arena, offset, size).map_err(|error| error.to_string())?;
    // SAFETY: `Mapped` unpins the region before it unmaps it.
    unsafe { copies.pin(region.address(), size) }.map_err(|fault| fault.to_string())?;
    Ok(Mapped::Host(region, Arc::clone(owner)))
}

/// Leaves the descriptor of `memory` with a peer, if it has one.
pub fn send_descriptor(node: &Node, peer: usize, memory: &Attributes) {
    if let Some(descriptor) = gpu_mem::export(memory).ok().and_then(|export| export.fd) {
        let _ = node.send(peer, Label::Allocation(exports::key(memory)), descriptor.as_fd());
    }
}
