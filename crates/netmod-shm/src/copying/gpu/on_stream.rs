//! The node's part in the offers between stream calls: their slots, exports and mappings.
//!
//! Once a stream waits for this rank, a driver call may be stuck behind a kernel that is being
//! loaded. So the sender exports during its call, and the receiver has another thread map.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gpu_attr::Attributes;
use gpu_mem::Handle;
use rankwire_core::single_copy::{Side, StreamOffer};
use rustc_hash::FxHashMap;

use super::Gpu;
use super::mappings::{Key, Mapped, Wanted};
use crate::Span;
use crate::copying::{STREAM_SLOTS, Table};
use crate::descriptors::Label;
use crate::node::Node;
use crate::region::View;

/// An offer in a member's table, named by its note.
#[derive(Clone)]
struct Place {
    table: View<Table>,
    note: u64,
}

impl Place {
    fn new(node: &Node, owner: usize, note: u64) -> Self {
        Self { table: node.segment.view(node.layout.offers(owner).start), note }
    }

    fn offer(&self) -> StreamOffer<'_> {
        let (index, generation) =
            (self.note as usize % STREAM_SLOTS, self.note / STREAM_SLOTS as u64);
        StreamOffer { slot: &self.table.on_streams[index], generation }
    }
}

/// The slots that a rank has used.
#[derive(Default)]
pub struct StreamSlots {
    /// By slot: a value that its offer's owner shares.
    users: Vec<Arc<()>>,
    made: u64,
    /// By member: the latest offer to it, and whether a promise was expected.
    latest: FxHashMap<usize, (Place, bool)>,
}

/// A buffer that a stream call offers. Dropping it frees its slot.
pub struct Offered {
    place: Place,
    _user: Arc<()>,
    key: u64,
    descriptor: Option<OwnedFd>,
    /// Whether the peer's receive is likely to be a stream call, going by its last.
    pub expects_interest: bool,
    /// Whether the peer's promise is likely, and would spare the GPU a change of process.
    pub expects_promise: bool,
}

impl Offered {
    /// Names it to the receiver. Never 0.
    pub fn note(&self) -> u64 {
        self.place.note
    }

    /// Its shared state.
    pub fn offer(&self) -> StreamOffer<'_> {
        self.place.offer()
    }

    /// Sends the descriptor if the receiver has asked for it.
    pub(crate) fn serve(&self, node: &Node, peer: usize) {
        if self.offer().standing().wants_descriptor() {
            let send = |fd: &OwnedFd| _ = node.send(peer, Label::Allocation(self.key), fd.as_fd());
            self.descriptor.iter().for_each(send);
            self.offer().mark_descriptor_sent();
        }
    }
}

/// A peer's offer that a stream call has matched.
pub struct Pull {
    place: Place,
    /// The receive's memory, and its stream's context.
    own: (Attributes, usize),
    has_asked: bool,
    /// Keeps the peer's buffer mapped.
    mapped: Option<Arc<Mapped>>,
}

/// Whether a stream can reach an offered buffer.
#[derive(Clone, Copy)]
pub enum Reachable {
    /// Not yet.
    Later,
    /// Not at all.
    Never,
    /// At this address, and with whether it lies in another process on the same GPU.
    At(usize, bool),
}

impl Pull {
    /// The offer's shared state.
    pub fn offer(&self) -> StreamOffer<'_> {
        self.place.offer()
    }
}

impl Gpu {
    /// Offers device memory that a stream of `context` reaches, unless the peer could not map it.
    pub fn offer_on_stream(
        &mut self,
        node: &Node,
        peer: usize,
        (span, context): (&Span, usize),
    ) -> Option<Offered> {
        let (address, len, traits) = (span.address(), span.len(), Side::DEVICE);
        let mut side = Side { address, len, traits, ..Side::default() };
        let is_exported = self.describe(node, peer, span, &mut side).is_ok();
        (is_exported || node.shares_process(peer) && self.config.ipc).then_some(())?;
        let handle = self.exports.handle().copied().filter(|_| is_exported);
        let descriptor = match handle {
            Some(handle) if handle.needs_fd() => gpu_mem::export(span.attributes()).ok()?.fd,
            _ => None,
        };
        let slots = &mut self.stream_slots;
        slots.users.resize_with(STREAM_SLOTS, Arc::default);
        let first = slots.made.max(STREAM_SLOTS as u64 - 1) + 1;
        let user = |note: u64| &slots.users[note as usize % STREAM_SLOTS];
        let note = (first..).take(STREAM_SLOTS).find(|&it| Arc::strong_count(user(it)) == 1)?;
        let (place, _user) = (Place::new(node, node.me, note), Arc::clone(user(note)));
        slots.made = note;
        let last = slots.latest.get(&peer).map(|(last, was)| (last.offer().standing(), *was));
        let expects_interest = last.is_none_or(|(it, _)| it.has_interest() || !it.is_closed());
        let expects_promise = last.is_some_and(|(it, was)| {
            it.shares_gpu() || was && !(it.is_claimed() || it.is_closed())
        });
        slots.latest.insert(peer, (place.clone(), expects_promise));
        place.offer().open(&side, handle.as_ref().map(|it| &it.0), context);
        Some(Offered { place, _user, key: side.key, descriptor, expects_interest, expects_promise })
    }

    /// Takes up the offer that a peer's note names, for a receive into `own` on a stream of `context`.
    pub fn pull(node: &Node, peer: usize, note: u64, own: (Attributes, usize)) -> Pull {
        let pull =
            Pull { place: Place::new(node, peer, note), own, has_asked: false, mapped: None };
        pull.offer().show_interest();
        pull
    }

    /// Calls no driver.
    pub fn reach_for_stream(&mut self, node: &mut Node, peer: usize, pull: &mut Pull) -> Reachable {
        let offer = pull.place.offer();
        let Some((theirs, handle, context)) = offer.buffer().filter(|_| self.config.ipc) else {
            return Reachable::Never;
        };
        if node.shares_process(peer) {
            let is_reached = context == pull.own.1;
            return if is_reached {
                Reachable::At(theirs.address, false)
            } else {
                Reachable::Never
            };
        }
        let (key, handle) = (Key::new(peer, &theirs, &pull.own.0), Handle(handle));
        let mappings = &mut self.reach.mappings;
        match mappings.find_for_stream(&key) {
            Wanted::Mapped(mapped, gpu) => {
                let start = pull.mapped.insert(mapped).start().0;
                return Reachable::At(start + (theirs.address - theirs.base), gpu == handle.uuid());
            }
            Wanted::Refused => return Reachable::Never,
            Wanted::Pending => return Reachable::Later,
            Wanted::Unknown => {}
        }
        if handle.needs_fd() && !std::mem::replace(&mut pull.has_asked, true) {
            offer.ask_for_descriptor();
            node.wake(peer);
        }
        if offer.standing().wants_descriptor() {
            return Reachable::Later;
        }
        let label = Label::Allocation(theirs.key);
        let descriptor = handle.needs_fd().then(|| node.take_descriptor(peer, label)).flatten();
        match mappings.map_later(node, (key, theirs), (handle, descriptor), pull.own.0) {
            Ok(()) => Reachable::Later,
            Err(_) => Reachable::Never,
        }
    }
}
