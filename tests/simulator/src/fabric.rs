//! The state that all simulated transports and GPUs share, and what happens in it over time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use fastrand::Rng;
use rankwire_core::{Fault, Fragment};

use crate::Setup;
use crate::memory::{Buffer, Memory, RegionId, Span};
use crate::model::{LOST, kind_of};
use crate::node::Table;
use crate::setup::pick;

/// The polls that a straggler must spend alone.
const STRAGGLING: u32 = 20;

pub enum Event {
    Packet(usize, Vec<u8>),
    Fragment(Fragment<RegionId>, usize),
    Lost(usize),
}

/// One rank's end of one transport.
#[derive(Default)]
pub struct Port {
    /// Packets that wait for a flush, with their destinations.
    pub held: Vec<(usize, Vec<u8>)>,
    /// By sender. No queue is empty.
    pub inbox: BTreeMap<usize, VecDeque<Vec<u8>>>,
    pub posted: BTreeMap<u64, (Fragment<RegionId>, Buffer)>,
    pub crossing: Vec<(Fragment<RegionId>, Buffer)>,
    /// A peer has changed the slot of an offer.
    pub is_woken: bool,
    /// The peers whose deaths it has reported.
    pub lost: Vec<usize>,
    /// The lanes on which a dead peer's fragment might still arrive.
    pub stale_lanes: Vec<u64>,
    /// Puts and gets under way, each with the memory that it goes to and comes from.
    pub accesses: Vec<(Fragment<RegionId>, Span, Span)>,
    pub events: Vec<Event>,
    pub registrations: BTreeMap<u64, (Span, bool)>,
    pub was_busy: bool,
    pub fault: Option<Fault>,
    pub is_dropped: bool,
    lonely_polls: u32,
}

impl Port {
    pub fn has_work(&self) -> bool {
        let is_idle = self.inbox.is_empty()
            && self.crossing.is_empty()
            && !self.is_woken
            && self.accesses.is_empty()
            && self.events.is_empty();
        !is_idle || self.was_busy || self.fault.is_some()
    }
}

pub struct Fabric {
    pub setup: Setup,
    pub rng: Rng,
    pub memory: Memory,
    /// By rank, then by link.
    pub ports: Vec<[Port; 2]>,
    /// Each rank's slots for offers.
    pub tables: Vec<Table>,
    /// Which rank of a pair makes its next GPU copy.
    pub turns: BTreeMap<[usize; 2], usize>,
    /// The windows that the network reaches, by key.
    pub exposed: BTreeMap<u64, Span>,
    pub last_name: u64,
    /// The sender and first byte of each packet delivered since the model last looked.
    pub arrivals: Vec<(usize, u8)>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Fabric>>);

impl Shared {
    pub fn new(setup: Setup, rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(Fabric {
            ports: (0..setup.ranks).map(|_| Default::default()).collect(),
            tables: (0..setup.ranks).map(|_| Table::default()).collect(),
            setup,
            rng,
            memory: Memory::default(),
            turns: BTreeMap::new(),
            exposed: BTreeMap::new(),
            last_name: 0,
            arrivals: Vec::new(),
        })))
    }

    /// Transports are dropped while a failed check unwinds, so poison is ignored.
    pub fn get(&self) -> MutexGuard<'_, Fabric> {
        match self.0.try_lock() {
            Ok(fabric) => fabric,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => panic!("the fabric is in use further up"),
        }
    }
}

impl Fabric {
    pub fn happens(&mut self, chance: fn(&Setup) -> f32) -> bool {
        self.rng.f32() < chance(&self.setup)
    }

    pub fn new_name(&mut self) -> u64 {
        self.last_name += 1;
        self.last_name
    }

    /// Shuffles `waiting` and splits off those whose time has come.
    pub fn due<T>(&mut self, waiting: &mut Vec<T>) -> Vec<T> {
        self.rng.shuffle(waiting);
        waiting.extract_if(.., |_| !self.happens(|it| it.delay)).collect()
    }

    pub fn flush(&mut self, rank: usize, link: usize) {
        for (peer, mut packet) in std::mem::take(&mut self.ports[rank][link].held) {
            let repeat = self.happens(|it| it.damage).then(|| self.damage(&mut packet)).flatten();
            let queue = self.ports[peer][link].inbox.entry(rank).or_default();
            queue.push_back(packet);
            queue.extend(repeat);
        }
    }

    /// Changes a packet, mostly in its head, or returns a second one to send after it.
    fn damage(&mut self, packet: &mut Vec<u8>) -> Option<Vec<u8>> {
        let rng = &mut self.rng;
        let at = rng.usize(..packet.len().min(48));
        match rng.u8(..7) {
            0 => packet[at] ^= 1 << rng.u8(..8),
            1 => packet[at % 2] = rng.u8(..16),
            2 => packet.truncate(rng.usize(..packet.len())),
            3 => packet.resize(packet.len() + pick(rng, &[1, 8, 5000]), 7),
            4 => return Some(packet.clone()),
            _ => {
                let (few, some) = (rng.u64(..8), rng.u64(..50_000));
                let value = pick(rng, &[0, few, few, some, 1 << 31, 1 << 62, u64::MAX]);
                let width = pick(rng, &[4, 8]);
                let field = packet.iter_mut().skip(at / width * width).take(width);
                field.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
            }
        }
        None
    }

    /// Lets some time pass at one port. Returns the events that it reports.
    pub fn advance(&mut self, rank: usize, link: usize) -> Result<Vec<Event>, Fault> {
        self.flush(rank, link);
        (self.ports[rank][link].was_busy, self.ports[rank][link].is_woken) = (false, false);
        self.cross_fragments(rank, link)?;
        let mut accesses = std::mem::take(&mut self.ports[rank][link].accesses);
        for (fragment, to, from) in self.due(&mut accesses) {
            self.memory.copy(to, from);
            self.ports[rank][link].events.push(Event::Fragment(fragment, 0));
        }
        self.ports[rank][link].accesses = accesses;

        let mut waiting = std::mem::take(&mut self.ports[rank][link].events);
        let mut events = self.due(&mut waiting);
        let mut inbox = std::mem::take(&mut self.ports[rank][link].inbox);
        for (&peer, queue) in &mut inbox {
            let mut earliest = 0;
            while !self.happens(|it| it.delay)
                && let Some(packet) = queue.pop_front()
            {
                let place = self.rng.usize(earliest..=events.len());
                events.insert(place, Event::Packet(peer, packet));
                earliest = place + 1;
            }
        }
        inbox.retain(|_, queue| !queue.is_empty());
        (self.ports[rank][link].events, self.ports[rank][link].inbox) = (waiting, inbox);
        for event in &events {
            match event {
                Event::Packet(peer, packet) => {
                    self.arrivals.extend(kind_of(packet).map(|kind| (*peer, kind)))
                }
                Event::Fragment(fragment, _) => self.check_fragment(rank, link, fragment, false),
                Event::Lost(peer) => self.arrivals.push((*peer, LOST)),
            }
        }
        Ok(events)
    }

    /// Has a rank hear of a peer's death soon. Packets that have not come by then never do.
    pub fn report_death(&mut self, rank: usize, victim: usize) {
        let port = &mut self.ports[rank][self.setup.link(rank, victim)];
        port.inbox.remove(&victim);
        port.events.push(Event::Lost(victim));
    }

    /// A fragment lies in memory that is lent and registered.
    pub fn check_fragment(
        &mut self,
        rank: usize,
        link: usize,
        fragment: &Fragment<RegionId>,
        writes: bool,
    ) {
        let (registered, writable) = self.ports[rank][link].registrations[&fragment.registration.0];
        let (start, end) = (fragment.span.address(), fragment.span.address() + fragment.span.len());
        assert!(registered.address() <= start && end <= registered.address() + registered.len());
        assert!(registered.attributes() == fragment.span.attributes() && (writable || !writes));
        self.memory.lent(fragment.span).history.was_in_fragments = true;
    }

    fn cross_fragments(&mut self, rank: usize, link: usize) -> Result<(), Fault> {
        let port = &mut self.ports[rank][link];
        port.lonely_polls = if port.crossing.len() == 1 { port.lonely_polls + 1 } else { 0 };
        let holds_back = self.setup.has_stragglers && port.lonely_polls < STRAGGLING;
        let mut crossing = std::mem::take(&mut port.crossing);
        for (sent, from) in self.due(&mut crossing) {
            if holds_back && sent.lane as u16 == 0 {
                crossing.push((sent, from));
                continue;
            }
            let far = &mut self.ports[sent.peer][link];
            let fits =
                |(it, to): &(Fragment<RegionId>, Buffer)| it.peer == rank && from.len() <= to.len();
            match far.posted.remove(&sent.lane).filter(fits) {
                Some((posted, to)) => {
                    self.memory.copy_fragment(&to, &from);
                    far.events.push(Event::Fragment(posted, from.len()));
                    self.ports[rank][link].events.push(Event::Fragment(sent, 0));
                }
                None if far.is_dropped && self.setup.survives => {
                    self.ports[rank][link].events.push(Event::Fragment(sent, 0))
                }
                None if far.is_dropped => return Err(Fault::PeerLost(sent.peer)),
                None => {
                    assert!(self.setup.damage > 0.0, "nothing is posted for {sent:?}");
                    return Err(Fault::Transport("nothing is posted on that lane".to_owned()));
                }
            }
        }
        self.ports[rank][link].crossing = crossing;
        Ok(())
    }
}
