//! Carries out one read or write: straight from the buffer, or in two phases.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, PoisonError};

use rankwire_core::file::{Aggregation, Outline, is_worth_gathering};
use rankwire_core::{Layout, Order};

use super::disk::Disk;
use super::raw::{Direction, Scope};
use super::two_phase::{FIRST_FREE_TAG, TwoPhase};
use crate::buffer::{Loan, Picked};
use crate::collective::{InPlace, Op};
use crate::layout::error_of;
use crate::progress::Step;
use crate::{Communicator, Error, Result};

/// Shorter blocks are moved together with their gaps, which costs less than a system call for each.
const SHORT_BLOCK: usize = 4 << 10;

/// Whoever makes one keeps the loan's buffer until it has run.
pub(crate) struct Transfer {
    pub direction: Direction,
    /// Where the bytes lie in the file.
    pub access: Layout,
    pub loan: Loan,
    /// Whether a read may stop at the end of the file.
    pub may_pass_end: bool,
}

/// What the callers and the threads of one rank share of an open file.
pub(super) struct Opened {
    /// The file's own.
    pub ranks: Communicator,
    pub disk: Disk,
    pub aggregation: Mutex<Aggregation>,
    pub is_atomic: AtomicBool,
    /// Whether writes may [sieve](super::sieve), and so must lock. All ranks agree.
    pub sieves: AtomicBool,
    /// Keeps apart the messages by which threads copy to and from GPUs.
    pub tags: AtomicU32,
    /// The memory for domains, kept between calls.
    pub spare: Mutex<Vec<Vec<u8>>>,
}

/// Gives every rank the first error of any, unless it has its own.
pub(super) fn agree(ranks: &Communicator, own: Result<()>) -> Result<()> {
    let mut first = if own.is_err() { ranks.rank() } else { usize::MAX };
    ranks.allreduce(InPlace, &mut first, Op::Min)?;
    if first == usize::MAX {
        return Ok(());
    }
    let mut report = own.as_ref().err().map(Error::to_report).unwrap_or_default();
    let mut len = report.len();
    ranks.broadcast(&mut len, first)?;
    report.resize(len, 0);
    ranks.broadcast(&mut report, first)?;
    own.and(Err(Error::from_report(first, &report)))
}

/// Whether a system call can take it as it lies.
fn is_plain(buffer: &Picked) -> bool {
    !buffer.is_device() && !buffer.has_layout()
}

impl Opened {
    pub fn aggregation(&self) -> Aggregation {
        self.aggregation.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Gives the number of bytes that this rank has moved.
    pub fn run(&self, scope: Scope, transfer: Result<Transfer>) -> Result<usize> {
        let transfer = transfer.and_then(|it| self.ready(it));
        if scope == Scope::Independent || self.ranks.size() == 1 {
            return self.alone(transfer?);
        }
        // Aggregators would interleave the bytes of accesses that overlap.
        let moved = if self.is_atomic.load(Relaxed) {
            transfer.and_then(|it| self.alone(it))
        } else {
            self.together(transfer)
        };
        agree(&self.ranks, moved.as_ref().map(drop).map_err(Error::clone)).and(moved)
    }

    /// Runs a write within a range, under the lock that sieving needs. It must not wait for a peer.
    pub fn guard(&self, range: Range<isize>, write: impl FnOnce() -> Result<()>) -> Result<()> {
        // In atomic mode the whole transfer has the lock already.
        if self.sieves.load(Relaxed) && !self.is_atomic.load(Relaxed) && !range.is_empty() {
            self.disk.locked(Direction::Write, range, write)
        } else {
            write()
        }
    }

    /// Checks a transfer, and waits for the GPU work on its buffer.
    fn ready(&self, mut transfer: Transfer) -> Result<Transfer> {
        let (mode, path) = (self.disk.mode, self.disk.path.display());
        match transfer.direction {
            Direction::Write if !mode.writes => {
                return Err(Error::invalid(format!("{path} is open only for reading")));
            }
            Direction::Read if !mode.reads => {
                return Err(Error::invalid(format!("{path} is open only for writing")));
            }
            _ => {}
        }
        if let Some(mut gate) = transfer.loan.gate.take() {
            let opened = self.ranks.context.progress.enter().wait(|_| match gate.is_open() {
                Ok(false) => Step::Polling,
                verdict => Step::Done(verdict),
            });
            opened.map_err(Error::of_fault)?;
        }
        Ok(transfer)
    }

    /// Cuts a read short at its first byte that the file lacks.
    fn within_file(&self, mut transfer: Transfer) -> Result<Transfer> {
        let (access, end) = (&transfer.access, transfer.access.touched().end);
        if transfer.direction == Direction::Write || access.is_empty() {
            return Ok(transfer);
        }
        let size = self.disk.size()? as isize;
        if end <= size {
            return Ok(transfer);
        } else if !transfer.may_pass_end {
            return Err(self.disk.ends_early(end as u64));
        }
        let mut len = 0;
        _ = access.try_for_each_block(&mut |offset, block| {
            len += block.min((size - offset).max(0) as usize);
            if offset + block as isize > size { Err(()) } else { Ok(()) }
        });
        transfer.access = access.slice(0..len).map_err(error_of)?;
        Ok(transfer)
    }

    fn together(&self, transfer: Result<Transfer>) -> Result<usize> {
        let transfer = transfer.and_then(|it| self.within_file(it));
        let mut all = vec![Outline::default(); self.ranks.size()];
        let own = transfer.as_ref().map_or(Outline::FAILED, |it| Outline::of(&it.access));
        self.ranks.allgather([own], &mut all)?;
        let Transfer { direction, access, loan, .. } = transfer?;
        if all.iter().any(Outline::has_failed) {
            return Ok(0);
        } else if is_worth_gathering(&all) {
            let (aggregation, buffer) = (self.aggregation(), &loan.buffer);
            let two_phase =
                TwoPhase { file: self, aggregation, access: &access, buffer, own_tag: None };
            two_phase.run(direction, all)?;
        } else {
            self.move_alone(direction, &access, &loan.buffer)?;
        }
        Ok(access.len())
    }

    fn alone(&self, transfer: Transfer) -> Result<usize> {
        let (direction, touched) = (transfer.direction, transfer.access.touched());
        let run = || {
            let (buffer, len) = (&transfer.loan.buffer, transfer.access.len());
            // Asking for the size first would cost a network file system a round trip.
            if direction == Direction::Read && transfer.access.is_contiguous() && is_plain(buffer) {
                let read = self.read_into(touched.start as u64, &buffer.part(0, len))?;
                let is_enough = read == len || transfer.may_pass_end;
                return is_enough
                    .then_some(read)
                    .ok_or_else(|| self.disk.ends_early(touched.end as u64));
            }
            let Transfer { access, loan, .. } = self.within_file(transfer)?;
            self.move_alone(direction, &access, &loan.buffer).map(|()| access.len())
        };
        if self.is_atomic.load(Relaxed) && !touched.is_empty() {
            self.disk.locked(direction, touched.clone(), run)
        } else {
            run()
        }
    }

    fn move_alone(&self, direction: Direction, access: &Layout, buffer: &Picked) -> Result<()> {
        let is_plain = is_plain(buffer);
        let sieves = (direction == Direction::Read || self.sieves.load(Relaxed))
            && !access.is_contiguous()
            && access.mean_block() < SHORT_BLOCK;
        if (!is_plain || sieves) && access.order() == Order::Ascending {
            let aggregators = vec![self.ranks.rank()];
            let aggregation = Aggregation { aggregators, ..self.aggregation() };
            let own_tag = Some(FIRST_FREE_TAG + self.tags.fetch_add(1, Relaxed) % (1 << 30));
            let two_phase = TwoPhase { file: self, aggregation, access, buffer, own_tag };
            return two_phase.run(direction, vec![Outline::of(access)]);
        }
        let mut done = 0;
        let mut move_block = |offset, len| {
            let part = buffer.part(done, len);
            done += len;
            if !is_plain {
                let block = Layout::contiguous(len).and_then(|it| it.shifted(offset));
                return self.move_alone(direction, &block.map_err(error_of)?, &part);
            } else if direction == Direction::Write {
                return self.disk.write(offset as u64, part.span().bytes());
            }
            self.check_read(offset as u64, len, self.read_into(offset as u64, &part)?)
        };
        if is_plain && direction == Direction::Write {
            return self.guard(access.touched(), || access.try_for_each_block(&mut move_block));
        }
        access.try_for_each_block(&mut move_block)
    }

    fn read_into(&self, offset: u64, buffer: &Picked) -> Result<usize> {
        assert!(is_plain(buffer));
        if buffer.is_empty() {
            return Ok(0);
        }
        let start = std::ptr::with_exposed_provenance_mut(buffer.span().address());
        // SAFETY: it is host memory with no gaps, which was lent for this read to fill.
        self.disk.read(offset, unsafe { std::slice::from_raw_parts_mut(start, buffer.len()) })
    }

    /// The file was long enough when the call began, so another program must have cut it if it is not.
    pub fn check_read(&self, offset: u64, wanted: usize, read: usize) -> Result<()> {
        if read == wanted { Ok(()) } else { Err(self.disk.ends_early(offset + wanted as u64)) }
    }
}
