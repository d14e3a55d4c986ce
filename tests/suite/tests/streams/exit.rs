//! How a rank's process ends.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use gpu_mem::ExitHold;
use rankwire::pool::{Options, Pool};
use rankwire::{Backend, Communicator};
use rankwire_suite::{Case, Gpu};

pub fn cases(backend: Backend) -> Vec<Case> {
    let name = "an_exit_amid_background_frees_is_clean";
    let mut cases = vec![Case::program(name, 2, move || exit_amid_frees(backend)).with(backend)];
    if backend == Backend::LevelZero {
        let waits = Case::program("an_exit_waits_for_a_thread_in_a_driver", 1, exit_during_a_hold);
        let crash = Case::program("a_crash_names_its_thread_and_frames", 1, crash).failing();
        cases.extend([
            waits.then(|it| assert!(it.stdout.contains("may enter again: false"), "{it:?}")),
            crash.then(|it| {
                let words = ["in thread \"doomed\"", "(+0x", "SIGSEGV"];
                assert!(words.iter().all(|word| it.stderr.contains(word)), "{it:?}");
            }),
        ]);
    }
    cases
}

/// Buffers that a peer has mapped are freed in the background.
fn exit_amid_frees(backend: Backend) {
    let (world, gpu) = (rankwire::init().unwrap(), Gpu::open(backend, 0));
    let pool = Pool::new(gpu.device(), Options::new()).unwrap();
    let pass = |world: &Communicator| {
        let mut buffer = pool.alloc::<u8>(1 << 20, gpu.device().new_stream().unwrap()).unwrap();
        match world.rank() {
            0 => world.send(&buffer, 1, 0).unwrap(),
            _ => world.recv(&mut buffer, 0, 0).unwrap(),
        };
        buffer
    };
    let buffers: Vec<_> = (0..32).map(|_| pass(&world)).collect();
    world.finalize().unwrap();
    drop(buffers);
    std::process::exit(0);
}

fn exit_during_a_hold() {
    let (held, is_held) = channel();
    thread::spawn(move || {
        let hold = ExitHold::take().unwrap();
        held.send(()).unwrap();
        while !hold.is_awaited() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(50));
        println!("may enter again: {}", ExitHold::take().is_some());
    });
    is_held.recv().unwrap();
}

fn crash() {
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
    // SAFETY: the signal only ends the process.
    let fault = || unsafe { libc::raise(libc::SIGSEGV) };
    thread::Builder::new().name("doomed".into()).spawn(fault).unwrap().join().unwrap();
}
