//! Random one-sided operations among all ranks of a job, checked against a plain model.
//!
//! Each window has a part for each origin, whose bytes that origin knows, and then counters that all
//! add to.

use std::collections::VecDeque;

use fastrand::Rng;
use rankwire_core::rma::{
    Exposed, Failure, Lock, Operation, Origin, Peer, Place, Rule, Target, Ticket, Update, Wait,
};
use rankwire_core::{Layout, Remote};

use crate::Job;
use crate::fabric::Shared;
use crate::memory::{Buffer, RegionId, Span};
use crate::setup::pick;

const COMMUNICATOR: u32 = 6;
const PART: usize = 20_000;
const ADD: Update = Update { rule: Rule::Combine(0), element: 1 };
const PATIENCE: usize = 1_000_000;

struct Window {
    fabric: Shared,
    memory: Span,
    /// The shared locks that are held, or -1.
    locks: i32,
    signals: usize,
    room: Option<Span>,
}

fn allocate(fabric: &Shared, bytes: &[u8], is_device: bool) -> Span {
    let memory = &mut fabric.get().memory;
    let span = memory.allocate(bytes.len(), is_device, false);
    memory.region(span).is_lent = true;
    memory.backing(span).expect("it is not hollow").write(bytes);
    span
}

fn read(fabric: &Shared, span: Span) -> Vec<u8> {
    fabric.get().memory.backing(span).expect("it is not hollow").bytes().to_vec()
}

fn add(to: &mut [u8], operand: &[u8]) {
    to.iter_mut().zip(operand).for_each(|(to, operand)| *to = to.wrapping_add(*operand));
}

impl Exposed<RegionId> for Window {
    fn locate(&self, place: &Place) -> Option<Buffer> {
        assert_ne!(self.locks, 0, "an operation has overtaken its lock, or its unlock has");
        place.within(self.memory, 0)
    }

    fn try_lock(&mut self, lock: Lock) -> bool {
        match lock {
            Lock::Shared if self.locks >= 0 => self.locks += 1,
            Lock::Exclusive if self.locks == 0 => self.locks = -1,
            _ => return false,
        }
        true
    }

    fn unlock(&mut self, lock: Lock) {
        self.locks += if lock == Lock::Shared { -1 } else { 1 };
    }

    fn signal(&mut self) {
        self.signals += 1;
    }

    fn update(
        &mut self,
        place: &Place,
        memory: &Buffer,
        update: Update,
        operand: &[u8],
        old: Option<&mut [u8]>,
    ) -> bool {
        let mut bytes = vec![0; place.len];
        memory.pack(0, &mut bytes);
        old.into_iter().for_each(|old| old.copy_from_slice(&bytes));
        match update.rule {
            Rule::Replace => bytes.copy_from_slice(operand),
            _ => add(&mut bytes, operand),
        }
        memory.unpack(0, &bytes);
        true
    }

    fn room_on_gpu(&mut self, memory: &Span, update: Update) -> Option<Span> {
        assert!(self.room.is_none(), "two accumulates have the device at once");
        let has_kernel = update == ADD && self.fabric.get().rng.bool();
        self.room = has_kernel.then(|| allocate(&self.fabric, &vec![0; memory.len()], true));
        self.room
    }

    fn run_kernel(&mut self, memory: Option<Span>, _update: Update) -> Option<bool> {
        (!self.fabric.get().happens(|it| it.delay)).then_some(())?;
        let (memory, room) = memory.zip(self.room.take()).expect("nothing has failed");
        let mut bytes = read(&self.fabric, memory);
        add(&mut bytes, &read(&self.fabric, room));
        self.fabric.get().memory.backing(memory)?.write(&bytes);
        Some(true)
    }
}

#[derive(Clone, Copy)]
enum Step {
    Lock(usize, Lock),
    Put,
    Get,
    /// Replaces some bytes, and fetches them again with no flush between.
    ReplaceAndFetch,
    Count,
    Outside,
    Signal,
    FlushLocal,
    Flush,
    Unlock,
}

struct Rank {
    origin: Origin,
    target: Target<RegionId>,
    window: Window,
    remote: Option<Remote>,
    is_due: bool,
    script: VecDeque<Step>,
    epoch: (usize, Lock),
    awaited: Option<Ticket>,
    /// The buffers that must hold these bytes at the next flush, and whether that must fail.
    promised: Vec<(Span, Vec<u8>)>,
    must_fail: bool,
}

fn script(rng: &mut Rng, ranks: usize, epochs: usize) -> VecDeque<Step> {
    use Step::*;
    let mut steps = VecDeque::new();
    for _ in 0..epochs {
        steps.push_back(Lock(
            rng.usize(..ranks),
            pick(rng, &[self::Lock::Shared, self::Lock::Exclusive]),
        ));
        for _ in 0..rng.usize(..4) {
            let some: [&[Step]; 6] = [
                &[Put, Flush],
                &[Put, FlushLocal, Signal, Flush],
                &[Get, Count, Flush],
                &[ReplaceAndFetch, Flush],
                &[Count, Count],
                &[Outside, Flush],
            ];
            steps.extend(pick(rng, &some));
        }
        steps.extend([pick(rng, &[Put, Get, Count]), FlushLocal, Unlock]);
    }
    steps
}

/// The model of one window, and the signals that it is owed.
type Model = (Vec<u8>, usize);

impl Job {
    /// Has every rank go through `epochs` random epochs on a window. Panics if a check fails.
    pub fn use_window(&mut self, epochs: usize) {
        let size = self.ranks.len();
        let mut models = vec![(vec![0; (size + 1) * PART], 0); size];
        let mut ranks: Vec<_> =
            (0..size).map(|rank| self.open_window(rank, &models[rank].0, epochs)).collect();
        for _ in 0..PATIENCE {
            let rank = self.rng.usize(..size);
            self.serve(rank, &mut ranks[rank]);
            if self.may_go_on(rank, &mut ranks[rank])
                && let Some(step) = ranks[rank].script.pop_front()
            {
                self.take(step, rank, &mut ranks, &mut models);
            }
            let is_idle = |it: &Rank| it.script.is_empty() && it.awaited.is_none() && !it.is_due;
            if ranks.iter().all(is_idle)
                && (0..size).all(|rank| self.engine(rank).requests().iter().count() == 1)
            {
                for (Rank { window, .. }, (bytes, signals)) in ranks.iter().zip(models) {
                    assert!(read(&self.fabric, window.memory) == bytes, "a window is wrong");
                    assert_eq!((window.locks, window.signals), (0, signals));
                }
                return;
            }
        }
        panic!("the ranks never end: {:?}", self.setup);
    }

    fn open_window(&mut self, rank: usize, bytes: &[u8], epochs: usize) -> Rank {
        let (fabric, size) = (self.fabric.clone(), self.ranks.len());
        let (memory, script) =
            (allocate(&fabric, bytes, self.rng.bool()), script(&mut self.rng, size, epochs));
        let far = (0..size).find(|&peer| self.setup.link(rank, peer) == 0);
        let engine = self.engine(rank);
        let request = engine.open_request();
        Rank {
            origin: Origin::new(COMMUNICATOR),
            target: Target::new(engine, COMMUNICATOR, rank as u32, request),
            remote: far.and_then(|far| Some(engine.transport(far as u32)?.expose(memory)?.remote)),
            window: Window { fabric, memory, locks: 0, signals: 0, room: None },
            is_due: false,
            script,
            epoch: (0, Lock::Shared),
            awaited: None,
            promised: Vec::new(),
            must_fail: false,
        }
    }

    /// A target gets a turn only when it has asked for one or been resumed, so a lost one stalls.
    fn serve(&mut self, rank: usize, it: &mut Rank) {
        let engine = self.engine(rank);
        engine.progress();
        engine.tick();
        while engine.next_resumed().is_some() {
            it.is_due = true;
        }
        if it.is_due {
            it.is_due = it.target.advance(engine, &mut it.window) > Some(Wait::Messages);
        }
    }

    fn may_go_on(&mut self, rank: usize, it: &mut Rank) -> bool {
        let Some(ticket) = it.awaited else { return true };
        if !it.origin.has_ended(self.engine(rank), ticket) {
            return false;
        }
        let expected = std::mem::take(&mut it.must_fail).then_some(Failure::Outside);
        assert_eq!(it.origin.take_failure(ticket), expected);
        for (span, bytes) in it.promised.drain(..) {
            assert!(read(&self.fabric, span) == bytes, "fetched bytes are wrong");
        }
        it.awaited = None;
        true
    }

    /// Some bytes of a part, and the index of each.
    fn random_place(&mut self, part: usize) -> (Place, Vec<usize>) {
        let (short, long) = (self.rng.usize(1..200), self.rng.usize(1..PART / 2));
        let len = pick(&mut self.rng, &[1, short, long]);
        let start = part * PART + self.rng.usize(..=PART - 2 * len);
        if self.rng.u8(..4) > 0 || len < 8 {
            return (Place::run(start, len), (start..start + len).collect());
        }
        // The second half of a strided run, and then the first.
        let (count, half) = (len / 8, Layout::strided(len / 8, 4, 8).unwrap());
        let halves = [start + 8 * count, start];
        let layout = Layout::structure(halves.map(|at| (at as isize, half.clone()))).unwrap();
        let indexes =
            halves.iter().flat_map(|at| (0..4 * count).map(move |it| at + it / 4 * 8 + it % 4));
        (Place { offset: 0, len: layout.len(), layout: Some(layout) }, indexes.collect())
    }

    fn take(&mut self, step: Step, rank: usize, ranks: &mut [Rank], models: &mut [Model]) {
        let (to, lock) = ranks[rank].epoch;
        let remote = ranks[to].remote.filter(|_| self.setup.link(rank, to) == 0);
        let (memory, is_near) = (ranks[to].window.memory, self.setup.link(rank, to) != 0);
        let mapped =
            (is_near && memory.is_device() && self.rng.bool()).then_some((memory, rank as u32));
        let peer = Peer { rank: to as u32, is_on_gpu: memory.is_device(), remote, mapped };
        let (place, indexes) =
            self.random_place(if matches!(step, Step::Count) { ranks.len() } else { rank });
        let bytes: Vec<u8> = indexes.iter().map(|_| self.rng.u8(..)).collect();
        let [data, room] = [(); 2].map(|()| allocate(&self.fabric, &bytes, self.rng.bool()));
        let (it, (model, signals), engine) =
            (&mut ranks[rank], &mut models[to], &mut self.ranks[rank].engine);
        let (from, into) = (&data.into(), &room.into());
        let mut start =
            |peer, place: &Place, operation| _ = it.origin.start(engine, peer, place, operation);
        let mut change = |new: fn(u8, u8) -> u8| {
            indexes.iter().zip(&bytes).for_each(|(&at, &byte)| model[at] = new(model[at], byte))
        };
        match step {
            Step::Put => {
                start(peer, &place, Operation::Put(from));
                change(|_, new| new);
            }
            Step::Get => {
                start(peer, &place, Operation::Get(into));
                it.promised.push((room, indexes.iter().map(|&at| model[at]).collect()));
            }
            Step::ReplaceAndFetch => {
                start(
                    peer,
                    &place,
                    Operation::Accumulate(Update { rule: Rule::Replace, ..ADD }, from, None),
                );
                let nothing = &data.part(0, 0).into();
                start(
                    peer,
                    &place,
                    Operation::Accumulate(Update { rule: Rule::Keep, ..ADD }, nothing, Some(into)),
                );
                change(|_, new| new);
                it.promised.push((room, bytes));
            }
            Step::Count => {
                start(
                    peer,
                    &place,
                    Operation::Accumulate(ADD, from, (place.len % 2 == 0).then_some(into)),
                );
                change(u8::wrapping_add);
            }
            Step::Outside => {
                let operations = [
                    Operation::Put(from),
                    Operation::Get(into),
                    Operation::Accumulate(ADD, from, Some(into)),
                ];
                let beyond = Place::run(model.len() + 1 - place.len, place.len);
                start(
                    Peer { remote: None, mapped: None, ..peer },
                    &beyond,
                    operations[place.len % 3],
                );
                it.must_fail = true;
            }
            Step::Lock(target, lock) => {
                it.origin.lock(target as u32, lock);
                it.epoch = (target, lock);
            }
            Step::Signal => {
                it.origin.signal(engine, peer.rank);
                *signals += 1;
            }
            Step::FlushLocal => it.awaited = Some(it.origin.flush_local(engine, peer.rank)),
            Step::Flush => it.awaited = Some(it.origin.flush(engine, peer.rank, None)),
            Step::Unlock => it.awaited = Some(it.origin.flush(engine, peer.rank, Some(lock))),
        }
    }
}
