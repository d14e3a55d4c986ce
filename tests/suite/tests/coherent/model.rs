//! Random operations on a coherent buffer, beside a plain model of what each must do.

use std::sync::Arc;

use fastrand::Rng;
use rankwire::coherent::{Access, Coherent, Place};
use rankwire::{Backend, BufferMut, Communicator, Device, ErrorKind};
use rankwire_suite::Gpu;

use crate::{TO_SELF, contents, numbers};

const SEEDS: u64 = 24;
const STEPS: usize = 60;
const LENS: [usize; 4] = [1, 100, 3000, 40_000];
const ACCESSES: [Access; 3] = [Access::Read, Access::Write, Access::Overwrite];

#[derive(Clone, Copy, Debug)]
enum Operation {
    Read,
    Write,
    Overwrite,
    AbandonedOverwrite,
    Send,
    Receive,
    CancelledReceive,
    ShortReceive,
    LongReceive,
}

use Operation::*;

const OPERATIONS: [Operation; 12] = [
    Read,
    Read,
    Read,
    Write,
    Write,
    Overwrite,
    AbandonedOverwrite,
    Send,
    Receive,
    CancelledReceive,
    ShortReceive,
    LongReceive,
];

struct Model<'a> {
    world: &'a Communicator,
    places: &'a [Place<'a>],
    /// Whether the driver counts its copies.
    is_test_driver: bool,
    rng: Rng,
    elements: Vec<u32>,
    current: Vec<bool>,
    version: u64,
    transfers: u64,
}

pub fn run(world: &Communicator, gpu: &Gpu) {
    let backend = gpu.backend();
    let devices = (0..Device::count(backend).min(2)).map(|n| Device::open(backend, n).unwrap());
    let devices: Vec<_> = devices.collect();
    let places: Vec<_> = devices.iter().map(Place::from).chain([Place::Host]).collect();
    for seed in 0..SEEDS {
        let len = LENS[seed as usize % LENS.len()];
        let mut buffer = Coherent::new(len).unwrap();
        let mut model = Model {
            world,
            places: &places,
            is_test_driver: backend == Backend::LevelZero,
            rng: Rng::with_seed(seed),
            elements: vec![0; len],
            current: vec![false; places.len()],
            version: 0,
            transfers: 0,
        };
        for step in 0..STEPS {
            let (operation, at) =
                (model.rng.choice(OPERATIONS).unwrap(), model.rng.usize(..places.len()));
            let _context =
                Context(format!("seed {seed}, step {step}: {operation:?} at {:?}", places[at]));
            buffer = model.apply(buffer, operation, at);
            model.compare(&buffer);
        }
    }
}

/// Says where a failure happened.
struct Context(String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}

impl Model<'_> {
    fn apply(
        &mut self,
        mut buffer: Coherent<u32>,
        operation: Operation,
        at: usize,
    ) -> Coherent<u32> {
        let (world, place, len) = (self.world, self.places[at], buffer.len());
        let fresh = numbers(self.rng.u32(..1 << 30), len);
        match operation {
            Read | Write | Send if !self.current.contains(&true) => {
                let error = match (operation, place) {
                    (Send, _) => world.send_coherent(&buffer, 0, 0).err(),
                    (Read, Place::Device(device)) => buffer.read_on(device).err(),
                    (Read, _) => buffer.read().err(),
                    (_, Place::Device(device)) => buffer.write_on(device).err(),
                    _ => buffer.write().err(),
                };
                assert!(error.unwrap().to_string().contains("no copy of the coherent buffer"));
            }
            Read => {
                let copies = self.driver_copies();
                match place {
                    Place::Device(device) => _ = buffer.read_on(device).unwrap(),
                    _ => _ = buffer.read().unwrap(),
                }
                if self.is_test_driver {
                    assert_eq!(self.driver_copies() == copies, self.current[at]);
                }
                self.bring(at);
            }
            Write => {
                let part = &fresh[..self.rng.usize(..=len)];
                match place {
                    Place::Device(device) => {
                        self.upload(part, &mut buffer.write_on(device).unwrap())
                    }
                    _ => self.upload(part, buffer.write().unwrap()),
                }
                self.bring(at);
                self.written(at, part);
            }
            Overwrite | AbandonedOverwrite => {
                let commits = matches!(operation, Overwrite);
                if let Place::Device(device) = place {
                    let mut copy = buffer.overwrite_on(device).unwrap();
                    self.upload(&fresh, &mut *copy);
                    if commits {
                        copy.commit();
                    }
                } else {
                    let mut copy = buffer.overwrite().unwrap();
                    copy.copy_from_slice(&fresh);
                    if commits {
                        copy.commit();
                    }
                }
                if commits { self.written(at, &fresh) } else { self.current[at] = false }
            }
            Send => {
                let receive = world.irecv(vec![0_u32; len], 0, 0);
                if self.rng.bool() {
                    world.send_coherent(&buffer, 0, 0).unwrap();
                } else {
                    let (shared, _) = world.isend_coherent(Arc::new(buffer), 0, 0).wait().unwrap();
                    buffer = Arc::into_inner(shared).unwrap();
                }
                assert!(receive.wait().unwrap().0 == self.elements);
            }
            CancelledReceive => {
                let status;
                (buffer, status) = world.irecv_coherent(buffer, place, 0, 0).cancel().unwrap();
                assert_eq!(status, None);
            }
            Receive | ShortReceive | LongReceive => {
                let (message, expected) = match operation {
                    ShortReceive => (fresh[..len / 2].to_vec(), Some(ErrorKind::Mismatch)),
                    LongReceive => (numbers(7, len + 1), Some(ErrorKind::Truncated)),
                    _ => (fresh.clone(), None),
                };
                let error;
                (buffer, error) = self.receive(buffer, place, message);
                assert_eq!(error, expected);
                if error.is_none() { self.written(at, &fresh) } else { self.current[at] = false }
            }
        }
        buffer
    }

    fn receive(
        &mut self,
        mut buffer: Coherent<u32>,
        place: Place<'_>,
        message: Vec<u32>,
    ) -> (Coherent<u32>, Option<ErrorKind>) {
        if self.rng.bool() {
            let send = self.world.isend(message, 0, 0);
            let outcome = self.world.recv_coherent(&mut buffer, place, 0, 0);
            send.wait().unwrap();
            return (buffer, outcome.err().map(|error| error.kind()));
        }
        let receive = self.world.irecv_coherent(buffer, place, 0, 0);
        self.world.send(&message, 0, 0).unwrap();
        match receive.wait() {
            Ok((buffer, _)) => (buffer, None),
            Err(failed) => (failed.buffer, Some(failed.error.kind())),
        }
    }

    /// Every answer is the model's, asking moves nothing, and each current copy holds the bytes.
    fn compare(&self, buffer: &Coherent<u32>) {
        let copies = self.driver_copies();
        for (&place, &is_current) in self.places.iter().zip(&self.current) {
            let fetch = self.current.contains(&true).then_some(4 * buffer.len());
            let to_read = if is_current { Some(0) } else { fetch };
            assert_eq!(
                ACCESSES.map(|access| buffer.cost(place, access)),
                [to_read, to_read, Some(0)]
            );
            assert_eq!(buffer.is_current(place), is_current, "{place:?}");
        }
        assert_eq!(self.driver_copies(), copies);
        for (&place, _) in
            self.places.iter().zip(&self.current).filter(|(_, is_current)| **is_current)
        {
            assert!(contents(self.world, buffer, place) == self.elements, "{place:?} is stale");
        }
        assert_eq!((buffer.version(), buffer.transfers()), (self.version, self.transfers));
    }

    fn bring(&mut self, at: usize) {
        self.transfers += u64::from(!self.current[at]);
        self.current[at] = true;
    }

    fn written(&mut self, at: usize, start: &[u32]) {
        self.elements[..start.len()].copy_from_slice(start);
        self.current.fill(false);
        self.current[at] = true;
        self.version += 1;
    }

    fn upload(&self, start: &[u32], copy: &mut (impl BufferMut + ?Sized)) {
        self.world.sendrecv(start, 0, TO_SELF, copy, 0, TO_SELF).unwrap();
    }

    fn driver_copies(&self) -> u64 {
        if self.is_test_driver { ze_test_driver::counters().copy_calls } else { 0 }
    }
}
