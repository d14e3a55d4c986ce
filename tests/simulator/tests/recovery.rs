//! Agreement, revocation and cancelled sends, with ranks that die at random moments.

use std::sync::Arc;

use fastrand::Rng;
use rankwire_core::{
    Buffer, Envelope, Failure, Fault, Pattern, RequestId, Roster, SendMode, Span, Started, Vote,
};
use rankwire_simulator::{Job, Setup, for_seeds};

const ID: u32 = 4;
const PATIENCE: usize = 1_000_000;

struct Listed(Vec<u32>);

impl Roster for Listed {
    fn size(&self) -> u32 {
        self.0.len() as u32
    }

    fn peer(&self, position: u32) -> u32 {
        self.0[position as usize]
    }

    fn position(&self, peer: u32) -> Option<u32> {
        self.0.iter().position(|&it| it == peer).map(|it| it as u32)
    }
}

/// A job whose launcher tells each rank of each death, sooner or later.
struct Mortal {
    job: Job,
    rng: Rng,
    living: Vec<usize>,
    untold: Vec<(usize, usize)>,
}

impl Mortal {
    fn new(seed: u64, size: usize) -> Self {
        let mut setup = Setup::random(seed, size);
        setup.config.max_pending = 1 << 22;
        let (job, living) = (Job::new(seed, setup), (0..size).collect());
        Self { job, rng: Rng::with_seed(seed), living, untold: Vec::new() }
    }

    /// Enrols a communicator on its members, which know it while the result is kept.
    fn enrol(&mut self, id: u32, members: &[usize]) -> Vec<Arc<Listed>> {
        let enrol = |(own, &rank)| {
            let roster = Arc::new(Listed(members.iter().map(|&it| it as u32).collect()));
            let known = Arc::downgrade(&roster);
            self.job.engine(rank).enrol(id, known, own as u32);
            roster
        };
        members.iter().enumerate().map(enrol).collect()
    }

    fn kill(&mut self, place: usize) {
        let victim = self.living.remove(place);
        self.job.end_silently(victim);
        self.untold.extend(self.living.iter().map(|&rank| (rank, victim)));
    }

    /// Lets a random living rank make progress, and names it.
    fn step(&mut self) -> usize {
        if !self.untold.is_empty() && self.rng.u8(..3) == 0 {
            let (rank, victim) = self.untold.swap_remove(self.rng.usize(..self.untold.len()));
            self.job.engine(rank).hear_of_death(victim as u32);
        }
        let rank = self.living[self.rng.usize(..self.living.len())];
        self.job.progress_unmodelled(rank);
        rank
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let has_ended = (0..PATIENCE).any(|_| {
            self.step();
            is_done(self)
        });
        assert!(has_ended, "the ranks are stuck");
    }

    fn receive(&mut self, rank: usize, communicator: u32, source: Option<u32>) -> RequestId {
        let engine = self.job.engine(rank);
        let nothing = Buffer::from(Span::empty(engine.host()));
        engine.receive(Pattern { communicator, source, tag: Some(0) }, &nothing, false)
    }

    fn send(&mut self, rank: usize, to: Envelope, synchronous: bool) -> RequestId {
        let engine = self.job.engine(rank);
        let nothing = Buffer::from(Span::empty(engine.host()));
        match engine.send(to, &nothing, SendMode { synchronous, ..SendMode::default() }) {
            Started::Request(id) => id,
            Started::Sent(route) => engine.record_sent(to, 0, route),
        }
    }

    fn has_ended(&mut self, rank: usize, id: RequestId) -> bool {
        self.job.engine(rank).requests()[id].has_ended()
    }

    fn wait(&mut self, rank: usize, id: RequestId) -> Option<Failure> {
        self.run_until(|it| it.has_ended(rank, id));
        self.job.engine(rank).take_report(id).unwrap().failure.map(|it| *it)
    }
}

#[test]
fn survivors_make_the_same_decisions_whoever_dies_and_when() {
    const ROUNDS: usize = 4;
    for_seeds(600, |seed| {
        let size = 2 + seed as usize % 8;
        let mut it = Mortal::new(seed, size);
        let _rosters = it.enrol(ID, &Vec::from_iter(0..size));
        let (mut votes, mut decisions) = (vec![0; size], vec![Vec::<Vote>::new(); size]);
        let odds = it.rng.usize(5..100);
        it.run_until(|it| {
            if it.living.len() > 1 && it.rng.usize(..odds) == 0 {
                // Mostly the coordinator.
                let place = if it.rng.u8(..3) > 0 { 0 } else { it.rng.usize(..it.living.len()) };
                it.kill(place);
            }
            let rank = it.step();
            let (engine, made) = (it.job.engine(rank), &mut decisions[rank]);
            made.extend(engine.take_decision(ID, made.len() as u32));
            if votes[rank] < ROUNDS.min(made.len() + 2) {
                engine.agree(ID, !(1 << rank), rank as u64);
                votes[rank] += 1;
            }
            it.living.iter().all(|&rank| decisions[rank].len() == ROUNDS)
        });
        let agreed = &decisions[it.living[0]];
        assert!(it.living.iter().all(|&rank| decisions[rank] == *agreed), "{decisions:?}");
        for (decision, rank) in agreed.iter().flat_map(|it| (0..size).map(move |rank| (it, rank))) {
            let (has_voted, has_failed) =
                (decision.flags & 1 << rank == 0, decision.failed.contains(&(rank as u32)));
            assert!(if it.living.contains(&rank) {
                has_voted && !has_failed
            } else {
                has_voted || has_failed
            });
        }
    });
}

#[test]
fn a_decision_may_list_more_dead_ranks_than_a_packet_holds() {
    let mut it = Mortal::new(1, 303);
    let _rosters = it.enrol(ID, &Vec::from_iter(0..303));
    (0..300).for_each(|_| it.kill(1));
    it.untold.retain(|(rank, _)| it.living.contains(rank));
    [0, 301, 302].into_iter().for_each(|rank| _ = it.job.engine(rank).agree(ID, 0, 0));
    let mut decision = None;
    it.run_until(|it| {
        decision = it.job.engine(302).take_decision(ID, 0);
        decision.is_some()
    });
    assert!(decision.unwrap().failed.into_iter().eq(1..=300));
}

#[test]
fn a_revocation_ends_every_wait_despite_deaths_and_freed_communicators() {
    for_seeds(300, |seed| {
        let size = 2 + seed as usize % 19;
        let mut it = Mortal::new(seed, size);
        let mut rosters: Vec<_> =
            it.enrol(ID, &Vec::from_iter(0..size)).into_iter().map(Some).collect();
        let mut waits = Vec::new();
        for (rank, roster) in rosters.iter_mut().enumerate() {
            if rank > 0 && it.rng.bool() {
                *roster = None;
                continue;
            }
            waits.push((rank, it.receive(rank, ID + 1, Some(0))));
            waits.push((rank, it.send(rank, Envelope { communicator: ID, peer: 0, tag: 1 }, true)));
        }
        it.job.engine(0).revoke(ID);
        it.run_until(|it| {
            if it.living.len() > 2 && it.rng.u8(..8) == 0 {
                let place = it.rng.usize(1..it.living.len());
                it.kill(place);
            }
            waits.iter().all(|&(rank, id)| it.has_ended(rank, id))
        });
        for (rank, id) in waits {
            let failure = it.wait(rank, id);
            assert!(failure == Some(Failure::Revoked) || !it.living.contains(&rank), "{failure:?}");
        }
        let (other, to) =
            (it.living[1], |communicator, peer| Envelope { communicator, peer, tag: 0 });
        let late = it.send(0, to(ID, other as u32), false);
        assert_eq!(it.wait(0, late), Some(Failure::Revoked));
        it.send(0, to(ID + 2, other as u32), false);
        let elsewhere = it.receive(other, ID + 2, Some(0));
        assert_eq!(it.wait(other, elsewhere), None);
    });
}

#[test]
fn a_death_fails_any_source_only_among_its_members_and_until_it_is_acknowledged() {
    for_seeds(20, |seed| {
        let mut it = Mortal::new(seed, 3);
        let _rosters = [it.enrol(ID, &[0, 1, 2]), it.enrol(ID + 2, &[0, 1])];
        let (doomed, spared) = (it.receive(0, ID, None), it.receive(0, ID + 2, None));
        it.kill(2);
        let lost = Some(Failure::Fault(Fault::PeerLost(2)));
        assert_eq!(it.wait(0, doomed), lost);
        let again = it.receive(0, ID, None);
        assert_eq!(it.wait(0, again), lost);
        assert_eq!(it.job.engine(0).acknowledge(ID, usize::MAX), 1);
        for (communicator, receive) in [(ID, it.receive(0, ID, None)), (ID + 2, spared)] {
            it.send(1, Envelope { communicator, peer: 0, tag: 0 }, false);
            assert_eq!(it.wait(0, receive), None);
        }
    });
}

#[test]
fn a_cancelled_send_is_either_received_or_gone() {
    let mut outcomes = [0; 2];
    for_seeds(300, |seed| {
        let mut it = Mortal::new(seed, 2);
        let (delay, synchronous) = (it.rng.u8(..8), it.rng.bool());
        let send = it.send(0, Envelope { communicator: ID, peer: 1, tag: 0 }, synchronous);
        it.job.engine(0).cancel_send(send);
        (0..delay).for_each(|_| _ = it.step());
        let receive = it.receive(1, ID, None);
        let failure = it.wait(0, send);
        if failure.is_some() {
            assert!(failure == Some(Failure::Cancelled) && it.job.engine(1).cancel(receive));
        }
        assert_eq!(it.wait(1, receive), failure);
        it.run_until(|it| it.job.engine(1).holdings() == Default::default());
        outcomes[usize::from(failure.is_some())] += 1;
    });
    assert!(!outcomes.contains(&0) || std::env::var_os("SIMULATOR_SEED").is_some());
}
