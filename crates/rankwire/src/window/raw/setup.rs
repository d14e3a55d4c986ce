//! Makes and frees a window, which all of its ranks do together.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gpu_mem::Device;
use rankwire_core::rma::Origin;
use rankwire_core::{Attached, Exposure, Mappable, Remote};

use super::{ControlMemory, Mapped, Operations, Own, Part, RawWindow};
use crate::buffer::{Lend, Loan, Span, host_span};
use crate::collective::{InPlace, Op};
use crate::kernel::WindowForKernels;
use crate::peer_memory::PeerMemory;
use crate::progress::Step;
use crate::window::control::Control;
use crate::window::exposed::Server;
use crate::{Communicator, Error, ErrorKind, RawBuffer, Result, SharedBuffer};

/// What a rank exposes in a new window.
pub enum Memory<'a> {
    /// This memory, counted in units of so many bytes.
    Fixed(&'a RawBuffer, usize),
    /// So many bytes, in such units, of the first rank's buffer, which holds the parts of all in
    /// their order. Every rank maps it.
    Shared(Option<&'a SharedBuffer<u8>>, usize, usize),
    /// Whatever it attaches, named by its address.
    Dynamic,
}

/// What each rank tells the others.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Card {
    len: usize,
    unit: usize,
    is_device: usize,
    share: usize,
    /// Of a rank whose memory the CPU can use: its process, and where its memory and control lie.
    process: usize,
    places: [Mappable; 2],
    /// The descriptor of its shared buffers there, if peers that the transport does not serve may
    /// open that.
    file: isize,
    /// Whether the provider reaches the memory, and how.
    is_exposed: usize,
    remote: Remote,
    on_gpu: PeerMemory,
}

impl RawWindow {
    /// Makes a window over the ranks of a communicator. `operations` are the binding's own.
    ///
    /// # Safety
    /// The memory stays allocated until [`Self::free`] has succeeded, or the rank has finalized.
    pub unsafe fn new(
        parent: &Communicator,
        memory: Memory<'_>,
        operations: Operations,
    ) -> Result<Self> {
        match memory {
            Memory::Fixed(buffer, unit) => {
                Self::over(parent, Some((buffer.lend(), unit)), None, operations)
            }
            Memory::Shared(whole, len, unit) => {
                let loan = whole.map_or_else(|| Ok(Loan::nothing()), Lend::lend);
                Self::over(parent, Some((loan, unit)), Some(len), operations)
            }
            Memory::Dynamic => Self::over(parent, None, None, operations),
        }
    }

    /// A rank whose memory is bad takes part too, so that all of them fail. With a `share`, it
    /// exposes that many bytes of the first rank's memory.
    pub(in crate::window) fn over(
        parent: &Communicator,
        memory: Option<(Result<Loan>, usize)>,
        share: Option<usize>,
        operations: Operations,
    ) -> Result<Self> {
        let must_map = share.is_some();
        let ranks = parent.twin(parent.agree_on_id("window", (memory.is_some(), must_map))?);
        ranks
            .context
            .progress
            .enter()
            .worker
            .engine
            .revoke_along_with(ranks.context.id, parent.context.id);
        let unit = memory.as_ref().map_or(1, |(_, unit)| *unit);
        let span = memory.map(|(loan, _)| loan.and_then(|loan| ranks.once_idle(loan))).transpose();
        let span = span.map(|loan| loan.map(|loan| *loan.span()));
        let memory = *span.as_ref().unwrap_or(&None);
        let (control, mut own) = describe(&ranks, memory, must_map);
        (own.unit, own.share) = (if span.is_ok() { unit } else { 0 }, share.unwrap_or(0));
        let exposure =
            memory.filter(|it| !it.is_empty() && !must_map).and_then(|it| expose(&ranks, it));
        (own.is_exposed, own.remote) =
            exposure.map_or(Default::default(), |(it, _)| (1, it.remote));
        let mut cards = vec![Card::default(); ranks.size()];
        ranks.allgather([own], &mut cards).map_err(|error| error.during("window"))?;
        span?;
        if let Some(rank) = cards.iter().position(|card| card.unit == 0) {
            let text =
                format!("window: rank {rank} has no memory to give, and its own error says why");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let mut parts: Vec<_> = cards
            .iter()
            .enumerate()
            .map(|(rank, card)| reach(&ranks, memory, rank, card))
            .collect();
        let mut needs_server: Vec<u8> =
            parts.iter().map(|part| part.mapped.is_none().into()).collect();
        let sends_messages = needs_server.contains(&1);
        ranks
            .allreduce(InPlace, &mut needs_server, Op::Max)
            .map_err(|error| error.during("window"))?;
        if must_map && needs_server.contains(&1) {
            let text =
                "window: the ranks cannot all map each other's memory; use ranks of one node";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        if must_map {
            share_out(&mut parts, &cards);
        }
        let (context, own) = (&ranks.context, Arc::new(Own::new(control, memory, operations)));
        let server = (needs_server[ranks.rank()] != 0).then(|| {
            let (workshop, rank) = (Arc::clone(ranks.workshop()), ranks.membership.rank as u32);
            context.progress.enter().start(Box::new(Server::new(
                Arc::clone(&own),
                workshop,
                context.id,
                rank,
            )))
        });
        let origin = Arc::new(context.progress.guard(Origin::new(context.id)));
        let (epochs, for_kernels, idle_calls, copies) = Default::default();
        Ok(Self {
            ranks,
            parts,
            own,
            origin,
            sends_messages,
            server,
            exposure,
            epochs,
            for_kernels,
            idle_calls,
            copies,
        })
    }

    /// Exposes more memory in a dynamic window.
    ///
    /// # Safety
    /// It stays allocated until it has been detached, or the window freed.
    pub unsafe fn attach(&self, memory: &RawBuffer, address: usize) -> Result<()> {
        let span = *memory.lend()?.span();
        // SAFETY: it has no bytes.
        let empty = unsafe { host_span(address, 0) };
        self.own.attach(if span.is_empty() { empty } else { span })
    }

    /// Ends the exposure of the memory that was attached at this address.
    pub fn detach(&self, address: usize) -> Result<()> {
        self.own.detach(address)
    }

    /// Waits until no rank uses the window any more. Only after a success is its memory free.
    pub fn free(&self) -> Result<()> {
        self.epochs.check_closed()?;
        // An unlock that nobody has waited for needs its target's server. Its error is nobody's.
        let _ = self.complete(None, Origin::flush_local);
        self.for_kernels.get().into_iter().for_each(|it| it.flush(&self.ranks));
        // Not a barrier, which a rank that is still in a fence would take for its own.
        self.ranks.meet_in("the freeing of a window")?;
        if let Some(server) = self.server {
            let mut entered = self.enter();
            entered.cancel(server);
            entered.wait_until_over(server);
        }
        if let Some((exposure, peer)) = self.exposure {
            self.enter()
                .worker
                .engine
                .transport(peer)
                .into_iter()
                .for_each(|it| it.conceal(exposure));
        }
        self.for_kernels.get().map_or(Ok(()), |it| it.close(&self.ranks))
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        self.for_kernels.take().into_iter().for_each(WindowForKernels::retire);
        if let Some(server) = self.server {
            self.enter().adopt(server, Box::new(()));
        }
    }
}

impl Communicator {
    /// Blocks until no GPU work uses a loan's memory.
    #[inline(always)]
    pub(in crate::window) fn once_idle(&self, mut loan: Loan) -> Result<Loan> {
        if let Some(mut gate) = loan.gate.take() {
            self.context.progress.enter().wait(|_| match gate.is_open() {
                Ok(false) => Step::Polling,
                verdict => Step::Done(verdict.map_err(Error::of_fault)),
            })?;
        }
        Ok(loan)
    }
}

/// Lets the provider of the ranks beyond this node reach the memory, if there are any and it can.
fn expose(ranks: &Communicator, memory: Span) -> Option<(Exposure, u32)> {
    let mut entered = ranks.context.progress.enter();
    let engine = &mut entered.worker.engine;
    let mut members = (0..ranks.size()).filter_map(|rank| ranks.context.members.find(rank));
    let far = members.find(|&peer| !engine.limits_for(peer).one_node)?;
    Some((engine.transport(far)?.expose(memory)?, far))
}

/// Makes this rank's control, and lets the node's ranks map it and the memory if they can.
fn describe(ranks: &Communicator, memory: Option<Span>, must_map: bool) -> (ControlMemory, Card) {
    let mut card = Card { len: usize::MAX, file: -1, ..Card::default() };
    let Some(memory) = memory else { return (ControlMemory::new(false), card) };
    (card.len, card.is_device) = (memory.len(), memory.is_device().into());
    if memory.is_device() {
        card.on_gpu = PeerMemory::describe(ranks, memory);
        return (ControlMemory::new(false), card);
    }
    let is_shared =
        memory.is_empty() || netmod_shm::SharedBuffer::holds(memory.address(), memory.len());
    let control = ControlMemory::new(is_shared && ranks.size() > 1);
    // SAFETY: the span is only located.
    let words = unsafe { host_span(control.address(), size_of::<Control>()) };
    let mut entered = ranks.context.progress.enter();
    let engine = &mut entered.worker.engine;
    card.process = std::process::id() as usize;
    card.places = [memory, words].map(|span| {
        let located = engine
            .transport(ranks.membership.rank as u32)
            .filter(|_| !span.is_empty())
            .and_then(|it| it.locate(&span));
        located.unwrap_or(Mappable {
            address: span.address(),
            len: span.len(),
            ..Mappable::default()
        })
    });
    if card.places[1].size > 0 {
        let members = (0..ranks.size()).filter_map(|rank| ranks.context.members.find(rank));
        // One that cannot be told finds nothing to map, and sends messages.
        members.for_each(|peer| _ = engine.transport(peer).map(|it| it.expose_to(peer as usize)));
        card.file =
            netmod_shm::SharedBuffer::file().filter(|_| must_map).map_or(-1, |it| it as isize);
    }
    (control, card)
}

/// Gives each rank its share of the first one's memory.
fn share_out(parts: &mut [Part], cards: &[Card]) {
    let mut rest = parts[0].mapped.as_ref().expect("all are mapped").memory;
    for (part, card) in parts.iter_mut().zip(cards) {
        part.len = card.share.min(rest.len());
        part.mapped.as_mut().expect("all are mapped").memory = rest.part(0, part.len);
        rest = rest.part(part.len, rest.len() - part.len);
    }
}

/// Maps a rank's memory if that can be done. `own` is this rank's.
fn reach(ranks: &Communicator, own: Option<Span>, rank: usize, card: &Card) -> Part {
    let (peer, nodes) = (ranks.context.members.find(rank).unwrap_or(0), &ranks.membership.nodes);
    let is_near = card.process != 0 && nodes.are_together(peer as usize, ranks.membership.rank);
    let attach = |place: &Mappable| {
        let mut entered = ranks.context.progress.enter();
        let shares_memory = entered.worker.engine.limits_for(peer).one_node;
        if place.len == 0
            || card.process == std::process::id() as usize && (shares_memory || card.file >= 0)
        {
            Some(Attached { address: place.address, mapping: None })
        } else if place.size == 0 {
            None
        } else if shares_memory {
            entered.worker.engine.transport(peer)?.attach(peer as usize, place)
        } else {
            netmod_shm::SharedBuffer::open(
                card.process as u32,
                card.file.try_into().ok().filter(|&it| it >= 0)?,
                place,
            )
        }
    };
    let mapped = is_near.then(|| attach(&card.places[0]).zip(attach(&card.places[1]))).flatten();
    // SAFETY: the owner keeps both until the window is freed, and the mappings are kept with them.
    let mapped = mapped.map(|(memory, control)| unsafe {
        Mapped {
            memory: host_span(memory.address, card.len),
            control: ControlMemory::at(control.address, control.mapping),
            _mapping: memory.mapping,
        }
    });
    let is_far = !ranks.context.progress.enter().worker.engine.limits_for(peer).one_node;
    let by_provider = (card.is_exposed != 0 && is_far).then_some(card.remote);
    let by_kernel = Remote { key: 0, address: card.places[0].address as u64 };
    let remote = by_provider.or((is_near && !is_far).then_some(by_kernel));
    let on_gpu = own.filter(Span::is_device).and_then(|own| match rank == ranks.rank() {
        true => Some((own, None)),
        false if is_far => None,
        // SAFETY: the peer keeps it until the window is freed.
        false => unsafe { card.on_gpu.open(ranks, &Device::of(own.attributes()).ok()?, None) },
    });
    Part {
        mapped,
        len: card.len,
        unit: card.unit,
        is_device: card.is_device != 0,
        remote,
        is_accessed_later: by_provider.is_some() || on_gpu.is_some(),
        on_gpu,
        access: 0.into(),
    }
}
