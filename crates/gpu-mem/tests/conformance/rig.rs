//! Buffers of every kind, and running copies to their end.

use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, process, thread};

use gpu_attr::{Attributes, MemoryKind};
use gpu_mem::{Allocation, Copies, Device};
use rankwire_core::{Copier, Span, Token};

/// The first argument of a child process.
pub const CHILD: &str = "--child";

/// Where a test buffer lives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Heap,
    Staging,
    Gpu(MemoryKind),
}

pub fn kinds(device: &Device) -> impl Iterator<Item = MemoryKind> + use<> {
    let backend = Some(device.backend());
    MemoryKind::ALL.iter().copied().filter(move |kind| kind.backend() == backend)
}

/// The backend's ordinary device memory.
pub fn device_kind(device: &Device) -> MemoryKind {
    kinds(device).next().unwrap()
}

pub fn places(device: &Device) -> Vec<Place> {
    [Place::Heap, Place::Staging].into_iter().chain(kinds(device).map(Place::Gpu)).collect()
}

/// A buffer that outlives its copies, since every trial waits for those.
pub struct Buffer {
    pub span: Span<Attributes>,
    allocation: Option<Allocation>,
    _heap: Vec<u8>,
}

impl Buffer {
    pub fn new(device: &Device, place: Place, len: usize, copies: &mut Copies) -> Self {
        match place {
            Place::Heap => Self::heap(vec![0; len]),
            Place::Staging => {
                // SAFETY: the copier outlives the span's use.
                let span = unsafe { copies.staging(len) }.unwrap();
                Self { span, allocation: None, _heap: Vec::new() }
            }
            Place::Gpu(kind) => {
                let allocation = Allocation::new(device, kind, len).unwrap();
                // SAFETY: the span is kept with its allocation.
                let span = unsafe { allocation.span() };
                Self { span, allocation: Some(allocation), _heap: Vec::new() }
            }
        }
    }

    pub fn on(device: &Device, len: usize) -> Self {
        Self::new(device, Place::Gpu(device_kind(device)), len, &mut Copies::new())
    }

    pub fn heap(mut bytes: Vec<u8>) -> Self {
        let address = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the span is kept with its vector.
        let span = unsafe { Span::new(address, bytes.len(), false, Attributes::HOST) };
        Self { span, allocation: None, _heap: bytes }
    }

    /// Writes from the start, without `Copies`.
    pub fn write(&self, bytes: &[u8]) {
        match &self.allocation {
            Some(allocation) => allocation.write(0, bytes).unwrap(),
            None => self.span.write(bytes),
        }
    }

    /// Reads from the start, without `Copies`.
    pub fn read(&self, len: usize) -> Vec<u8> {
        let mut found = vec![0; len];
        match &self.allocation {
            Some(allocation) => allocation.read(0, &mut found).unwrap(),
            None => found.copy_from_slice(&self.span.bytes()[..len]),
        }
        found
    }

    #[track_caller]
    pub fn assert_holds(&self, expected: &[u8], what: &str) {
        assert_same(&self.read(expected.len()), expected, what);
    }
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
        let (count, first, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
        let (is, not) = (found[first], expected[first]);
        panic!("{what}: {count} wrong bytes from {first} to {last}; the first is {is}, not {not}");
    }
}

/// Bytes that differ by seed, with a period that no power of two divides.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Posts copies, given as target and source, and checks that each succeeds exactly once.
#[track_caller]
pub fn run(copies: &mut Copies, pairs: &[(Span<Attributes>, Span<Attributes>)]) {
    for (&(to, from), number) in pairs.iter().zip(0..) {
        copies.copy(to, from, Token(number));
    }
    finish(copies, pairs.len(), &format!("copies from {:x?} on", pairs.first()));
}

/// Waits for the tokens below `count`, and checks that each succeeds exactly once.
#[track_caller]
pub fn finish(copies: &mut Copies, count: usize, what: &str) {
    copies.flush();
    let mut ended = Vec::new();
    while !copies.is_idle() {
        copies.poll(&mut ended);
        thread::yield_now();
    }
    ended.sort_by_key(|(token, _)| token.0);
    assert_eq!(ended.len(), count, "{what}: copies that ended");
    for (number, (token, result)) in ended.iter().enumerate() {
        assert_eq!(token.0, number as u64, "a copy ended twice or never");
        assert_eq!(*result, Ok(()), "{what}: copy {number}");
    }
}

/// Ends the process unless the returned value is dropped within a minute.
pub fn watchdog(name: String) -> Sender<()> {
    let (alive, ended) = mpsc::channel();
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(60)) == Err(RecvTimeoutError::Timeout) {
            eprintln!("{name} hangs");
            process::abort();
        }
    });
    alive
}

/// Runs this program again, and checks that it succeeds.
#[track_caller]
pub fn run_child(arguments: &[&str], input: Stdio) {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.arg(CHILD).args(arguments).stdin(input).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "child {:?}: {}\n{said}", &arguments[..2], output.status);
}
