//! One rank's description of a collective operation.

use std::ops::Range;

use super::Ranges;
use super::reduction::NETWORK_SEGMENT;

/// Reductions of up to this many bytes run on the host, whatever memory the ranks use, since two
/// copies cost less than a kernel and the messages round it. Larger ones need a [`Placement`].
pub const SMALL_REDUCTION: usize = 32 << 10;

/// Where each rank's block lies in a buffer, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// Blocks of this length, one after another in rank order.
    Even(usize),
    /// A range for each rank. Empty on a rank that has no such buffer.
    Varying(Ranges),
}

impl Blocks {
    /// The block of a rank.
    #[inline(always)]
    pub fn of(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(len) => rank * len..(rank + 1) * len,
            Self::Varying(ranges) => ranges[rank].clone(),
        }
    }

    /// A number that depends on the lengths of all blocks, but not on where they lie.
    pub(super) fn digest(&self) -> u64 {
        match self {
            Self::Even(len) => *len as u64,
            Self::Varying(ranges) => ranges
                .iter()
                .fold(0u64, |sum, range| sum.wrapping_mul(31).wrapping_add(range.len() as u64)),
        }
    }
}

/// Who gets what of a reduction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Share {
    /// Every rank gets the whole result.
    All,
    /// This rank gets it.
    Root(usize),
    /// Each rank gets its block of it, at the start of its output.
    Scattered(Blocks),
    /// Each rank gets the result over the ranks up to and including itself.
    Inclusive,
    /// Each rank gets the result over the ranks before it. The output of rank 0 is left alone.
    Exclusive,
}

/// An element-wise combination of the ranks' inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// Who gets what.
    pub share: Share,
    /// The bytes of each rank's input, a multiple of `element`.
    pub len: usize,
    /// The bytes of one element, never 0.
    pub element: usize,
    /// Whether operands may be taken out of rank order.
    pub commutes: bool,
    /// Names the operation and the element type, so that ranks can tell if they differ.
    pub operation: u32,
}

impl Reduction {
    /// `len` rounded down to whole elements, but at least one.
    #[inline]
    pub fn whole_elements_in(&self, len: usize) -> usize {
        (len - len % self.element).max(self.element)
    }
}

/// A collective operation. Lengths are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Collective {
    /// Ends on no rank before it has started on all.
    Barrier,
    /// The `len` bytes of the root's output go to every other output.
    Broadcast { root: usize, len: usize },
    /// The `own` bytes of each input go to their block of the root's output.
    Gather { root: usize, own: usize, blocks: Blocks },
    /// Each block of the root's input goes to the `own` bytes of its rank's output.
    Scatter { root: usize, own: usize, blocks: Blocks },
    /// The `own` bytes of each input go to the start of its block of every output.
    Allgather { own: usize, blocks: Blocks },
    /// Block `j` of rank `i`'s input goes to block `i` of rank `j`'s output.
    Alltoall { sent: Blocks, received: Blocks },
    /// The inputs are combined.
    Reduce(Reduction),
}

/// Where the ranks combine a large reduction, or hold a long copy. They must agree on it. It changes
/// the messages and who does the work, but never the order in which operands are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// Every rank uses its CPU.
    #[default]
    Host,
    /// Some ranks reach others over a network. If the call has several segments, all use their CPU.
    Network,
    /// Some rank uses a GPU.
    Gpus,
    /// All ranks share one GPU, and passing it between them is slow.
    OneGpu {
        /// The rank that runs every kernel.
        leader: usize,
    },
}

/// One rank's part in a collective operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The operation.
    pub collective: Collective,
    /// This rank's contribution is in its output; or, at the root of a scatter, stays in its
    /// input. Ranks may differ in this, except in an all-to-all.
    pub in_place: bool,
    /// A block may be shorter than its place in the output. All ranks agree on this. Blocks of one
    /// length in a gather or a scatter may be so only among [`FEW_RANKS`](super::FEW_RANKS).
    pub has_room: bool,
    /// This rank combines in scratch memory only, copying its input there and its result back.
    pub staged: bool,
    /// Data passes from each of the topology's two groups to the other. A root is then counted
    /// among all ranks, and blocks among the other group's, except those of a reduction.
    pub is_between_groups: bool,
    /// What the ranks have agreed.
    pub placement: Placement,
}

impl Call {
    /// A call that is not staged, placed on the host.
    #[inline]
    pub fn new(collective: Collective, in_place: bool) -> Self {
        let placement = Placement::Host;
        Self {
            collective,
            in_place,
            has_room: false,
            staged: false,
            is_between_groups: false,
            placement,
        }
    }

    /// Whether a message may be shorter than its receive. Those of an allgather are whole blocks.
    #[inline]
    pub fn may_receive_less(&self) -> bool {
        self.has_room && !matches!(self.collective, Collective::Allgather { .. })
    }

    /// The length of its result, if it is a broadcast or an allgather whose ranks must first agree
    /// on a [`Placement`].
    #[inline]
    pub fn long_copy(&self, ranks: usize, is_one_node: bool) -> Option<usize> {
        const LONG: usize = 512 << 10;
        /// Up to here a tree is staged while other ranks still compute, which agreeing would prevent.
        const STAGED_BROADCAST: usize = 1 << 20;
        (ranks > 2 && is_one_node && !self.is_between_groups).then_some(())?;
        let len = match &self.collective {
            &Collective::Broadcast { len, .. } if len > STAGED_BROADCAST => len,
            Collective::Allgather { blocks, .. } => (0..ranks).map(|it| blocks.of(it).len()).sum(),
            _ => 0,
        };
        (len >= LONG).then_some(len)
    }

    /// Whether it is a reduction whose ranks must first agree on a [`Placement`].
    ///
    /// They need not if it crosses a network in one segment, since all know that and plan alike. But
    /// where some ranks only send, the agreement is also how those learn of a wrong argument.
    #[inline]
    pub fn is_reduction_to_place(&self) -> bool {
        self.large_reduction().is_some_and(|it| {
            let all_receive = matches!(it.share, Share::All | Share::Scattered(_));
            !(self.placement == Placement::Network && it.len <= NETWORK_SEGMENT && all_receive)
        })
    }

    /// The reduction, if it is one that a GPU may combine.
    #[inline]
    pub fn large_reduction(&self) -> Option<&Reduction> {
        match &self.collective {
            Collective::Reduce(reduction) if reduction.len > SMALL_REDUCTION => {
                (!self.is_between_groups).then_some(reduction)
            }
            _ => None,
        }
    }
}
