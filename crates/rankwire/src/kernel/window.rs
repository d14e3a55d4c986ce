//! The tables by which kernels reach a window.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Allocation, Device, Mapping};

use super::relay::{Relay, Relaying};
use crate::buffer::Span;
use crate::collective::{InPlace, Op};
use crate::peer_memory::PeerMemory;
use crate::progress::Step;
use crate::stream::keeper;
use crate::{Communicator, Error, ErrorKind, MemoryKind, Result};

/// The `rankwire_window` that a kernel takes by value, for `rankwire_put_signal` and
/// `rankwire_wait_signals`. It is good until its window is freed.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelWindow {
    rank: u32,
    size: u32,
    parts: usize,
    signals: usize,
    tickets: usize,
    relay: usize,
    counters: u32,
    is_relayed: u32,
}

/// A `rankwire_part`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    base: usize,
    bytes: usize,
    signals: usize,
    sent: u64,
    lock: u32,
    is_in_context: u32,
}

/// One rank's part of a window: its length, and where this rank's GPU has mapped it.
pub(crate) type Part = (usize, Option<Span>);

/// What a window keeps for its kernels.
pub(crate) struct WindowForKernels {
    pub handle: KernelWindow,
    relay: Arc<Relay>,
    is_closed: AtomicBool,
    _mappings: Vec<Mapping>,
    _table: Allocation,
    threads: Option<keeper::ThreadsConnected>,
}

impl WindowForKernels {
    /// It is a collective of the window's ranks.
    pub fn new(ranks: &Communicator, parts: &[Part]) -> Result<Self> {
        let (rank, size, word) = (ranks.rank(), ranks.size(), size_of::<u64>());
        let is_near = |&rank: &usize| {
            let peer = ranks.context.members.find(rank).expect("it is a member");
            ranks.context.progress.enter().worker.engine.limits_for(peer).one_node
        };
        let near: Vec<_> = (0..size).filter(is_near).collect();
        // The counts of signals, the count of the relay's tickets, and then the entries.
        let (tickets, entries) = ((1 + near.len()) * word, (2 + near.len()) * word);
        let made = Self::allocate(parts[rank].1, entries + size * size_of::<Entry>());
        // SAFETY: the span is only described.
        let described = made.as_ref().map(|(table, ..)| unsafe { table.span() });
        let mut cards = vec![PeerMemory::default(); size];
        ranks.allgather(
            [described.map_or_else(|_| cards[0], |it| PeerMemory::describe(ranks, it))],
            &mut cards,
        )?;
        let mut are_ready = u8::from(made.is_ok());
        ranks.allreduce(InPlace, &mut are_ready, Op::Min)?;
        let (table, relay) = made?;
        if are_ready == 0 {
            let text = "another rank's part is not CUDA device memory, as kernels need";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }

        let (own_counter, mut mappings) = (near.binary_search(&rank).unwrap_or(0) + 1, Vec::new());
        let mut entry_of = |peer: usize| {
            let (bytes, mapped) = parts[peer];
            let reached = mapped.zip(match peer == rank {
                true => Some((table.address(), None)),
                // SAFETY: the peer keeps its table until the window is freed.
                false => mapped
                    .and_then(|_| unsafe { cards[peer].open(ranks, table.device(), None) })
                    .map(|(span, mapping)| (span.address(), mapping)),
            });
            let Some((memory, (signals, mapping))) = reached else {
                return Entry { bytes, ..Entry::default() };
            };
            let is_in_context = mapping.is_none();
            mappings.extend(mapping);
            let signals = signals + if is_in_context { 0 } else { own_counter * word };
            Entry {
                base: memory.address(),
                bytes,
                signals,
                is_in_context: is_in_context.into(),
                ..Entry::default()
            }
        };
        let all: Vec<_> = (0..size).map(&mut entry_of).collect();
        let shares_context = all.iter().filter(|it| it.is_in_context != 0).count() > 1;
        let threads = shares_context.then(keeper::ThreadsConnected::new);
        let written = table.write(entries, bytemuck::cast_slice(&all));
        // Whether any rank relays, and whether any stores to another context.
        let mut ways = [all.iter().any(|it| it.signals == 0), !mappings.is_empty()].map(u8::from);
        ranks.allreduce(InPlace, &mut ways, Op::Max)?;
        written.map_err(Error::of_fault)?;

        let own = ranks.twin(ranks.agree_on_id("window", ())?);
        let memory = parts[rank].1.filter(|_| ways[0] != 0);
        let relaying = Relaying::new(own.context, &relay, memory)?;
        let mut entered = ranks.context.progress.enter();
        let activity = entered.start(Box::new(relaying));
        entered.adopt(activity, Box::new(()));
        entered.hand_over();
        let handle = KernelWindow {
            rank: rank as u32,
            size: size as u32,
            parts: table.address() + entries,
            signals: table.address(),
            tickets: table.address() + tickets,
            relay: relay.address(),
            counters: if ways[1] != 0 { 1 + near.len() as u32 } else { 1 },
            is_relayed: ways[0].into(),
        };
        Ok(Self {
            handle,
            relay,
            is_closed: false.into(),
            _mappings: mappings,
            _table: table,
            threads,
        })
    }

    fn allocate(own: Option<Span>, len: usize) -> Result<(Allocation, Arc<Relay>)> {
        let own = own.unwrap_or(Span::empty(gpu_attr::Attributes::HOST));
        let relay = Relay::new(&own)?;
        let allocate =
            || Allocation::new(&Device::of(own.attributes())?, MemoryKind::CudaDevice, len);
        Ok((allocate().map_err(Error::of_fault)?, relay))
    }

    /// Blocks until the puts that this rank's kernels have made are with their targets.
    pub fn flush(&self, ranks: &Communicator) {
        let is_idle = |_: &mut _| if self.relay.is_idle() { Step::Done(()) } else { Step::Polling };
        ranks.context.progress.enter().wait(is_idle);
    }

    /// Frees it if it has been closed. Otherwise peers' kernels may yet use it, so it is leaked.
    pub fn retire(mut self) {
        self.threads = None;
        if self.is_closed.load(Relaxed) {
            keeper::free_when_idle(move || drop(self));
        } else {
            std::mem::forget(self);
        }
    }

    /// Follows the flushes of all ranks.
    pub fn close(&self, ranks: &Communicator) -> Result<()> {
        self.relay.stop();
        self.is_closed.store(true, Relaxed);
        ranks
            .context
            .progress
            .enter()
            .wait(|_| if self.relay.has_ended() { Step::Done(()) } else { Step::Polling });
        self.relay.outcome()
    }
}
