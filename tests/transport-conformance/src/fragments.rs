//! Bulk fragments land in the receive of their own lane, whatever else is under way.

use gpu_attr::Attributes;
use rankwire_core::{Fragment, LANE_BITS, Posted, Token};

use crate::job::Registered;
use crate::{Job, Start, cases, pattern};

cases![
    fragments_of_many_sizes_arrive_whole,
    a_short_or_empty_fragment_writes_nothing_past_its_end,
    fragments_find_their_lanes_in_any_order,
    lanes_that_differ_in_one_bit_are_kept_apart,
    a_lane_can_be_used_again,
    one_registration_serves_many_fragments,
    a_rank_can_send_a_fragment_to_itself,
    fragments_of_several_peers_do_not_mix,
    fragments_and_packets_pass_each_other,
    more_fragments_than_any_queue_holds_all_finish,
];

/// What a receive's buffer holds beforehand.
pub(crate) const UNTOUCHED: u8 = 0xa5;

/// Both halves of a fragment.
pub(crate) struct Transfer {
    from: usize,
    to: usize,
    pub send: Fragment<Attributes>,
    pub receive: Fragment<Attributes>,
}

fn fragment(
    peer: usize,
    lane: u64,
    (span, registration): Registered,
    token: u64,
) -> Fragment<Attributes> {
    Fragment { peer, lane, span, registration, token: Token(token) }
}

impl Transfer {
    /// Readies `len` bytes for a receive of `room` bytes. Nothing is posted.
    pub fn new(
        job: &mut Job,
        (from, to): (usize, usize),
        lane: u64,
        len: usize,
        room: usize,
    ) -> Self {
        let (source, registration) = job.registered(from, pattern(lane, len.max(1)), false);
        let target = job.registered(to, vec![UNTOUCHED; room], true);
        Self {
            from,
            to,
            send: fragment(to, lane, (source.part(0, len), registration), lane * 2),
            receive: fragment(from, lane, target, lane * 2 + 1),
        }
    }

    pub fn post_receive(&self, job: &mut Job) {
        job.receive_fragment(self.to, self.receive);
    }

    pub fn post_send(&self, job: &mut Job) {
        job.send_fragment(self.from, self.send);
    }

    /// Waits for both halves, checks the bytes and releases the buffers.
    pub fn finish(&self, job: &mut Job) {
        let (lane, len) = (self.send.lane, self.send.span.len());
        assert_eq!(
            job.wait_fragment(self.to, self.receive.token),
            len,
            "the length in lane {lane}"
        );
        let (received, rest) = self.receive.span.bytes().split_at(len);
        assert!(received == pattern(lane, len), "the {len} bytes in lane {lane} differ");
        assert!(rest == vec![UNTOUCHED; rest.len()], "lane {lane} was written past {len} bytes");
        job.wait_fragment(self.from, self.send.token);
        job.rank(self.from).release(self.send.registration);
        job.rank(self.to).release(self.receive.registration);
    }

    fn run(&self, job: &mut Job) {
        self.post_receive(job);
        self.post_send(job);
        self.finish(job);
    }
}

/// Posts all receives, then the sends in a shuffled order.
fn run_shuffled(job: &mut Job, mut transfers: Vec<Transfer>) {
    transfers.iter().for_each(|transfer| transfer.post_receive(job));
    fastrand::Rng::with_seed(1).shuffle(&mut transfers);
    transfers.iter().for_each(|transfer| transfer.post_send(job));
    transfers.iter().for_each(|transfer| transfer.finish(job));
}

fn fragments_of_many_sizes_arrive_whole(start: Start) {
    let mut job = start(2);
    let bulk = job.limits().bulk;
    let sizes = (1..=20).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    for (lane, len) in (0..).zip(sizes.chain([(12 << 20) + 3]).map(|len: usize| len.min(bulk))) {
        Transfer::new(&mut job, (0, 1), lane, len, len).run(&mut job);
    }
}

fn a_short_or_empty_fragment_writes_nothing_past_its_end(start: Start) {
    let mut job = start(2);
    let room = job.limits().bulk.min(1 << 20);
    for (lane, len) in (0..).zip([0, 1, 0, 100, room / 100, room / 2, room - 1]) {
        Transfer::new(&mut job, (1, 0), lane, len, room).run(&mut job);
    }
}

fn fragments_find_their_lanes_in_any_order(start: Start) {
    let mut job = start(2);
    let bulk = job.limits().bulk;
    for round in 0..4 {
        let transfers = (round * 12..round * 12 + 12).map(|lane| {
            let len = bulk.min(3 << (lane % 18));
            Transfer::new(&mut job, (0, 1), lane, len, len)
        });
        let transfers = transfers.collect();
        run_shuffled(&mut job, transfers);
    }
}

fn lanes_that_differ_in_one_bit_are_kept_apart(start: Start) {
    let mut job = start(2);
    let highest = (1 << LANE_BITS) - 1;
    for bit in 0..LANE_BITS {
        let lanes = [highest, highest ^ (1 << bit)];
        let transfers = lanes.map(|lane| Transfer::new(&mut job, (0, 1), lane, 100, 100));
        transfers.iter().for_each(|transfer| transfer.post_receive(&mut job));
        transfers.iter().rev().for_each(|transfer| transfer.post_send(&mut job));
        transfers.iter().for_each(|transfer| transfer.finish(&mut job));
    }
}

fn a_lane_can_be_used_again(start: Start) {
    let mut job = start(3);
    for round in 1..20 {
        Transfer::new(&mut job, (1 + round % 2, 0), 7, round * 50, 1000).run(&mut job);
    }
}

fn one_registration_serves_many_fragments(start: Start) {
    const COUNT: u64 = 10;
    let mut job = start(2);
    let len = job.limits().bulk.min(30_001);
    let bytes = pattern(1, COUNT as usize * len);
    let source = job.registered(0, bytes.clone(), false);
    let target = job.registered(1, vec![UNTOUCHED; bytes.len()], true);
    let part = |peer, lane, (span, registration): Registered| {
        fragment(peer, lane, (span.part(lane as usize * len, len), registration), lane)
    };
    (0..COUNT).for_each(|lane| job.receive_fragment(1, part(0, lane, target)));
    (0..COUNT).rev().for_each(|lane| job.send_fragment(0, part(1, lane, source)));
    for lane in 0..COUNT {
        job.wait_fragment(0, Token(lane));
        assert_eq!(job.wait_fragment(1, Token(lane)), len);
    }
    assert!(target.0.bytes() == bytes, "the joined fragments differ");
    job.rank(0).release(source.1);
    job.rank(1).release(target.1);
}

fn a_rank_can_send_a_fragment_to_itself(start: Start) {
    let mut job = start(1);
    for (lane, len) in (0..).zip([1, 5000, job.limits().bulk.min(1 << 20)]) {
        Transfer::new(&mut job, (0, 0), lane, len, len).run(&mut job);
    }
}

fn fragments_of_several_peers_do_not_mix(start: Start) {
    let mut job = start(4);
    let len = job.limits().bulk.min(200_000);
    let ends = (0..32).map(|index| (index % 4, index / 4 % 4)).filter(|(from, to)| from != to);
    let transfers =
        (0..).zip(ends).map(|(lane, ends)| Transfer::new(&mut job, ends, lane, len, len));
    let transfers = transfers.collect();
    run_shuffled(&mut job, transfers);
}

fn fragments_and_packets_pass_each_other(start: Start) {
    let mut job = start(2);
    let limits = job.limits();
    let len = limits.bulk.min(1 << 20);
    // A receive whose send comes last must hold up nothing.
    let late = Transfer::new(&mut job, (0, 1), 100, len, len);
    late.post_receive(&mut job);
    let transfers: Vec<_> =
        (0..10).map(|lane| Transfer::new(&mut job, (0, 1), lane, len, len)).collect();
    let mut packets = Vec::new();
    for transfer in &transfers {
        transfer.post_receive(&mut job);
        transfer.post_send(&mut job);
        for index in 0..100 {
            let packet =
                pattern(packets.len() as u64, if index % 10 == 0 { limits.eager } else { 40 });
            job.send(0, 1, &packet);
            job.rank(0).flush().unwrap();
            packets.push(packet);
        }
    }
    job.expect_packets(0, 1, &packets);
    transfers.iter().for_each(|transfer| transfer.finish(&mut job));
    late.post_send(&mut job);
    late.finish(&mut job);
}

fn more_fragments_than_any_queue_holds_all_finish(start: Start) {
    let mut job = start(2);
    let transfers: Vec<_> =
        (0..2500).map(|lane| Transfer::new(&mut job, (0, 1), lane, 200, 200)).collect();
    let (mut receives, mut sends) = (0, 0);
    job.poll_until("all fragments are taken", |job| {
        while receives < transfers.len()
            && job.rank(1).receive_fragment(transfers[receives].receive).unwrap() == Posted::Taken
        {
            receives += 1;
        }
        while sends < receives
            && job.rank(0).send_fragment(transfers[sends].send).unwrap() == Posted::Taken
        {
            sends += 1;
        }
        sends == transfers.len()
    });
    transfers.iter().for_each(|transfer| transfer.finish(&mut job));
}
