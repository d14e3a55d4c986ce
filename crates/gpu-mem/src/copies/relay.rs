//! Copies whose two ends no GPU reaches: pageable memory, other contexts and other backends.
//!
//! So do copies between two strided shapes that fit each other badly.
//! They go in fragments through pinned staging, each fragment in two legs.

use std::collections::VecDeque;

use gpu_attr::Attributes;
use rankwire_core::{Fault, Span, StagingPool, Token};
use slab::Slab;

use super::lanes::{Client, Lanes};
use crate::backend::Ended;
use crate::pages::Pages;
use crate::strided::{Cursor, Strided, copy_on_cpu, rects};

const STAGING_LEN: usize = 4 << 20;
/// Short enough that the legs of a 1 MiB copy overlap, long enough to hide a driver call.
const FRAGMENT_LEN: usize = 256 << 10;

struct Transfer {
    to: Strided,
    from: Strided,
    is_layout: bool,
    token: Token,
    /// Bytes that have been cut into fragments.
    cut: usize,
    /// Bytes whose fragments have not ended.
    left: usize,
    result: Result<(), Fault>,
}

#[derive(Clone, Copy, PartialEq)]
enum Leg {
    IntoStaging,
    OutOfStaging,
}

struct Fragment {
    transfer: usize,
    /// Where it starts among the packed bytes.
    at: usize,
    slot: Span<Attributes>,
    leg: Leg,
}

#[derive(Default)]
pub(super) struct Relay {
    staging: Option<(Pages, StagingPool<Attributes>)>,
    transfers: Slab<Transfer>,
    /// Transfers with bytes still to cut.
    waiting: VecDeque<usize>,
    fragments: Slab<Fragment>,
}

impl Relay {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// `lanes` is the same in every call, and is dropped before `self`.
    pub fn queue(
        &mut self,
        to: Strided,
        from: Strided,
        is_layout: bool,
        token: Token,
        lanes: &mut Lanes,
    ) -> Result<(), Fault> {
        if self.staging.is_none() {
            let pages = Pages::new(STAGING_LEN)?;
            // SAFETY: the pages are fresh host memory, and we keep them beyond the lanes.
            let span = unsafe {
                lanes.add_range(pages.address(), STAGING_LEN)?;
                Span::new(pages.address(), STAGING_LEN, false, Attributes::HOST)
            };
            self.staging = Some((pages, StagingPool::new(span)));
        }
        let transfer =
            Transfer { to, from, is_layout, token, cut: 0, left: to.packed_len(), result: Ok(()) };
        self.waiting.push_back(self.transfers.insert(transfer));
        Ok(())
    }

    /// Starts every leg that can start, and appends the transfers that have ended.
    pub fn advance(&mut self, lanes: &mut Lanes, ended: &mut Ended) {
        let mut moved = false;
        while let Some((number, result)) = lanes.relayed.pop() {
            self.end_leg(number, result, lanes, ended);
            moved = true;
        }
        while let Some((number, is_full_from_host)) = self.cut_fragment() {
            self.start_leg(number, lanes, ended);
            moved = true;
            // The GPU can work on a full fragment while the CPU fills the next.
            if is_full_from_host {
                lanes.flush();
            }
        }
        if moved {
            lanes.flush();
        }
    }

    /// Gives the next bytes a slot if one is free. Returns their number, and whether they fill
    /// a fragment from host memory.
    fn cut_fragment(&mut self) -> Option<(u64, bool)> {
        let (&key, (_, pool)) = (self.waiting.front()?, self.staging.as_mut()?);
        let transfer = &mut self.transfers[key];
        let len = FRAGMENT_LEN.min(transfer.to.packed_len() - transfer.cut);
        let slot = pool.take(len)?;
        let at = transfer.cut;
        transfer.cut += len;
        if transfer.cut == transfer.to.packed_len() {
            self.waiting.pop_front();
        }
        let number =
            self.fragments.insert(Fragment { transfer: key, at, slot, leg: Leg::IntoStaging });
        Some((number as u64, len == FRAGMENT_LEN && !transfer.from.span.is_device()))
    }

    fn start_leg(&mut self, number: u64, lanes: &mut Lanes, ended: &mut Ended) {
        let &Fragment { transfer, at, slot, leg, .. } = &self.fragments[number as usize];
        let (transfer, staged) =
            (&self.transfers[transfer], Cursor::start(Strided::contiguous(slot)));
        let (to, from) = match leg {
            Leg::IntoStaging => (staged, Cursor { shape: transfer.from, at }),
            _ => (Cursor { shape: transfer.to, at }, staged),
        };
        let spans = (&to.shape.span, &from.shape.span);
        let result = if spans.0.is_device() || spans.1.is_device() {
            let rects = rects(to, from, slot.len());
            match lanes.queue(spans, rects, transfer.is_layout, Client::Relay(number)) {
                Ok(true) => return,
                Ok(false) => Err(Fault::Gpu(
                    "the GPU driver would pin no host memory to copy through; \
                     free some memory or raise `ulimit -l`"
                        .into(),
                )),
                Err(fault) => Err(fault),
            }
        } else {
            copy_on_cpu(to, from, slot.len())
        };
        self.end_leg(number, result, lanes, ended);
    }

    fn end_leg(
        &mut self,
        number: u64,
        result: Result<(), Fault>,
        lanes: &mut Lanes,
        ended: &mut Ended,
    ) {
        let fragment = &mut self.fragments[number as usize];
        if fragment.leg == Leg::IntoStaging && result.is_ok() {
            fragment.leg = Leg::OutOfStaging;
            return self.start_leg(number, lanes, ended);
        }
        let fragment = self.fragments.remove(number as usize);
        self.staging.iter_mut().for_each(|(_, pool)| pool.give_back(fragment.slot));
        let transfer = &mut self.transfers[fragment.transfer];
        transfer.left -= fragment.slot.len();
        if transfer.result.is_ok() {
            transfer.result = result;
        }
        if transfer.left == 0 {
            let transfer = self.transfers.remove(fragment.transfer);
            ended.push((transfer.token, transfer.result));
        }
    }
}
