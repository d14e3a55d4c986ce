//! Starts one-sided operations, and finds out when they have ended.

use rustc_hash::FxHashMap;

use super::record::{Verb, verdict};
use super::scratch::Messages;
use super::{Failure, Lock, Operation, Place, Rule, tag};
use crate::{Buffer, Engine, Envelope, Remote, Report, Span};

/// The most host bytes that travel inside a record. Longer ones would cost more to copy twice than
/// a message of their own does.
const INLINE: usize = 4 << 10;
/// Records leave once they are this many bytes.
const BATCH: usize = 8 << 10;
/// A long accumulate is cut into parts of about this size, which bounds the target's scratch memory.
const PART_ON_HOST: usize = 256 << 10;
const PART_ON_GPU: usize = 32 << 20;
/// A lone operation is accessed from this fraction of the usual size.
const LONE_ACCESS_SHARE: usize = 8;
/// With this many messages to one target under way, the caller should wait.
const MOST_PENDING: usize = 1024;

/// The target of an operation.
#[derive(Clone, Copy)]
pub struct Peer<A> {
    /// Its rank in the job.
    pub rank: u32,
    /// Whether its window may be device memory.
    pub is_on_gpu: bool,
    /// Where its window starts, if the transport reaches that with no help from the target.
    pub remote: Option<Remote>,
    /// Its window's device memory, if this rank has mapped that, with this rank's own number.
    pub mapped: Option<(Span<A>, u32)>,
}

/// What a message is for.
#[derive(Clone, Copy)]
enum Due {
    /// A send, or an operation that a transport carries out alone.
    End,
    /// So many bytes of the window. A target that cannot give them sends none.
    Bytes(usize),
    Verdict,
}

/// Stands for all that had been started on one target when it was made.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    peer: u32,
    messages: u64,
}

struct Link {
    records: Vec<u8>,
    messages: Messages<Due>,
    /// How many of those have ended.
    ended: u64,
    /// The target has been asked for something that no answer will confirm.
    is_unconfirmed: bool,
    /// The provider may reach the window once so many messages have ended, since a lock is then held.
    locked_at: u64,
    /// It is in the list of busy links.
    is_listed: bool,
    /// The first failure since the last one was taken.
    failure: Option<Failure>,
}

/// One rank's operations on one window. Their buffers must stay until they have ended.
pub struct Origin {
    communicator: u32,
    links: FxHashMap<u32, Link>,
    /// The targets that have been used since [`Self::busy`] last found them idle.
    busy: Vec<u32>,
}

impl Origin {
    /// The communicator is the window's own.
    pub fn new(communicator: u32) -> Self {
        Self { communicator, links: FxHashMap::default(), busy: Vec::new() }
    }

    #[inline]
    fn link(&mut self, peer: u32) -> &mut Link {
        let link = self.links.entry(peer).or_insert_with(|| Link {
            records: Vec::new(),
            messages: Messages::new(self.communicator, None),
            ended: 0,
            is_unconfirmed: false,
            locked_at: 0,
            is_listed: false,
            failure: None,
        });
        if !std::mem::replace(&mut link.is_listed, true) {
            self.busy.push(peer);
        }
        link
    }

    /// Starts an operation on some bytes of a window, which the caller has checked if it has a
    /// `remote`. If too much is then under way, it gives a ticket that the caller should wait for.
    #[inline]
    pub fn start<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        Peer { rank: peer, is_on_gpu, remote, mapped }: Peer<A>,
        place: &Place,
        operation: Operation<'_, A>,
    ) -> Option<Ticket> {
        let to = Envelope { communicator: self.communicator, peer, tag: tag::DATA };
        let link = self.link(peer);
        let remote = remote.filter(|_| {
            let limits = engine.limits_for(peer);
            // Records pay off in batches, so a lone operation leaves them sooner.
            let is_alone = limits.one_node && link.records.is_empty() && link.messages.is_empty();
            let least = limits.access_from / if is_alone { LONE_ACCESS_SHARE } else { 1 };
            link.ended >= link.locked_at
                && place.layout.is_none()
                && (least..limits.access_below).contains(&place.len)
        });
        let mapped = mapped
            .filter(|_| link.ended >= link.locked_at)
            .and_then(|(window, own)| Some((place.within(window, 0)?, own)));
        match (operation, &mapped) {
            (Operation::Put(from), Some((to, own))) => link.copy(engine, *own, to, from),
            (Operation::Get(to), Some((from, own))) => link.copy(engine, *own, to, from),
            (Operation::Put(own) | Operation::Get(own), _)
                if remote.is_some() && !own.has_layout() =>
            {
                let writes = matches!(operation, Operation::Put(_));
                link.access(engine, to, (place, remote.unwrap_or_default()), own.memory(), writes);
            }
            (Operation::Put(from), _) => {
                link.ask(engine, peer, (Verb::Put, place), Some(from), None)
            }
            (Operation::Get(to), _) => link.ask(engine, peer, (Verb::Get, place), None, Some(to)),
            (Operation::Accumulate(update, operand, old), _) => {
                let verb = Verb::Accumulate(update, old.is_some());
                // On a GPU, the old elements may leave before the new ones are stored.
                link.is_unconfirmed |= is_on_gpu;
                let most = if is_on_gpu { PART_ON_GPU } else { PART_ON_HOST };
                let step = most.next_multiple_of(update.element.into());
                if place.len <= step {
                    link.ask(engine, peer, (verb, place), Some(operand), old);
                }
                for offset in (0..place.len).step_by(step).take_while(|_| place.len > step) {
                    let len = step.min(place.len - offset);
                    let operand = (update.rule != Rule::Keep).then(|| operand.part(offset, len));
                    let (place, old) =
                        (place.part(offset, len), old.map(|it| it.part(offset, len)));
                    link.ask(engine, peer, (verb, &place), operand.as_ref(), old.as_ref());
                }
            }
        }
        (link.messages.len() >= MOST_PENDING).then(|| {
            let all = link.send_records(engine, peer);
            Ticket { messages: all.messages - MOST_PENDING as u64 / 2, ..all }
        })
    }

    /// Has the later operations wait for a lock. It is asked for along with the first of them.
    pub fn lock(&mut self, peer: u32, lock: Lock) {
        let link = self.link(peer);
        link.note(Verb::Lock(lock));
        link.locked_at = u64::MAX;
    }

    /// Has the target count a signal once the earlier operations have taken effect. If it has a
    /// `remote` or is `mapped`, the caller first waits for [`Self::flush_local`], and so it does before an unlock.
    pub fn signal<A: Copy>(&mut self, engine: &mut Engine<A>, peer: u32) {
        let link = self.link(peer);
        link.note(Verb::Signal);
        link.send_records(engine, peer);
    }

    /// Gives a ticket that ends when the buffers of the operations so far are free.
    pub fn flush_local<A: Copy>(&mut self, engine: &mut Engine<A>, peer: u32) -> Ticket {
        let link = self.link(peer);
        // Inline data has been copied, and can go on waiting for company.
        if link.messages.is_empty() { link.ticket(peer) } else { link.send_records(engine, peer) }
    }

    /// Gives a ticket that ends when they have taken effect too, and a lock has been released.
    pub fn flush<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        peer: u32,
        unlock: Option<Lock>,
    ) -> Ticket {
        let link = self.link(peer);
        if link.is_unconfirmed || unlock.is_some() {
            link.note(Verb::Flush(unlock));
            link.is_unconfirmed = false;
            let nothing = Span::empty(engine.host()).into();
            link.messages.receive(engine, (peer, tag::ANSWER), &nothing, Due::Verdict);
            link.locked_at = link.locked_at.min(link.ticket(peer).messages);
        }
        link.send_records(engine, peer)
    }

    /// The targets that may need a flush.
    pub fn busy(&mut self) -> Vec<u32> {
        self.busy.retain(|peer| {
            let link = self.links.get_mut(peer).expect("a busy target has a link");
            link.is_listed =
                link.is_unconfirmed || !link.messages.is_empty() || link.failure.is_some();
            link.is_listed
        });
        self.busy.clone()
    }

    /// Whether all that a ticket stands for has ended.
    #[inline]
    pub fn has_ended<A: Copy>(&mut self, engine: &mut Engine<A>, ticket: Ticket) -> bool {
        let Some(link) = self.links.get_mut(&ticket.peer) else { return true };
        while link.ended < ticket.messages {
            let Some((report, due, _)) = link.messages.pop(engine) else { return false };
            link.ended += 1;
            if let Err(failure) = due.check(report) {
                link.failure.get_or_insert(failure);
            }
        }
        true
    }

    /// The first failure on a ticket's target since the last that was taken.
    pub fn take_failure(&mut self, ticket: Ticket) -> Option<Failure> {
        self.links.get_mut(&ticket.peer)?.failure.take()
    }
}

impl Ticket {
    /// The target.
    pub fn peer(self) -> u32 {
        self.peer
    }
}

impl Link {
    /// Hands a put or a get to the provider, fragment by fragment. What it refuses goes by messages.
    fn access<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        to: Envelope,
        (place, window): (&Place, Remote),
        own: Span<A>,
        writes: bool,
    ) {
        let most = engine.limits_for(to.peer).bulk;
        for offset in (0..place.len).step_by(most) {
            let remote =
                Remote { address: window.address + (place.offset + offset) as u64, ..window };
            let rest = own.part(offset, place.len - offset);
            let Some(id) = engine.access(to, rest.part(0, most.min(rest.len())), remote, writes)
            else {
                let (place, rest) = (&place.part(offset, rest.len()), &rest.into());
                return match writes {
                    true => self.ask(engine, to.peer, (Verb::Put, place), Some(rest), None),
                    false => self.ask(engine, to.peer, (Verb::Get, place), None, Some(rest)),
                };
            };
            self.messages.track(engine, id, Due::End);
        }
    }

    /// Has this rank's GPU make a copy, as a message to the rank itself.
    fn copy<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        own: u32,
        to: &Buffer<A>,
        from: &Buffer<A>,
    ) {
        self.messages.receive(engine, (own, tag::MAPPED), to, Due::End);
        self.messages.send(engine, (own, tag::MAPPED), from, Due::End);
    }

    fn note(&mut self, verb: Verb) {
        verb.write(&Place::run(0, 0), false, &mut self.records);
        self.is_unconfirmed = true;
    }

    #[inline]
    fn ask<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        peer: u32,
        (verb, place): (Verb, &Place),
        data: Option<&Buffer<A>>,
        answer: Option<&Buffer<A>>,
    ) {
        let apart = data.filter(|it| it.len() > INLINE || it.is_device() && !it.is_empty());
        verb.write(place, apart.is_none(), &mut self.records);
        if let Some(inline) = data.filter(|it| apart.is_none() && !it.is_empty()) {
            let start = self.records.len();
            self.records.resize(start + inline.len(), 0);
            inline.pack(0, &mut self.records[start..]);
        }
        // An answer confirms an operation that has no other message.
        self.is_unconfirmed |= answer.is_none() || apart.is_some();
        if let Some(to) = answer {
            self.messages.receive(engine, (peer, tag::ANSWER), to, Due::Bytes(place.len));
        }
        if apart.is_some() || place.len > INLINE || self.records.len() >= BATCH {
            self.send_records(engine, peer);
        }
        if let Some(from) = apart {
            self.messages.send(engine, (peer, tag::DATA), from, Due::End);
        }
    }

    #[inline]
    fn send_records<A: Copy>(&mut self, engine: &mut Engine<A>, peer: u32) -> Ticket {
        if !self.records.is_empty() {
            self.messages.send_bytes(engine, (peer, tag::RECORDS), &mut self.records, Due::End);
        }
        self.ticket(peer)
    }

    fn ticket(&self, peer: u32) -> Ticket {
        Ticket { peer, messages: self.ended + self.messages.len() as u64 }
    }
}

impl Due {
    #[inline]
    fn check(self, report: Report) -> Result<(), Failure> {
        match (self, report.failure.map(|failure| *failure)) {
            (Self::Verdict, Some(crate::Failure::Truncated)) if report.len == verdict::OUTSIDE => {
                Err(Failure::Outside)
            }
            (_, Some(crate::Failure::Truncated | crate::Failure::SenderFailed)) => {
                Err(Failure::AtTarget)
            }
            (_, Some(failure)) => Err(Failure::Message(failure)),
            (Self::Bytes(len), None) if report.len != len => Err(Failure::Outside),
            (_, None) => Ok(()),
        }
    }
}
