//! Receives messages of unknown length into memory of the library's: blocking, or as a stream.
//!
//! A long message takes a while after it has matched, and a future may be dropped in that time. Its
//! transfer then goes on, and waits in the communicator for the next such receive that matches it.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{self, Poll, ready};

use bytemuck::Pod;
use spin::mutex::SpinMutex;

use super::Call;
use super::probe::Probe;
use crate::buffer::{AnyRoom, LendMut, Room, check_whole};
use crate::communicator::Context;
use crate::progress::Worker;
use crate::request::Held;
use crate::{
    Communicator, Datatype, Error, ErrorKind, Message, Probed, Request, Result, Source, Status, Tag,
};

/// A stream lets other tasks run after so many messages in a row.
const MOST_IN_A_ROW: u32 = 64;

/// Makes a value of a message that has arrived.
pub(super) type Decode<T> = fn(&mut dyn AnyRoom) -> Result<T>;

/// A message that has matched.
struct Transfer {
    /// Rises in the order of matching.
    number: u64,
    probed: Probed,
    request: Request<Box<dyn AnyRoom>>,
}

impl Transfer {
    fn start(room: Box<dyn AnyRoom>, message: Message) -> Self {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let (mut held, probed) = (Held::new(room, false), message.probed());
        let loan = held.get().bytes().lend_mut();
        Self { number: STARTED.fetch_add(1, Relaxed), probed, request: message.start(held, loan) }
    }

    fn matches(&self, probe: &Probe) -> bool {
        let peer = probe.context.members.find(self.probed.peer());
        probe.pattern.source.is_none_or(|source| Some(source) == peer)
            && probe.pattern.tag.is_none_or(|tag| tag == self.probed.tag())
    }
}

/// A communicator's transfers whose futures were dropped, oldest first.
#[derive(Default)]
pub(crate) struct Interrupted {
    /// Spares other programs the lock.
    is_used: AtomicBool,
    transfers: SpinMutex<Vec<Transfer>>,
}

impl Interrupted {
    fn keep(context: &Context, mut transfer: Transfer) {
        transfer.request.detach();
        context.interrupted.is_used.store(true, Relaxed);
        let mut transfers = context.interrupted.transfers.lock();
        let place = transfers.partition_point(|other| other.number < transfer.number);
        transfers.insert(place, transfer);
        drop(transfers);
        // Wakes the threads that sleep in such a receive.
        drop(context.progress.enter());
    }

    fn has_match(probe: &Probe) -> bool {
        let Self { is_used, transfers } = &probe.context.interrupted;
        is_used.load(Relaxed) && transfers.lock().iter().any(|it| it.matches(probe))
    }
}

enum Found<R> {
    Interrupted(Transfer),
    New(R, Message),
}

/// Takes the oldest matching message. One that does not fit `T`, or memory, is an error and stays.
fn find<T, P: Pod>(probe: &Probe, worker: &mut Worker) -> Result<Option<Found<Room<P>>>> {
    let explain = |error: Error| probe.call.explain::<()>(&probe.context, Err(error)).unwrap_err();
    let check = |probed: Probed| {
        let (bytes, peer, tag) = (probed.bytes(), probed.peer(), probed.tag());
        let message = format_args!("the message of {bytes} bytes from rank {peer} with tag {tag}");
        check_whole::<T>(bytes, message).map_err(|error| {
            explain(Error::new(error.kind(), format!("{error}; receive it as bytes")))
        })
    };
    if probe.context.interrupted.is_used.load(Relaxed) {
        let mut transfers = probe.context.interrupted.transfers.lock();
        if let Some(place) = transfers.iter().position(|it| it.matches(probe)) {
            check(transfers[place].probed)?;
            return Ok(Some(Found::Interrupted(transfers.remove(place))));
        }
    }
    let Some(probed) = probe.look(worker)? else { return Ok(None) };
    check(probed)?;
    let room = Room::new(probed.bytes()).map_err(explain)?;
    Ok(Some(Found::New(room, probe.claim(worker, probed))))
}

fn find_for_task<E: Datatype>(
    probe: &Probe,
    worker: &mut Worker,
) -> Result<Option<Found<Box<dyn AnyRoom>>>> {
    Ok(find::<E, E::Bits>(probe, worker)?.map(|found| match found {
        Found::Interrupted(transfer) => Found::Interrupted(transfer),
        Found::New(room, message) => Found::New(Box::new(room) as Box<dyn AnyRoom>, message),
    }))
}

/// Whether there are other ranks, and all of them have finalized.
fn is_deserted(probe: &Probe, worker: &Worker) -> bool {
    let own = probe.context.local().find(probe.context.rank);
    let mut others = probe.context.members.iter().filter(|&peer| Some(peer) != own).peekable();
    probe.call.takes_any_source()
        && others.peek().is_some()
        && others.all(|peer| worker.engine.has_finalized(peer))
}

fn decoded<T>(
    context: &Context,
    decode: Decode<T>,
    room: &mut dyn AnyRoom,
    status: Status,
) -> Result<(T, Status)> {
    let call = Call::receive(status.peer().into(), status.tag().into());
    Ok((call.explain(context, decode(room))?, status))
}

impl Communicator {
    /// Blocks until a message of any number of `E`s has arrived.
    pub(super) fn recv_whole<E: Datatype, T>(
        &self,
        from: Source,
        tag: Tag,
        decode: Decode<T>,
    ) -> Result<(T, Status)> {
        match Probe::new(self, from, tag)?.wait(find::<E, E::Bits>)? {
            Found::New(mut room, message) => {
                let status = message.recv(&mut room.0)?;
                decoded(&self.context, decode, &mut room, status)
            }
            Found::Interrupted(transfer) => {
                let (mut room, status) = transfer.request.wait()?;
                decoded(&self.context, decode, &mut *room, status)
            }
        }
    }
}

/// The messages that match a source and a tag, as a `futures::Stream` of `Result<(T, Status)>`.
///
/// It takes a message only when it is polled, and loses none when it, or a wait for its next item,
/// is dropped. A message that cannot be decoded is an error, and the stream goes on. After any other
/// error it ends.
///
/// It also ends once its source has finalized and all that it sent has been taken. For
/// [`Source::Any`] that means every other rank of the communicator, so a rank that goes on sending to
/// itself after that needs a receive of its own.
#[must_use = "a stream receives nothing unless it is polled"]
pub struct Incoming<T> {
    /// `None` once it has ended.
    probe: Option<Probe>,
    stage: Stage,
    find: FindForTask,
    decode: Decode<T>,
    in_a_row: u32,
}

type FindForTask = fn(&Probe, &mut Worker) -> Result<Option<Found<Box<dyn AnyRoom>>>>;

enum Stage {
    Idle,
    Refused(Error),
    Looking(Request<()>),
    Receiving(Transfer),
}

impl<T> Incoming<T> {
    pub(super) fn new<E: Datatype>(
        ranks: &Communicator,
        from: Source,
        tag: Tag,
        decode: Decode<T>,
    ) -> Self {
        let (probe, stage) = match Probe::new(ranks, from, tag) {
            Ok(probe) => (Some(probe), Stage::Idle),
            Err(error) => (None, Stage::Refused(error)),
        };
        Self { probe, stage, find: find_for_task::<E>, decode, in_a_row: 0 }
    }

    /// The next message, or `None` at the end. It spares a simple loop the `futures` crate.
    pub async fn next(&mut self) -> Option<Result<(T, Status)>> {
        std::future::poll_fn(|task| futures_core::Stream::poll_next(Pin::new(&mut *self), task))
            .await
    }

    /// One message. As for any receive, a source that has finalized is an error.
    pub(super) async fn one(mut self) -> Result<(T, Status)> {
        let item = std::future::poll_fn(|task| self.poll_item(task, false)).await;
        item.expect("only an error ends it")
    }

    fn poll_item(
        &mut self,
        task: &mut task::Context<'_>,
        is_stream: bool,
    ) -> Poll<Option<Result<(T, Status)>>> {
        loop {
            let next = match (&mut self.stage, &self.probe) {
                (Stage::Refused(error), _) => Err(error.clone()),
                (_, None) => return Poll::Ready(None),
                (Stage::Idle, Some(probe)) => Self::begin(probe, self.find, is_stream),
                (Stage::Looking(lookout), _) => {
                    ready!(Pin::new(lookout).poll(task)).map(|_| Stage::Idle).map_err(Error::from)
                }
                (Stage::Receiving(transfer), Some(probe)) => {
                    match ready!(Pin::new(&mut transfer.request).poll(task)) {
                        Ok((mut room, status)) => {
                            self.stage = Stage::Idle;
                            let item = decoded(&probe.context, self.decode, &mut *room, status);
                            return Poll::Ready(Some(item));
                        }
                        Err(failed) => Err(failed.error),
                    }
                }
            };
            match next {
                Ok(stage) => self.stage = stage,
                Err(error) => {
                    (self.stage, self.probe) = (Stage::Idle, None);
                    let is_the_end = is_stream && error.kind() == ErrorKind::PeerFinalized;
                    return Poll::Ready((!is_the_end).then_some(Err(error)));
                }
            }
        }
    }

    fn begin(probe: &Probe, find: FindForTask, is_stream: bool) -> Result<Stage> {
        let found =
            probe.try_once(|probe: &Probe, worker: &mut Worker| match find(probe, worker)? {
                None if is_stream && is_deserted(probe, worker) => {
                    Err(probe.call.deserted(&probe.context))
                }
                found => Ok(found),
            });
        Ok(match found? {
            Some(Found::Interrupted(transfer)) => Stage::Receiving(transfer),
            Some(Found::New(room, message)) => Stage::Receiving(Transfer::start(room, message)),
            None if is_stream => Stage::Looking(probe.look_out(|probe, worker| {
                Interrupted::has_match(probe) || is_deserted(probe, worker)
            })),
            None => Stage::Looking(probe.look_out(|probe, _| Interrupted::has_match(probe))),
        })
    }
}

impl<T> futures_core::Stream for Incoming<T> {
    type Item = Result<(T, Status)>;

    fn poll_next(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let item = if this.in_a_row < MOST_IN_A_ROW {
            this.poll_item(task, true)
        } else {
            task.waker().wake_by_ref();
            Poll::Pending
        };
        this.in_a_row = if item.is_ready() { this.in_a_row + 1 } else { 0 };
        item
    }
}

impl<T> Drop for Incoming<T> {
    fn drop(&mut self) {
        if let Stage::Receiving(transfer) = std::mem::replace(&mut self.stage, Stage::Idle)
            && let Some(probe) = &self.probe
        {
            Interrupted::keep(&probe.context, transfer);
        }
    }
}

impl<T> fmt::Debug for Incoming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}
