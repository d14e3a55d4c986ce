//! What simulated users do: random calls, waiting, and the ways of ending a job.

use rankwire_core::{Envelope, Fault, Pattern, SendMode};

use crate::setup::pick;
use crate::{EAGER, Job, Kind, Shape, Wish};

const COMMUNICATORS: u32 = 2;
const TAGS: u32 = 3;
/// The most rounds of progress that any wait needs.
const PATIENCE: usize = 200_000;
/// A damaged frame may leave ranks polling for ever.
const PATIENCE_AFTER_DAMAGE: usize = 300;

impl Job {
    fn random_wish(&mut self) -> Wish {
        let rng = &mut self.rng;
        let (tiny, small, large) = (rng.usize(..80), rng.usize(..=EAGER), rng.usize(..20_000));
        let len = pick(rng, &[0, tiny, tiny, small, EAGER, EAGER + 1, 4096, large, large]);
        let kind = pick(rng, &[Kind::Host, Kind::Device]);
        let wish = match rng.u8(..8) {
            0 => Wish::laid_out(Shape::apart(rng, len), kind),
            1 => Wish::laid_out(Shape::strided(len / 64, 64, pick(rng, &[65, 128, -128])), kind),
            _ => Wish::new(len, kind),
        };
        Wish { gated: rng.u8(..5) == 0, ..wish }
    }

    /// Mostly a neighbour, so that even in a large job receives meet their sends.
    fn random_peer(&mut self, rank: usize) -> u32 {
        let (size, rng) = (self.ranks.len(), &mut self.rng);
        let distance = if rng.u8(..8) == 0 { rng.usize(..size) } else { size + rng.usize(..3) - 1 };
        ((rank + distance) % size) as u32
    }

    fn random_pattern(&mut self, rank: usize) -> Pattern {
        let (peer, rng) = (self.random_peer(rank), &mut self.rng);
        Pattern {
            communicator: rng.u32(..COMMUNICATORS),
            source: (rng.u8(..3) > 0).then_some(peer),
            tag: (rng.u8(..3) > 0).then(|| rng.u32(..TAGS)),
        }
    }

    /// Has random ranks make `calls` random calls.
    pub fn churn(&mut self, calls: usize) {
        for _ in 0..calls {
            let rank = self.rng.usize(..self.ranks.len());
            let pending = self.rng.choice(self.ranks[rank].pending.keys().copied());
            let (pattern, coin) = (self.random_pattern(rank), self.rng.bool());
            match (self.rng.u8(..24), pending) {
                (0..4, _) => {
                    let (peer, tag) = (self.random_peer(rank), self.rng.u32(..TAGS));
                    let to = Envelope { communicator: pattern.communicator, peer, tag };
                    let (wish, synchronous) = (self.random_wish(), self.rng.u8(..6) == 0);
                    self.send(
                        rank,
                        to,
                        wish,
                        SendMode { synchronous, batchable: coin, gated: false },
                    );
                }
                (4..7, _) => {
                    let wish = self.random_wish();
                    self.receive(rank, pattern, wish);
                }
                (7, _) => self.probe(rank, pattern, coin),
                (8, _) => {
                    let wish = coin.then(|| self.random_wish());
                    self.use_claim(rank, wish);
                }
                (9, Some(post)) => self.cancel(post),
                (10..13, Some(post)) => self.end_gpu_work(post),
                (13, Some(post)) => self.test(post),
                (14, _) => self.engine(rank).tick(),
                (15, _) => self.collect(rank),
                (16, _) => self.judge_lists(rank),
                (17, _) if self.rng.u8(..8) == 0 => {
                    match pattern.source {
                        Some(peer) => self.engine(rank).knock(peer),
                        None => self.engine(rank).knock_around(rank as u32),
                    }
                    self.progress(rank);
                }
                _ => self.progress(rank),
            }
        }
    }

    fn end_gpu_work(&mut self, post: usize) {
        let fails = self.rng.f32() < 4.0 * self.setup.gpu_failure;
        self.open_gate(post, fails);
    }

    fn open_all_gates(&mut self) {
        let pending = self.ranks.iter().flat_map(|rank| rank.pending.keys().copied());
        pending.collect::<Vec<_>>().into_iter().for_each(|post| self.end_gpu_work(post));
    }

    /// Makes progress until every rank would sleep. A rank that would is not polled, so an event
    /// that fails to wake it shows as a stall.
    pub fn settle(&mut self) {
        let is_damaged = self.setup.damage > 0.0;
        for _ in 0..if is_damaged { PATIENCE_AFTER_DAMAGE } else { PATIENCE } {
            let mut is_quiet = true;
            for rank in 0..self.ranks.len() {
                if self.engine(rank).arm(&mut Vec::new()).is_some() {
                    is_quiet = false;
                    self.progress(rank);
                    self.engine(rank).tick();
                }
                self.collect(rank);
            }
            if is_quiet {
                return;
            }
        }
        assert!(is_damaged, "the ranks never come to rest: {:?}", self.setup);
    }

    /// Receives every message that is left, and cancels the receives that are.
    pub fn drain(&mut self) {
        let mut is_done = false;
        while !std::mem::replace(&mut is_done, true) {
            self.open_all_gates();
            self.settle();
            for rank in 0..self.ranks.len() {
                if self.victim == Some(rank) {
                    continue;
                }
                while let Some(&(_, post)) = self.ranks[rank].model.posted.first() {
                    self.cancel(post);
                }
                while let Some(&(envelope, _)) = self.ranks[rank].model.unexpected.front() {
                    let Envelope { communicator, peer, tag } = envelope;
                    let pattern = Pattern { communicator, source: Some(peer), tag: Some(tag) };
                    self.probe(rank, pattern, true);
                }
                while !self.ranks[rank].claimed.is_empty() {
                    let wish = self.random_wish();
                    self.use_claim(rank, Some(wish));
                    is_done = false;
                }
                self.collect(rank);
            }
        }
        self.check_nothing_is_left();
    }

    /// Finalizes every rank. Those that have closed go on polling, as in the launcher's barrier.
    pub fn finalize(&mut self) {
        let ranks = 0..self.ranks.len();
        let mut open: Vec<_> = ranks.clone().collect();
        open.iter().for_each(|&rank| self.close(rank));
        self.open_all_gates();
        for _ in 0..PATIENCE {
            open.clear();
            for rank in ranks.clone() {
                if self.engine(rank).arm(&mut Vec::new()).is_some() {
                    self.progress(rank);
                }
                if self.engine(rank).is_closed() {
                    self.collect(rank);
                    assert!(self.ranks[rank].pending.is_empty(), "rank {rank}");
                    assert_eq!(self.engine(rank).holdings(), Default::default(), "rank {rank}");
                } else {
                    open.push(rank);
                }
            }
            if open.is_empty() {
                ranks.for_each(|rank| self.engine(rank).shut_down());
                return self.check_nothing_is_left();
            }
        }
        panic!("ranks {open:?} never close: {:?}", self.setup);
    }

    /// Stops every rank, as the launcher does. Returns how many had met a fault of their own.
    pub fn abort(&mut self) -> usize {
        self.is_doomed = true;
        let faults = self.ranks.iter().filter(|rank| rank.engine.fault().is_some()).count();
        for rank in 0..self.ranks.len() {
            self.engine(rank).abandon(Fault::PeerLost(0));
            self.collect(rank);
        }
        self.check_nothing_is_left();
        faults
    }
}
