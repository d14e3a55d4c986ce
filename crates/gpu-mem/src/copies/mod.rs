//! Copies between any two kinds of memory: sends each to a lane, the CPU or the relay.

mod lanes;
mod relay;

use gpu_attr::Attributes;
use rankwire_core::{Copier, Fault, Span, Token};

use self::lanes::{Client, Lanes};
use self::relay::Relay;
use crate::backend::{Ended, Reduction};
use crate::pages::Pages;
use crate::strided::{self, Cursor, Rect, copy_on_cpu, few_rects, rects};
use crate::{Device, Element, Operation, Strided};

/// Two shapes that need more rectangles than this are packed and unpacked by the relay.
const MOST_RECTS: usize = 32;

/// What a [`Copies`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Copies asked for.
    pub copies: u64,
    /// Those that went through a host buffer of ours, since no GPU reaches both ends.
    pub relayed: u64,
    /// Driver calls that queued copies or reductions. Calls that only mark or test completion are left out.
    pub driver_calls: u64,
}

/// Copies between any two kinds of memory, on the GPU that owns the buffer, without waiting.
///
/// Making one costs nothing: each GPU context gets its streams when its memory is first copied.
/// The two spans of a copy must not overlap, and copies in flight together run in any order.
#[derive(Default)]
pub struct Copies {
    // Lanes drop first, since they wait for the GPUs and unpin the pages below.
    lanes: Lanes,
    relay: Relay,
    staging: Vec<Pages>,
    ended: Ended,
    counts: Counts,
}

impl Copies {
    /// Touches no driver.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets GPUs copy straight to and from whole pages of someone else's host memory, such as a
    /// shared mapping. A backend pins the range when first used with it; if it refuses, copies
    /// still work, more slowly. Spans in the range carry [`Attributes::HOST`].
    ///
    /// # Safety
    /// The range stays mapped and writable until [`Self::unpin`] or until `self` is dropped.
    pub unsafe fn pin(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller's promise is the one that `add_range` asks for.
        unsafe { self.lanes.add_range(address, len) }
    }

    /// Undoes [`Self::pin`] of the range that starts at `address`. The driver may wait for the
    /// GPU's other work.
    ///
    /// # Safety
    /// Every copy to or from the range has ended.
    pub unsafe fn unpin(&mut self, address: usize) {
        self.lanes.remove_range(address);
    }

    /// Does now what first copies on `device` would: makes streams, pins the ranges given so far
    /// and loads kernels. Unlike a copy, this may wait for the GPU's other work.
    pub fn prepare(&mut self, device: &Device) -> Result<(), Fault> {
        self.lanes.prepare(device)
    }

    /// Queues a copy between two shapes of one packed length, like [`Copier::copy`].
    ///
    /// The spans may interleave, but no block overlaps another. Many small blocks are moved by a
    /// kernel, also to and from host memory, and so wait while other kernels fill the whole GPU.
    pub fn copy_strided(&mut self, to: Strided, from: Strided, token: Token) {
        self.counts.copies += 1;
        if let Err(fault) = self.queue_strided(to, from, token) {
            self.ended.push((token, Err(fault)));
        }
    }

    /// Whether [`Self::reduce`] can have this span as an operand.
    ///
    /// False on a backend without kernels, for pageable memory, and until the kernel is loaded, which this does
    /// if the GPU is idle. Staging and pinned ranges count once some GPU memory has.
    pub fn can_reduce(&mut self, span: &Span<Attributes>) -> bool {
        self.lanes.can_reduce(span)
    }

    /// Queues `to[i] = left[i] op right[i]`, which ends like a copy and in no order with copies.
    ///
    /// The spans have one length, and `to` is the same as an input or apart from it. One is a
    /// GPU's memory, and the others are that GPU's or pinned; see [`Self::can_reduce`].
    pub fn reduce(
        &mut self,
        to: Span<Attributes>,
        left: Span<Attributes>,
        right: Span<Attributes>,
        element: Element,
        operation: Operation,
        token: Token,
    ) {
        if let Err(fault) = self.start_reduction([to, left, right], element, operation, token) {
            self.ended.push((token, Err(fault)));
        }
    }

    /// Whether every copy has come out of [`Copier::poll`].
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ended.is_empty() && self.lanes.is_idle() && self.relay.is_idle()
    }

    /// What has been done so far.
    pub fn counts(&self) -> Counts {
        Counts { driver_calls: self.lanes.driver_calls(), ..self.counts }
    }

    fn queue(
        &mut self,
        to: Span<Attributes>,
        from: Span<Attributes>,
        is_layout: bool,
        token: Token,
    ) -> Result<(), Fault> {
        check_lengths(to.len(), from.len())?;
        let line = [Rect::line(to.address(), from.address(), to.len())];
        if to.is_empty() || to.address() == from.address() {
            self.ended.push((token, Ok(())));
        } else if to.address().abs_diff(from.address()) < to.len() {
            return Err(Fault::Gpu("cannot copy between spans that overlap".into()));
        } else if !to.is_device() && !from.is_device() {
            to.write(from.bytes());
            self.ended.push((token, Ok(())));
        } else if !self.lanes.queue((&to, &from), line, is_layout, Client::Caller(token))? {
            self.relay(Strided::contiguous(to), Strided::contiguous(from), is_layout, token)?;
        }
        Ok(())
    }

    fn queue_strided(&mut self, to: Strided, from: Strided, token: Token) -> Result<(), Fault> {
        let (to, from) = (strided::checked(to)?, strided::checked(from)?);
        if to.count == 1 && from.count == 1 {
            return self.queue(to.span, from.span, true, token);
        }
        check_lengths(to.packed_len(), from.packed_len())?;
        let (target, source) = (Cursor::start(to), Cursor::start(from));
        let (spans, client) = ((&to.span, &from.span), Client::Caller(token));
        let queued = if !to.span.is_device() && !from.span.is_device() {
            self.ended.push((token, copy_on_cpu(target, source, to.packed_len())));
            true
        } else if to.count == 1 || from.count == 1 || to.block == from.block {
            self.lanes.queue(spans, rects(target, source, to.packed_len()), true, client)?
        } else if let Some(rects) = few_rects(to, from, MOST_RECTS) {
            self.lanes.queue(spans, rects, true, client)?
        } else {
            false
        };
        if queued { Ok(()) } else { self.relay(to, from, true, token) }
    }

    fn relay(
        &mut self,
        to: Strided,
        from: Strided,
        is_layout: bool,
        token: Token,
    ) -> Result<(), Fault> {
        self.counts.relayed += 1;
        self.relay.queue(to, from, is_layout, token, &mut self.lanes)
    }

    fn start_reduction(
        &mut self,
        spans: [Span<Attributes>; 3],
        element: Element,
        operation: Operation,
        token: Token,
    ) -> Result<(), Fault> {
        let ([to, left, right], lens) = (spans.map(|s| s.address()), spans.map(|s| s.len()));
        let len = lens[0];
        let why = if !element.supports(operation) {
            "the operation takes only integers"
        } else if lens != [len; 3] || !len.is_multiple_of(element.size()) {
            "they must hold the same number of whole elements"
        } else if [left, right].iter().any(|input| (1..len).contains(&input.abs_diff(to))) {
            "the result partly overlaps an input"
        } else if len == 0 {
            self.ended.push((token, Ok(())));
            return Ok(());
        } else {
            let reduction = Reduction { to, left, right, len, element, operation };
            return self.lanes.reduce(spans, &reduction, token);
        };
        Err(Fault::Gpu(format!(
            "cannot take the {operation:?} of {element:?} over spans of {lens:?} bytes: {why}"
        )))
    }
}

#[inline]
fn check_lengths(to: usize, from: usize) -> Result<(), Fault> {
    let fault = || Fault::Gpu(format!("cannot copy {from} bytes into a span of {to}"));
    if to == from { Ok(()) } else { Err(fault()) }
}

impl Copier<Attributes> for Copies {
    unsafe fn staging(&mut self, len: usize) -> Result<Span<Attributes>, Fault> {
        let pages = Pages::new(len)?;
        let address = pages.address();
        // SAFETY: the pages are kept until after the lanes have dropped.
        unsafe { self.lanes.add_range(address, pages.len()) }?;
        self.staging.push(pages);
        // SAFETY: this is fresh host memory, which lives as long as the trait promises.
        Ok(unsafe { Span::new(address, len, false, Attributes::HOST) })
    }

    fn copy(&mut self, to: Span<Attributes>, from: Span<Attributes>, token: Token) {
        self.counts.copies += 1;
        if let Err(fault) = self.queue(to, from, false, token) {
            self.ended.push((token, Err(fault)));
        }
    }

    fn copy_strided(&mut self, to: Strided, from: Strided, token: Token) -> bool {
        Copies::copy_strided(self, to, from, token);
        true
    }

    #[inline]
    fn flush(&mut self) {
        if !self.relay.is_idle() {
            self.relay.advance(&mut self.lanes, &mut self.ended);
        }
        if !self.lanes.is_idle() {
            self.lanes.flush();
        }
    }

    #[inline]
    fn poll(&mut self, ended: &mut Ended) {
        if !self.lanes.is_idle() {
            self.lanes.poll(ended);
        }
        if !self.relay.is_idle() {
            self.relay.advance(&mut self.lanes, ended);
        }
        if !self.ended.is_empty() {
            ended.append(&mut self.ended);
        }
    }
}
