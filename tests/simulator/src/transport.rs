//! A transport that checks how it is called, and is as unhelpful as its contract allows.

use rankwire_core::{
    Fault, Fragment, LANE_BITS, Limits, MAX_HEAD, Offer, Posted, Reason, Registration, Sink, Sleep,
    Token, Transport,
};

use crate::fabric::{Event, Fabric, OfferEnd, Port, Shared};
use crate::memory::{Buffer, RegionId, Span, Strided};

const REFUSED: Reason = Reason("the simulator refused");

pub struct SimulatedTransport {
    pub fabric: Shared,
    pub rank: usize,
    pub link: usize,
}

impl SimulatedTransport {
    fn port<'a>(&self, fabric: &'a mut Fabric) -> &'a mut Port {
        &mut fabric.ports[self.rank][self.link]
    }

    fn is_busy(&self, fabric: &mut Fabric, peer: usize, is_full: bool) -> bool {
        assert_eq!(fabric.setup.link(self.rank, peer), self.link, "wrong transport");
        let is_busy = is_full || fabric.happens(|it| it.busy);
        self.port(fabric).was_busy |= is_busy;
        is_busy
    }

    /// The sender's end of an offer to this rank, unless it is gone.
    fn answer(&self, fabric: &mut Fabric, peer: usize, offer: Offer) -> Option<OfferEnd> {
        let (sender, to) = fabric.offers.get(&offer.0)?;
        (self.link == 1 && sender.rank == peer && *to == self.rank).then_some(())?;
        fabric.offers.remove(&offer.0).map(|(sender, _)| sender)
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

    fn offer(&mut self, peer: usize, span: Span, token: Token) -> Result<Offer, Reason> {
        self.offer_strided(peer, Strided::contiguous(span), token)
    }

    fn offer_strided(
        &mut self,
        peer: usize,
        blocks: Strided,
        token: Token,
    ) -> Result<Offer, Reason> {
        let span = blocks.span;
        let fabric = &mut *self.fabric.get();
        assert!(self.link == 1 && !span.is_empty() && (blocks.count == 1 || span.is_device()));
        fabric.memory.lent(span);
        if fabric.happens(|it| it.refusal) {
            return Err(REFUSED);
        }
        let name = fabric.new_name();
        fabric.offers.insert(name, (OfferEnd { rank: self.rank, blocks, token }, peer));
        Ok(Offer(name))
    }

    fn withdraw(&mut self, offer: Offer) -> bool {
        self.fabric.get().offers.remove(&offer.0).is_some()
    }

    fn accept(
        &mut self,
        peer: usize,
        offer: Offer,
        into: Span,
        token: Token,
    ) -> Result<(), Reason> {
        self.accept_strided(peer, offer, Strided::contiguous(into), token)
    }

    fn accept_strided(
        &mut self,
        peer: usize,
        offer: Offer,
        blocks: Strided,
        token: Token,
    ) -> Result<(), Reason> {
        let into = blocks.span;
        let fabric = &mut *self.fabric.get();
        assert!(!into.is_empty() && (blocks.count == 1 || into.is_device()));
        fabric.memory.lent(into);
        let sender = self.answer(fabric, peer, offer).ok_or(Reason("withdrawn"))?;
        if blocks.packed_len() > sender.blocks.packed_len() || fabric.happens(|it| it.refusal) {
            fabric.end_offer(sender, Err(REFUSED));
            return Err(REFUSED);
        }
        self.port(fabric).accepted.push((sender, OfferEnd { rank: self.rank, blocks, token }));
        Ok(())
    }

    fn decline(&mut self, peer: usize, offer: Offer) {
        let fabric = &mut *self.fabric.get();
        if let Some(sender) = self.answer(fabric, peer, offer) {
            fabric.end_offer(sender, Err(Reason("declined")));
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let events = self.fabric.get().advance(self.rank, self.link)?;
        let moved = !events.is_empty();
        for event in events {
            match event {
                Event::Packet(peer, bytes) => _ = sink.packet(peer, &bytes),
                Event::Fragment(fragment, len) => sink.fragment_done(fragment.token, len),
                Event::Offer(end, verdict) => sink.offer_done(end.token, verdict),
            }
        }
        self.port(&mut self.fabric.get()).fault.clone().map_or(Ok(moved), Err)
    }

    fn is_drained(&self) -> bool {
        self.port(&mut self.fabric.get()).held.is_empty()
    }

    fn arm(&mut self) -> Sleep {
        let has_work = self.port(&mut self.fabric.get()).has_work();
        if has_work { Sleep::NotNow } else { Sleep::Descriptor(0) }
    }
}

impl Drop for SimulatedTransport {
    fn drop(&mut self) {
        let fabric = &mut *self.fabric.get();
        let port = self.port(fabric);
        *port = Port::default();
        port.is_dropped = true;
        fabric.offers.retain(|_, (sender, _)| sender.rank != self.rank);
    }
}
