//! A simulated job: passes each of a user's calls to an engine and to the model.

use std::collections::BTreeMap;

use fastrand::Rng;
use rankwire_core::{
    Claimed, Engine, Envelope, Failure, Fault, Links, Pattern, Report, RequestId, SendMode,
    Started, Transport,
};

use crate::buffers::UserBuffer;
use crate::copier::SimulatedCopier;
use crate::fabric::Shared;
use crate::memory::{RegionId, UNTRACKED};
use crate::model::Model;
use crate::transport::SimulatedTransport;
use crate::{Setup, Wish};

const MOST_UNWATCHED: usize = 64;

/// A send or a receive.
pub(crate) struct Post {
    pub rank: usize,
    pub buffer: UserBuffer,
    /// The envelope and mode of a send.
    pub send: Option<(Envelope, SendMode)>,
    pub is_gated: bool,
    pub gate_failed: bool,
    pub report: Option<Report>,
}

pub(crate) struct Rank {
    pub engine: Engine<RegionId>,
    pub model: Model,
    /// By post.
    pub pending: BTreeMap<usize, RequestId>,
    /// The posts that are tested one by one.
    unwatched: Vec<usize>,
    pub claimed: Vec<(Claimed, usize)>,
}

/// Ranks, and all that they have posted. Any method panics if a check fails.
pub struct Job {
    pub(crate) setup: Setup,
    pub(crate) rng: Rng,
    pub(crate) ranks: Vec<Rank>,
    pub(crate) posts: Vec<Post>,
    pub(crate) fabric: Shared,
    /// Whether a rank was made to fail.
    pub(crate) is_doomed: bool,
    /// The rank that has died, while the others go on.
    pub(crate) victim: Option<usize>,
}

impl Job {
    /// Starts a job. The seed decides all that happens in it.
    pub fn new(seed: u64, setup: Setup) -> Self {
        let mut rng = Rng::with_seed(seed);
        let fabric = Shared::new(setup.clone(), rng.fork());
        let rank = |rank| {
            let transport = |link| -> Box<dyn Transport<RegionId>> {
                Box::new(SimulatedTransport::new(fabric.clone(), rank, link))
            };
            let founders = if setup.adds_peers { 0 } else { setup.ranks };
            let first = rank - rank % setup.node_size.max(1);
            let near = (first..founders.min(first + setup.node_size)).map(|peer| (peer as u32, 1));
            let links = Links::new(founders, 0, near);
            let (transports, host) = (vec![transport(0), transport(1)], UNTRACKED);
            let copier = Box::new(SimulatedCopier::new(fabric.clone()));
            let mut engine = Engine::new(transports, links, copier, host, setup.config);
            (founders..setup.ranks).for_each(|peer| _ = engine.add_peer(setup.link(rank, peer)));
            let (model, pending, unwatched, claimed) = Default::default();
            Rank { engine, model, pending, unwatched, claimed }
        };
        let ranks = (0..setup.ranks).map(rank).collect();
        Self { setup, rng, ranks, posts: Vec::new(), fabric, is_doomed: false, victim: None }
    }

    /// A rank's engine.
    pub fn engine(&mut self, rank: usize) -> &mut Engine<RegionId> {
        &mut self.ranks[rank].engine
    }

    /// From now on, a rank that fails is no failure of the test.
    pub fn expect_faults(&mut self) {
        self.is_doomed = true;
    }

    /// The report of a post, once it has been collected.
    pub fn report(&self, post: usize) -> Option<&Report> {
        self.posts[post].report.as_ref()
    }

    /// The reports collected so far.
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.posts.iter().filter_map(|post| post.report.as_ref())
    }

    /// Whether the model knows what a rank must do.
    pub(crate) fn is_modelled(&self, rank: usize) -> bool {
        self.setup.damage == 0.0 && self.ranks[rank].engine.fault().is_none()
    }

    fn add_post(&mut self, rank: usize, wish: Wish, send: Option<(Envelope, SendMode)>) -> usize {
        let (post, is_gated) = (self.posts.len(), wish.gated);
        let memory = &mut self.fabric.get().memory;
        let buffer = UserBuffer::new(memory, wish);
        if !is_gated {
            buffer.lend(memory, send.map(|_| post));
        }
        self.posts.push(Post { rank, buffer, send, is_gated, gate_failed: false, report: None });
        post
    }

    /// Whether a post was turned down for being one too many, which it must be if it is.
    fn is_too_many(&self, post: usize, id: RequestId) -> bool {
        let (Post { rank, send, .. }, most) = (&self.posts[post], self.setup.config.max_pending);
        let Rank { engine, pending, model, .. } = &self.ranks[*rank];
        let failure = engine.requests()[id].report().failure.as_deref();
        let is_refused = failure == Some(&Failure::TooMany(most));
        if self.is_modelled(*rank) && !model.is_closing && (is_refused || pending.len() >= most) {
            let alike = |&&other: &&usize| self.posts[other].send.is_some() == send.is_some();
            let is_full = pending.keys().filter(alike).count() >= most;
            // Discards that are under way count as receives too.
            assert!(is_refused == is_full || (is_refused && send.is_none()));
        }
        is_refused
    }

    fn started(&mut self, post: usize, id: RequestId) -> usize {
        let rank = self.posts[post].rank;
        self.tell_model(rank);
        let Rank { engine, unwatched, pending, .. } = &mut self.ranks[rank];
        if let Some(report) = engine.take_report(id) {
            self.judge(post, report);
            return post;
        }
        if post.is_multiple_of(3) || unwatched.len() >= MOST_UNWATCHED {
            engine.watch(id);
        } else {
            unwatched.push(post);
        }
        pending.insert(post, id);
        post
    }

    fn tell_model(&mut self, rank: usize) {
        for (peer, kind) in self.fabric.get().arrivals.drain(..) {
            if self.setup.damage == 0.0 {
                self.ranks[rank].model.packet_arrived(peer as u32, kind);
            }
        }
    }

    /// Posts a send, and returns its name.
    pub fn send(&mut self, rank: usize, to: Envelope, wish: Wish, mode: SendMode) -> usize {
        let mode = SendMode { gated: wish.gated, ..mode };
        let post = self.add_post(rank, wish, Some((to, mode)));
        let Rank { engine, model, .. } = &mut self.ranks[rank];
        let is_barred = !model.may_send_to(to.peer);
        let buffer = self.posts[post].buffer.buffer();
        let id = match engine.send(to, &buffer, mode) {
            Started::Sent(route) => engine.record_sent(to, buffer.len(), route),
            Started::Request(id) => id,
        };
        if !self.is_too_many(post, id) && !is_barred {
            let under_way = &mut self.ranks[to.peer as usize].model.under_way;
            let envelope = Envelope { peer: rank as u32, ..to };
            under_way.entry(rank as u32).or_default().push_back((envelope, post));
        } else if self.is_modelled(rank) {
            let request = &self.ranks[rank].engine.requests()[id];
            assert!(request.has_ended() && request.report().failure.is_some());
        }
        self.started(post, id)
    }

    /// Posts a receive, and returns its name.
    pub fn receive(&mut self, rank: usize, pattern: Pattern, wish: Wish) -> usize {
        let post = self.add_post(rank, wish, None);
        let Post { buffer, is_gated, .. } = &self.posts[post];
        let id = self.ranks[rank].engine.receive(pattern, &buffer.buffer(), *is_gated);
        if self.is_too_many(post, id) {
            let failure = Failure::TooMany(self.setup.config.max_pending);
            self.ranks[rank].model.outcomes.insert(post, Err(failure));
        } else {
            self.ranks[rank].model.receive(pattern, post);
        }
        self.started(post, id)
    }

    /// Probes, and if `claims` keeps what is found for [`Self::use_claim`].
    pub(crate) fn probe(&mut self, rank: usize, pattern: Pattern, claims: bool) {
        let is_modelled = self.is_modelled(rank);
        let Rank { engine, model, claimed, .. } = &mut self.ranks[rank];
        let (found, expected) = (engine.probe(pattern), model.probe(pattern));
        let send = expected.clone().ok().flatten().map(|(_, send)| send);
        if is_modelled {
            let sized = |(envelope, send): (_, usize)| (envelope, self.posts[send].buffer.wish.len);
            assert_eq!(found, expected.map(|found| found.map(sized)));
        }
        if claims && matches!(found, Ok(Some(_))) {
            claimed.push((engine.claim(pattern).expect("it was found"), send.unwrap_or(0)));
            send.inspect(|&send| model.claim(send));
        }
    }

    /// Receives a claimed message, if there is one, or with no buffer discards it.
    pub(crate) fn use_claim(&mut self, rank: usize, wish: Option<Wish>) {
        let Some((claimed, send)) = self.ranks[rank].claimed.pop() else { return };
        let post = wish.map(|wish| self.add_post(rank, wish, None));
        let Rank { engine, model, .. } = &mut self.ranks[rank];
        if model.is_closing {
            model.outcomes.extend(post.map(|post| (post, Err(Failure::Finalized))));
        } else {
            model.pair(post, send);
        }
        let Some(post) = post else { return engine.discard(claimed) };
        let Post { buffer, is_gated, .. } = &self.posts[post];
        let id = engine.receive_claimed(claimed, Pattern::default(), &buffer.buffer(), *is_gated);
        self.started(post, id);
    }

    pub(crate) fn cancel(&mut self, post: usize) {
        let rank = self.posts[post].rank;
        let is_modelled = self.is_modelled(rank);
        let Rank { engine, model, pending, .. } = &mut self.ranks[rank];
        let expected = model.unpost(|_, other| other == post, Failure::Cancelled);
        assert!(engine.cancel(pending[&post]) == expected || !is_modelled);
    }

    /// Ends the GPU work on the buffer of a pending post, if it has any.
    pub fn open_gate(&mut self, id: usize, fails: bool) {
        let post = &mut self.posts[id];
        if !std::mem::take(&mut post.is_gated) {
            return;
        }
        let Rank { engine, model, pending, .. } = &mut self.ranks[post.rank];
        let fault = Fault::Gpu("the kernel failed".to_owned());
        if engine.requests()[pending[&id]].has_ended() {
            post.is_gated = true;
        } else if fails {
            post.gate_failed = true;
            model.unpost(|_, other| other == id, Failure::Fault(fault.clone()));
        } else {
            post.buffer.lend(&mut self.fabric.get().memory, post.send.map(|_| id));
        }
        engine.open_gate(pending[&id], if fails { Err(fault) } else { Ok(()) });
    }

    /// Makes progress on a rank.
    pub fn progress(&mut self, rank: usize) {
        self.ranks[rank].engine.progress();
        self.tell_model(rank);
    }

    /// Takes and checks the report of a pending post, if it has ended.
    pub(crate) fn test(&mut self, post: usize) {
        let Rank { engine, pending, .. } = &mut self.ranks[self.posts[post].rank];
        if let Some(report) = engine.take_report(pending[&post]) {
            pending.remove(&post);
            self.judge(post, report);
        }
    }

    /// Takes and checks the reports of all that has ended on a rank.
    pub fn collect(&mut self, rank: usize) {
        while let Some(id) = self.ranks[rank].engine.next_watched() {
            let Rank { engine, pending, .. } = &self.ranks[rank];
            assert!(engine.requests()[id].has_ended(), "{id:?} is listed too early");
            let (&post, _) = pending.iter().find(|(_, it)| **it == id).expect("it is ours");
            self.test(post);
        }
        for post in std::mem::take(&mut self.ranks[rank].unwatched) {
            if self.ranks[rank].pending.contains_key(&post) {
                self.test(post);
                self.ranks[rank].unwatched.push(post);
            }
        }
    }

    /// Starts to finalize a rank.
    pub fn close(&mut self, rank: usize) {
        self.close_having_freed(rank, |_| false);
    }

    /// As [`Self::close`], for a rank that has freed the chosen posts without cancelling them.
    pub fn close_having_freed(&mut self, rank: usize, is_freed: impl Fn(usize) -> bool) {
        let ranks = self.ranks.len();
        let Rank { engine, model, pending, .. } = &mut self.ranks[rank];
        engine.close(|id| pending.iter().any(|(&post, &it)| it == id && is_freed(post)));
        model.close(ranks, is_freed);
    }

    /// Ends a rank at once, and tells nobody. What it has sent is still on its way.
    pub fn end_silently(&mut self, victim: usize) {
        (self.is_doomed, self.victim) = (true, Some(victim));
        self.fabric.get().setup.survives = true;
        self.ranks[victim].engine.abandon(Fault::PeerLost(victim));
    }

    /// Makes progress on a rank whose engine is called directly, so that the model knows nothing.
    /// Returns how many packets it took in.
    pub fn progress_unmodelled(&mut self, rank: usize) -> usize {
        self.ranks[rank].engine.progress();
        self.fabric.get().arrivals.drain(..).count()
    }

    /// Ends a rank at once, and has the others go on.
    pub fn lose(&mut self, victim: usize) {
        self.end_silently(victim);
        for rank in (0..self.ranks.len()).filter(|&rank| rank != victim) {
            self.fabric.get().report_death(rank, victim);
        }
    }

    /// Ends a rank at once. Each of the others hears of it from a transport or from the launcher.
    pub fn kill(&mut self, victim: usize) {
        self.is_doomed = true;
        for rank in 0..self.ranks.len() {
            if rank == victim || self.rng.bool() {
                self.ranks[rank].engine.abandon(Fault::PeerLost(victim));
            } else {
                self.fabric.get().ports[rank][self.rng.usize(..2)].fault =
                    Some(Fault::PeerLost(victim));
            }
        }
    }
}
