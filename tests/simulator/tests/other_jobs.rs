//! Peers of other jobs, which leave or die while a rank goes on.

use std::sync::Arc;

use rankwire_core::{
    Buffer, Envelope, FIRST_SHARED_ID as ID, Failure, Fault, Pattern, RequestId, Roster, SendMode,
    Span, Started,
};
use rankwire_simulator::{Job, Setup, for_seeds};

struct All;

impl Roster for All {
    fn size(&self) -> u32 {
        3
    }

    fn peer(&self, position: u32) -> u32 {
        position
    }

    fn position(&self, peer: u32) -> Option<u32> {
        Some(peer)
    }
}

/// Rank 0 has a communicator with two ranks of other jobs, and is in touch with the first.
struct Server(Job, #[expect(dead_code, reason = "the engine knows it while it is kept")] Arc<All>);

impl Server {
    fn new(seed: u64) -> Self {
        let mut setup = Setup { adds_peers: true, ..Setup::random(seed, 3) };
        setup.config.max_pending = 1 << 22;
        let (mut job, roster) = (Job::new(seed, setup), Arc::new(All));
        let known = Arc::downgrade(&roster);
        job.engine(0).enrol(ID, known, 0);
        job.engine(0).knock(1);
        job.engine(1).knock(0);
        let mut server = Self(job, roster);
        server.settle(&[0, 1]);
        server
    }

    fn settle(&mut self, ranks: &[usize]) {
        (0..1000).for_each(|_| ranks.iter().for_each(|&it| _ = self.0.progress_unmodelled(it)));
    }

    /// Posts a receive from a peer, one from any source, and a send that nobody receives.
    fn post(&mut self, peer: u32) -> [RequestId; 3] {
        let engine = self.0.engine(0);
        let nothing = Buffer::from(Span::empty(engine.host()));
        let [named, any] = [Some(peer), None].map(|source| {
            engine.receive(Pattern { communicator: ID, source, tag: None }, &nothing, false)
        });
        let mode = SendMode { synchronous: true, ..SendMode::default() };
        match engine.send(Envelope { communicator: ID, peer, tag: 0 }, &nothing, mode) {
            Started::Request(send) => [named, any, send],
            Started::Sent(_) => panic!("a synchronous send has ended unmatched"),
        }
    }

    /// Ends a peer, and gives the failures of the requests that then end.
    fn lose(&mut self, peer: u32) -> [Option<Failure>; 3] {
        let posted = self.post(peer);
        self.0.lose(peer as usize);
        self.settle(&[0]);
        let engine = self.0.engine(0);
        assert_eq!(engine.lost_peer(), None, "its own job is whole");
        posted.map(|id| {
            let request = &engine.requests()[id];
            request.has_ended().then(|| *request.report().failure.clone().unwrap())
        })
    }
}

const HAS_LEFT: [Option<Failure>; 3] =
    [Some(Failure::PeerFinalized), None, Some(Failure::PeerFinalized)];

#[test]
fn a_peer_closes_without_an_answer_and_its_end_is_no_failure() {
    for_seeds(100, |seed| {
        let mut server = Server::new(seed);
        server.0.engine(1).close(|_| false);
        server.settle(&[1]);
        server.settle(&[0, 1]);
        assert!(server.0.engine(1).is_closed() && server.0.engine(0).has_finalized(1));
        assert_eq!(server.lose(1), HAS_LEFT);
        assert!(!server.0.engine(0).has_trouble());
    });
}

#[test]
fn a_peer_that_was_never_in_touch_or_has_disconnected_may_end_without_a_word() {
    for_seeds(100, |seed| {
        let mut server = Server::new(seed);
        assert_eq!(server.lose(2), HAS_LEFT);
        server.0.engine(0).disconnect(ID);
        assert_eq!(server.lose(1), HAS_LEFT);
        assert!(!server.0.engine(0).has_trouble());
    });
}

#[test]
fn the_death_of_a_connected_peer_fails_all_that_may_wait_for_it() {
    for_seeds(100, |seed| {
        let (mut server, loss) = (Server::new(seed), Some(Failure::Fault(Fault::PeerLost(1))));
        assert_eq!(server.lose(1), [loss.clone(), loss.clone(), loss]);
        server.0.engine(0).close(|_| false);
        server.settle(&[0]);
        assert!(server.0.engine(0).is_closed());
    });
}
