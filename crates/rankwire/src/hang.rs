//! Finds that no thread of this process can ever go on, for the jobs that run in it as threads.
//!
//! That ranks wait for each other proves nothing, since any other thread may hold a communicator and
//! send later. So every thread must either be in a wait of the library's in which nothing has moved,
//! or be blocked with no time-out on a lock, a channel or a join, which only another thread can end.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A shorter wait is not recorded, so that a healthy job pays nothing.
const WORTH_NOTING: Duration = Duration::from_millis(100);

/// The sleeps that each waiting thread must begin in a round, so that it has polled in between.
const SLEEPS_PER_ROUND: u64 = 2;

pub(crate) type ThreadId = i32;

static WATCHES: AtomicUsize = AtomicUsize::new(0);
static WAITS: Mutex<BTreeMap<ThreadId, Wait>> = Mutex::new(BTreeMap::new());

/// A thread's last long wait in the library, which it may since have left.
#[derive(Clone, Copy)]
struct Wait {
    /// Nothing has moved since then.
    since: Instant,
    sleeps: u64,
}

fn waits() -> MutexGuard<'static, BTreeMap<ThreadId, Wait>> {
    WAITS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn this_thread() -> ThreadId {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Says that this thread is about to sleep, and has waited so long for what only a thread can do.
pub(crate) fn note_idle(idle: Duration) {
    if idle >= WORTH_NOTING && WATCHES.load(Relaxed) > 0 {
        let since = Instant::now() - idle;
        let mut waits = waits();
        let wait = waits.entry(this_thread()).or_insert(Wait { since, sleeps: 0 });
        *wait = Wait { since, sleeps: wait.sleeps + 1 };
    }
}

#[derive(Clone, Copy)]
enum Thread {
    /// It has been given a core so many times.
    Blocked {
        switches: u64,
    },
    InLibrary(Wait),
}

/// What each thread is doing, or `None` if one may be at work or the kernel does not tell.
fn survey() -> Option<BTreeMap<ThreadId, Thread>> {
    let ids = fs::read_dir("/proc/self/task").ok()?;
    let ids = ids.map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let ids = ids.collect::<Option<Vec<ThreadId>>>()?;
    let waits = {
        let mut waits = waits();
        waits.retain(|id, _| ids.contains(id));
        waits.clone()
    };
    let look = |id| Some((id, blocked(id).or(waits.get(&id).copied().map(Thread::InLibrary))?));
    ids.into_iter().filter(|&id| id != this_thread()).map(look).collect()
}

fn blocked(id: ThreadId) -> Option<Thread> {
    let read = |file| fs::read_to_string(format!("/proc/self/task/{id}/{file}")).ok();
    let call = read("syscall")?;
    let [number, _address, _operation, _value, time_out, ..] = *call.split(' ').collect::<Vec<_>>()
    else {
        return None;
    };
    (number.parse() == Ok(libc::SYS_futex)).then_some(())?;
    // The main thread of `cargo test` waits for its tests with a time-out, to warn of slow ones.
    if time_out != "0x0" {
        return is_test_runner(id).then_some(Thread::Blocked { switches: 0 });
    }
    let status = read("status")?;
    let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
    let switches = counts.map(|(_, count)| count.trim().parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(Thread::Blocked { switches })
}

/// Whether this is the main thread of a program that lies where cargo puts its tests.
fn is_test_runner(id: ThreadId) -> bool {
    let is_test =
        |program: std::path::PathBuf| program.parent().is_some_and(|it| it.ends_with("deps"));
    id as u32 == std::process::id() && std::env::current_exe().is_ok_and(is_test)
}

/// Compares the process's threads from one look to the next.
pub(crate) struct Watch {
    /// The first look since which nothing has happened, and the threads at the last full round.
    stall: Option<(Instant, BTreeMap<ThreadId, Thread>)>,
    rounds: u32,
}

impl Watch {
    pub fn new() -> Self {
        WATCHES.fetch_add(1, Relaxed);
        Self { stall: None, rounds: 0 }
    }

    /// Looks at the threads, and gives the number of rounds in a row in which none has got anywhere.
    /// A round lasts until each that waits in the library has polled again, however busy the cores.
    pub fn look(&mut self) -> u32 {
        let (now, threads) = (Instant::now(), survey());
        let stall = self.stall.as_mut().zip(threads.as_ref());
        match stall.and_then(|((since, before), threads)| compare(*since, before, threads)) {
            Some(false) => {}
            Some(true) => {
                self.stall = self.stall.take().map(|(since, _)| since).zip(threads);
                self.rounds += 1;
            }
            None => (self.stall, self.rounds) = (threads.map(|threads| (now, threads)), 0),
        }
        self.rounds
    }

    /// Whether a thread was waiting in the library in the last round.
    pub fn is_in_library(&self, id: ThreadId) -> bool {
        self.stall
            .as_ref()
            .is_some_and(|(_, all)| matches!(all.get(&id), Some(Thread::InLibrary(_))))
    }
}

/// `None` if something has happened, and otherwise whether a round is complete.
fn compare(
    since: Instant,
    before: &BTreeMap<ThreadId, Thread>,
    now: &BTreeMap<ThreadId, Thread>,
) -> Option<bool> {
    before.keys().eq(now.keys()).then_some(())?;
    before.values().zip(now.values()).try_fold(true, |is_complete, pair| match pair {
        (Thread::Blocked { switches: then }, Thread::Blocked { switches }) => {
            (then == switches).then_some(is_complete)
        }
        (Thread::InLibrary(then), Thread::InLibrary(wait)) => (wait.since <= since)
            .then_some(is_complete && wait.sleeps >= then.sleeps + SLEEPS_PER_ROUND),
        _ => None,
    })
}

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHES.fetch_sub(1, Relaxed);
    }
}
