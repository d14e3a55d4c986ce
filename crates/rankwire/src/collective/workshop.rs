//! What a rank's collectives share: working memory, and a queue of copies and kernels.

use std::sync::Arc;

use gpu_attr::Backend;
use gpu_mem::{Copies, Device};
use rankwire_core::{Copier, Fault, Token};
use slab::Slab;

use super::reducer::Combiner;
use super::scratch::{Scratch, ScratchStore};
use crate::buffer::{Picked, Span};
use crate::{Error, Result};

/// The most communicators of a rank whose collectives have shared memory at once.
const MOST_SHARING: usize = 32;

/// Stands for the GPU work that one collective has queued since it last waited.
#[derive(Clone, Copy)]
pub(super) struct Batch(usize);

#[derive(Default)]
struct Tally {
    running: usize,
    fault: Option<Fault>,
}

#[derive(Default)]
pub(crate) struct Workshop {
    // Dropped first, since it waits for the GPUs.
    copies: Copies,
    pub(super) store: ScratchStore,
    batches: Slab<Tally>,
    ended: Vec<(Token, Result<(), Fault>)>,
    /// Each communicator that has shared memory holds a clone.
    sharing: Arc<()>,
}

impl Workshop {
    /// Counts one more communicator with shared memory, for as long as the result is kept.
    pub(super) fn count_sharing(&self) -> Option<Arc<()>> {
        (Arc::strong_count(&self.sharing) <= MOST_SHARING).then(|| Arc::clone(&self.sharing))
    }

    /// Host memory that GPUs copy to and from at full speed, as far as the limit allows.
    pub(super) fn pinned(&mut self, len: usize) -> Result<Scratch> {
        self.store.pinned(&mut self.copies, len)
    }

    /// Host memory for packed copies, which is pinned if a GPU makes some of them.
    pub(super) fn host(&mut self, len: usize, is_for_gpu: bool) -> Result<Scratch> {
        if is_for_gpu { self.pinned(len) } else { self.store.heap(len) }
    }

    /// The GPU that can combine in these buffers where they lie, if there is one.
    pub(super) fn gpu_for(&mut self, combiner: &Combiner, buffers: [Span; 2]) -> Option<Device> {
        let Combiner::BuiltIn(element, _) = combiner else { return None };
        let mut used = buffers.iter().filter(|span| !span.is_empty());
        let first = used.clone().next()?.attributes();
        let suits = |span: &Span| {
            span.is_device()
                && span.attributes().backend() == Some(Backend::Cuda)
                && span.attributes().context() == first.context()
                && span.attributes().device() == first.device()
                && span.address().is_multiple_of(element.size())
                && self.copies.can_reduce(span)
        };
        used.all(suits).then(|| Device::of(first).ok())?
    }

    pub(super) fn copy(&mut self, batch: &mut Option<Batch>, to: Span, from: Span) {
        let token = self.count(batch);
        self.copies.copy(to, from, token);
    }

    /// Copies a buffer into host memory as long: now, or by a GPU as part of the batch.
    pub(super) fn pack(&mut self, batch: &mut Option<Batch>, from: &Picked, to: Span) {
        match from.contiguous() {
            _ if to.is_empty() => {}
            _ if !from.is_device() => from.pack_into(to),
            Some(from) => self.copy(batch, to, from),
            None => from.pair_with(to, |from, to| {
                let token = self.count(batch);
                self.copies.copy_strided(to, from, token);
            }),
        }
    }

    /// The reverse of [`Self::pack`].
    pub(super) fn unpack(&mut self, batch: &mut Option<Batch>, to: &Picked, from: Span) {
        match to.contiguous() {
            _ if from.is_empty() => {}
            _ if !to.is_device() => to.unpack(0, from.bytes()),
            Some(to) => self.copy(batch, to, from),
            None => to.pair_with(from, |to, from| {
                let token = self.count(batch);
                self.copies.copy_strided(to, from, token);
            }),
        }
    }

    /// Starts what was queued, and gives the verdict if the batch has ended or there is none.
    pub(super) fn settle(&mut self, batch: &mut Option<Batch>) -> Option<Result<()>> {
        let verdict = batch.map_or(Some(Ok(())), |batch| self.poll(batch))?;
        *batch = None;
        Some(verdict.map_err(Error::of_fault))
    }

    /// Only for a combiner and memory that [`Self::gpu_for`] has found a GPU for.
    pub(super) fn reduce(
        &mut self,
        batch: &mut Option<Batch>,
        combiner: &Combiner,
        spans: [Span; 3],
    ) {
        let (&Combiner::BuiltIn(element, operation), [to, left, right]) = (combiner, spans) else {
            unreachable!("functions run on the host")
        };
        let token = self.count(batch);
        self.copies.reduce(to, left, right, element, operation, token);
    }

    /// Starts what was queued, and gives the batch's verdict if it has ended. Its name is then void.
    pub(super) fn poll(&mut self, Batch(key): Batch) -> Option<Result<(), Fault>> {
        self.copies.flush();
        self.copies.poll(&mut self.ended);
        for (token, verdict) in self.ended.drain(..) {
            let tally = &mut self.batches[token.0 as usize];
            tally.running -= 1;
            tally.fault = tally.fault.take().or(verdict.err());
        }
        (self.batches[key].running == 0).then(|| self.batches.remove(key).fault.map_or(Ok(()), Err))
    }

    fn count(&mut self, batch: &mut Option<Batch>) -> Token {
        let Batch(key) = *batch.get_or_insert_with(|| Batch(self.batches.insert(Tally::default())));
        self.batches[key].running += 1;
        Token(key as u64)
    }
}
