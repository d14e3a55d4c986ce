//! Partitioned messages.

use rankwire::layout::{LaidOut, Layout};
use rankwire::{Communicator, ErrorKind, Source, Tag};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup, TestBuffer, expect};

pub fn cases() -> Vec<Case> {
    let name = "partitions_arrive_however_the_ends_cut";
    let mut cases = vec![
        Case::new("partitioned_messages_match_by_their_making", 2, matching),
        Case::new("partitioned_mistakes_are_errors", 2, mistakes),
    ];
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        cases.push(Case::new(name, 2, |world| cuts(world, None, &Kind::HOST)).over(setup));
        cases.push(Case::new("partitions_leave_before_the_rest_are_ready", 2, early).over(setup));
    }
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            let on_each = |world: &Communicator, gpu: &Gpu| cuts(world, Some(gpu), &gpu.kinds());
            cases.push(Case::on_gpu(backend, name, 2, on_each).over(setup));
        }
    }
    cases
}

/// The second round is received into every other word.
fn cuts(world: &Communicator, gpu: Option<&Gpu>, kinds: &[Kind]) {
    let shapes = [(3, 4, 12), (4, 3, 24_000), (1, 5, 600), (6, 1, 600), (2, 2, 0)];
    let pairs =
        (0..2 * kinds.len()).map(|it| [it / 2, it / 2 + it % 2].map(|it| kinds[it % kinds.len()]));
    for (pair, (sent, received, count)) in pairs.flat_map(|pair| shapes.map(|it| (pair, it))) {
        let buffer = TestBuffer::new(gpu, pair[world.rank()], 16 * count);
        let message = |round: u64| (0..count as u64).map(|at| 2 * at + round).collect::<Vec<_>>();
        if world.rank() == 0 {
            let mut send = world.partitioned_send::<u64>(sent, count / sent, 1, 5).unwrap();
            let len = 8 * count / sent;
            let parts: Vec<_> =
                (0..sent).map(|at| buffer.part_of(at * len..(at + 1) * len)).collect();
            for round in 0..2 {
                buffer.write(0, &message(round));
                let ended = send.run(|round| {
                    std::thread::scope(|threads| {
                        for (index, part) in parts.iter().enumerate().rev() {
                            threads.spawn(move || round.ready(index, part).unwrap());
                        }
                    });
                });
                ended.unwrap();
            }
            continue;
        }
        let mut receive = world.partitioned_recv(received, 0, 5).unwrap();
        let (due, each) = (message(0), count / received);
        let ended = receive.run(&mut buffer.part_of::<u64>(..8 * count), |round| {
            for index in 0..received {
                while !round.has_arrived(index).unwrap() {}
                let found = buffer.read::<u64>(8 * index * each..8 * (index + 1) * each);
                expect!(
                    found == due[index * each..][..each],
                    "partition {index} of {count}, {pair:?}"
                );
            }
        });
        let status = ended.unwrap().1;
        assert_eq!((status.peer(), status.tag(), status.bytes()), (0, 5, 8 * count));

        buffer.write(0, &vec![7_u64; 2 * count]);
        let layout = Layout::of::<u64>().strided(count, 1, 2).unwrap();
        let mut spread = LaidOut::new(buffer.part_of::<u64>(..), &layout);
        receive.run(&mut spread, |round| round.wait(received - 1)).unwrap().0.unwrap();
        let due = message(1).into_iter().flat_map(|it| [it, 7]);
        expect!(buffer.read::<u64>(..).into_iter().eq(due), "{count} with gaps, {pair:?}");
    }
}

/// The sender has its second partition ready only once the first has been seen.
fn early(world: &Communicator) {
    for count in [1, 100_000] {
        if world.rank() == 0 {
            let (mut send, part) =
                (world.partitioned_send(2, count, 1, 0).unwrap(), vec![3_u32; count]);
            let ended = send.run(|round| {
                round.ready(1, &part).unwrap();
                world.recv(&mut [0_u8; 0], 1, 0).unwrap();
                round.ready(0, &part).unwrap();
            });
            ended.unwrap();
        } else {
            let mut all = vec![0_u32; 2 * count];
            let ended = world.partitioned_recv(2, 0, 0).unwrap().run(&mut all, |round| {
                assert_eq!(round.read(1).unwrap(), vec![3; count]);
                assert!(!round.has_arrived(0).unwrap());
                world.send(&[0_u8; 0], 0, 0).unwrap();
            });
            ended.unwrap();
            assert_eq!(all, vec![3; 2 * count]);
        }
    }
}

fn matching(world: &Communicator) {
    let twin = world.duplicate().unwrap();
    let made = [(world, 1), (&twin, 1), (world, 2), (world, 1)];
    if world.rank() == 0 {
        let sends = made.map(|(ranks, tag)| ranks.partitioned_send::<usize>(1, 1, 1, tag).unwrap());
        for (value, mut send) in sends.into_iter().enumerate().rev() {
            send.run(|round| round.ready(0, &value)).unwrap().unwrap();
        }
        world.send(&9_usize, 1, 1).unwrap();
    } else {
        let wildcard = world.irecv(0_usize, Source::Any, Tag::Any);
        let open = |at: usize| (at, made[at].0.partitioned_recv(1, 0, made[at].1).unwrap());
        for (due, mut receive) in [2, 1, 0, 3].map(open) {
            let mut value = 7;
            receive.run(&mut value, |_| {}).unwrap();
            assert_eq!(value, due);
        }
        assert_eq!(wildcard.wait().unwrap().0, 9);
    }
    // Finalizing does not wait for an end that never finds its match.
    world.partitioned_recv(1, 1 - world.rank(), 8).unwrap();
}

fn mistakes(world: &Communicator) {
    let kind = |error: Option<rankwire::Error>| error.unwrap().kind();
    assert_eq!(kind(world.partitioned_recv(1, 2, 0).err()), ErrorKind::InvalidRank);
    assert_eq!(kind(world.partitioned_send::<u8>(usize::MAX, 1, 0, 0).err()), ErrorKind::Limit);
    let count = 50_000;
    if world.rank() == 0 {
        let (mut send, part) = (world.partitioned_send(2, count, 1, 0).unwrap(), vec![1_u8; count]);
        let ended = send.run(|round| {
            round.ready(0, &part).unwrap();
            for refused in
                [round.ready(0, &part), round.ready(2, &part), round.ready(1, &part[1..])]
            {
                assert_eq!(kind(refused.err()), ErrorKind::InvalidArgument);
            }
        });
        assert!(ended.unwrap_err().to_string().contains("partition 1 was never ready"));
        for _ in 0..2 {
            send.run(|round| (0..2).try_for_each(|at| round.ready(at, &part))).unwrap().unwrap();
        }
        return;
    }
    let mut receive = world.partitioned_recv(2, 0, 0).unwrap();
    let mut run = |buffer: &mut [u8]| receive.run(buffer, |round| kind(round.wait(2).err()));
    let mut all = vec![0; 3 * count];
    assert_eq!(kind(run(&mut all[..3]).err()), ErrorKind::InvalidArgument);
    assert_eq!(kind(run(&mut all[..2 * count]).err()), ErrorKind::PeerFailed);
    assert_eq!(kind(run(&mut all[..10]).err()), ErrorKind::Truncated);
    let (refusal, status) = run(&mut all).unwrap();
    assert_eq!((refusal, status.bytes()), (ErrorKind::InvalidArgument, 2 * count));
    assert_eq!(all, [vec![1; 2 * count], vec![0; count]].concat());

    let mut unmatched = world.partitioned_recv(1, 1, 3).unwrap();
    let attempt =
        std::panic::AssertUnwindSafe(|| unmatched.run(&mut all, |_| panic!("on purpose")));
    assert!(std::panic::catch_unwind(attempt).is_err());
    assert_eq!(kind(unmatched.run(&mut all, |_| {}).err()), ErrorKind::Cancelled);
}
