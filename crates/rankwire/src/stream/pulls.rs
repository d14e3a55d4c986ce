//! Large messages between stream calls on one node, which the receiver's stream copies by IPC.
//!
//! Their requests stay gated while the two ends settle that. If they cannot, or one keeps the other
//! waiting for longer than the bus would take, the gates open on the relays as for any message.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use gpu_mem::{CopyList, DirectStream};
use netmod_shm::{Offered, Pull, Reachable};
use rankwire_core::{Fault, Path, Reason, RequestId, Route};

use super::lists::Lists;
use super::messages::Message;
use super::passage::{Access, LONGEST_EARLY, Passage};
use super::{Region, Stream};
use crate::communicator::Context;
use crate::peer_memory::node_of;
use crate::progress::Worker;
use crate::{Error, Result};

const PULLED: Path = Path {
    route: Route::Ipc,
    staged: false,
    reason: Reason("the receiver's stream copies from the sender's buffer"),
};

/// How long an end waits for the other: about as long as the way through the host would take.
fn patience(len: usize) -> Duration {
    Duration::from_millis(1) + Duration::from_nanos(len as u64 / 10)
}

enum End {
    Send(Arc<Offered>),
    /// With the offer that it has matched, and where that lies once it is mapped.
    Receive(Option<Pull>, Option<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Undecided,
    /// The receiver's stream makes the copy.
    Pulling,
    /// The sender's stream copies it to the relay.
    Saving,
    /// Its request has ended, or its gate is open.
    Settled,
}

/// One message that may be pulled.
struct Candidate {
    /// Its place in the call.
    place: usize,
    peer: u32,
    memory: (usize, usize, Attributes),
    end: End,
    id: Option<RequestId>,
    stage: Stage,
}

/// Those of one call.
#[derive(Default)]
pub(super) struct Pulls {
    candidates: Vec<Candidate>,
    /// That of the stream.
    context: usize,
    is_lone: bool,
    arrived_at: Option<Instant>,
    /// When the early list got its first copy.
    listed_at: Option<Instant>,
    has_started: bool,
}

impl Pulls {
    /// Picks the messages that may be pulled, offers the sends, and changes their access.
    pub fn plan(
        (context, stream): (&Context, &Stream),
        messages: &[Message],
        regions: &mut [(Region<'_>, Access)],
    ) -> Result<(Self, Option<Lists>)> {
        let (mut pulls, mut direct) = (Self::default(), None);
        (pulls.context, pulls.is_lone) = (stream.commands().handles().0, messages.len() == 1);
        let (mut offers, mut bytes) = (Vec::new(), [0, 0]);
        for (place, (message, (region, access))) in messages.iter().zip(regions).enumerate() {
            let is_long =
                (LONGEST_EARLY + 1..=CopyList::LONGEST_LINE).contains(&region.buffer.len());
            let span = region.buffer.contiguous().filter(|span| is_long && span.is_device());
            let Some((span, peer)) = span.zip(message.peer()) else { continue };
            if pulls.candidates.len() == CopyList::MOST_LINES
                || node_of(&mut context.progress.enter().worker, peer).is_none()
            {
                continue;
            }
            let Some(reaching) = DirectStream::new(&**stream.commands(), span.attributes(), false)
            else {
                continue;
            };
            let end = if *access == Access::Read {
                let mut entered = context.progress.enter();
                let node = node_of(&mut entered.worker, peer);
                let offered =
                    node.and_then(|it| it.offer_on_stream(peer as usize, &span, pulls.context));
                let Some(offered) = offered.map(Arc::new) else { continue };
                offers.push(Arc::clone(&offered));
                End::Send(offered)
            } else {
                End::Receive(None, None)
            };
            let is_receive = matches!(end, End::Receive(..));
            bytes[usize::from(is_receive)] += span.len();
            (*access, direct) =
                (if is_receive { Access::Pull } else { Access::Offer }, Some(reaching));
            let (memory, stage) =
                ((span.address(), span.len(), *span.attributes()), Stage::Undecided);
            pulls.candidates.push(Candidate { place, peer, memory, end, id: None, stage });
        }
        let lists = direct.map(|it| Lists::new((stream, &it), offers, bytes, pulls.is_lone));
        Ok((pulls, lists.transpose().map_err(Error::of_fault)?))
    }

    fn at(&mut self, place: usize) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|it| it.place == place)
    }

    /// What the RTS of a send should carry.
    pub fn note(&mut self, place: usize) -> Option<u64> {
        let End::Send(offered) = &self.at(place)?.end else { return None };
        Some(offered.note())
    }

    pub fn note_posted(&mut self, place: usize, id: RequestId) {
        self.at(place).into_iter().for_each(|it| it.id = Some(id));
    }

    /// Whether a message's request may be freed, once it has ended.
    pub fn has_let_go(&mut self, place: usize) -> bool {
        self.at(place).is_none_or(|it| it.stage == Stage::Settled)
    }

    /// Whether the stream and the peers need nothing more of this.
    pub fn are_settled(&self) -> bool {
        self.candidates.iter().all(|it| it.stage == Stage::Settled)
    }

    /// Returns whether anything moved.
    pub fn advance(&mut self, worker: &mut Worker, passage: &Passage) -> bool {
        let Some(lists) = passage.lists.as_ref() else { return false };
        let arrival = passage.has_arrived();
        let now = Instant::now();
        let waited = (arrival == Ok(true)).then(|| now - *self.arrived_at.get_or_insert(now));
        let early = lists.early();
        let longest = self.candidates.iter().map(|it| it.memory.1).max().unwrap_or(0);
        // What is listed may be all that keeps the other messages from coming.
        let is_overdue = self.listed_at.is_some_and(|at| now - at > patience(longest));
        let has_copied = match early {
            Some(early) => {
                self.has_started && early.end.is_set() != Ok(false) || passage.has_passed()
            }
            None => passage.has_passed(),
        };
        let mut has_moved = false;
        for it in &mut self.candidates {
            let (before, id) = (it.stage, it.id.expect("it has been posted"));
            let must_decide =
                is_overdue || arrival.is_err() || worker.engine.requests()[id].has_ended();
            let turn = Turn { worker, passage, lists, id, waited, must_decide, has_copied };
            it.stage = match it.end {
                _ if before == Stage::Settled => continue,
                End::Send(_) => it.advance_send(turn),
                End::Receive(..) => it.advance_receive(turn, self.context, self.is_lone),
            };
            has_moved |= it.stage != before;
            if it.stage == Stage::Saving
                || it.stage == Stage::Pulling && matches!(it.end, End::Receive(..))
            {
                self.listed_at.get_or_insert(now);
            }
        }
        if !self.has_started && self.candidates.iter().all(|it| it.stage != Stage::Undecided) {
            self.has_started = true;
            early.into_iter().for_each(|early| early.start.set());
        }
        has_moved
    }
}

/// What one look at a candidate needs.
struct Turn<'a> {
    worker: &'a mut Worker,
    passage: &'a Passage,
    lists: &'a Lists,
    id: RequestId,
    /// The time since the stream arrived, if it has.
    waited: Option<Duration>,
    must_decide: bool,
    /// Whether the stream has run the list that this call's pulls are in.
    has_copied: bool,
}

impl Candidate {
    fn relay(&self, passage: &Passage, verdict: Result<(), Fault>) -> Stage {
        passage.open(self.place, verdict);
        Stage::Settled
    }

    fn advance_send(&self, turn: Turn<'_>) -> Stage {
        let (End::Send(offered), (address, len, _)) = (&self.end, self.memory) else {
            unreachable!()
        };
        let (offer, has_ended) =
            (offered.offer(), turn.worker.engine.requests()[turn.id].has_ended());
        match self.stage {
            Stage::Saving if turn.has_copied => return self.relay(turn.passage, Ok(())),
            Stage::Saving => return Stage::Saving,
            _ if offer.standing().is_copied() => turn.worker.engine.end_gated(turn.id, PULLED),
            _ if has_ended => _ = offer.close(),
            _ if offer.standing().is_claimed() => return Stage::Pulling,
            _ if turn.passage.fault().is_some() && offer.close() => {
                return self.relay(turn.passage, Ok(()));
            }
            _ => {
                let node = node_of(turn.worker, self.peer);
                node.into_iter().for_each(|it| it.serve_offer(self.peer as usize, offered));
                let Some(waited) = turn.waited else { return Stage::Undecided };
                offer.mark_ready();
                let standing = offer.standing();
                let Some(early) = turn.lists.early() else {
                    let broken = || Fault::Gpu("the receiver's GPU has failed".into());
                    let is_broken = standing.is_closed();
                    return if is_broken {
                        self.relay(turn.passage, Err(broken()))
                    } else {
                        self.stage
                    };
                };
                let has_hope = (standing.has_interest() || offered.expects_interest)
                    && !(turn.must_decide || standing.is_closed() || waited > patience(len));
                if has_hope || !offer.close() {
                    return Stage::Undecided;
                }
                // SAFETY: the stream keeps the region and the relay, and only this activity lists.
                unsafe { early.list.push(turn.passage.place_in_relay(self.place), address, len) };
                return Stage::Saving;
            }
        }
        Stage::Settled
    }

    fn advance_receive(&mut self, turn: Turn<'_>, context: usize, is_lone: bool) -> Stage {
        let (End::Receive(pull, source), peer) = (&mut self.end, self.peer) else { unreachable!() };
        let (address, capacity, attributes) = self.memory;
        if let (Stage::Pulling, Some(pull)) = (self.stage, &pull) {
            if !turn.has_copied {
                return Stage::Pulling;
            }
            pull.offer().mark_copied();
            turn.worker.engine.end_gated(turn.id, PULLED);
            return Stage::Settled;
        }
        if pull.is_none() {
            *pull = match turn.worker.engine.note_for(turn.id) {
                None if !turn.must_decide => return Stage::Undecided,
                note => note.flatten().and_then(|note| {
                    node_of(turn.worker, peer)?.pull(peer as usize, note, attributes, context)
                }),
            };
        }
        let Some(pull) = pull else { return self.relay(turn.passage, Ok(())) };
        if source.is_none() {
            match node_of(turn.worker, peer).map(|it| it.reach(peer as usize, pull)) {
                Some(Reachable::Later) => {}
                Some(Reachable::At(address, shares_gpu)) => {
                    *source = Some(address);
                    if is_lone {
                        pull.offer().promise(shares_gpu);
                    }
                }
                _ => _ = pull.offer().close(),
            }
        }
        if let Some(source) = source.filter(|_| turn.waited.is_some() && pull.offer().claim()) {
            let len = turn.worker.engine.requests()[turn.id].report().len.min(capacity);
            let list = turn.lists.early().map(|it| &it.list).or(turn.lists.late.as_ref());
            // SAFETY: the sender keeps its buffer under our claim, the pull keeps it mapped, the
            // stream keeps the region, and only this activity lists.
            unsafe { list.expect("a receive has a list").push(address, source, len) };
            if is_lone {
                turn.passage.try_release();
            }
            return Stage::Pulling;
        }
        let is_closed =
            pull.offer().standing().is_closed() || turn.must_decide && pull.offer().close();
        if is_closed { self.relay(turn.passage, Ok(())) } else { Stage::Undecided }
    }
}
