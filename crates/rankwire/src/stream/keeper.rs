//! The streams that wait on this process's ranks, and the driver calls that must not delay them.
//!
//! Freeing GPU memory waits for every stream, and any driver call can be stuck behind a kernel
//! that is being loaded. So frees are put off while a stream call is under way, and a thread apart
//! from the one that moves messages makes the calls that nobody waits for.
//!
//! A free also keeps the process's other threads from queueing work. If one rank's stream waits for
//! what another thread has yet to queue, a free at a moment of our choosing would deadlock them.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use gpu_mem::{ExitHold, FreePermit};

use super::Stream;
use super::passage::{Passage, Relay};
use crate::Communicator;
use crate::job::Membership;
use crate::progress::Progress;

const CHORE_PAUSE: Duration = Duration::from_millis(1);
const WATCH_PAUSE: Duration = Duration::from_millis(20);
/// How long a stream may take over one call before its GPU is asked whether it has failed.
const SUSPICIOUS: Duration = Duration::from_millis(250);

#[derive(Clone)]
struct Watched {
    passage: Arc<Passage>,
    stream: Stream,
    since: Instant,
    rank: (Weak<Membership>, Weak<Progress>),
}

struct Lists {
    watched: VecDeque<Watched>,
    frees: Vec<Box<dyn FnOnce() + Send>>,
    chores: Vec<Box<dyn FnMut() -> bool + Send>>,
    /// How many [`ThreadsConnected`] there are.
    threads_connected: usize,
    /// Whether the thread sleeps with no time-out.
    is_parked: bool,
}

/// It is never locked during a call that can block.
fn lists() -> MutexGuard<'static, Lists> {
    static LISTS: Mutex<Lists> = Mutex::new(Lists {
        watched: VecDeque::new(),
        frees: Vec::new(),
        chores: Vec::new(),
        threads_connected: 0,
        is_parked: true,
    });
    LISTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wake() {
    static KEEPER: LazyLock<Option<Thread>> = LazyLock::new(|| {
        let started = thread::Builder::new().name("rankwire-keep".into()).spawn(keep);
        let started = started.inspect_err(|error| tracing::warn!("GPU memory may leak: {error}"));
        started.ok().map(|running| running.thread().clone())
    });
    KEEPER.iter().for_each(Thread::unpark);
}

/// Keeps a passage and its stream until the stream has passed.
pub(super) fn watch(world: &Communicator, stream: &Stream, passage: &Arc<Passage>) {
    let rank = (Arc::downgrade(&world.membership), Arc::downgrade(&world.context.progress));
    let (passage, stream) = (Arc::clone(passage), stream.clone());
    FreePermit::restrict(may_free, || {
        let mut lists = lists();
        lists.watched.push_back(Watched { passage, stream, since: Instant::now(), rank });
        if mem::take(&mut lists.is_parked) {
            wake();
        }
    });
}

/// Forgets the oldest calls, as far as their streams have passed, so that their relays are reused.
pub(super) fn forget_oldest() {
    let mut lists = lists();
    let count = lists.watched.iter().take_while(|it| it.passage.has_passed()).count();
    let passed: Vec<_> = lists.watched.drain(..count).collect();
    drop(lists);
    passed.into_iter().for_each(forget);
}

/// Forgets every call whose stream has passed, and says whether that was all.
fn forget_passed() -> bool {
    let mut lists = lists();
    let (passed, waiting): (VecDeque<_>, _) =
        mem::take(&mut lists.watched).into_iter().partition(|it| it.passage.has_passed());
    lists.watched = waiting;
    let is_idle = lists.watched.is_empty();
    drop(lists);
    passed.into_iter().for_each(forget);
    is_idle
}

fn forget(watched: Watched) {
    // The stream may yet run a part of its commands.
    if watched.passage.is_lost() {
        mem::forget(watched.passage);
    }
}

/// A relay of at least `len` bytes that earlier calls on the stream are sharing.
pub(super) fn shared_relay(stream: &Stream, len: usize) -> Option<Arc<Relay>> {
    let lists = lists();
    let own = lists.watched.iter().rev().filter(|watched| watched.stream == *stream);
    let mut relays = own.filter_map(|watched| watched.passage.relay.as_ref());
    relays.find(|relay| relay.turn.is_some() && relay.len >= len).cloned()
}

/// While this lives, the GPU work of one rank may wait for another that is a thread of the same
/// process. Only the program's own threads free memory meanwhile.
pub(crate) struct ThreadsConnected(());

impl ThreadsConnected {
    pub fn new() -> Self {
        FreePermit::restrict(may_free, || lists().threads_connected += 1);
        Self(())
    }
}

impl Drop for ThreadsConnected {
    fn drop(&mut self) {
        lists().threads_connected -= 1;
        wake();
    }
}

/// Frees now if no stream call is under way, and otherwise as soon as none is.
pub(crate) fn free_when_idle(free: impl FnOnce() + Send + 'static) {
    if let Some(_permit) = catch_up_on_frees() {
        return free();
    }
    lists().frees.push(Box::new(free));
    wake();
}

fn may_free() -> bool {
    let is_ours = || thread::current().name().is_some_and(|it| it.starts_with("rankwire"));
    forget_passed() && !(lists().threads_connected > 0 && is_ours())
}

/// Makes the frees that were put off, if this thread may free now.
fn catch_up_on_frees() -> Option<FreePermit> {
    let permit = FreePermit::take()?;
    let frees = mem::take(&mut lists().frees);
    frees.into_iter().for_each(|free| free());
    Some(permit)
}

/// Has the keeper try something until it says that it is done.
pub(crate) fn repeat(chore: impl FnMut() -> bool + Send + 'static) {
    lists().chores.push(Box::new(chore));
    wake();
}

/// Does something now, unless this is a rank's service thread, which streams rely on.
pub(crate) fn spare_service_thread(act: impl FnOnce() + Send + 'static) {
    if thread::current().name() != Some("rankwire") {
        return act();
    }
    let mut act = Some(act);
    repeat(move || act.take().map(|act| act()).is_some());
}

fn keep() {
    while let Some(hold) = ExitHold::take() {
        let mut chores = mem::take(&mut lists().chores);
        chores.retain_mut(|chore| !chore());
        if let Some(_permit) = catch_up_on_frees() {
            gpu_mem::trim_relays();
        }
        look_after_slow_streams();

        let mut lists = lists();
        lists.chores.append(&mut chores);
        let pause = match lists.chores.is_empty() {
            false => Some(CHORE_PAUSE),
            true => (!lists.watched.is_empty()).then_some(WATCH_PAUSE),
        };
        lists.is_parked = pause.is_none();
        drop((lists, hold));
        pause.map_or_else(thread::park, thread::park_timeout);
    }
    loop {
        thread::park();
    }
}

fn look_after_slow_streams() {
    let mut slow = Vec::new();
    for watched in lists().watched.iter_mut().filter(|it| it.since.elapsed() > SUSPICIOUS) {
        watched.since = Instant::now();
        slow.push(watched.clone());
    }
    for (membership, progress) in slow.iter().map(|watched| &watched.rank) {
        // A rank that has panicked has failed its operations, and left nobody to notice.
        if let (0, Some(progress)) = (membership.strong_count(), progress.upgrade()) {
            progress.enter().poll();
        }
    }
    let context = |watched: &Watched| watched.stream.commands().handles().0;
    for same_context in slow.chunk_by(|a, b| context(a) == context(b)) {
        if let Err(fault) = same_context[0].stream.commands().check_health() {
            same_context.iter().for_each(|watched| watched.passage.lose(fault.clone()));
        }
    }
}
