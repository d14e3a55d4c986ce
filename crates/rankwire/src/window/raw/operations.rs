//! Starts puts, gets and accumulates: on this rank's CPU if the target is mapped, else by messages.

use gpu_attr::Attributes;
use rankwire_core::rma::{Operation, Origin, Peer, Place, Rule, Update, tag};

use super::run::{Change, are_apart};
use super::{Mapped, Part, RawWindow, revocation};
use crate::buffer::{Loan, host_span};
use crate::collective::{Operator, Reducer};
use crate::layout::Layout;
use crate::progress::Worker;
use crate::request::Held;
use crate::window::Bytes;
use crate::{Buffer, BufferMut, Error, ErrorKind, Request, Result};

/// The tag of a rank's copies between a GPU and a mapped part, as messages to itself.
const COPY: u32 = tag::FREE + 2;

/// The bytes that a layout picks, from an origin `offset` bytes into a window.
pub fn laid_out(layout: &Layout, offset: isize) -> Result<Place> {
    let layout = layout.at(offset)?;
    Ok(Place { offset: 0, len: layout.len(), layout: Some(layout) })
}

/// The update that combines with a reducer, if that is built in.
#[inline(always)]
pub fn update_by<T>(reducer: Reducer<T>) -> Option<Update> {
    let operator = Operator::new(reducer);
    Some(Update { rule: Rule::Combine(operator.number()?), element: operator.element() as u16 })
}

/// The buffers of these calls must stay, and be left alone, until a flush or the end of the epoch
/// has completed their operation. Each is as long as the place, or as the update asks.
#[allow(clippy::missing_safety_doc, reason = "it is said once, here")]
impl RawWindow {
    /// Starts to copy a buffer to a place at a rank.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        from: &(impl Buffer + ?Sized),
        rank: usize,
        place: &Place,
    ) -> Result<()> {
        let from = from.lend_spread()?;
        if let Some((run, from)) = self.run_of(rank, place).zip(from.host_run(place.len)) {
            // SAFETY: the loan is that long.
            unsafe { run.put(from) };
            return Ok(());
        }
        self.operate(rank, place, Operation::Put(&self.ranks.once_idle(from)?.buffer))
    }

    /// Starts to copy from such a place.
    #[inline(always)]
    pub unsafe fn get(
        &self,
        to: &mut (impl BufferMut + ?Sized),
        rank: usize,
        place: &Place,
    ) -> Result<()> {
        let to = to.lend_spread_mut()?;
        if let Some((run, to)) = self.run_of(rank, place).zip(to.host_run(place.len)) {
            // SAFETY: the loan is that long.
            unsafe { run.get(to) };
            return Ok(());
        }
        self.operate(rank, place, Operation::Get(&self.ranks.once_idle(to)?.buffer))
    }

    /// Starts to update such a place, and to give what it held to `old`.
    #[inline(always)]
    pub unsafe fn accumulate(
        &self,
        update: Update,
        operand: &(impl Buffer + ?Sized),
        old: Option<&mut impl BufferMut>,
        rank: usize,
        place: &Place,
    ) -> Result<()> {
        let operand = operand.lend_spread()?;
        let old = old.map(|old| old.lend_spread_mut()).transpose()?;
        let operand_len = update.operand_len(place.len);
        if let Some((run, from)) = self.run_of(rank, place).zip(operand.host_run(operand_len))
            && let to @ (None | Some(Some(_))) = old.as_ref().map(|old| old.host_run(place.len))
            && is_whole(update, place.len)
            && let Some(change) = Change::of(update.rule)
            // SAFETY: the loans are that long.
            && unsafe { run.update(change, from, to.flatten()) }
        {
            return Ok(());
        }
        let operand = self.ranks.once_idle(operand)?;
        let old = old.map(|old| self.ranks.once_idle(old)).transpose()?;
        let old = old.as_ref().map(|loan| &loan.buffer);
        self.operate(rank, place, Operation::Accumulate(update, &operand.buffer, old))
    }
}

impl RawWindow {
    /// Has a rank count a signal, once this one's earlier operations there have taken effect.
    pub fn signal(&self, rank: usize) -> Result<()> {
        let part = self.part(rank)?;
        self.epochs.admit(part)?;
        let Some(mapped) = &part.mapped else {
            self.await_provider(rank, part)?;
            let (peer, mut entered) = (self.ranks.context.members.in_job(rank)?, self.enter());
            let Worker { engine, cells, .. } = &mut entered.worker;
            self.epochs.lock_late(cells.rw(&self.origin), peer, part);
            cells.rw(&self.origin).signal(engine, peer);
            entered.flush();
            return Ok(());
        };
        mapped.control.signal();
        Ok(())
    }

    /// Returns once the buffers of the operations so far at a rank are free, in any kind of epoch.
    #[inline]
    pub fn await_buffers(&self, rank: usize) -> Result<()> {
        match self.part(rank)?.mapped {
            Some(_) => Ok(()),
            None => self.complete(Some(rank), Origin::flush_local),
        }
    }

    /// Waits for the provider's or the GPU's puts and gets at a rank, which a record would overtake.
    pub(super) fn await_provider(&self, rank: usize, part: &Part) -> Result<()> {
        if part.is_accessed_later { self.await_buffers(rank) } else { Ok(()) }
    }

    /// [`Self::await_buffers`] as a request.
    pub fn start_awaiting_buffers(&self, rank: usize) -> Request<()> {
        self.request_for(Held::new((), false), rank, Ok(()))
    }

    /// The same as a request that owns the buffers of an operation, if that was `started`.
    pub(in crate::window) fn request_for<B: Send>(
        &self,
        held: Held<B>,
        rank: usize,
        started: Result<()>,
    ) -> Request<B> {
        let tickets = started
            .and_then(|()| self.tickets(&mut self.enter().worker, Some(rank), Origin::flush_local));
        self.request(held, tickets)
    }

    /// An error means that nothing has started.
    #[inline(never)]
    fn operate(
        &self,
        rank: usize,
        place: &Place,
        operation: Operation<'_, Attributes>,
    ) -> Result<()> {
        let part = self.part(rank)?;
        self.epochs.admit(part)?;
        check_lengths(place, operation)?;
        if place.len == 0 {
            return Ok(());
        }
        let Some(mapped) = &part.mapped else { return self.send(rank, part, place, operation) };
        let memory = place.within(mapped.memory, 0).ok_or_else(|| outside(rank, part, place))?;
        match operation {
            Operation::Put(from) => self.copy(&memory, from),
            Operation::Get(to) => self.copy(to, &memory),
            Operation::Accumulate(update, operand, old) => {
                self.update(mapped, (place, &memory), update, operand, old)
            }
        }
    }

    #[inline(never)]
    fn send(
        &self,
        rank: usize,
        part: &Part,
        place: &Place,
        operation: Operation<'_, Attributes>,
    ) -> Result<()> {
        place
            .touched()
            .filter(|it| it.end <= part.len)
            .ok_or_else(|| outside(rank, part, place))?;
        let (peer, mut entered) = (self.ranks.context.members.in_job(rank)?, self.enter());
        let Worker { engine, cells, .. } = &mut entered.worker;
        // The wait for a lock may have been cut short, and a provider would not ask for it.
        if engine.is_revoked(self.ranks.context.id) {
            return Err(revocation());
        }
        let origin = cells.rw(&self.origin);
        self.epochs.lock_late(origin, peer, part);
        let mapped = part.on_gpu.as_ref().map(|it| (it.0, self.ranks.membership.rank as u32));
        let start = || {
            origin.start(
                engine,
                Peer {
                    rank: peer,
                    is_on_gpu: part.is_device || part.len == usize::MAX,
                    remote: part.remote,
                    mapped,
                },
                place,
                operation,
            )
        };
        if let Some(ticket) = crate::progress::abort_on_panic(start) {
            // A failure is kept for the flush.
            entered.wait(|state| {
                let Worker { engine, cells, .. } = &mut state.worker;
                cells.rw(&self.origin).has_ended(engine, ticket).then_some(()).into()
            });
        }
        Ok(())
    }

    /// Copies between buffers of one length, now.
    fn copy(&self, to: &Bytes, from: &Bytes) -> Result<()> {
        const TILE: usize = 16 << 10;
        if to.is_device() || from.is_device() {
            // Each thread needs a tag of its own, or one could take another's bytes.
            let tag =
                COPY + self.copies.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % (1 << 30);
            let (context, loan) =
                (&self.ranks.context, |it: &Bytes| Ok(Loan { buffer: it.clone(), gate: None }));
            let (mut outgoing, mut incoming) = (loan(from), loan(to));
            let outbound = context.outbound(&mut outgoing, context.rank, tag)?;
            return context
                .exchange(
                    outbound,
                    context.inbound(&mut incoming, context.rank.into(), tag.into())?,
                )
                .map(drop);
        } else if !to.has_layout() && !from.has_layout() {
            to.span().copy_from(*from.span());
            return Ok(());
        } else if let Some(from) = from.contiguous() {
            to.unpack(0, from.bytes());
            return Ok(());
        }
        let mut tile = vec![0; TILE.min(from.len())];
        for offset in (0..from.len()).step_by(TILE) {
            let tile = &mut tile[..TILE.min(from.len() - offset)];
            from.pack(offset, tile);
            to.unpack(offset, tile);
        }
        Ok(())
    }

    #[inline(always)]
    fn update(
        &self,
        mapped: &Mapped,
        bytes: (&Place, &Bytes),
        update: Update,
        operand: &Bytes,
        old: Option<&Bytes>,
    ) -> Result<()> {
        let unknown = || Error::invalid("the operation is not defined on these elements");
        let operator = self.own.operator(update).ok_or_else(unknown)?;
        let (how, memory) = ((update, operator.as_ref()), bytes.1.span());
        let is_plain = |it: &Bytes| !it.has_layout() && !it.is_device();
        if is_plain(operand)
            && old.is_none_or(is_plain)
            && are_apart(memory, operand.span(), old.map(Bytes::span))
        {
            mapped.control.update(bytes, how, *operand.span(), old.map(|it| *it.span()));
            return Ok(());
        }
        self.update_through_copies(mapped, bytes, how, operand, old)
    }

    #[inline(never)]
    fn update_through_copies(
        &self,
        mapped: &Mapped,
        bytes: (&Place, &Bytes),
        how: (Update, Option<&Operator>),
        operand: &Bytes,
        old: Option<&Bytes>,
    ) -> Result<()> {
        let mut room = vec![0_u8; operand.len() + old.map_or(0, Bytes::len)];
        // SAFETY: it is host memory of ours, and each use of it ends before this call does.
        let room = unsafe { host_span(room.as_mut_ptr().expose_provenance(), room.len()) };
        let (packed, before) =
            (room.part(0, operand.len()), old.map(|it| room.part(operand.len(), it.len())));
        self.copy(&packed.into(), operand)?;
        mapped.control.update(bytes, how, packed, before);
        old.zip(before).map_or(Ok(()), |(old, before)| self.copy(old, &before.into()))
    }
}

#[inline(always)]
fn is_whole(Update { rule, element }: Update, len: usize) -> bool {
    len == element.into()
        || rule != Rule::CompareAndSwap && len.checked_rem(element.into()) == Some(0)
}

#[inline(always)]
fn check_lengths(place: &Place, operation: Operation<'_, Attributes>) -> Result<()> {
    #[cold]
    fn differ(len: usize, due: usize) -> Error {
        Error::invalid(format!("a buffer has {len} bytes, but the operation needs {due}"))
    }
    let same = |buffer: &Bytes, due| {
        if buffer.len() == due { Ok(()) } else { Err(differ(buffer.len(), due)) }
    };
    match operation {
        Operation::Put(buffer) | Operation::Get(buffer) => same(buffer, place.len),
        Operation::Accumulate(update, operand, old) => {
            if !is_whole(update, place.len) {
                return Err(Error::invalid(format!(
                    "{} bytes are not whole elements of {} bytes",
                    place.len, update.element
                )));
            }
            same(operand, update.operand_len(place.len))?;
            old.map_or(Ok(()), |old| same(old, place.len))
        }
    }
}

#[cold]
fn outside(rank: usize, part: &Part, place: &Place) -> Error {
    let text = match place.touched() {
        Some(bytes) => {
            format!("bytes {bytes:?} lie outside the {} that rank {rank} exposes", part.len)
        }
        None => {
            format!("those bytes start before the window of rank {rank}, or end beyond any memory")
        }
    };
    Error::new(ErrorKind::OutsideWindow, text + ", so none was touched")
}
