//! Copies between any two kinds of memory: sends each to a lane, the CPU or the relay.

mod lanes;
mod relay;

use gpu_attr::Attributes;
use rankwire_core::{Copier, Fault, Span, Token};

use self::lanes::{Client, Lanes};
use self::relay::Relay;
use crate::Device;
use crate::backend::Ended;
use crate::pages::Pages;

/// What a [`Copies`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Copies asked for.
    pub copies: u64,
    /// Those that went through a host buffer of ours, since no GPU reaches both ends.
    pub relayed: u64,
    /// Driver calls that queued copies. Calls that only mark or test completion are left out.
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
        token: Token,
    ) -> Result<(), Fault> {
        if to.len() != from.len() {
            let (from, to) = (from.len(), to.len());
            return Err(Fault::Gpu(format!("cannot copy {from} bytes into a span of {to}")));
        }
        if to.is_empty() || to.address() == from.address() {
            self.ended.push((token, Ok(())));
        } else if to.address().abs_diff(from.address()) < to.len() {
            return Err(Fault::Gpu("cannot copy between spans that overlap".into()));
        } else if !to.is_device() && !from.is_device() {
            to.write(from.bytes());
            self.ended.push((token, Ok(())));
        } else if !self.lanes.queue(&to, &from, Client::Caller(token))? {
            self.counts.relayed += 1;
            self.relay.queue(to, from, token, &mut self.lanes)?;
        }
        Ok(())
    }
}

impl Copier<Attributes> for Copies {
    fn staging(&mut self, len: usize) -> Result<Span<Attributes>, Fault> {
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
        if let Err(fault) = self.queue(to, from, token) {
            self.ended.push((token, Err(fault)));
        }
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
