//! Copies between a host buffer and a peer's: through a mapping, or by the kernel.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use gpu_attr::Attributes;
use rankwire_core::single_copy::{CpuCopy, End, Side, Why};
use rankwire_core::{Mappable, copy_bytes};
use rustix::io::Errno;
use rustix::process::{PTracer, Pid};

use crate::mappings::Mappings;
use crate::node::Node;
use crate::{Config, Span, streaming};

/// So many bytes in hand would only flush the caches, and are copied twice as fast past them.
const STREAM_FROM: usize = 8 << 20;

pub struct Host {
    /// Whether the kernel may be asked to copy between processes.
    is_on: bool,
    pub mappings: Mappings,
    /// By member: whether the kernel has refused that.
    is_denied: Vec<bool>,
    has_given_notice: bool,
}

impl Host {
    pub fn new(node: &Node, config: &Config) -> Self {
        if config.cross_process_copy {
            admit_other_ranks(node, config.launcher);
        }
        Self {
            is_on: config.cross_process_copy,
            mappings: Mappings::new(node),
            is_denied: vec![false; node.members.len()],
            has_given_notice: false,
        }
    }

    /// Adds what a peer needs to know of a host span.
    pub fn describe(&mut self, node: &Node, peer: usize, span: &Span, side: &mut Side) {
        if node.shares_process(peer) {
            return;
        }
        side.traits |= if self.is_denied[peer] { Side::DENIED } else { 0 };
        side.traits |= if self.is_on { 0 } else { Side::COPIES_OFF };
        if let Some(memory) = self.mappings.locate(span)
            && self.mappings.expose_to(node, peer)
        {
            (side.base, side.size, side.key) = (memory.base, memory.size, memory.key);
            side.traits |= Side::SHARED;
        }
    }

    pub fn copy(&mut self, node: &mut Node, copy: CpuCopy<'_, Attributes>) -> Result<(), Why> {
        let CpuCopy { end, own: span, peer, theirs, offset, in_hand } = copy;
        let (own, len) = (span.address(), span.len());
        if let Some(near) = self.reach(node, peer, theirs, offset..offset + len) {
            let (to, from) = match end {
                End::Sender => (near, own),
                End::Receiver => (own, near),
            };
            let (to, from) =
                (with_exposed_provenance_mut::<u8>(to), with_exposed_provenance_mut(from));
            // SAFETY: both spans are host memory, lent until the verdict, which our claim holds off.
            unsafe {
                if in_hand >= STREAM_FROM && near.abs_diff(own) >= theirs.len {
                    streaming::stream(from, to, len);
                } else {
                    copy_bytes(from, to, len);
                }
            }
            return Ok(());
        }
        if theirs.is(Side::COPIES_OFF) {
            return Err(Why::CopiesOff);
        }
        self.copy_by_kernel(node, peer, end, &span, theirs.address + offset)
    }

    /// Copies between a host span of this `end` and as many bytes that a peer has lent at `theirs`.
    pub fn copy_by_kernel(
        &mut self,
        node: &mut Node,
        peer: usize,
        end: End,
        own: &Span,
        theirs: usize,
    ) -> Result<(), Why> {
        if !self.is_on {
            return Err(Why::CopiesOff);
        }
        if self.is_denied[peer] {
            return Err(Why::KernelDenies);
        }
        // Its process id may have passed to another.
        if node.has_ended(peer) {
            return Err(Why::Closed);
        }
        let pid = node.members[peer].address.pid;
        // SAFETY: both ranges are lent, and the receiver's for writing.
        match unsafe { copy_across(end, pid, own.address(), theirs, own.len()) } {
            Ok(()) => Ok(()),
            Err(Errno::SRCH) => Err(Why::Closed),
            Err(Errno::FAULT | Errno::NOMEM) => Err(Why::KernelCannotReach),
            Err(error) => {
                self.is_denied[peer] = true;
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

    /// The address of a part of a peer's buffer in this process, if it can have one.
    fn reach(
        &mut self,
        node: &mut Node,
        peer: usize,
        theirs: &Side,
        part: Range<usize>,
    ) -> Option<usize> {
        let &Side { address, base, size, key, .. } = theirs;
        (theirs.is(Side::SHARED) || node.shares_process(peer)).then_some(())?;
        let part = Mappable { address: address + part.start, len: part.len(), base, size, key };
        self.mappings.attach_for_copy(node, peer, &part)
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
