//! Checks reports against the model, and ranks for leaks.

use rankwire_core::{Envelope, Failure, Holdings, Report, Route};

use crate::job::Job;
use crate::memory::History;
use crate::model::loss_of;
use crate::{EAGER, Kind};

impl Job {
    fn history(&self, post: usize) -> History {
        self.fabric.get().memory.region(self.posts[post].buffer.region).history
    }

    fn has_gpu_failed(&self, post: usize) -> bool {
        self.posts[post].gate_failed || self.history(post).copy_failed
    }

    pub(crate) fn judge(&mut self, id: usize, report: Report) {
        let post = &self.posts[id];
        let fault = self.ranks[post.rank].engine.fault().cloned();
        assert!(fault.is_none() || self.is_doomed || self.setup.damage > 0.0, "{fault:?}");
        let is_stopped =
            fault.is_some() && report.failure == fault.map(Failure::Fault).map(Box::new);
        // Only what has to do with a dead rank may fail for its death.
        let peer = report.envelope.peer;
        let has_matched = self.ranks[post.rank].model.outcomes.get(&id).is_none_or(Result::is_ok);
        let is_stopped = is_stopped
            || has_matched
                && self.victim == Some(peer as usize)
                && report.failure.as_deref() == Some(&loss_of(peer));
        let len = post.buffer.wish.len;
        let (holds, len) = match post.send {
            Some(_) if post.is_gated || post.gate_failed => (None, 0),
            Some(_) => (Some(id), len),
            None if is_stopped || self.setup.damage > 0.0 => (None, len),
            None => self.judge_receive(id, &report),
        };
        if post.send.is_some() && !is_stopped && self.setup.damage == 0.0 {
            self.judge_send(id, &report);
        }
        let memory = &mut self.fabric.get().memory;
        post.buffer.check_holds(memory, holds, len);
        if !memory.region(post.buffer.region).is_lent {
            post.buffer.check_untouched(memory);
        }
        post.buffer.take_back(memory);
        self.posts[id].report = Some(report);
    }

    fn judge_send(&self, id: usize, report: &Report) {
        let post = &self.posts[id];
        let (envelope, mode) = post.send.expect("it is a send");
        let (own, far) = (&self.ranks[post.rank].model, &self.ranks[envelope.peer as usize].model);
        let len = post.buffer.wish.len;
        assert_eq!((report.envelope, report.len), (envelope, len));
        match report.failure.as_deref() {
            None => {
                assert!(!self.has_gpu_failed(id) && !post.is_gated);
                let taken = far.taken.get(&id);
                assert!(taken.is_some() || (len <= EAGER && !mode.synchronous), "ended unmatched");
                let room = |receive: usize| match &self.posts[receive] {
                    post if post.gate_failed => 0,
                    post => post.buffer.wish.len,
                };
                let accepted = taken.map_or(len, |receive| receive.map_or(0, room).min(len));
                // A small send may have left whole before its receive was known.
                if accepted > 0 && (len > EAGER || accepted == len) {
                    self.judge_route(id, report, accepted);
                }
            }
            Some(Failure::Fault(_)) => assert!(self.has_gpu_failed(id)),
            Some(Failure::PeerFinalized) => assert!(far.is_closing && !far.taken.contains_key(&id)),
            Some(Failure::Finalized) => assert!(own.is_closing),
            Some(Failure::TooMany(_)) => {}
            Some(failure) => panic!("a send failed with {failure:?}"),
        }
    }

    /// Returns the send whose bytes the buffer must hold, if any, and how many may be written.
    fn judge_receive(&self, id: usize, report: &Report) -> (Option<usize>, usize) {
        let post = &self.posts[id];
        let failure = report.failure.as_deref();
        let send = match self.ranks[post.rank].model.outcomes.get(&id) {
            Some(Ok(send)) => *send,
            Some(Err(expected)) => {
                assert_eq!(failure, Some(expected));
                return (None, 0);
            }
            None => panic!("a receive ended unmatched: {report:?}"),
        };
        let sent = &self.posts[send];
        let envelope = Envelope { peer: sent.rank as u32, ..sent.send.expect("it is a send").0 };
        let (len, room) = (sent.buffer.wish.len, post.buffer.wish.len);
        assert_eq!((report.envelope, report.len), (envelope, len));
        let accepted = len.min(room);
        match failure {
            Some(Failure::Fault(_)) => assert!(self.has_gpu_failed(id)),
            Some(Failure::SenderFailed) => assert!(self.has_gpu_failed(send)),
            _ => {
                assert_eq!(failure, (len > room).then_some(&Failure::Truncated));
                assert!(!self.has_gpu_failed(id) && !post.is_gated && !sent.is_gated);
                if accepted > 0 {
                    self.judge_route(id, report, accepted);
                }
                assert!(!post.buffer.wish.is_hollow || self.history(id).landed == accepted);
                return (Some(send), accepted);
            }
        }
        (None, accepted)
    }

    /// The route reported is the one that the bytes took, and the best that was not refused.
    fn judge_route(&self, id: usize, report: &Report, accepted: usize) {
        let (post, history) = (&self.posts[id], self.history(id));
        let limits = self.setup.limits(self.setup.link(post.rank, report.envelope.peer as usize));
        let is_device = post.buffer.wish.kind == Kind::Device;
        let takes_device = limits.hmem && self.setup.config.hmem_allowed;
        let has_gaps = post.buffer.wish.has_gaps();
        let needs_packing =
            has_gaps && !(limits.one_node && self.setup.takes_layouts && !is_device);
        let expected = match history.offer_route {
            Some(route) => (route, false),
            None if accepted <= EAGER && limits.one_node => (Route::Ring, is_device),
            None if accepted <= limits.inject && !limits.one_node => (Route::Inject, is_device),
            None if accepted <= EAGER => (Route::Eager, is_device),
            None if history.was_refused || needs_packing || (is_device && !takes_device) => {
                (Route::Staged, true)
            }
            None if limits.one_node => (Route::Ring, false),
            None => (Route::Direct, false),
        };
        let context = (&post.buffer.wish, report, history);
        assert_eq!((report.path.route, report.path.staged), expected, "{context:?}");
        assert_eq!(
            history.was_copied,
            report.path.staged && (is_device || !has_gaps),
            "{context:?}"
        );
        let is_in_fragments = accepted > EAGER && matches!(expected.0, Route::Ring | Route::Direct);
        assert_eq!(history.was_in_fragments, is_in_fragments, "{context:?}");
    }

    /// Checks that a rank lists the receives and messages that the model has waiting.
    pub(crate) fn judge_lists(&self, rank: usize) {
        let it = &self.ranks[rank];
        if !self.is_modelled(rank) || it.model.is_closing {
            return;
        }
        let mut patterns: Vec<_> = it.engine.unmatched_receives().collect();
        for (pattern, _) in &it.model.posted {
            patterns.swap_remove(patterns.iter().position(|it| it == pattern).expect("listed"));
        }
        assert_eq!(patterns, []);
        let waiting = it.model.unexpected.iter().map(|it| it.1);
        let lens = waiting.chain(it.claimed.iter().map(|it| it.1));
        let expected: usize = lens.map(|send| self.posts[send].buffer.wish.len + 1).sum();
        assert_eq!(
            it.engine.unexpected_messages().map(|(_, len)| len + 1).sum::<usize>(),
            expected
        );
        let is_unfinished = |&(&post, &id): &_| {
            let post: &crate::job::Post = &self.posts[post];
            post.send.is_some() && !it.engine.requests()[id].has_ended()
        };
        let unfinished = it.pending.iter().filter(is_unfinished).count();
        assert_eq!(it.engine.unfinished_sends().count(), unfinished);
    }

    /// Checks that nothing is pending, held or registered, and no buffer was written late.
    pub fn check_nothing_is_left(&self) {
        for (rank, it) in self.ranks.iter().enumerate() {
            assert!(it.pending.is_empty(), "rank {rank} is stalled on {:?}", it.pending);
            if !self.is_modelled(rank) {
                continue;
            }
            assert_eq!(it.engine.holdings(), Holdings::default(), "rank {rank}");
            assert!(!it.engine.needs_progress());
            let fabric = &mut *self.fabric.get();
            for port in &fabric.ports[rank] {
                let mut registered = port.registrations.values();
                assert!(registered.all(|&(span, _)| fabric.memory.region(span).is_staging));
                assert!(port.posted.is_empty());
            }
            let given = (0..self.ranks.len() as u32).map(|peer| it.engine.room_given_to(peer));
            assert!(given.sum::<usize>() <= self.setup.config.eager_room);
            for (peer, far) in self.ranks.iter().enumerate() {
                let has = it.engine.credit_with(peer as u32);
                let is_open =
                    self.victim != Some(peer) && !it.model.is_closing && !far.model.is_closing;
                assert!(has == far.engine.room_given_to(rank as u32) || !is_open, "credit is lost");
            }
        }
        let fabric = self.fabric.get();

        self.posts.iter().for_each(|post| post.buffer.check_untouched(&fabric.memory));
    }
}
