//! Packets arrive whole, once and in order.

use rankwire_core::{MAX_HEAD, Posted};

use crate::{Job, Start, cases, pattern};

cases![
    limits_are_usable_and_agree_between_ranks,
    packets_of_every_size_arrive_whole_together,
    packets_of_every_size_arrive_whole_one_by_one,
    a_head_of_any_length_is_joined_to_its_payload,
    small_packets_do_not_overtake_large_ones,
    every_rank_hears_every_rank_in_order,
    a_rank_can_send_to_itself,
    a_full_queue_says_busy_and_loses_nothing,
    ranks_that_flood_each_other_both_finish,
    a_peer_that_does_not_poll_holds_up_no_other,
    drained_packets_arrive_without_their_sender,
];

/// More than any transport should buffer for one peer.
const UNBOUNDED: usize = 256 << 20;

/// Every small size, and those around each power of two and each limit.
fn packets_of_every_size(job: &mut Job) -> Vec<Vec<u8>> {
    let limits = job.limits();
    let longest = MAX_HEAD + limits.eager;
    let edges = (8..24).map(|power| 1 << power).chain([limits.inject, limits.eager]);
    let around = edges.flat_map(|it| [it.max(1) - 1, it, it + 1, it + MAX_HEAD, it + MAX_HEAD + 1]);
    let sizes = (1..300).chain(around).filter(|size| (1..=longest).contains(size));
    sizes.map(|size| pattern(size as u64, size)).collect()
}

fn limits_are_usable_and_agree_between_ranks(start: Start) {
    let mut job = start(2);
    let limits = job.limits();
    assert!(limits.eager >= 1024 && limits.inject <= limits.eager && limits.bulk > 0, "{limits:?}");
    assert_eq!(job.rank(1).limits().eager, limits.eager);
    job.greet(0, 1);
    assert_eq!(job.limits(), limits);
}

fn packets_of_every_size_arrive_whole_together(start: Start) {
    let mut job = start(2);
    let packets = packets_of_every_size(&mut job);
    packets.iter().for_each(|packet| job.send(0, 1, packet));
    job.expect_packets(0, 1, &packets);
}

fn packets_of_every_size_arrive_whole_one_by_one(start: Start) {
    let mut job = start(2);
    for packet in packets_of_every_size(&mut job) {
        job.send(1, 0, &packet);
        job.expect_packets(1, 0, &[packet]);
    }
}

fn a_head_of_any_length_is_joined_to_its_payload(start: Start) {
    let mut job = start(2);
    for (head, payload) in (1..=MAX_HEAD).flat_map(|head| [(head, 0), (head, 1), (head, 1000)]) {
        let packet = pattern(head as u64, head + payload);
        let (head, payload) = packet.split_at(head);
        job.poll_until("a packet is taken", |job| {
            job.rank(0).send_packet(1, head, payload).unwrap() == Posted::Taken
        });
        job.expect_packets(0, 1, &[packet]);
    }
}

fn small_packets_do_not_overtake_large_ones(start: Start) {
    let mut job = start(2);
    let (eager, mut random) = (job.limits().eager, fastrand::Rng::with_seed(1));
    let mut packets = Vec::new();
    for index in 0..3000 {
        let longest = if random.u8(..20) == 0 { eager } else { 100 };
        packets.push(pattern(index, random.usize(1..=longest)));
        job.send(0, 1, &packets[index as usize]);
        if random.bool() {
            job.rank(0).flush().unwrap();
        }
    }
    job.expect_packets(0, 1, &packets);
}

fn every_rank_hears_every_rank_in_order(start: Start) {
    const RANKS: usize = 6;
    const ROUNDS: usize = 40;
    let mut job = start(RANKS);
    let packet =
        |from, to, round| pattern(((round * RANKS + from) * RANKS + to) as u64, 8 + round * 25);
    let pairs = || (0..RANKS).flat_map(|a| (0..RANKS).map(move |b| (a, b))).filter(|(a, b)| a != b);
    for round in 0..ROUNDS {
        pairs().for_each(|(from, to)| job.send(from, to, &packet(from, to, round)));
        job.poll(round % RANKS);
    }
    job.poll_until("all packets come", |job| {
        job.events.iter().all(|events| events.packets.len() >= ROUNDS * (RANKS - 1))
    });
    job.settle();
    for (from, to) in pairs() {
        let heard = job.events[to].packets.iter().filter(|(sender, _)| *sender == from);
        let sent = (0..ROUNDS).map(|round| packet(from, to, round));
        assert!(heard.map(|(_, bytes)| bytes.clone()).eq(sent), "from rank {from} to rank {to}");
    }
}

fn a_rank_can_send_to_itself(start: Start) {
    for size in [1, 2] {
        let (mut job, rank) = (start(size), size - 1);
        let packets = packets_of_every_size(&mut job);
        packets.iter().for_each(|packet| job.send(rank, rank, packet));
        job.expect_packets(rank, rank, &packets);
    }
}

/// Sends from rank 0, polling no other, until the transport stays busy. Returns what it took.
pub(crate) fn fill(job: &mut Job, to: usize, len: usize) -> Vec<Vec<u8>> {
    let (mut taken, mut refusals) = (Vec::new(), 0);
    while refusals < 100 {
        assert!(taken.len() * len < UNBOUNDED, "the transport buffers without bound");
        let packet = pattern(taken.len() as u64, len);
        if job.try_send(0, to, &packet) == Posted::Taken {
            taken.push(packet);
            refusals = 0;
        } else {
            job.poll(0);
            refusals += 1;
        }
    }
    taken
}

fn a_full_queue_says_busy_and_loses_nothing(start: Start) {
    let mut job = start(2);
    // The first round finds the ranks not yet connected.
    for len in [1000, 1000, job.limits().eager] {
        let taken = fill(&mut job, 1, len);
        job.expect_packets(0, 1, &taken);
        job.greet(0, 1);
    }
}

fn ranks_that_flood_each_other_both_finish(start: Start) {
    let mut job = start(2);
    let eager = job.limits().eager;
    let packets: Vec<_> = (0..300).map(|index| pattern(index, eager)).collect();
    for packet in &packets {
        job.send(0, 1, packet);
        job.send(1, 0, packet);
    }
    job.expect_packets(0, 1, &packets);
    job.expect_packets(1, 0, &packets);
}

fn a_peer_that_does_not_poll_holds_up_no_other(start: Start) {
    let mut job = start(3);
    job.greet(0, 1);
    job.greet(0, 2);
    let eager = job.limits().eager;
    let stuck = fill(&mut job, 1, eager);
    let packets: Vec<_> = (0..50).map(|index| pattern(index, eager >> (index % 8))).collect();
    let mut sent = 0;
    job.repeat_until("the other peer has all its packets", |job| {
        if sent < packets.len() && job.try_send(0, 2, &packets[sent]) == Posted::Taken {
            sent += 1;
        }
        job.poll(0);
        job.poll(2);
        job.events[2].packets.len() == packets.len()
    });
    job.expect_packets(0, 2, &packets);
    job.expect_packets(0, 1, &stuck);
}

fn drained_packets_arrive_without_their_sender(start: Start) {
    let mut job = start(2);
    assert!(job.rank(0).is_drained(), "a new transport has nothing to send");
    for len in [8, 1000, job.limits().eager] {
        job.greet(0, 1);
        // Goes on until the buffers on the way are so full that a packet stays behind.
        let mut sent = Vec::new();
        let mut drained = 0;
        while drained == sent.len() && sent.len() < 20_000 {
            sent.push(pattern(sent.len() as u64, len));
            if job.try_send(0, 1, &sent[drained]) == Posted::Busy {
                sent.pop();
                break;
            }
            let is_drained = (0..100).any(|_| {
                job.poll(0);
                job.rank(0).is_drained()
            });
            drained += usize::from(is_drained);
        }
        job.repeat_until("the drained packets come", |job| {
            job.poll(1);
            job.events[1].packets.len() >= drained
        });
        job.expect_packets(0, 1, &sent);
        job.poll_until("the sender is drained", |job| job.rank(0).is_drained());
    }
}
