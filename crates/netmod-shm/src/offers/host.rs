//! Copies between two host buffers, both ends at once.

use std::os::fd::AsFd;
use std::ptr::with_exposed_provenance_mut;

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::process::{PTracer, Pid};

use super::side::Side;
use super::slot::{End, Slot, Work};
use super::transfer::{Transfer, Wait};
use super::why::Why;
use crate::courier::Label;
use crate::loans::Loan;
use crate::node::Node;
use crate::region::Region;
use crate::{Config, Span, shared_buffer, streaming};

/// The most bytes in one claim, and about the most in one poll.
pub const CHUNK: usize = 512 << 10;
/// So many bytes in hand would only flush the caches, and are copied twice as fast past them.
const STREAM_FROM: usize = 8 << 20;
/// The most shared buffers of peers that stay mapped. A mapping holds no memory of its own.
const MAPPINGS: usize = 512;

#[derive(Clone, Copy, Default)]
struct Peer {
    is_denied: bool,
    has_arena: bool,
}

pub struct Host {
    is_on: bool,
    peers: Vec<Peer>,
    has_given_notice: bool,
    /// By member and arena offset, each with the time of its last use.
    mappings: FxHashMap<(usize, u64), (Region, u64)>,
    uses: u64,
}

impl Host {
    pub fn new(node: &Node, config: &Config) -> Self {
        if config.cross_process_copy {
            admit_other_ranks(node, config.launcher);
        }
        Self {
            is_on: config.cross_process_copy,
            peers: vec![Peer::default(); node.members.len()],
            has_given_notice: false,
            mappings: FxHashMap::default(),
            uses: 0,
        }
    }

    /// Adds what a peer needs to know of a host span.
    pub fn describe(&mut self, node: &Node, peer: usize, span: &Span, side: &mut Side) {
        if node.shares_process(peer) {
            return;
        }
        let known = &mut self.peers[peer];
        side.traits |= if known.is_denied { Side::DENIED } else { 0 };
        side.traits |= if self.is_on { 0 } else { Side::COPIES_OFF };
        let Some(buffer) = shared_buffer::locate(span.address(), span.len()) else { return };
        known.has_arena =
            known.has_arena || node.send(peer, Label::Arena, buffer.file.as_fd()).is_ok();
        if known.has_arena {
            (side.base, side.size, side.key) = (buffer.base, buffer.size, buffer.offset as u64);
            side.traits |= Side::SHARED;
        }
    }

    /// Copies one chunk, if there is one and `budget` is not spent. With few transfers in hand,
    /// it leaves half of each to the peer.
    pub fn step(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        work: Work,
        transfer: &mut Transfer,
        budget: &mut usize,
        in_hand: usize,
    ) -> Wait {
        let (end, len) = (transfer.end, transfer.len);
        if work.is_unable(end) || work.claimed() == len {
            return Wait::Change;
        }
        if *budget == 0 {
            return Wait::Nothing;
        }
        let is_whole = in_hand > 2 || work.is_unable(end.other()) || transfer.peer == node.me;
        let most = if is_whole { len } else { len.div_ceil(2).next_multiple_of(4096) };
        let Some(share) = slot.claim(end, len, most.min(CHUNK)) else { return Wait::Change };
        // A staging sender must keep its GPU busy, so it copies only once in a poll.
        let is_staging = matches!(Loan::of(transfer.token), Some(Loan::Lent { .. }));
        *budget = if is_staging { 0 } else { budget.saturating_sub(share) };
        let offset = if end == End::Receiver { transfer.done } else { len - transfer.done - share };
        match self.copy(node, transfer, offset, share, len.saturating_mul(in_hand) >= STREAM_FROM) {
            Ok(()) => {
                transfer.done += share;
                slot.finish(end);
            }
            Err(why) => slot.give_up(end, share, why),
        }
        node.wake(transfer.peer);
        Wait::Nothing
    }

    fn copy(
        &mut self,
        node: &mut Node,
        transfer: &Transfer,
        offset: usize,
        len: usize,
        streams: bool,
    ) -> Result<(), Why> {
        let (peer, theirs) = (transfer.peer, &transfer.theirs);
        let own = transfer.span.part(offset, len).address();
        if let Some(near) = self.reach(node, peer, theirs) {
            let (to, from) = match transfer.end {
                End::Sender => (near + offset, own),
                End::Receiver => (own, near + offset),
            };
            let (to, from) =
                (with_exposed_provenance_mut::<u8>(to), with_exposed_provenance_mut(from));
            // SAFETY: both spans are host memory, lent until the verdict, which our claim holds off.
            unsafe {
                if streams && near.abs_diff(transfer.span.address()) >= transfer.len {
                    streaming::stream(from, to, len);
                } else {
                    to.copy_from(from, len);
                }
            }
            return Ok(());
        }
        if !self.is_on || theirs.is(Side::COPIES_OFF) {
            return Err(Why::CopiesOff);
        }
        if self.peers[peer].is_denied {
            return Err(Why::KernelDenies);
        }
        // Its process id may have passed to another.
        if node.has_ended(peer) {
            return Err(Why::Closed);
        }
        let pid = node.members[peer].address.pid;
        // SAFETY: as above, with the peer's span in the peer's process.
        match unsafe { copy_across(transfer.end, pid, own, theirs.address + offset, len) } {
            Ok(()) => Ok(()),
            Err(Errno::SRCH) => Err(Why::Closed),
            Err(Errno::FAULT | Errno::NOMEM) => Err(Why::KernelCannotReach),
            Err(error) => {
                self.peers[peer].is_denied = true;
                if !std::mem::replace(&mut self.has_given_notice, true) {
                    let (rank, other) = (node.members[node.me].rank, node.members[peer].rank);
                    tracing::info!(
                        "rank {rank} may not copy to or from rank {other} ({error}); where neither \
                         end may, large messages take a shared-memory ring"
                    );
                }
                Err(Why::KernelDenies)
            }
        }
    }

    /// The address of a peer's buffer in this process, if it can have one.
    fn reach(&mut self, node: &mut Node, peer: usize, theirs: &Side) -> Option<usize> {
        if node.shares_process(peer) {
            return Some(theirs.address);
        }
        if !theirs.is(Side::SHARED) {
            return None;
        }
        let key = (peer, theirs.key);
        if !self.mappings.contains_key(&key) {
            if self.mappings.len() >= MAPPINGS {
                let recent = self.uses - MAPPINGS as u64 / 2;
                self.mappings.retain(|_, (_, used)| *used > recent);
            }
            let region = Region::map(node.arena(peer)?, theirs.key, theirs.size).ok()?;
            self.mappings.insert(key, (region, 0));
        }
        self.uses += 1;
        let (region, used) = self.mappings.get_mut(&key)?;
        *used = self.uses;
        Some(region.at(theirs.address - theirs.base, theirs.len).as_ptr().expose_provenance())
    }
}

/// Under Yama only a process's ancestors may copy its memory, unless it names another, whose
/// descendants then may too. Without Yama the call fails, harmlessly.
fn admit_other_ranks(node: &Node, launcher: Option<u32>) {
    let own = node.members[node.me].address;
    let mut others = node.members.iter().map(|it| it.address).filter(|it| it.pid != own.pid);
    let ancestor = match launcher {
        Some(launcher) => others.next().map(|_| launcher as i32),
        None => others.any(|it| it.parent == own.parent).then_some(own.parent),
    };
    if let Some(ancestor) = ancestor.filter(|&pid| pid > 1).and_then(Pid::from_raw) {
        let _ = rustix::process::set_ptracer(PTracer::ProcessID(ancestor));
    }
}

/// Copies `len` bytes from the sender's range to the receiver's, of which `own` is this `end`'s.
///
/// # Safety
/// The receiver's range may be written.
unsafe fn copy_across(
    end: End,
    pid: i32,
    own: usize,
    theirs: usize,
    len: usize,
) -> Result<(), Errno> {
    let range = |start| libc::iovec { iov_base: with_exposed_provenance_mut(start), iov_len: len };
    let call = if end == End::Sender { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the kernel checks both ranges, and writes only the receiver's.
    match unsafe { call(pid, &range(own), 1, &range(theirs), 1, 0) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::PERM)),
        copied if copied as usize == len => Ok(()),
        _ => Err(Errno::FAULT),
    }
}
