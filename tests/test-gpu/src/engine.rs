//! Runs a queue's commands on a thread of its own: late, and between barriers in reverse.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::Switch;
use crate::memory::Place;
use crate::state::{count, is_on};

const LATENESS: Duration = Duration::from_micros(20);

/// The state of an event or a fence.
#[derive(Default)]
pub struct Flag {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl Flag {
    pub fn set(&self, value: bool) {
        *self.is_set.lock().unwrap() = value;
        self.changed.notify_all();
    }

    /// Whether it is set. If not, this yields, since the "GPU" may need the caller's core.
    pub fn poll(&self) -> bool {
        let is_set = *self.is_set.lock().unwrap();
        if !is_set {
            thread::yield_now();
        }
        is_set
    }

    /// Whether it was set in time.
    pub fn wait(&self, nanoseconds: u64) -> bool {
        let (is_set, limit) = (self.is_set.lock().unwrap(), Duration::from_nanos(nanoseconds));
        if nanoseconds == 0 {
            return *is_set;
        }
        *self.changed.wait_timeout_while(is_set, limit, |is_set| !*is_set).unwrap().0
    }
}

#[derive(Clone)]
pub enum Work {
    Copy {
        to: Place,
        from: Place,
        len: usize,
    },
    /// Each end comes with its pitch.
    CopyRows {
        to: (Place, usize),
        from: (Place, usize),
        width: usize,
        height: usize,
    },
    Fill {
        to: Place,
        byte: u8,
        len: usize,
    },
    /// Looks at its arguments only when it runs, and says what it does then.
    Kernel(Arc<dyn Fn() -> Vec<Work> + Send + Sync>),
    /// Stores a value in an aligned word.
    Write {
        to: Place,
        value: u32,
    },
    /// Waits until an aligned word is at least a value.
    Await {
        word: Place,
        value: u32,
    },
    /// Follows everything before it, and precedes everything after it.
    Barrier,
}

#[derive(Clone)]
pub struct Command {
    pub waits: Vec<Arc<Flag>>,
    pub work: Work,
    pub signal: Option<Arc<Flag>>,
}

impl Command {
    pub fn signal(flag: Arc<Flag>) -> Self {
        Self { waits: Vec::new(), work: Work::Barrier, signal: Some(flag) }
    }

    fn may_be_reordered(&self) -> bool {
        self.waits.is_empty()
            && !matches!(self.work, Work::Barrier | Work::Write { .. } | Work::Await { .. })
    }

    fn run(&self) {
        for flag in &self.waits {
            flag.wait(u64::MAX);
        }
        self.work.run();
        if let Some(flag) = &self.signal {
            flag.set(true);
        }
    }
}

impl Work {
    fn run(&self) {
        match self {
            Work::Kernel(kernel) => kernel().iter().rev().for_each(Work::run),
            // SAFETY: the driver's own ranges were checked, and the user vouches for the others.
            Work::Copy { to, from, len } => unsafe { to.pointer().copy_from(from.pointer(), *len) },
            Work::CopyRows { to: (to, to_pitch), from: (from, from_pitch), width, height } => {
                let (to, from) = (to.pointer(), from.pointer());
                for row in 0..*height {
                    // SAFETY: as above.
                    unsafe { to.add(row * to_pitch).copy_from(from.add(row * from_pitch), *width) }
                }
            }
            // SAFETY: as above.
            Work::Fill { to, byte, len } => unsafe { to.pointer().write_bytes(*byte, *len) },
            Work::Write { to, value } => atomic(to).store(*value, Ordering::Release),
            Work::Await { word, value } => {
                while atomic(word).load(Ordering::Acquire) < *value {
                    thread::sleep(LATENESS);
                }
            }
            Work::Barrier => {}
        }
    }
}

fn atomic(word: &Place) -> &AtomicU32 {
    // SAFETY: the driver checked the word's range and alignment.
    unsafe { AtomicU32::from_ptr(word.pointer().cast()) }
}

pub struct Engine {
    is_synchronous: bool,
    worker: OnceLock<Sender<(Instant, Vec<Command>)>>,
}

impl Engine {
    pub fn new(is_synchronous: bool) -> Self {
        Self { is_synchronous, worker: OnceLock::new() }
    }

    pub fn submit(&self, commands: Vec<Command>) {
        count().submissions += 1;
        if self.is_synchronous { run(&commands) } else { self.send(commands) }
    }

    /// Whether everything submitted so far ended in time.
    pub fn drain(&self, nanoseconds: u64) -> bool {
        let flag = Arc::<Flag>::default();
        self.send(vec![Command::signal(flag.clone())]);
        flag.wait(nanoseconds)
    }

    fn send(&self, commands: Vec<Command>) {
        let worker = self.worker.get_or_init(|| {
            let (sender, receiver) = channel::<(Instant, Vec<Command>)>();
            thread::spawn(move || {
                while let Ok((due, mut commands)) = receiver.recv() {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    commands.extend(receiver.try_iter().flat_map(|(_, later)| later));
                    run(&commands);
                }
            });
            sender
        });
        worker.send((Instant::now() + LATENESS, commands)).unwrap();
    }
}

fn run(commands: &[Command]) {
    while is_on(Switch::HoldCopies) {
        thread::sleep(Duration::from_micros(200));
    }
    for group in commands.chunk_by(|a, b| a.may_be_reordered() && b.may_be_reordered()) {
        group.iter().rev().for_each(Command::run);
    }
}
