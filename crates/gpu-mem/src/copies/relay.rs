//! Copies whose two ends no GPU reaches: pageable memory, other contexts and other backends.
//!
//! So do copies between two strided shapes that fit each other badly.
//! They go in fragments through a ring of pinned memory, each fragment in two legs.

use std::collections::VecDeque;

use gpu_attr::Attributes;
use rankwire_core::{Fault, Span, Token};
use slab::Slab;

use super::lanes::{Client, Lanes};
use crate::backend::Ended;
use crate::pages::Pages;
use crate::strided::{Cursor, Strided, copy_on_cpu, rects};

const RING_LEN: usize = 4 << 20;
/// Short enough that the legs of a 1 MiB copy overlap, long enough to hide a driver call.
const FRAGMENT_LEN: usize = 256 << 10;
const FRAGMENT_ALIGN: usize = 64;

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
    IntoRing,
    OutOfRing,
    Ended,
}

struct Fragment {
    transfer: usize,
    /// Where it starts among the packed bytes.
    at: usize,
    slot: Span<Attributes>,
    /// Where its slot ends, counted as `Relay::taken` is.
    end: usize,
    leg: Leg,
}

#[derive(Default)]
pub(super) struct Relay {
    ring: Option<(Pages, Span<Attributes>)>,
    transfers: Slab<Transfer>,
    /// Transfers with bytes still to cut.
    waiting: VecDeque<usize>,
    fragments: VecDeque<Fragment>,
    /// The number of the first of `fragments`.
    first: u64,
    /// Ring bytes taken and given back since it was last empty.
    taken: usize,
    freed: usize,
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
        if self.ring.is_none() {
            let pages = Pages::new(RING_LEN)?;
            // SAFETY: the pages are fresh host memory, and we keep them beyond the lanes.
            let span = unsafe {
                lanes.add_range(pages.address(), RING_LEN)?;
                Span::new(pages.address(), RING_LEN, false, Attributes::HOST)
            };
            self.ring = Some((pages, span));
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
        while let Some(fragment) =
            self.fragments.front().filter(|fragment| fragment.leg == Leg::Ended)
        {
            self.freed = fragment.end;
            self.fragments.pop_front();
            self.first += 1;
        }
        if self.fragments.is_empty() {
            (self.taken, self.freed) = (0, 0);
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
        let (&key, (_, ring)) = (self.waiting.front()?, self.ring.as_ref()?);
        let transfer = &mut self.transfers[key];
        let len = FRAGMENT_LEN.min(transfer.to.packed_len() - transfer.cut);
        let wraps = self.taken % RING_LEN + len > RING_LEN;
        let start = if wraps { self.taken.next_multiple_of(RING_LEN) } else { self.taken };
        let end = (start + len).next_multiple_of(FRAGMENT_ALIGN);
        if end - self.freed > RING_LEN {
            return None;
        }
        self.taken = end;
        let slot = ring.part(start % RING_LEN, len);
        let at = transfer.cut;
        transfer.cut += len;
        if transfer.cut == transfer.to.packed_len() {
            self.waiting.pop_front();
        }
        self.fragments.push_back(Fragment { transfer: key, at, slot, end, leg: Leg::IntoRing });
        Some((
            self.first + self.fragments.len() as u64 - 1,
            len == FRAGMENT_LEN && !transfer.from.span.is_device(),
        ))
    }

    fn start_leg(&mut self, number: u64, lanes: &mut Lanes, ended: &mut Ended) {
        let &Fragment { transfer, at, slot, leg, .. } =
            &self.fragments[(number - self.first) as usize];
        let (transfer, ring) =
            (&self.transfers[transfer], Cursor::start(Strided::contiguous(slot)));
        let (to, from) = match leg {
            Leg::IntoRing => (ring, Cursor { shape: transfer.from, at }),
            _ => (Cursor { shape: transfer.to, at }, ring),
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
        let fragment = &mut self.fragments[(number - self.first) as usize];
        if fragment.leg == Leg::IntoRing && result.is_ok() {
            fragment.leg = Leg::OutOfRing;
            return self.start_leg(number, lanes, ended);
        }
        fragment.leg = Leg::Ended;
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
