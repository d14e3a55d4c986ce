//! A transport that checks how it is called, and is as unhelpful as its contract allows.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwire_core::single_copy::{SingleCopy, Tuning, Wait};
use rankwire_core::{
    Exposure, Fault, Fragment, LANE_BITS, Limits, MAX_HEAD, Offer, Posted, Reason, Registration,
    Remote, Sink, Sleep, Token, Transport,
};

use crate::EAGER;
use crate::fabric::{Event, Fabric, Port, Shared};
use crate::memory::{Buffer, RegionId, Span, Strided};
use crate::node::{Access, Gpu, Table};

const REFUSED: Reason = Reason("the simulator refused");

type Offers = SingleCopy<RegionId, Table>;

pub struct SimulatedTransport {
    fabric: Shared,
    rank: usize,
    link: usize,
    /// The lowest rank of the node.
    first: usize,
    /// `None` in the transport between nodes.
    offers: Option<Offers>,
    /// The span of each open offer, by its token.
    offered: BTreeMap<u64, Span>,
    gpu: Gpu,
}

impl SimulatedTransport {
    pub fn new(shared: Shared, rank: usize, link: usize) -> Self {
        let fabric = shared.get();
        let size = fabric.setup.node_size;
        let first = rank - rank % size.max(1);
        let tuning = Tuning {
            eager: EAGER,
            claim: fabric.setup.config.chunk.max(1000) * 2,
            always_at_once: 2000,
            mapped_at_once: 4096,
            exchanged_at_once: 12_000,
            takeover: Duration::from_micros(30),
        };
        let tables = fabric.tables[first..].iter().take(size).cloned().collect();
        let offers = (link == 1 && size > 0).then(|| Offers::new(rank - first, tables, tuning));
        drop(fabric);
        let (offered, gpu) = Default::default();
        Self { fabric: shared, rank, link, first, offers, offered, gpu }
    }
    fn port<'a>(&self, fabric: &'a mut Fabric) -> &'a mut Port {
        &mut fabric.ports[self.rank][self.link]
    }

    fn is_busy(&self, fabric: &mut Fabric, peer: usize, is_full: bool) -> bool {
        assert_eq!(fabric.setup.link(self.rank, peer), self.link, "wrong transport");
        assert!(!self.port(fabric).lost.contains(&peer), "given something for a lost peer");
        let is_busy = is_full || fabric.happens(|it| it.busy);
        self.port(fabric).was_busy |= is_busy;
        is_busy
    }

    /// Lends the protocol its means.
    fn with_offers<T>(&mut self, call: impl FnOnce(&mut Offers, &mut Access<'_>) -> T) -> T {
        let (fabric, offers) = (&mut *self.fabric.get(), self.offers.as_mut().expect("a node's"));
        let (gpu, rank, first) = (&mut self.gpu, self.rank, self.first);
        call(offers, &mut Access { fabric: fabric.into(), gpu, rank, first })
    }

    /// Ends what is open with a peer that has died.
    fn lose(&mut self, peer: usize) {
        if let Some(offers) = &mut self.offers {
            offers.lose(peer - self.first);
        }
        let fabric = &mut *self.fabric.get();
        let port = self.port(fabric);
        port.lost.push(peer);
        port.posted.retain(|_, &mut (fragment, _)| {
            port.events.extend((fragment.peer == peer).then_some(Event::Fragment(fragment, 0)));
            port.stale_lanes.extend((fragment.peer == peer).then_some(fragment.lane));
            fragment.peer != peer
        });
    }
}

impl Transport<RegionId> for SimulatedTransport {
    fn limits(&self) -> Limits {
        self.fabric.get().setup.limits(self.link)
    }

    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        let fabric = &mut *self.fabric.get();
        let limits = fabric.setup.limits(self.link);
        assert!(head.len() <= MAX_HEAD && payload.len() <= limits.eager);
        let far = &fabric.ports[peer][self.link];
        let queued = far.inbox.get(&self.rank).map_or(0, |queue| queue.len());
        let is_full = queued >= fabric.setup.queue && !far.is_dropped;
        if self.is_busy(fabric, peer, is_full) {
            return Ok(Posted::Busy);
        }
        self.port(fabric).held.push((peer, [head, payload].concat()));
        if !limits.coalesces {
            fabric.flush(self.rank, self.link);
        }
        Ok(Posted::Taken)
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.fabric.get().flush(self.rank, self.link);
        if self.offers.is_some() {
            self.with_offers(|offers, node| offers.flush(node));
        }
        Ok(())
    }

    fn register(&mut self, span: Span, writable: bool) -> Result<Registration, Reason> {
        let fabric = &mut *self.fabric.get();
        let takes_device = fabric.setup.limits(self.link).hmem && fabric.setup.config.hmem_allowed;
        assert!(!span.is_empty() && (takes_device || !span.is_device()));
        if !fabric.memory.lent(span).is_staging && fabric.happens(|it| it.refusal) {
            fabric.memory.region(span).history.was_refused = true;
            return Err(REFUSED);
        }
        let name = fabric.new_name();
        self.port(fabric).registrations.insert(name, (span, writable));
        Ok(Registration(name))
    }

    fn release(&mut self, registration: Registration) {
        let fabric = &mut *self.fabric.get();
        self.port(fabric).registrations.remove(&registration.0).expect("released twice");
    }

    fn receive_fragment(&mut self, fragment: Fragment<RegionId>) -> Result<Posted, Fault> {
        self.receive_laid_out(fragment, &fragment.span.into())
    }

    fn send_fragment(&mut self, fragment: Fragment<RegionId>) -> Result<Posted, Fault> {
        self.send_laid_out(fragment, &fragment.span.into())
    }

    fn takes_layouts(&self) -> bool {
        self.link == 1 && self.fabric.get().setup.takes_layouts
    }

    fn receive_laid_out(
        &mut self,
        fragment: Fragment<RegionId>,
        part: &Buffer,
    ) -> Result<Posted, Fault> {
        assert!(part.contiguous().is_some() || self.takes_layouts());
        let fabric = &mut *self.fabric.get();
        fabric.check_fragment(self.rank, self.link, &fragment, true);
        assert!(fragment.lane >> LANE_BITS == 0);
        assert!(part.len() <= fabric.setup.limits(self.link).bulk);
        if self.is_busy(fabric, fragment.peer, false) {
            return Ok(Posted::Busy);
        }
        let is_stale = self.port(fabric).stale_lanes.contains(&fragment.lane);
        assert!(!is_stale, "a dead peer's fragment could land on lane {}", fragment.lane);
        let earlier = self.port(fabric).posted.insert(fragment.lane, (fragment, part.clone()));
        assert!(earlier.is_none(), "lane {} is posted twice", fragment.lane);
        Ok(Posted::Taken)
    }

    fn send_laid_out(
        &mut self,
        fragment: Fragment<RegionId>,
        part: &Buffer,
    ) -> Result<Posted, Fault> {
        assert!(part.contiguous().is_some() || self.takes_layouts());
        let fabric = &mut *self.fabric.get();
        fabric.check_fragment(self.rank, self.link, &fragment, false);
        let far = &fabric.ports[fragment.peer][self.link];
        let is_posted = far.posted.contains_key(&fragment.lane);
        assert!(is_posted || far.is_dropped || fabric.setup.damage > 0.0, "sent before posted");
        if self.is_busy(fabric, fragment.peer, false) {
            return Ok(Posted::Busy);
        }
        self.port(fabric).crossing.push((fragment, part.clone()));
        Ok(Posted::Taken)
    }

    fn offer(&mut self, peer: usize, blocks: Strided, token: Token) -> Result<Offer, Reason> {
        assert!(!blocks.span.is_empty() && (blocks.count == 1 || blocks.span.is_device()));
        let member = peer - self.first;
        let offer = self.with_offers(|offers, node| offers.offer(node, member, blocks, token))?;
        self.offered.insert(token.0, blocks.span);
        Ok(offer)
    }

    fn expose(&mut self, span: Span) -> Option<Exposure> {
        let fabric = &mut *self.fabric.get();
        let is_reached = self.link == 0 && (fabric.setup.network.hmem || !span.is_device());
        let key = (is_reached && fabric.rng.bool()).then(|| fabric.new_name())?;
        fabric.exposed.insert(key, span);
        Some(Exposure { remote: Remote { key, address: 0 }, name: key })
    }

    fn access(
        &mut self,
        fragment: Fragment<RegionId>,
        remote: Remote,
        writes: bool,
    ) -> Result<Posted, Fault> {
        let (fabric, own) = (&mut *self.fabric.get(), fragment.span);
        fabric.check_fragment(self.rank, self.link, &fragment, !writes);
        assert!(own.len() <= fabric.setup.network.bulk);
        if self.is_busy(fabric, fragment.peer, false) {
            return Ok(Posted::Busy);
        }
        let theirs = fabric.exposed[&remote.key].part(remote.address as usize, own.len());
        let (to, from) = if writes { (theirs, own) } else { (own, theirs) };
        self.port(fabric).accesses.push((fragment, to, from));
        Ok(Posted::Taken)
    }

    fn withdraw(&mut self, offer: Offer) -> bool {
        self.with_offers(|offers, _| offers.withdraw(offer))
    }

    fn accept(
        &mut self,
        peer: usize,
        offer: Offer,
        into: Strided,
        token: Token,
    ) -> Result<(), Reason> {
        assert!(!into.span.is_empty() && (into.count == 1 || into.span.is_device()));
        // Only a damaged frame brings an offer over the network.
        let member = self.offers.as_ref().map(|_| peer - self.first).ok_or(REFUSED)?;
        self.with_offers(|offers, node| offers.accept(node, member, offer, into, token))?;
        self.offered.insert(token.0, into.span);
        Ok(())
    }

    fn decline(&mut self, peer: usize, offer: Offer) {
        if let Some(member) = self.offers.as_ref().map(|_| peer - self.first) {
            self.with_offers(|offers, node| offers.decline(node, member, offer));
        }
    }

    fn give_up_on(&mut self, peer: usize) {
        let fabric = &mut *self.fabric.get();
        let port = self.port(fabric);
        let is_due = port.events.iter().any(|it| matches!(it, Event::Lost(lost) if *lost == peer));
        if !is_due && !port.lost.contains(&peer) {
            fabric.report_death(self.rank, peer);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let events = self.fabric.get().advance(self.rank, self.link)?;
        let (mut moved, mut verdicts) = (!events.is_empty(), Vec::new());
        for event in events {
            match event {
                Event::Packet(peer, bytes) => _ = sink.packet(peer, &bytes),
                Event::Fragment(fragment, len) => sink.fragment_done(fragment.token, len),
                Event::Lost(peer) => {
                    self.lose(peer);
                    sink.peer_lost(peer);
                }
            }
        }
        if self.offers.is_some() {
            let note = |token, verdict| verdicts.push((token, verdict));
            moved |= self.with_offers(|offers, node| offers.poll(node, note));
        }
        for (token, verdict) in verdicts {
            let span = self.offered.remove(&token.0).expect("an offer ends once");
            self.fabric.get().memory.lent(span).history.offer_route = verdict.ok();
            sink.offer_done(token, verdict);
        }
        self.port(&mut self.fabric.get()).fault.clone().map_or(Ok(moved), Err)
    }

    fn is_drained(&self) -> bool {
        self.port(&mut self.fabric.get()).held.is_empty()
    }

    fn arm(&mut self) -> Sleep {
        let has_work = self.port(&mut self.fabric.get()).has_work();
        match self.offers.as_ref().map_or(Wait::Change, Offers::wait) {
            Wait::Change if !has_work => Sleep::Descriptor(0),
            Wait::Time if !has_work => Sleep::Timed,
            _ => Sleep::NotNow,
        }
    }
}

impl Drop for SimulatedTransport {
    fn drop(&mut self) {
        if self.offers.is_some() && !std::thread::panicking() {
            self.with_offers(|offers, node| offers.close(node, |_, _, _| {}));
        }
        let fabric = &mut *self.fabric.get();
        let port = self.port(fabric);
        *port = Port::default();
        port.is_dropped = true;
    }
}
