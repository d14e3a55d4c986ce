//! Joins rings, fragments and offers into a [`Transport`].

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use gpu_attr::Attributes;
use rankwire_core::single_copy::End;
use rankwire_core::single_copy::Wait;
use rankwire_core::{
    Attached, Fault, Fragment, Limits, MAX_HEAD, Mappable, Offer, Posted, Reason, Registration,
    Remote, SharedMemory, Sink, Sleep, Token, Transport,
};

use crate::copying::{self, Copiers, Gpu, Offered, Offers, Pull, Reachable};
use crate::descriptors::Label;
use crate::eager_pool::EagerPool;
use crate::fragments::Fragments;
use crate::loans::Loan;
use crate::mail::{self, Mail};
use crate::node::Node;
use crate::ring::Kind;
use crate::watch::coarse_now;
use crate::{Buffer, Config, EAGER, IpcCounts, Span, Strided, shared_memory};

/// From these sizes one copy beats two through a ring, with a system call and without, even if the
/// sender has just written its buffer.
const OFFER_FROM: usize = EAGER + 1;
const MAPPED_OFFER_FROM: usize = 8 << 10;
/// For these sizes a put or a get by the kernel beats one that the target carries out.
const ACCESS: Range<usize> = (4 << 10) + 1..160 << 10;
/// From this size a GPU uploads a fragment from its sender's staging, which must be pinned for that.
const UPLOAD_FROM: usize = 64 << 10;
/// How often a rank that only polls looks for lost peers.
const CHORES_EVERY: Duration = Duration::from_millis(20);
const PLAIN_POLLS: u32 = 15;
/// Enough to empty a ring.
const POLLS_AFTER_FAULT: u32 = 24;
/// Of memory that is also received into. The only such memory that is sent from is staging.
const BOTH_WAYS: Registration = Registration(1);
const NOT_SERVED: u16 = u16::MAX;

/// The transport between the ranks of one node.
pub struct ShmTransport {
    node: Node,
    mail: Mail,
    pool: EagerPool,
    fragments: Fragments,
    offers: Offers,
    copiers: Copiers,
    /// The offers of fragments that a poll has ended, each with whether it was copied.
    ended_loans: Vec<(Loan, bool)>,
    /// Each rank's number among the node's members.
    member_of: Vec<u16>,
    is_armed: bool,
    /// The polls still to come that look only at the inbox. Whatever starts other work sets 0.
    plain_polls: u32,
    polls_since_fault: u32,
    /// How many of the node's lost members the sink has heard of.
    losses_told: usize,
    chores_due: Duration,
}

impl ShmTransport {
    pub(crate) fn new(node: Node, size: usize, config: &Config) -> Self {
        let mut member_of = vec![NOT_SERVED; size];
        for (index, member) in node.members.iter().enumerate() {
            member_of[member.rank] = index as u16;
        }
        Self {
            mail: Mail::new(&node),
            pool: EagerPool::new(),
            fragments: Fragments::default(),
            offers: copying::offers(&node, config),
            copiers: Copiers::new(&node, config),
            ended_loans: Vec::new(),
            node,
            member_of,
            is_armed: false,
            plain_polls: 0,
            polls_since_fault: 0,
            losses_told: 0,
            chores_due: Duration::ZERO,
        }
    }

    /// Whether the node's segment has come, which it does in a poll once the node's lowest rank
    /// has connected. Until then every packet is [`Posted::Busy`].
    pub fn is_joined(&self) -> bool {
        self.node.is_joined
    }

    /// What has been done with GPU memory so far.
    pub fn ipc_counts(&self) -> IpcCounts {
        self.copiers.gpu.counts()
    }

    /// Leaves a copy of a descriptor with a peer, and says whether it could.
    pub fn pass_descriptor(&self, peer: usize, key: u64, descriptor: BorrowedFd<'_>) -> bool {
        self.member(peer)
            .is_ok_and(|it| self.node.send(it, Label::Uncached(key), descriptor).is_ok())
    }

    /// Takes a descriptor that a peer is known to have passed.
    pub fn take_descriptor(&mut self, peer: usize, key: u64) -> Option<OwnedFd> {
        self.node.take_descriptor(self.member(peer).ok()?, Label::Uncached(key))
    }

    /// Offers the buffer of a stream call to a peer's, unless the peer could not map it. The
    /// stream's kernels reach it, and are those of `context`.
    pub fn offer_on_stream(&mut self, peer: usize, span: &Span, context: usize) -> Option<Offered> {
        let member = self.member(peer).ok()?;
        self.node.watch(member);
        self.copiers.gpu.offer_on_stream(&self.node, member, (span, context))
    }

    /// Gives the receiver of such an offer what it has asked for. It calls no driver.
    pub fn serve_offer(&self, peer: usize, offered: &Offered) {
        self.member(peer).into_iter().for_each(|member| offered.serve(&self.node, member));
    }

    /// Takes up a peer's offer, for a receive into `own` memory on a stream of `context`.
    pub fn pull(
        &mut self,
        peer: usize,
        note: u64,
        own: Attributes,
        context: usize,
    ) -> Option<Pull> {
        let member = self.member(peer).ok()?;
        self.node.watch(member);
        Some(Gpu::pull(&self.node, member, note, (own, context)))
    }

    /// Where that stream finds the offered buffer. It calls no driver.
    pub fn reach(&mut self, peer: usize, pull: &mut Pull) -> Reachable {
        let Ok(member) = self.member(peer) else { return Reachable::Never };
        self.copiers.gpu.reach_for_stream(&mut self.node, member, pull)
    }

    #[inline]
    fn member(&self, rank: usize) -> Result<usize, Fault> {
        match self.member_of.get(rank) {
            Some(&member) if member != NOT_SERVED => Ok(usize::from(member)),
            _ => Err(not_served(rank)),
        }
    }

    #[inline(never)]
    fn send_any_packet(&mut self, to: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        if head.len() > MAX_HEAD || payload.len() > EAGER {
            return Err(too_long(head.len(), payload.len()));
        }
        let pooled = self.pool.fill(&self.node, head, payload);
        let is_taken = self.mail.send(&self.node, to, |ring| match &pooled {
            Some(packet) => ring.push_note(Kind::Pooled, bytemuck::bytes_of(packet)),
            None => ring.push_packet(head, payload),
        });
        if let Some(packet) = pooled.filter(|_| !is_taken) {
            self.pool.keep(&self.node, packet);
        }
        Ok(if is_taken { Posted::Taken } else { Posted::Busy })
    }

    /// Empties the inbox into `sink`, within bounds. Returns whether anything came.
    #[inline(always)]
    fn receive(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let (node, mut stray) = (&self.node, None);
        let came = self.mail.receive(node, |kind, source, record| {
            let peer = node.members[source].rank;

            match kind {
                Kind::Packet => {
                    self.pool.note_in_ring(record.len());
                    sink.packet(peer, record)
                }
                Kind::Pooled => self.pool.open(node, record, |packet| sink.packet(peer, packet)),
                Kind::Cell => {
                    if self.fragments.land(source, record, sink).is_none()
                        && !node.lost.contains(&source)
                    {
                        stray = Some(peer);
                    }
                    self.plain_polls = 0;
                    false
                }
            }
        });
        stray.map_or(Ok(came), |peer| Err(unposted(peer)))
    }

    #[inline(never)]
    fn poll_in_full(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        if std::mem::take(&mut self.is_armed) {
            self.node.calm(self.node.me).get_up();
        }
        self.copiers.gpu.contention.note_poll();
        let was_joined = self.node.is_joined;
        // Offers name a process by its id, so they need fresh news of its end.
        self.do_chores_if_due();
        let came = self.receive(sink)?;
        let mut moved = came;
        if let Some(fault) = &self.node.fault {
            // What has been sent is delivered first, unless others keep the inbox busy.
            self.polls_since_fault += 1;
            let may_wait = moved && self.polls_since_fault < POLLS_AFTER_FAULT;
            return if may_wait { Ok(true) } else { Err(fault.clone()) };
        }
        let (has_fragments, has_offers) = (self.fragments.is_sending(), !self.offers.is_idle());
        if has_fragments {
            moved |= self.fragments.advance(&self.node, &mut self.mail);
            moved |= self.fragments.borrow(&mut self.copiers.on(&mut self.node), &mut self.offers);
            moved |= self.fragments.report(sink);
        }
        if has_offers {
            let node = &mut self.copiers.on(&mut self.node);
            moved |= self.offers.poll(node, |token, verdict| match Loan::of(token) {
                Some(loan) => self.ended_loans.push((loan, verdict.is_ok())),
                None => sink.offer_done(token, verdict),
            });
            while let Some((loan, is_copied)) = self.ended_loans.pop() {
                self.fragments.settle(loan, is_copied, sink);
            }
        }
        if !self.node.lost.is_empty() {
            moved |= self.deal_with_losses(came, sink);
        } else if was_joined && !has_fragments && !has_offers {
            self.plain_polls = PLAIN_POLLS;
        }
        Ok(moved || was_joined != self.node.is_joined)
    }

    /// Tells the sink of new losses, and ends what waits for the lost. Returns whether it told of any.
    #[cold]
    fn deal_with_losses(&mut self, has_mail: bool, sink: &mut dyn Sink) -> bool {
        let told = self.losses_told;
        if told < self.node.lost.len() {
            // What a lost peer sent is delivered first, unless others keep the inbox busy.
            self.polls_since_fault += 1;
            if has_mail && self.polls_since_fault < POLLS_AFTER_FAULT {
                return false;
            }
            (self.losses_told, self.polls_since_fault) = (self.node.lost.len(), 0);
        }
        for &member in &self.node.lost[told..] {
            self.offers.lose(member);
            sink.peer_lost(self.node.members[member].rank);
        }
        self.node.lost.iter().for_each(|&member| self.fragments.write_off(member));
        told < self.losses_told
    }

    #[inline(never)]
    fn do_chores_if_due(&mut self) {
        let now = coarse_now();
        if now >= self.chores_due || !self.node.is_joined {
            self.chores_due = now + CHORES_EVERY;
            self.node.look_thoroughly();
            if !self.node.lost.is_empty() {
                self.mail.pass_abandoned(&self.node);
            }
        }
    }
}

#[cold]
fn not_served(rank: usize) -> Fault {
    Fault::Transport(format!(
        "shared memory does not reach rank {rank}; set RANKWIRE_TRANSPORT=auto"
    ))
}

#[cold]
fn unposted(peer: usize) -> Fault {
    Fault::Transport(format!(
        "shared memory: rank {peer} sent more than was posted for; run the same rankwire on every \
         rank"
    ))
}

#[cold]
fn too_long(head: usize, payload: usize) -> Fault {
    Fault::Transport(format!(
        "shared memory: a packet of {head} + {payload} bytes exceeds {MAX_HEAD} + {EAGER}"
    ))
}

const OTHER_NODE: Reason = Reason("the peer is not on this node");
const HOST_ONLY: Reason = Reason("shared-memory rings carry only host memory");

fn require_host(span: &Span) -> Result<(), Fault> {
    if span.is_device() && !span.is_empty() {
        return Err(Fault::Transport(HOST_ONLY.0.to_owned()));
    }
    Ok(())
}

impl Transport<Attributes> for ShmTransport {
    fn limits(&self) -> Limits {
        Limits {
            inject: EAGER,
            eager: EAGER,
            bulk: isize::MAX as usize,
            staged_bulk: isize::MAX as usize,
            hmem: false,
            one_node: true,
            offer_from: OFFER_FROM,
            mapped_offer_from: MAPPED_OFFER_FROM,
            access_from: ACCESS.start,
            access_below: ACCESS.end,
            coalesces: false,
        }
    }

    #[inline]
    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        let member = self.member(peer)?;
        if self.mail.send_tiny(&self.node, member, head, payload) {
            return Ok(Posted::Taken);
        }
        self.send_any_packet(member, head, payload)
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Fault> {
        if self.fragments.is_sending() {
            self.fragments.advance(&self.node, &mut self.mail);
        }
        if !self.offers.is_idle() {
            self.offers.flush(&mut self.copiers.on(&mut self.node));
        }
        Ok(())
    }

    fn register(&mut self, span: Span, writable: bool) -> Result<Registration, Reason> {
        if span.is_device() { Err(HOST_ONLY) } else { Ok(Registration(writable.into())) }
    }

    fn release(&mut self, _registration: Registration) {}

    fn receive_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        self.receive_laid_out(fragment, &fragment.span.into())
    }

    fn receive_for_gpu(
        &mut self,
        Fragment { peer, lane, span, token, .. }: Fragment<Attributes>,
        target: Span,
        delivered: Token,
    ) -> Result<Posted, Fault> {
        let member = self.member(peer)?;
        require_host(&span)?;
        let can_upload = self.copiers.gpu.may_map() && !self.node.shares_process(member);
        let onward = (can_upload && target.len() >= UPLOAD_FROM).then_some((target, delivered));
        self.fragments.receive(member, (lane, span.into(), token), onward);
        Ok(Posted::Taken)
    }

    fn send_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        let Fragment { peer, lane, span, registration, token } = fragment;
        require_host(&span)?;
        self.plain_polls = 0;
        let (member, is_staged) = (self.member(peer)?, registration == BOTH_WAYS);
        let copying = (&mut self.copiers.on(&mut self.node), &mut self.offers);
        self.fragments.lend(copying, member, (lane, span, token), is_staged);
        Ok(Posted::Taken)
    }

    fn takes_layouts(&self) -> bool {
        true
    }

    fn receive_laid_out(
        &mut self,
        fragment: Fragment<Attributes>,
        part: &Buffer,
    ) -> Result<Posted, Fault> {
        let member = self.member(fragment.peer)?;
        require_host(&fragment.span)?;
        self.fragments.receive(member, (fragment.lane, part.clone(), fragment.token), None);
        Ok(Posted::Taken)
    }

    fn send_laid_out(
        &mut self,
        fragment: Fragment<Attributes>,
        part: &Buffer,
    ) -> Result<Posted, Fault> {
        require_host(&fragment.span)?;
        self.plain_polls = 0;
        self.fragments.send(
            self.member(fragment.peer)?,
            fragment.lane,
            part.clone(),
            fragment.token,
        );
        Ok(Posted::Taken)
    }

    fn offer(&mut self, peer: usize, blocks: Strided, token: Token) -> Result<Offer, Reason> {
        let member = self.member(peer).map_err(|_| OTHER_NODE)?;
        if blocks.span.is_device() {
            self.copiers.gpu.admit(&self.node, member, &blocks)?;
        }
        self.plain_polls = 0;
        self.node.watch(member);
        self.offers.offer(&mut self.copiers.on(&mut self.node), member, blocks, token)
    }

    fn access(
        &mut self,
        Fragment { peer, span, token, .. }: Fragment<Attributes>,
        remote: Remote,
        writes: bool,
    ) -> Result<Posted, Fault> {
        require_host(&span)?;
        let (member, end) = (self.member(peer)?, if writes { End::Sender } else { End::Receiver });
        self.node.watch(member);
        self.do_chores_if_due();
        let theirs = remote.address as usize;
        if self.copiers.host.copy_by_kernel(&mut self.node, member, end, &span, theirs).is_err() {
            return Ok(Posted::Busy);
        }
        self.plain_polls = 0;
        self.fragments.note_ended(token, span.len());
        Ok(Posted::Taken)
    }

    fn locate(&mut self, span: &Span) -> Option<Mappable> {
        self.copiers.host.mappings.locate(span)
    }

    fn give_up_on(&mut self, peer: usize) {
        if let Ok(member) = self.member(peer) {
            self.node.watch(member);
            self.node.look_thoroughly();
            self.plain_polls = 0;
        }
    }

    fn expose_to(&mut self, peer: usize) -> bool {
        self.member(peer).is_ok_and(|peer| self.copiers.host.mappings.expose_to(&self.node, peer))
    }

    fn attach(&mut self, owner: usize, memory: &Mappable) -> Option<Attached> {
        let owner = self.member(owner).ok()?;
        let (address, region) = self.copiers.host.mappings.attach(&mut self.node, owner, memory)?;
        Some(Attached { address, mapping: region.map(|region| Arc::clone(region) as _) })
    }

    fn has_gpu_turn(&self, peer: usize) -> bool {
        self.member(peer).is_ok_and(|member| copying::has_turn(&self.node, member))
    }

    fn follow_gpu_leader(&mut self, is_leader: bool) {
        self.copiers.gpu.contention.note_leader();
        if is_leader {
            copying::take_turns(&self.node);
        }
    }

    fn avoids_gpu(&mut self, len: usize) -> bool {
        self.copiers.gpu.contention.avoids_gpu(&self.node, len)
    }

    fn as_any(&mut self) -> Option<&mut dyn std::any::Any> {
        Some(self)
    }

    fn withdraw(&mut self, offer: Offer) -> bool {
        self.offers.withdraw(offer)
    }

    fn accept(
        &mut self,
        peer: usize,
        offer: Offer,
        into: Strided,
        token: Token,
    ) -> Result<(), Reason> {
        let member = self.member(peer).map_err(|_| OTHER_NODE)?;
        self.plain_polls = 0;
        self.node.watch(member);
        self.do_chores_if_due();
        if into.span.is_device() {
            self.copiers.gpu.contention.note_message(&self.node, member);
        }
        self.offers.accept(&mut self.copiers.on(&mut self.node), member, offer, into, token)
    }

    fn decline(&mut self, peer: usize, offer: Offer) {
        if let Ok(member) = self.member(peer) {
            self.offers.decline(&self.copiers.on(&mut self.node), member, offer);
        }
    }

    fn share(&mut self, key: u64, len: usize, peers: &[u32]) -> Option<Box<dyn SharedMemory>> {
        let members: Result<Vec<_>, _> = peers.iter().map(|&it| self.member(it as usize)).collect();
        shared_memory::share(&self.node, key, len, members.ok()?.into_iter())
            .inspect_err(|error| tracing::info!("cannot share {len} bytes with the node: {error}"))
            .ok()
    }

    fn map(&mut self, owner: usize, key: u64, len: usize) -> Option<Box<dyn SharedMemory>> {
        let owner = self.member(owner).ok()?;
        shared_memory::map(&mut self.node, owner, key, len)
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let Some(left) = self.plain_polls.checked_sub(1) else { return self.poll_in_full(sink) };
        self.plain_polls = left;
        self.receive(sink)
    }

    fn is_drained(&self) -> bool {
        self.node.is_drained()
    }

    fn arm(&mut self) -> Sleep {
        let was_joined = self.node.is_joined;
        (self.is_armed, self.plain_polls) = (true, 0);
        self.do_chores_if_due();
        let may_sleep = self.mail.may_sleep(&mut self.node)
            && !self.fragments.has_work()
            && self.node.fault.is_none()
            && self.losses_told == self.node.lost.len()
            && was_joined == self.node.is_joined;
        // A sender that has died in the middle of a record will ring no bell.
        let is_held_up = !self.node.lost.is_empty() && self.mail.held_up(&self.node).is_some();
        match self.offers.wait() {
            Wait::Change if may_sleep && !is_held_up => self.node.sleep(),
            Wait::Change | Wait::Time if may_sleep => Sleep::Timed,
            _ => Sleep::NotNow,
        }
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        self.copiers.on(&mut self.node).close(&mut self.offers);
        // After a loss it leaves without goodbyes, so those that wait for it must be told.
        let has_failed = self.node.fault.is_some() || !self.node.lost.is_empty();
        self.node.leave(!has_failed && !std::thread::panicking());
        mail::announce_room(&self.node);
    }
}
