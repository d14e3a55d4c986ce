//! Moves bytes between buffers and a file through the memory of aggregators, round by round.
//!
//! An aggregator holds two domains. A thread writes or reads one while messages fill or empty the
//! other. A rank that works alone is its own aggregator, which is how GPU memory reaches a file.

use std::ops::Range;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use rankwire_core::file::{Aggregation, Outline, Piece, Round, covered};
use rankwire_core::{Layout, RequestId};

use super::disk::Disk;
use super::raw::Direction;
use super::sieve;
use super::transfer::Opened;
use crate::buffer::{Loan, Picked, host_span};
use crate::layout::error_of;
use crate::p2p::NONBLOCKING;
use crate::progress::abort_on_panic;
use crate::request::background::{no_thread, thread};
use crate::{Error, ErrorKind, Result, Source};

const LAYOUT_TAG: u32 = 0;
const DATA_TAG: u32 = 1;
pub(super) const FIRST_FREE_TAG: u32 = 2;

/// A read takes in gaps of up to this many bytes.
const READ_GAP: usize = 32 << 10;

pub(super) struct TwoPhase<'a> {
    pub file: &'a Opened,
    pub aggregation: Aggregation,
    /// Ascending.
    pub access: &'a Layout,
    pub buffer: &'a Picked,
    /// The tag of a rank that works alone.
    pub own_tag: Option<u32>,
}

/// This rank's part in one round.
#[derive(Default)]
struct Share {
    /// The parts of its buffer, each with its aggregator.
    own: Vec<(usize, Range<usize>)>,
    /// If it is an aggregator: where its domain starts, and each rank's bytes in that.
    start: u64,
    served: Vec<(usize, Layout)>,
    /// The bytes of the domain that the file gets or gives.
    ranges: Vec<Range<usize>>,
}

impl TwoPhase<'_> {
    /// `all` has each rank's outline, or only that of a rank that works alone. The ranks stop together
    /// soon after one has failed, and only that one gets an error.
    pub fn run(&self, direction: Direction, mut all: Vec<Outline>) -> Result<()> {
        let spare = || self.file.spare.lock().unwrap_or_else(PoisonError::into_inner);
        let [mut newer, mut older] = [(); 2].map(|()| spare().pop().unwrap_or_default());
        let mut outline = all[if self.own_tag.is_some() { 0 } else { self.file.ranks.rank() }];
        let (mut previous, mut outcome) = (Share::default(), Ok(()));
        loop {
            let round = self.aggregation.next_round(&all);
            let round = round.filter(|_| !all.iter().any(Outline::has_failed));
            let share = round.as_ref().map(|it| self.share(direction, it, &all)).transpose()?;
            let share = share.unwrap_or_default();
            if let Some(last) = share.ranges.last().filter(|it| it.end > newer.len()) {
                newer = vec![0; last.end.next_power_of_two().min(self.aggregation.domain)];
            }
            // A write goes from the ranks to the disk, and a read the other way.
            let ((on_disk, for_disk), (by_message, for_messages)) = match direction {
                Direction::Write => ((&previous, &mut older), (&share, &mut newer)),
                Direction::Read => ((&share, &mut newer), (&previous, &mut older)),
            };
            // A domain that a failed exchange has left unfilled must not reach the file.
            let is_sound = outcome.is_ok();
            outcome = outcome.and(overlap(
                !on_disk.ranges.is_empty() && !by_message.is_empty(),
                || if is_sound { self.access_disk(direction, on_disk, for_disk) } else { Ok(()) },
                || self.exchange(direction, by_message, for_messages),
            ));
            let Some(round) = round else { break };
            (previous, newer, older) = (share, older, newer);
            outline = outline.past(self.access, round.end());
            let told = if outcome.is_ok() { outline } else { Outline::FAILED };
            match self.own_tag {
                Some(_) => all[0] = told,
                None => self.file.ranks.allgather([told], &mut all)?,
            }
        }
        let mut spare = spare();
        spare.extend([newer, older]);
        spare.truncate(2);
        outcome
    }

    /// Tells the aggregators which bytes of their domains are this rank's, and hears the same.
    fn share(&self, direction: Direction, round: &Round<'_>, all: &[Outline]) -> Result<Share> {
        let (ranks, mut share) = (&self.file.ranks, Share::default());
        let own = &all[if self.own_tag.is_some() { 0 } else { ranks.rank() }];
        let mut sends = Vec::new();
        for (aggregator, domain) in round.domains().filter(|it| own.meets(&it.1)) {
            let piece = Piece::of(self.access, &domain).map_err(error_of)?;
            share.own.push((aggregator, piece.packed.clone()));
            if aggregator == ranks.rank() {
                share.served.push((aggregator, piece.layout));
            } else {
                sends.push(ranks.isend(piece.encode(), aggregator, LAYOUT_TAG));
            }
        }
        if let Some((_, domain)) = round.domains().find(|it| it.0 == ranks.rank()) {
            share.start = domain.start;
            let others = (0..all.len()).filter(|&it| self.own_tag.is_none() && it != ranks.rank());
            for rank in others.filter(|&it| all[it].meets(&domain)) {
                let (message, _) = ranks.recv_vec::<u8>(rank, LAYOUT_TAG)?;
                let layout = Piece::decode(&message, self.aggregation.domain).ok_or_else(|| {
                    Error::new(ErrorKind::Mismatch, format!("rank {rank} is in another file call"))
                })?;
                share.served.push((rank, layout));
            }
        }
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        share.own.retain(|(_, packed)| !packed.is_empty());
        share.served.retain(|(_, layout)| !layout.is_empty());
        let gap = if direction == Direction::Read { READ_GAP } else { 0 };
        share.ranges = covered(share.served.iter().map(|it| &it.1), gap);
        Ok(share)
    }

    fn access_disk(&self, direction: Direction, share: &Share, domain: &mut [u8]) -> Result<()> {
        let (file, Share { start, ranges, .. }) = (self.file, share);
        let Some((first, last)) = ranges.first().zip(ranges.last()) else { return Ok(()) };
        if direction == Direction::Write {
            let [first, end] = [first.start, last.end].map(|it| *start as isize + it as isize);
            let write = if file.sieves.load(Relaxed) { sieve::write } else { Disk::write_each };
            return file.guard(first..end, || write(&file.disk, *start, domain, ranges));
        }
        ranges.iter().try_for_each(|range| {
            let offset = start + range.start as u64;
            file.check_read(
                offset,
                range.len(),
                file.disk.read(offset, &mut domain[range.clone()])?,
            )
        })
    }

    /// Moves a round's bytes between the ranks' buffers and this rank's domain.
    fn exchange(&self, direction: Direction, share: &Share, domain: &mut [u8]) -> Result<()> {
        // SAFETY: it is plain memory, which stays borrowed until every request below has ended.
        let span = unsafe { host_span(domain.as_mut_ptr().expose_provenance(), domain.len()) };
        let served =
            share.served.iter().map(|(rank, it)| Ok((*rank, Picked::laid_out(span, 0, it)?)));
        let served = served.collect::<Result<Vec<_>, _>>().map_err(error_of)?;
        let own = share.own.iter().map(|(to, it)| (*to, self.buffer.part(it.start, it.len())));
        let (mut sends, mut receives) = match direction {
            Direction::Write => (own.collect(), served),
            Direction::Read => (served, own.collect::<Vec<_>>()),
        };
        let rank = self.file.ranks.rank();
        let [from, to] = [&sends, &receives].map(|all| all.iter().position(|it| it.0 == rank));
        let local = from.zip(to).filter(|&(from, to)| can_copy(&sends[from].1, &receives[to].1));
        let local = local.map(|(from, to)| (sends.remove(from).1, receives.remove(to).1));

        let (context, tag) = (&*self.file.ranks.context, self.own_tag.unwrap_or(DATA_TAG));
        let mut entered = context.progress.enter();
        let mut posted: Vec<Result<RequestId>> = Vec::new();
        abort_on_panic(|| {
            for (from, buffer) in receives {
                let mut loan = Ok(Loan { buffer, gate: None });
                let checked = context.inbound(&mut loan, Source::Rank(from), tag.into());
                posted.push(checked.map(|(pattern, loan)| entered.worker.receive(pattern, loan)));
            }
            for (to, buffer) in sends {
                let mut loan = Ok(Loan { buffer, gate: None });
                let checked = context.outbound(&mut loan, to, tag);
                posted.push(
                    checked.map(|(it, loan)| entered.worker.start_send(it, loan, NONBLOCKING)),
                );
            }
            entered.flush();
            entered.poll();
            drop(entered);
            local.inspect(|(from, to)| copy(from, to));
            let mut entered = context.progress.enter();
            let mut outcome = Ok(());
            for id in posted {
                outcome = outcome.and(id.and_then(|id| {
                    entered.wait_until_over(id);
                    entered.take_outcome(context, id).map(drop)
                }));
            }
            outcome
        })
    }
}

impl Share {
    fn is_empty(&self) -> bool {
        self.own.is_empty() && self.served.is_empty()
    }
}

/// Whether the CPU can do it in one pass. Any other copy is a message of the rank to itself.
fn can_copy(from: &Picked, to: &Picked) -> bool {
    !(from.is_device() || to.is_device() || from.has_layout() && to.has_layout())
}

fn copy(from: &Picked, to: &Picked) {
    match from.contiguous() {
        Some(from) => to.unpack(0, from.bytes()),
        None => from.pack_into(to.memory()),
    }
}

/// Runs both, whatever comes of either, and at once if `are_both_busy`.
fn overlap(
    are_both_busy: bool,
    disk: impl FnOnce() -> Result<()> + Send,
    messages: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if !are_both_busy {
        return messages().and(disk());
    }
    std::thread::scope(|scope| {
        let (started, exchanged) = (thread().spawn_scoped(scope, disk), messages());
        let joined = started.map_err(no_thread)?.join();
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(exchanged)
    })
}
