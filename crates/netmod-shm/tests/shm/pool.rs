//! Long packets, which travel in buffers that pass from rank to rank.

use std::collections::HashSet;

use netmod_shm::Config;
use rankwire_core::{Posted, Transport};
use transport_conformance::pattern;

use crate::job::{Case, Rank, cases};

pub fn cases() -> Vec<Case> {
    let pairs = cases![2;
        replies_reuse_one_buffer_even_after_traffic_of_other_lengths,
        a_packet_that_finds_the_ring_full_keeps_its_buffer,
    ];
    let [mixed] = cases![10; uneven_traffic_of_many_lengths_arrives_whole_and_in_order];
    [&pairs[..], &[mixed.clone().threads(), mixed]].concat()
}

fn receive(rank: &mut Rank, count: usize) -> Vec<(usize, Vec<u8>)> {
    rank.wait("packets come", |rank| rank.events.packets.len() >= count);
    rank.events.packets.drain(..count).collect()
}

/// Makes some round trips, and gives the number of addresses at which the later packets lay.
fn places_in_round_trips(rank: &mut Rank, len: usize) -> usize {
    let mut places = HashSet::new();
    for trip in 0..40 {
        let packet = pattern(trip, len);
        if rank.rank == 0 {
            rank.send(1, &packet);
        }
        assert!(receive(rank, 1)[0].1 == packet);
        places.extend((trip >= 2).then_some(rank.events.last_packet_at));
        if rank.rank == 1 {
            rank.send(0, &packet);
        }
    }
    places.len()
}

fn replies_reuse_one_buffer_even_after_traffic_of_other_lengths(rank: &mut Rank) {
    rank.connect(&Config::default());
    for _ in 0..4 {
        (0..40).for_each(|_| rank.send(1 - rank.rank, &[7; 1024]));
        receive(rank, 40);
        rank.barrier();
    }
    for len in [4000, 32 << 10] {
        assert_eq!(places_in_round_trips(rank, len), 1, "{len} bytes");
    }
}

fn a_packet_that_finds_the_ring_full_keeps_its_buffer(rank: &mut Rank) {
    rank.connect(&Config::default());
    places_in_round_trips(rank, 4000);
    let (place, mut taken) = (rank.events.last_packet_at, 0);
    rank.barrier();
    if rank.rank == 0 {
        while rank.shm().send_packet(1, &[], &[1]) == Ok(Posted::Taken) {
            taken += 1;
        }
        assert_eq!(rank.shm().send_packet(1, &[], &[2; 4000]), Ok(Posted::Busy));
    }
    let sent = rank.swap(&[taken])[0];
    receive(rank, sent as usize);
    rank.barrier();
    assert_eq!(places_in_round_trips(rank, 4000), 1);
    assert_eq!(rank.events.last_packet_at, place);
}

fn uneven_traffic_of_many_lengths_arrives_whole_and_in_order(rank: &mut Rank) {
    rank.connect(&Config::default());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..30 {
        let mut due = Vec::new();
        for number in 0..200 {
            // In every third round, one rank receives all and must give buffers back.
            let to = if round % 3 == 0 { round % rank.size } else { random.usize(..rank.size) };
            let len = [8, 1023, 1024, 1500, 5000, 6000, 32 << 10][random.usize(..7)];
            let (from, seed) = (random.usize(..rank.size), (round * 200 + number) as u64);
            if from == rank.rank {
                rank.send(to, &pattern(seed, len));
            }
            due.extend((to == rank.rank).then(|| (from, pattern(seed, len))));
        }
        let mut came = receive(rank, due.len());
        [&mut came, &mut due].into_iter().for_each(|packets| packets.sort_by_key(|it| it.0));
        assert!(came == due, "round {round}");
        rank.barrier();
    }
}
