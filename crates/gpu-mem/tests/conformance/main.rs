//! One suite for every backend, and the trials that only CUDA needs.
//!
//! A backend without a device is skipped. Level Zero and HIP run on the project's test drivers.

mod allocations;
mod copies;
mod cuda;
mod host;
mod ipc;
mod reductions;
mod rig;
mod strided;

use std::process::ExitCode;

use gpu_attr::Backend;
use gpu_mem::Device;
use libtest_mimic::{Arguments, Trial};

/// Pairs each function with its name.
#[macro_export]
macro_rules! named {
    ($($trial:ident),* $(,)?) => { &[$((stringify!($trial), $trial)),*] };
}

type Trials = &'static [(&'static str, fn(&Device))];

const BACKENDS: [(&str, Backend); 3] =
    [("cuda", Backend::Cuda), ("level_zero", Backend::LevelZero), ("rocm", Backend::Hip)];

fn main() -> ExitCode {
    // A copy of this program that travels to a real GPU may leave the test drivers behind.
    if hip_test_runtime::CONTROLS.find().is_some() {
        hip_test_runtime::install();
    }
    if ze_test_driver::CONTROLS.find().is_some() {
        // SAFETY: no other thread has started.
        unsafe { ze_test_driver::install() };
    }
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [rig::CHILD, "map", ref arguments @ ..] => ipc::child(arguments),
        [rig::CHILD, "spin", ref arguments @ ..] => cuda::loading::child(arguments),
        _ => {
            let mut arguments = Arguments::from_args();
            // Some trials fill the GPU, or measure its free memory.
            arguments.test_threads = Some(1);
            return libtest_mimic::run(&arguments, trials()).exit_code();
        }
    }
    ExitCode::SUCCESS
}

fn trials() -> Vec<Trial> {
    let present: Vec<_> = Device::list().iter().map(|device| device.backend).collect();
    let open = |backend| Device::open(backend, 0).unwrap();
    let mut trials: Vec<_> =
        host::TRIALS.iter().map(|&(name, run)| trial(format!("host::{name}"), run)).collect();
    for (prefix, backend) in BACKENDS {
        let own = if backend == Backend::Cuda {
            [cuda::TRIALS, cuda::loading::TRIALS, reductions::KERNEL_TRIALS].concat()
        } else {
            Vec::new()
        };
        let shared =
            [allocations::TRIALS, copies::TRIALS, strided::TRIALS, reductions::TRIALS, ipc::TRIALS];
        for (name, run) in shared.concat().into_iter().chain(own) {
            let trial = trial(format!("{prefix}::{name}"), move || run(&open(backend)));
            trials.push(trial.with_ignored_flag(!present.contains(&backend)));
        }
    }
    for (prefix, backend) in BACKENDS {
        if backend != Backend::LevelZero {
            let across = move || copies::between(&open(backend), &open(Backend::LevelZero));
            let both = [backend, Backend::LevelZero].iter().all(|it| present.contains(it));
            let name = format!("{prefix}::bytes_cross_between_backends");
            trials.push(trial(name, across).with_ignored_flag(!both));
        }
        let across = move || copies::between(&open(backend), &Device::open(backend, 1).unwrap());
        let several = present.iter().filter(|&&found| found == backend).count() > 1;
        let name = format!("{prefix}::bytes_cross_between_devices");
        trials.push(trial(name, across).with_ignored_flag(!several));
    }
    trials
}

fn trial(name: String, run: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name.clone(), move || {
        let _watchdog = rig::watchdog(name);
        run();
        Ok(())
    })
}
