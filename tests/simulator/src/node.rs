//! The means with which the real single-copy protocol reaches its peers' buffers, at their worst.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::time::Duration;

use rankwire_core::single_copy::{
    self, CpuCopy, End, Handle, Launch, NoStaging, Side, Slot, Transfer, Why,
};
use rankwire_core::{Fault, Reason, StagingPool};

use crate::fabric::Fabric;
use crate::memory::{RegionId, Span, Strided};

/// So few that they run out.
const SLOTS: usize = 6;
/// Shorter than most large messages, so that they go through it in parts.
const DEVICE_STAGING: usize = 8192;
/// What passes between two readings of the clock.
const TICK: Duration = Duration::from_micros(7);

#[derive(Clone, Default)]
pub struct Table(Arc<([Slot; SLOTS], [AtomicU8; SLOTS])>);

impl single_copy::Table for Table {
    fn slots(&self) -> &[Slot] {
        &self.0.0
    }

    fn answered(&self) -> &[AtomicU8] {
        &self.0.1
    }
}

struct GpuCopy {
    to: Strided,
    from: Strided,
    peer: usize,
    key: usize,
}

/// What one rank's GPU has in hand for its offers.
#[derive(Default)]
pub struct Gpu {
    queued: Vec<GpuCopy>,
    running: Vec<GpuCopy>,
    staging: Option<StagingPool<RegionId>>,
    now: Duration,
}

/// A rank's way to the others of its node, which are numbered from `first`.
pub struct Access<'a> {
    pub fabric: std::cell::RefCell<&'a mut Fabric>,
    pub gpu: &'a mut Gpu,
    pub rank: usize,
    pub first: usize,
}

impl Access<'_> {
    fn happens(&self) -> bool {
        self.fabric.borrow_mut().happens(|it| it.refusal)
    }

    /// The first `len` bytes of a peer's buffer.
    fn blocks(&self, theirs: &Side, len: usize) -> Strided {
        let (region, extent) = (RegionId(theirs.key as usize), theirs.shape.extent(theirs.len));
        theirs.shape.over(self.fabric.borrow().memory.find(region, theirs.address, extent), len)
    }

    fn pair(&self, peer: usize) -> [usize; 2] {
        [self.rank.min(self.first + peer), self.rank.max(self.first + peer)]
    }
}

impl single_copy::Node<RegionId> for Access<'_> {
    fn shares_process(&self, peer: usize) -> bool {
        self.first + peer == self.rank
    }

    fn wake(&self, peer: usize) {
        self.fabric.borrow_mut().ports[self.first + peer][1].is_woken = true;
    }

    fn now(&mut self) -> Duration {
        self.gpu.now += TICK;
        self.gpu.now
    }

    fn describe(&mut self, _peer: usize, span: &Span, side: &mut Side) -> Result<(), Reason> {
        let is_unlucky = self.happens();
        let fabric = self.fabric.get_mut();
        let is_staging = fabric.memory.lent(*span).is_staging;
        side.key = span.attributes().0 as u64;
        if !span.is_device() {
            side.traits |= if fabric.rng.bool() { Side::SHARED } else { 0 };
            side.traits |= if is_unlucky { Side::DENIED } else { 0 };
            return Err(Reason("host memory has no handle"));
        }
        (side.backend, side.gpu) = (1, self.rank as u32 / 2);
        side.traits |= if fabric.memory.backing(*span).is_some() { Side::BOUNCES } else { 0 };
        if is_unlucky && !is_staging {
            return Err(Reason("the simulator exports nothing now"));
        }
        side.traits |= Side::EXPORTED;
        Ok(())
    }

    fn handle(&self) -> Option<&Handle> {
        None
    }

    fn copy_on_cpu(&mut self, copy: CpuCopy<'_, RegionId>) -> Result<(), Why> {
        let theirs =
            self.blocks(copy.theirs, copy.theirs.len).span.part(copy.offset, copy.own.len());
        assert!(!copy.own.is_device() && !theirs.is_device(), "CPU copy of device memory");
        if self.happens() {
            return Err(Why::KernelCannotReach);
        }
        let (to, from) =
            if copy.end == End::Sender { (theirs, copy.own) } else { (copy.own, theirs) };
        self.fabric.get_mut().memory.copy(to, from);
        Ok(())
    }

    fn has_turn(&self, peer: usize) -> bool {
        let pair = self.pair(peer);
        *self.fabric.borrow().turns.get(&pair).unwrap_or(&pair[0]) == self.rank
    }

    fn set_turn(&mut self, peer: usize, to: usize) {
        let pair = self.pair(peer);
        self.fabric.get_mut().turns.insert(pair, self.first + to);
    }

    fn is_gathering(&self) -> bool {
        !self.gpu.running.is_empty() && self.fabric.borrow_mut().rng.bool()
    }

    fn copy_on_gpu(
        &mut self,
        _slot: &Slot,
        transfer: &mut Transfer<RegionId>,
        key: usize,
        _waited: Duration,
        claim: impl FnOnce(&Transfer<RegionId>) -> Option<usize>,
    ) -> Launch {
        if self.fabric.get_mut().happens(|it| it.busy) {
            return Launch::Later;
        }
        let Some(len) = claim(transfer) else { return Launch::Unclaimed };
        if self.happens() {
            return Launch::Refused(len);
        }
        let rest = transfer.span.part(transfer.done, transfer.span.len() - transfer.done);
        let (own, theirs) = (transfer.shape.over(rest, len), self.blocks(&transfer.theirs, len));
        let (to, from) = if transfer.end == End::Sender { (theirs, own) } else { (own, theirs) };
        self.gpu.queued.push(GpuCopy { to, from, peer: self.first + transfer.peer, key });
        Launch::Queued(len)
    }

    fn copy_if_mapped(&mut self, peer: usize, sides: [&Side; 2], to: &Span, key: usize) -> bool {
        let (from, peer) = (self.blocks(sides[1], to.len()), self.first + peer);
        let is_mapped = self.fabric.get_mut().rng.bool();
        self.gpu.queued.extend(is_mapped.then(|| GpuCopy { to: (*to).into(), from, peer, key }));
        is_mapped
    }

    fn take_staging(&mut self, from: &Span) -> Result<Option<Span>, NoStaging> {
        let fabric = self.fabric.get_mut();
        if fabric.happens(|it| it.refusal / 8.0) {
            return Err(NoStaging);
        }
        let pool = self.gpu.staging.get_or_insert_with(|| {
            let span = fabric.memory.allocate(DEVICE_STAGING, true, false);
            let region = fabric.memory.region(span);
            (region.is_lent, region.is_staging) = (true, true);
            StagingPool::new(span)
        });
        Ok(pool.take_between(from.len().min(DEVICE_STAGING / 4), from.len()))
    }

    fn give_back_staging(&mut self, room: Span) {
        self.gpu.staging.as_mut().expect("it lent the room").give_back(room);
    }

    fn copy_into_staging(&mut self, room: Span, from: Span, key: usize, _shares_gpu: bool) {
        self.gpu.queued.push(GpuCopy { to: room.into(), from: from.into(), peer: self.rank, key });
    }

    fn launch(&mut self) {
        self.gpu.running.append(&mut self.gpu.queued);
    }

    fn poll_copies(&mut self, ended: &mut Vec<(usize, Result<(), Fault>)>) {
        let fabric = self.fabric.get_mut();
        for GpuCopy { to, from, peer, key } in fabric.due(&mut self.gpu.running) {
            // A real rank waits for its peers' copies before it lets go of its buffers.
            let is_gone = fabric.ports[peer][1].is_dropped;
            let fails = is_gone || fabric.happens(|it| it.refusal / 4.0);
            let len = if fails { fabric.rng.usize(..to.packed_len()) } else { to.packed_len() };
            fabric.memory.copy_strided(to, from, if is_gone { 0 } else { len });
            ended.push((
                key,
                if fails { Err(Fault::Gpu("the copy failed".into())) } else { Ok(()) },
            ));
        }
    }

    fn send_descriptor(&mut self, _peer: usize, _span: &Span) {}

    fn forget(&mut self, _transfer: &mut Transfer<RegionId>) {}
}
