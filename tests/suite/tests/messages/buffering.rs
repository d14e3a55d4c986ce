//! Blocking sends of middling sizes, which go on from a copy when their receiver is late.

use std::time::{Duration, Instant};

use rankwire::layout::{LaidOut, Layout};
use rankwire::{Communicator, Route, Source};
use rankwire_suite::{BACKENDS, Case, Gpu, expect, pattern};

use crate::{KIB, case};

const SIZES: [usize; 3] = [32 * KIB + 1, 100_000, 256 * KIB];

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(2, two_ranks_that_both_send_first_get_through),
        case!(2, a_buffered_message_reaches_a_layout),
        case!(2, a_buffered_message_outlives_its_senders_last_call),
        case!(3, a_receiver_that_comes_at_any_moment_gets_the_bytes_as_sent),
    ];
    cases.extend(BACKENDS.map(|backend| case!(backend, 2, a_buffered_message_reaches_a_gpu)));
    cases
}

/// Sends to a peer that is not receiving, and spoils the buffer.
fn send_early(world: &Communicator, seed: u64, len: usize) {
    let mut bytes = pattern(seed, len);
    let status = world.send(&bytes, 1 - world.rank(), 0).unwrap();
    std::hint::black_box(&mut bytes).fill(0);
    assert_eq!((status.route(), status.bytes()), (Route::Cooperative, len));
    assert!(status.reason().contains("buffered"), "{}", status.reason());
    world.barrier().unwrap();
}

fn two_ranks_that_both_send_first_get_through(world: &Communicator) {
    for len in SIZES {
        let peer = 1 - world.rank();
        send_early(world, (len + world.rank()) as u64, len);
        let bytes = world.recv_vec::<u8>(peer, 0).unwrap().0;
        expect!(bytes == pattern((len + peer) as u64, len), "wrong bytes in {len}");
        world.barrier().unwrap();
    }
}

fn a_buffered_message_reaches_a_gpu(world: &Communicator, gpu: &Gpu) {
    let (len, peer) = (SIZES[1], 1 - world.rank());
    let buffer = gpu.buffer(gpu.device_kind(), len);
    send_early(world, world.rank() as u64, len);
    world.recv(&mut buffer.part(..), peer, 0).unwrap();
    buffer.expect(.., peer as u64, len);
}

fn a_buffered_message_reaches_a_layout(world: &Communicator) {
    let (len, peer) = (SIZES[1], 1 - world.rank());
    let every_other = Layout::of::<u8>().subarray(&[len, 2], &[0..len, 0..1]).unwrap();
    let mut spread = vec![0_u8; 2 * len];
    send_early(world, world.rank() as u64, len);
    world.recv(&mut LaidOut::new(&mut spread, &every_other), peer, 0).unwrap();
    expect!(spread.into_iter().step_by(2).eq(pattern(peer as u64, len)), "wrong bytes");
}

fn a_buffered_message_outlives_its_senders_last_call(world: &Communicator) {
    if world.rank() == 0 {
        return send_early(world, 7, SIZES[2]);
    }
    world.barrier().unwrap();
    std::thread::sleep(Duration::from_millis(200));
    expect!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(7, SIZES[2]), "wrong bytes");
}

fn a_receiver_that_comes_at_any_moment_gets_the_bytes_as_sent(world: &Communicator) {
    let mut bytes = vec![0_u8; SIZES[2]];
    for round in 0..1500 {
        let (bytes, root) = (&mut bytes[..SIZES[round % 3]], round / 50 % world.size());
        let mark = |rank: usize| (round * world.size() + rank) as u8;
        if world.rank() != root {
            bytes.fill(mark(world.rank()));
            world.send(&*bytes, root, round as u32).unwrap();
            continue;
        }
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(round as u64 % 50) {}
        for _ in 1..world.size() {
            let from = world.recv(bytes, Source::Any, round as u32).unwrap().peer();
            expect!(*bytes == *vec![mark(from); bytes.len()], "round {round} from rank {from}");
        }
    }
}
