//! Jobs that go on while their ranks are killed.

use std::time::Duration;

use rankwire::collective::{InPlace, Op};
use rankwire::{BufferMut, Communicator, Device, ErrorKind};
use rankwire_suite::{BACKENDS, Case, Setup};

const RANKS: usize = 5;
const LARGE: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let name = "survivors_go_on_after_deaths_amid_transfers_and_recovery";
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp, Setup::Tcp2, Setup::TwoNodes] {
        let on_host = |world: &Communicator| outlive_two(world, || vec![0_u8; LARGE]);
        cases.push(Case::new(name, RANKS, on_host).over(setup));
    }
    for backend in BACKENDS {
        let on_gpu = move |world: &Communicator| {
            let device = Device::for_rank(world, backend).unwrap().unwrap();
            outlive_two(world, || device.alloc::<u8>(LARGE).unwrap());
        };
        cases.push(Case::new(name, RANKS, on_gpu).with(backend));
    }
    let keeping_going = ["sh", "-c", r#"shift; exec "$0" run --keep-going "$@""#];
    let judged = |case: Case| {
        case.inside(&keeping_going).timeout(60).then(|job| {
            assert_eq!(job.stdout.matches("survived").count(), RANKS - 2, "{}", job.stderr);
        })
    };
    cases.into_iter().map(judged).collect()
}

fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        // SAFETY: it takes only a number.
        unsafe { libc::raise(libc::SIGKILL) }
    });
}

/// Rank 0 dies at any point of the traffic, and rank 3 once it has heard of that.
fn outlive_two<B: BufferMut + Send + 'static>(world: &Communicator, make: impl Fn() -> B) {
    let (mut ranks, mut buffers) = (world.duplicate().unwrap(), (make(), make()));
    world.agree(0).unwrap();
    let jitter = u64::from(std::process::id()) % 50;
    if world.rank() == 0 {
        die_after(Duration::from_millis(20 + 4 * jitter));
    }
    let mut clean_rounds = 0;
    while ranks.size() > RANKS - 2 || clean_rounds < 20 {
        let (rank, size) = (ranks.rank(), ranks.size());
        let receive = ranks.irecv(buffers.0, (rank + size - 1) % size, 0);
        let send = ranks.isend(buffers.1, (rank + 1) % size, 0);
        let mut count = 1;
        let mut errors = Vec::from_iter(ranks.allreduce(InPlace, &mut count, Op::Sum).err());
        let mut take_back = |request: rankwire::Request<B>| {
            if !errors.is_empty() {
                ranks.revoke();
            }
            request.wait().map(|(buffer, _)| buffer).unwrap_or_else(|failed| {
                ranks.revoke();
                errors.push(failed.error);
                failed.buffer
            })
        };
        buffers = (take_back(receive), take_back(send));
        for error in &errors {
            assert!(matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Revoked), "{error}");
        }
        assert!(count == size || !errors.is_empty());
        clean_rounds += 1;
        if ranks.agree(errors.is_empty().into()).unwrap().flags == 0 {
            if world.rank() == 3 {
                die_after(Duration::from_micros(20 * jitter));
            }
            (ranks, clean_rounds) = (ranks.shrink().unwrap(), 0);
        }
    }
    assert_eq!(world.failed_ranks().iter().sum::<usize>(), 3);
    println!("survived");
}
