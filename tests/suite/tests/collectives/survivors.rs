//! Neighbour collectives and partitioned messages that a revocation or a death cuts short.

use std::time::Duration;

use rankwire::layout::Layout;
use rankwire::topology::{Axis, Graph};
use rankwire::{Communicator, ErrorKind, Request, Result};
use rankwire_suite::{Case, Setup};

/// Long enough for a send to wait for its receive.
const LARGE: usize = 1 << 20;

pub fn cases() -> Vec<Case> {
    let keeping_going = ["sh", "-c", r#"shift; exec "$0" run --keep-going "$@""#];
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        let name = "a_death_ends_the_neighbour_collectives_of_distant_ranks";
        let case = Case::new(name, 5, death).over(setup).inside(&keeping_going);
        cases.extend([
            case.then(|job| {
                assert_eq!(job.stdout.matches("survived").count(), 4, "{}", job.stderr)
            }),
            Case::new("revoking_ends_neighbour_collectives", 2, neighbours).over(setup),
            Case::new("revoking_ends_partitioned_messages", 2, partitions).over(setup),
        ]);
    }
    cases
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn end<B: Send>(request: Request<B>) -> Option<ErrorKind> {
    request.wait().err().map(|failed| failed.error.kind())
}

fn ring_of(world: &Communicator) -> Graph {
    world.grid(&[Axis::periodic(world.size())]).unwrap().unwrap().as_graph()
}

/// Rank 1 revokes while rank 0 waits in `stuck`.
fn revoke_during(
    world: &Communicator,
    ranks: &Communicator,
    stuck: impl FnOnce() -> Option<ErrorKind>,
) {
    world.barrier().unwrap();
    if world.rank() == 0 {
        assert_eq!(stuck(), Some(ErrorKind::Revoked));
    } else {
        std::thread::sleep(Duration::from_millis(20));
        ranks.revoke();
    }
    world.barrier().unwrap();
}

fn neighbours(world: &Communicator) {
    let ring = ring_of(world);
    let gather = || kind(ring.neighbour_allgather(&vec![0_u8; LARGE], &mut vec![0; 2 * LARGE]));
    revoke_during(world, &ring, gather);
    assert_eq!(gather(), Some(ErrorKind::Revoked));

    let block = |index: usize| {
        Layout::of::<u8>().indexed(std::iter::once(index * LARGE..(index + 1) * LARGE))
    };
    let [a, b, c, d] = [0, 1, 2, 3].map(|index| block(index).unwrap());
    let (sent, received) = ([a, b], [c, d]);
    let halo =
        |ring: &Graph| ring.neighbour_exchange(vec![0_u8; 4 * LARGE], &sent, &received).unwrap();
    let ring = ring_of(world);
    revoke_during(world, &ring, || kind(halo(&ring).run()));

    let ring = ring_of(world);
    let mut matched = halo(&ring);
    matched.run().unwrap();
    revoke_during(world, &ring, || end(matched.start()));
}

fn partitions(world: &Communicator) {
    let data = vec![0_u8; LARGE];
    let send = |ranks: &Communicator| {
        let mut send = ranks.partitioned_send::<u8>(1, LARGE, 1 - world.rank(), 0).unwrap();
        kind(send.run(|round| round.ready(0, &data)).and_then(|readied| readied))
    };
    let receive = |ranks: &Communicator| {
        let mut receive = ranks.partitioned_recv(1, 1, 0).unwrap();
        kind(receive.run(&mut vec![0_u8; LARGE], |round| assert!(round.wait(0).is_err())))
    };
    let ranks = world.duplicate().unwrap();
    revoke_during(world, &ranks, || send(&ranks));
    assert_eq!(send(&ranks), Some(ErrorKind::Revoked));
    for has_matched in [false, true] {
        let ranks = world.duplicate().unwrap();
        let make_other_end = || ranks.partitioned_send::<u8>(1, LARGE, 0, 0).unwrap();
        let _idle = (has_matched && world.rank() == 1).then(make_other_end);
        revoke_during(world, &ranks, || receive(&ranks));
    }
}

/// Rank 0 dies, and its neighbours never call. Ranks 2 and 3 wait only for the living.
fn death(world: &Communicator) {
    let ring = ring_of(world);
    match world.rank() {
        0 => {
            (1..5).for_each(|rank| _ = world.recv(&mut 0_u8, rank, 0).unwrap());
            // SAFETY: it takes only a number.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        2 | 3 => {
            let request = ring.ineighbour_allgather(vec![0_u8; LARGE], vec![0; 2 * LARGE]);
            world.send(&0_u8, 0, 0).unwrap();
            assert_eq!(end(request), Some(ErrorKind::PeerFailed));
        }
        _ => {
            let mut receive = world.partitioned_recv(1, 0, 0).unwrap();
            world.send(&0_u8, 0, 0).unwrap();
            assert_eq!(kind(receive.run(&mut [0_u8], |_| ())), Some(ErrorKind::PeerFailed));
        }
    }
    world.agree(0).unwrap();
    println!("survived");
}
