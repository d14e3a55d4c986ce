//! A rank's inbox and its ways into the others': which ring a record takes, and who waits for room.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::layout::RECORDS_BEFORE_LANE;
use crate::node::Node;
use crate::ring::{Consumer, Kind, Producer, Reserved};
use crate::sync::fence;

#[derive(Default)]
struct Outbox {
    lane: Option<Producer>,
    common: Option<Producer>,
    records_in_common: u32,
    was_full: bool,
    /// The inbox's count at the last push.
    arrivals: u32,
}

pub struct Mail {
    outboxes: Vec<Outbox>,
    /// The members whose inbox was full.
    full: Vec<usize>,
    /// The common ring, if there is one, and then the lanes in the order in which they are taken.
    rings: Vec<Consumer>,
    /// Counts the polls that found something.
    arrivals: u32,
    /// While the common ring is held up after a death: how far it was reserved, and the members
    /// that may still be writing a record before that point.
    hold_up: Option<(Reserved, Vec<usize>)>,
}

impl Mail {
    pub fn new(node: &Node) -> Self {
        let layout = node.layout;
        let ring =
            |index| Consumer::new(&node.segment, layout.ring(node.me, index), layout.capacity);
        let common = layout.has_common_ring.then_some(layout.lanes);
        Self {
            outboxes: node.members.iter().map(|_| Outbox::default()).collect(),
            full: Vec::new(),
            arrivals: 0,
            hold_up: None,
            rings: common.into_iter().chain(0..layout.lanes).map(ring).collect(),
        }
    }

    /// Appends a packet if a lane takes it at once in a single slot, as it does most.
    #[inline]
    pub fn send_tiny(&mut self, node: &Node, to: usize, head: &[u8], payload: &[u8]) -> bool {
        let lane = self.outboxes[to].lane.as_mut();
        let is_taken = lane.is_some_and(|lane| lane.push_tiny(head, payload));
        if is_taken {
            node.wake(to);
        }
        is_taken
    }

    /// Has `push` append a record to a member's inbox. Returns false if that is full.
    #[inline]
    pub fn send(
        &mut self,
        node: &Node,
        to: usize,
        push: impl FnOnce(&mut Producer) -> bool,
    ) -> bool {
        let outbox = &mut self.outboxes[to];
        let has_news = std::mem::replace(&mut outbox.arrivals, self.arrivals) != self.arrivals;
        let (producer, writing_to) = match &mut outbox.lane {
            Some(lane) => (lane, None),
            None if node.is_joined => {
                let writing_to = &node.members[node.me].header.writing_to.0;
                writing_to.store(to as u32 + 1, Release);
                (outbox.choose_ring(node, to), Some(writing_to))
            }
            None => return false,
        };
        if has_news {
            producer.note_arrival();
        }
        let is_taken = push(producer);
        if let Some(writing_to) = writing_to {
            writing_to.store(0, Release);
        }
        if is_taken {
            node.wake(to);
            return true;
        }
        if !std::mem::replace(&mut outbox.was_full, true) {
            self.full.push(to);
        }
        // Nobody will make room in the inbox of a member that has left, or miss the record.
        node.has_left(to)
    }

    /// Spares the next `len` bytes for a member the wait for its cache to let go of their lines.
    pub fn ready_for_cell(&self, to: usize, len: usize) {
        if let Some(lane) = &self.outboxes[to].lane {
            lane.ready_next(len);
        }
    }

    /// Hands a bounded number of records to `take`. Returns whether any came.
    #[inline]
    pub fn receive(
        &mut self,
        node: &Node,
        mut take: impl FnMut(Kind, usize, &[u8]) -> bool,
    ) -> bool {
        let calm = node.calm(node.me);
        let in_use =
            usize::from(node.layout.has_common_ring) + calm.lanes_taken.load(Relaxed) as usize;
        let mut came = false;
        for ring in self.rings.iter_mut().take(in_use) {
            came |= ring.drain(&mut take);
        }
        self.arrivals = self.arrivals.wrapping_add(came.into());
        if came && calm.room_wanted.load(Relaxed) != 0 {
            announce_room(node);
        }
        came
    }

    /// How far the common ring is reserved, if it waits for a sender to write its next record.
    pub fn held_up(&self, node: &Node) -> Option<Reserved> {
        node.layout.has_common_ring.then(|| self.rings[0].held_up())?
    }

    /// Steps over a record of the common ring whose sender has died while writing it. A slow sender
    /// looks the same in the ring, so this first waits until each living member has been seen not
    /// to be writing there, which may take several calls.
    #[cold]
    pub fn pass_abandoned(&mut self, node: &Node) {
        let Some(reserved) = self.held_up(node) else {
            self.hold_up = None;
            return;
        };
        let (reserved, writers) =
            self.hold_up.get_or_insert_with(|| (reserved, (0..node.members.len()).collect()));
        writers.retain(|&member| {
            let writing_to = node.members[member].header.writing_to.0.load(Acquire);
            writing_to == node.me as u32 + 1 && !node.has_left(member)
        });
        if writers.is_empty() {
            if self.rings[0].pass_abandoned(*reserved) {
                announce_room(node);
            }
            self.hold_up = None;
        }
    }

    /// Asks to be woken by senders and by the full inboxes. Returns false if there is work already.
    pub fn may_sleep(&mut self, node: &mut Node) -> bool {
        node.calm(node.me).fall_asleep();
        node.look();
        let before = self.full.len();
        self.full.retain(|&member| {
            let header = &node.members[member].header;
            header.waiting_for_room[node.me / 64].fetch_or(1 << (node.me % 64), SeqCst);
            header.calm.0.room_wanted.store(1, SeqCst);
            fence(SeqCst);
            let outbox = &mut self.outboxes[member];
            let ring = outbox.lane.as_ref().or(outbox.common.as_ref());
            outbox.was_full = !node.has_left(member)
                && ring.is_some_and(|ring| ring.consumed() == ring.consumed_when_full());
            outbox.was_full
        });
        // `receive` looks for waiters without a fence, and may have missed one.
        if node.calm(node.me).room_wanted.load(SeqCst) != 0 {
            announce_room(node);
        }
        self.full.len() == before
            && self.rings.iter().all(Consumer::is_empty)
            // Whoever rang the bell that `look` has just silenced also cleared the flag.
            && node.calm(node.me).is_asleep()
    }
}

impl Outbox {
    /// Moves to a lane when one is earned and free and nothing sent earlier can be overtaken.
    #[inline(never)]
    fn choose_ring(&mut self, node: &Node, to: usize) -> &mut Producer {
        let layout = node.layout;
        let open = |index, is_alone| {
            let offset = layout.ring(to, index);
            Producer::new(&node.segment, offset, layout.capacity, node.me as u16, is_alone)
        };
        self.records_in_common = self.records_in_common.saturating_add(1);
        let taken = &node.calm(to).lanes_taken;
        let next = |taken: u32| ((taken as usize) < layout.lanes).then_some(taken + 1);
        let is_earned = !layout.has_common_ring || self.records_in_common > RECORDS_BEFORE_LANE;
        if is_earned
            && next(taken.load(Relaxed)).is_some()
            && self.common.as_ref().is_none_or(Producer::is_drained)
            && let Ok(index) = taken.fetch_update(SeqCst, Relaxed, next)
        {
            node.segment.prefault(layout.ring(to, index as usize), layout.ring_len());
            return self.lane.insert(open(index as usize, true));
        }
        if self.records_in_common == RECORDS_BEFORE_LANE + 1 && layout.has_common_ring {
            node.segment.prefault(layout.ring(to, layout.lanes), layout.ring_len());
        }
        assert!(layout.has_common_ring, "every member has a lane");
        self.common.get_or_insert_with(|| open(layout.lanes, false))
    }
}

/// Wakes the members that wait for room in this one's inbox.
#[cold]
pub fn announce_room(node: &Node) {
    let header = &node.members[node.me].header;
    header.calm.0.room_wanted.store(0, SeqCst);
    for (index, word) in
        header.waiting_for_room[..node.members.len().div_ceil(64)].iter().enumerate()
    {
        let mut waiting = word.swap(0, SeqCst);
        while waiting != 0 {
            node.wake(index * 64 + waiting.trailing_zeros() as usize);
            waiting &= waiting - 1;
        }
    }
}
