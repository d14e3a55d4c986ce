//! A GPU whose copies end late, in any order, and sometimes fail.

use rankwire_core::{Copier, Fault, Token};

use crate::fabric::Shared;
use crate::memory::{RegionId, Span, Strided};

const PAGE: usize = 4096;

struct Copy {
    to: Strided,
    from: Strided,
    token: Token,
}

pub struct SimulatedCopier {
    fabric: Shared,
    queued: Vec<Copy>,
    running: Vec<Copy>,
}

impl SimulatedCopier {
    pub fn new(fabric: Shared) -> Self {
        Self { fabric, queued: Vec::new(), running: Vec::new() }
    }
}

impl Copier<RegionId> for SimulatedCopier {
    unsafe fn staging(&mut self, len: usize) -> Result<Span, Fault> {
        let memory = &mut self.fabric.get().memory;
        let span = memory.allocate(len + PAGE, false, false);
        let region = memory.region(span);
        (region.is_lent, region.is_staging) = (true, true);
        Ok(span.part(span.address().wrapping_neg() % PAGE, len))
    }

    fn copy(&mut self, to: Span, from: Span, token: Token) {
        assert!(to.len() == from.len() && !to.is_empty());
        self.queued.push(Copy {
            to: Strided::contiguous(to),
            from: Strided::contiguous(from),
            token,
        });
    }

    fn copy_strided(&mut self, to: Strided, from: Strided, token: Token) -> bool {
        assert!(
            to.packed_len() == from.packed_len()
                && to.stride >= to.block
                && from.stride >= from.block
        );
        let is_able = self.fabric.get().setup.copies_strided;
        self.queued.extend(is_able.then_some(Copy { to, from, token }));
        is_able
    }

    fn flush(&mut self) {
        self.running.append(&mut self.queued);
    }

    fn poll(&mut self, ended: &mut Vec<(Token, Result<(), Fault>)>) {
        let fabric = &mut *self.fabric.get();
        for Copy { to, from, token } in fabric.due(&mut self.running) {
            let fails = fabric.happens(|it| it.gpu_failure);
            for span in [to.span, from.span] {
                let history = &mut fabric.memory.lent(span).history;
                history.was_copied = true;
                history.copy_failed |= fails;
            }
            if !fails {
                fabric.memory.copy_strided(to, from, to.packed_len());
            }
            let fault = fails.then(|| Fault::Gpu("the copy failed".to_owned()));
            ended.push((token, fault.map_or(Ok(()), Err)));
        }
    }
}
