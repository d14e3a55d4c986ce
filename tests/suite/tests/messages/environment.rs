//! Machines that lack a driver, a library, a permission or shared memory.

#[path = "../../../../crates/netmod-shm/tests/shm/filter.rs"]
mod filter;

use std::process::Command;

use rankwire::{Backend, Communicator, Device, ErrorKind, Route};
use rankwire_suite::{Case, Outcome, Setup, TestBuffer};

use crate::machine::{can_run, has_memory};
use crate::{GIB, MIB};

pub fn cases() -> Vec<Case> {
    let gpuless = |name: &str, backend| {
        let body = move |world: &_| {
            exchange(world, 8, 1);
            assert_eq!(Device::count(backend), 0);
            exchange(world, MIB, 2);
        };
        Case::new(format!("host_messages_pass_silently_{name}"), 2, body).then(is_silent)
    };
    let on_test_driver = |name, switch| {
        gpuless(name, Backend::LevelZero).with(Backend::LevelZero).env("TEST_GPU", switch)
    };
    let missing = |name, named: &'static str| {
        let body = move || {
            let error = rankwire::init().unwrap_err();
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Transport, "{text}");
            assert!([named, "install", "libfabric1"].iter().all(|it| text.contains(it)), "{text}");
            eprintln!("explained");
            std::process::exit(1);
        };
        let is_explained = |job: &Outcome| assert!(job.stderr.contains("] explained"));
        Case::program(name, 2, body).over(Setup::Tcp).failing().then(is_explained)
    };
    vec![
        gpuless("without_a_driver", Backend::LevelZero).env("ZE_ENABLE_ALT_DRIVERS", "/nowhere.so"),
        on_test_driver("without_a_device", "no-devices"),
        on_test_driver("when_the_driver_cannot_start", "refuse-init"),
        gpuless("with_no_visible_device", Backend::Cuda)
            .with(Backend::Cuda)
            .env("CUDA_VISIBLE_DEVICES", ""),
        missing("a_missing_library_names_what_to_install", "/nowhere")
            .env("RANKWIRE_LIBFABRIC", "/nowhere/libfabric.so.1"),
        missing("a_missing_provider_names_what_to_install", "FI_PROVIDER=absent")
            .env("FI_PROVIDER", "absent"),
        Case::on_gpu(
            Backend::LevelZero,
            "a_refused_mapping_is_told_once_with_its_cure",
            3,
            pass_round,
        )
        .env("TEST_GPU", "refuse-ipc-open")
        .then(|outcome| assert_eq!(outcome.stderr.matches("--gpu-bind=none").count(), 1)),
        Case::program("forbidden_copies_take_the_ring_with_one_notice", 2, forbid_copies)
            .env("RANKWIRE_LOG", "info")
            .then(|job| {
                for rank in ["[0]", "[1]"] {
                    assert!(job.stderr.lines().filter(|line| line.starts_with(rank)).count() <= 1);
                }
                assert!(job.stderr.contains("may not copy"));
            }),
        with_dev_shm("capped", "mount -t tmpfs -o size=64m none /dev/shm"),
        with_dev_shm("full", "mount -t tmpfs -o size=4k none /dev/shm && echo >/dev/shm/filler"),
        Case::program("building_needs_no_toolkit", 1, look_for_toolkits)
            .only_if(can_run(&[env!("CARGO"), "--version"])),
    ]
}

fn is_silent(job: &Outcome) {
    assert_eq!((&*job.stdout, &*job.stderr), ("", ""));
}

/// Passes a message round the ring of ranks.
fn exchange(world: &Communicator, len: usize, round: usize) -> Route {
    let (rank, size) = (world.rank(), world.size());
    let (from, [ours, theirs]) = ((rank + size - 1) % size, [len; 2].map(TestBuffer::host));
    ours.fill(.., (round * size + rank) as u64);
    let status =
        world.sendrecv(&ours.part(..), (rank + 1) % size, 0, &mut theirs.part(..), from, 0);
    theirs.expect(.., (round * size + from) as u64, format_args!("round {round}"));
    status.unwrap().route()
}

fn forbid_copies() {
    filter::install([libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], filter::DENY);
    let world = rankwire::init().unwrap();
    (0..10).for_each(|round| assert_eq!(exchange(&world, MIB, round), Route::Ring));
}

/// Runs the job in a mount namespace of its own, which `mount` sets up.
fn with_dev_shm(state: &str, mount: &str) -> Case {
    let script = format!("{mount} && exec \"$@\"");
    let enclosure = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"];
    let name = format!("eight_ranks_exchange_128_mib_with_dev_shm_{state}");
    Case::new(name, 8, |world| _ = exchange(world, 128 * MIB, 0))
        .inside(&enclosure)
        .only_if(has_memory(3 * GIB) && can_run(&[&enclosure[..], &["true"]].concat()))
}

/// The crates by which a build would come to need libclang, a C compiler or a library's headers.
fn look_for_toolkits() {
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--offline", "--package=rankwire", "--package=rankwire-cli"]);
    tree.args(["--edges=normal,build", "--prefix=none"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    let output = tree.output().unwrap();
    let crates = String::from_utf8(output.stdout).unwrap();
    let uses = |name: &str| crates.lines().any(|line| line.split(' ').next() == Some(name));
    assert!(uses("ofi-sys"), "{}", String::from_utf8_lossy(&output.stderr));
    for name in ["bindgen", "clang-sys", "cc", "cmake", "pkg-config", "system-deps"] {
        assert!(!uses(name), "the build uses {name}");
    }
}

fn pass_round(world: &rankwire::Communicator, gpu: &rankwire_suite::Gpu) {
    let [mut own, mut came] = [(); 2].map(|()| gpu.device().alloc::<u8>(100_000).unwrap());
    let (next, last) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    own.write(0, &[world.rank() as u8; 100_000]).unwrap();
    world.sendrecv(&own, next, 0, &mut came, last, 0).unwrap();
    assert!(came.to_vec().unwrap() == [last as u8; 100_000]);
}
