//! Order and limits under millions of messages, and with more ranks than cores.

use std::time::{Duration, Instant};

use rankwire::{Communicator, Source, Tag, wait_all};
use rankwire_suite::{Case, Setup};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::machine::{peak_resident, resident};
use crate::{MIB, case};

/// The default of `RANKWIRE_UNEXPECTED_BYTES`.
const UNEXPECTED_BYTES: usize = 96 * MIB;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp, Setup::FabricShm] {
        cases.push(case!(2, a_million_messages_keep_their_order).over(setup).timeout(300));
    }
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        let ring = Case::program("five_ranks_on_two_cores_pass_a_token", 5, crowded_ring);
        cases.extend([
            case!(2, half_a_million_requests_are_posted_before_any_wait).over(setup),
            case!(2, two_ranks_send_a_hundred_thousand_messages_before_they_receive).over(setup),
            ring.over(setup),
        ]);
    }
    // It measures memory, to which the pools of libfabric 1.x would add their own.
    for setup in [Setup::SharedMemory, Setup::Tcp2] {
        cases.push(case!(2, a_slow_receiver_holds_its_sender_back).over(setup));
    }
    cases.push(case!(2, a_million_messages_wait_for_their_receives));
    cases.push(case!(64, one_sender_of_many_borrows_the_room_of_the_idle));
    cases
}

fn a_million_messages_keep_their_order(world: &Communicator) {
    let mut large = vec![0_u32; MIB / 4];
    let last = large.len() - 1;
    for first in (0..1_000_000).step_by(100) {
        let numbers: [u32; 100] = std::array::from_fn(|index| first + index as u32);
        if world.rank() == 0 {
            (large[0], large[last]) = (first, first);
            let sent = world.scope(|scope| {
                scope.isend(&large, 1, 7);
                numbers[1..].iter().for_each(|number| _ = scope.isend(number, 1, 7));
            });
            sent.unwrap();
            continue;
        }
        for number in numbers {
            let source = if number % 3 == 0 { Source::Any } else { Source::Rank(0) };
            let tag = if number % 7 < 3 { Tag::Any } else { Tag::Exactly(7) };
            let count = world.recv(&mut large, source, tag).unwrap().count::<u32>().unwrap();
            let expected = if number == first { last + 1 } else { 1 };
            assert_eq!((large[0], count), (number, expected));
            assert_eq!(large[count - 1], number);
        }
    }
}

fn a_slow_receiver_holds_its_sender_back(world: &Communicator) {
    // At each pause two million are still to come, which is more than may wait.
    const COUNT: u64 = 6_000_000;
    const FINISHED: u32 = 1;
    if world.rank() == 0 {
        for first in (0..COUNT).step_by(100) {
            let numbers: [u64; 100] = std::array::from_fn(|index| first + index as u64);
            world.scope(|scope| numbers.iter().for_each(|it| _ = scope.isend(it, 1, 0))).unwrap();
        }
        world.send(&0_u8, 1, FINISHED).unwrap();
        return;
    }
    let before = resident();
    for expected in 0..COUNT {
        if expected % 2_000_000 == 0 {
            // Probing takes in all that the sender is allowed to send.
            let until = Instant::now() + Duration::from_millis(1000);
            while Instant::now() < until {
                assert_eq!(world.try_probe(0, FINISHED).unwrap(), None, "at message {expected}");
            }
        }
        let mut number = 0_u64;
        world.recv(&mut number, 0, 0).unwrap();
        assert_eq!(number, expected);
    }
    world.recv(&mut 0_u8, 0, FINISHED).unwrap();
    let grown = peak_resident() - before;
    assert!(grown < UNEXPECTED_BYTES, "the receiver grew by {} MiB", grown / MIB);
}

/// Sends `count` numbers to each of `to`, meets the other ranks, and then receives from `from`.
fn send_first(world: &Communicator, count: u64, to: Option<usize>, from: Option<usize>) {
    for (number, to) in to.into_iter().flat_map(|to| (0..count).map(move |it| (it, to))) {
        world.send(&number, to, 0).unwrap();
    }
    world.barrier().unwrap();
    for (expected, from) in from.into_iter().flat_map(|from| (0..count).map(move |it| (it, from))) {
        let mut number = u64::MAX;
        world.recv(&mut number, from, 0).unwrap();
        assert_eq!(number, expected);
    }
}

fn two_ranks_send_a_hundred_thousand_messages_before_they_receive(world: &Communicator) {
    let peer = Some(1 - world.rank());
    send_first(world, 100_000, peer, peer);
}

fn a_million_messages_wait_for_their_receives(world: &Communicator) {
    let (rank, before) = (world.rank(), resident());
    send_first(world, 1_000_000, (rank == 0).then_some(1), (rank == 1).then_some(0));
    let grown = peak_resident() - before;
    assert!(grown < UNEXPECTED_BYTES, "rank {rank} grew by {} MiB", grown / MIB);
}

fn one_sender_of_many_borrows_the_room_of_the_idle(world: &Communicator) {
    let rank = world.rank();
    send_first(world, 100_000, (rank == 0).then_some(1), (rank == 1).then_some(0));
}

fn half_a_million_requests_are_posted_before_any_wait(world: &Communicator) {
    let (peer, numbers) = (1 - world.rank(), 0..500_000_u32);
    let mut sends: Vec<_> = numbers.clone().map(|it| world.isend(it, peer, it % 1000)).collect();
    let receives: Vec<_> =
        numbers.clone().map(|it| world.irecv(u32::MAX, peer, it % 1000)).collect();
    wait_all(&mut sends);
    assert!(sends.iter().all(|send| matches!(send.outcome(), Some(Ok(_)))));
    assert!(receives.into_iter().map(|receive| receive.wait().unwrap().0).eq(numbers));
}

/// Ranks that kept their cores would need a time slice for each hop, and run out of time.
fn crowded_ring() {
    let (allowed, mut two) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    sched_setaffinity(None, &two).unwrap();
    let world = rankwire::init().unwrap();
    let (rank, mut token) = (world.rank(), 0_usize);
    for lap in 0..10_000 {
        if (lap, rank) != (0, 0) {
            world.recv(&mut token, (rank + 4) % 5, 0).unwrap();
        }
        assert_eq!(token, lap * 5 + rank);
        world.send(&(token + 1), (rank + 1) % 5, 0).unwrap();
    }
    if rank == 0 {
        world.recv(&mut token, 4, 0).unwrap();
    }
}
