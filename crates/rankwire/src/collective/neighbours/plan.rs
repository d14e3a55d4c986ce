//! Turns the blocks of a neighbour collective into its messages and copies.

use rankwire_core::Envelope;
use rankwire_core::collective::{Bundle, Edge, Edges, bundle};

use super::NeighbourBlocks;
use crate::Result;
use crate::buffer::{Loan, Picked, Span};
use crate::collective::scratch::Scratch;
use crate::communicator::Context;
use crate::topology::NEIGHBOURS_ID;

/// A persistent exchange packs a GPU's blocks of up to this many bytes into host memory, all in one
/// batch. Longer ones are worth a direct route each.
const LONGEST_PACKED: usize = 32 << 10;

/// The most bytes of blocks that share a message on a node, where copying more of them twice costs
/// as much as another message does.
pub(super) const BUNDLE_ON_NODE: usize = 4 << 10;
/// The same over a network. It may not exceed what is packed, since the CPU joins the blocks.
pub(super) const BUNDLE_ON_NETWORK: usize = LONGEST_PACKED;

/// A send or a receive.
pub(super) struct Transfer {
    /// The peer's rank in the communicator.
    pub rank: usize,
    pub envelope: Envelope,
    pub loan: Loan,
}

/// Blocks, each with its packed copy in host memory.
pub(super) type Copies = Vec<(Picked, Span)>;

/// What one direction does.
#[derive(Default)]
pub(super) struct Half {
    /// Between a GPU and host memory.
    pub on_gpu: Copies,
    /// Between host memory and a message of several blocks, or the packed source of a loop.
    pub on_cpu: Copies,
    pub transfers: Vec<Transfer>,
}

#[derive(Default)]
pub(super) struct Plan {
    pub outward: Half,
    pub inward: Half,
    /// The edges from this rank to itself that need no message, each as its target and its source.
    pub loops: Vec<(Picked, Picked)>,
    pub scratch: Option<Scratch>,
}

/// The edges that need messages, outgoing and incoming.
type Remote = [Vec<Edge>; 2];

#[inline]
fn transfer(context: &Context, rank: usize, loan: Loan) -> Result<Transfer> {
    let peer = context.members.in_job(rank)?;
    let envelope = Envelope { communicator: NEIGHBOURS_ID, peer, tag: context.id };
    Ok(Transfer { rank, envelope, loan })
}

fn take(loan: &mut Loan) -> Loan {
    std::mem::replace(loan, Loan::nothing())
}

/// The CPU copies a loop only if one end has no gaps, so a block that `starts_loop` loses its own.
fn is_packed(block: &Loan, starts_loop: bool) -> bool {
    (block.buffer.is_device() || starts_loop && block.buffer.has_layout())
        && (1..=LONGEST_PACKED).contains(&block.len())
}

impl Plan {
    /// A message for each block, which needs no agreement with the peers.
    pub fn direct(context: &Context, edges: &Edges, mut blocks: NeighbourBlocks) -> Result<Self> {
        let mut plan = Self::default();
        let [outgoing, incoming] = plan.take_loops(context.rank, edges, &blocks);
        let each = |edges: Vec<Edge>, blocks: &mut [Loan]| {
            let mut transfers = Vec::with_capacity(edges.len());
            for Edge { block, peer } in edges {
                transfers.push(transfer(context, peer, take(&mut blocks[block]))?);
            }
            Result::<_>::Ok(transfers)
        };
        plan.outward.transfers = each(outgoing, &mut blocks.sent)?;
        plan.inward.transfers = each(incoming, &mut blocks.received)?;
        Ok(plan)
    }

    /// Packs and bundles short blocks, whose lengths the peers agree on. `most` gives a rank's
    /// longest bundle, and `allocate` gives host memory, which it is told if a GPU will use.
    pub fn bundled(
        context: &Context,
        edges: &Edges,
        mut blocks: NeighbourBlocks,
        most: impl Fn(usize) -> usize,
        allocate: impl FnOnce(usize, bool) -> Result<Scratch>,
    ) -> Result<Self> {
        // Bundles of a rank's own blocks would change, and need other room, once the loops are out.
        let most = |rank| if rank == context.rank { 0 } else { most(rank) };
        let lens: [Vec<_>; 2] =
            [&blocks.sent, &blocks.received].map(|it| it.iter().map(Loan::len).collect());
        let cut = |[outgoing, incoming]: Remote, [sent, received]: &[Vec<usize>; 2]| {
            [bundle(outgoing.into_iter(), sent, most), bundle(incoming.into_iter(), received, most)]
        };
        let all: Remote = [edges.outgoing().collect(), edges.incoming().collect()];
        let packed = [(&all[0], &blocks.sent, true), (&all[1], &blocks.received, false)].map(
            |(edges, blocks, is_sent)| {
                let starts_loop = |edge: &Edge| is_sent && edge.peer == context.rank;
                let short = edges.iter().filter(|it| is_packed(&blocks[it.block], starts_loop(it)));
                let mut packed: Vec<_> = short.map(|edge| edge.block).collect();
                // Blocks that lie side by side then take one copy.
                packed.sort_unstable_by_key(|&it| blocks[it].span().address());
                packed
            },
        );
        let packed_len = |side: usize| packed[side].iter().map(|&it| lens[side][it]).sum::<usize>();
        let is_for_gpu = blocks.sent.iter().chain(&blocks.received).any(|it| is_packed(it, false));
        let joined = cut(all, &lens).into_iter().flatten().filter(|it| it.blocks.len() > 1);
        let len = packed_len(0) + packed_len(1) + joined.map(|bundle| bundle.len).sum::<usize>();

        let scratch = (len > 0).then(|| allocate(len, is_for_gpu)).transpose()?;
        let mut room = Room(scratch.as_ref().map_or(*Loan::nothing().span(), |it| it.span));
        let mut plan = Self { scratch, ..Self::default() };
        plan.outward.pack(&packed[0], &mut blocks.sent, &mut room);
        plan.inward.pack(&packed[1], &mut blocks.received, &mut room);
        let [outgoing, incoming] = cut(plan.take_loops(context.rank, edges, &blocks), &lens);
        plan.outward.join(context, outgoing, &mut blocks.sent, &mut room)?;
        plan.inward.join(context, incoming, &mut blocks.received, &mut room)?;
        Ok(plan)
    }

    /// Makes copies of this rank's edges to itself, where the CPU can do so at once.
    fn take_loops(&mut self, rank: usize, edges: &Edges, blocks: &NeighbourBlocks) -> Remote {
        let mut outgoing = Vec::with_capacity(blocks.sent.len());
        let mut incoming = Vec::with_capacity(blocks.received.len());
        let is_free = |block: &Loan| !block.buffer.is_device() && block.gate.is_none();
        let mut ends = edges.incoming().filter(|edge| edge.peer == rank);
        for edge in edges.outgoing() {
            let end = if edge.peer == rank { ends.next() } else { None };
            let from = &blocks.sent[edge.block];
            match end.map(|end| &blocks.received[end.block]) {
                Some(to)
                    if to.len() == from.len()
                        && (to.is_plain() && is_free(from) || from.is_plain() && is_free(to)) =>
                {
                    self.loops.reserve(blocks.sent.len() - self.loops.len());
                    self.loops.push((to.buffer.clone(), from.buffer.clone()));
                }
                _ => {
                    outgoing.push(edge);
                    incoming.extend(end);
                }
            }
        }
        incoming.extend(edges.incoming().filter(|edge| edge.peer != rank));
        [outgoing, incoming]
    }
}

/// What is left of the scratch memory.
struct Room(Span);

impl Room {
    fn take(&mut self, len: usize) -> Span {
        let taken = self.0.part(0, len);
        self.0 = self.0.part(len, self.0.len() - len);
        taken
    }
}

impl Half {
    /// Puts host memory in the place of these blocks.
    fn pack(&mut self, packed: &[usize], blocks: &mut [Loan], room: &mut Room) {
        for &block in packed {
            let copy = room.take(blocks[block].len());
            let block = std::mem::replace(&mut blocks[block].buffer, copy.into());
            let copies = if block.is_device() { &mut self.on_gpu } else { &mut self.on_cpu };
            copies.push((block, copy));
        }
    }

    fn join(
        &mut self,
        context: &Context,
        bundles: Vec<Bundle>,
        blocks: &mut [Loan],
        room: &mut Room,
    ) -> Result<()> {
        for Bundle { peer, blocks: members, len } in bundles {
            let loan = if let [only] = members[..] {
                take(&mut blocks[only])
            } else {
                let message = room.take(len);
                let mut rest = Room(message);
                for block in members.into_iter().map(|block| take(&mut blocks[block]).buffer) {
                    let place = rest.take(block.len());
                    self.on_cpu.push((block, place));
                }
                Loan { buffer: message.into(), gate: None }
            };
            self.transfers.push(transfer(context, peer, loan)?);
        }
        Ok(())
    }
}
