//! A rank that sleeps as `arm` tells it to misses nothing, and an idle one gets to sleep.

use std::os::fd::BorrowedFd;

use rankwire_core::{Posted, Sleep};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fragments::Transfer;
use crate::packets::fill;
use crate::{Job, Start, cases, pattern};

cases![
    an_idle_rank_may_sleep,
    the_first_packet_wakes_its_receiver,
    a_packet_that_came_before_arming_is_not_slept_through,
    sleeping_ranks_finish_a_long_fragment,
    room_wakes_a_sender_that_was_busy,
];

fn is_readable(descriptor: i32) -> bool {
    // SAFETY: the transport that gave the descriptor is alive and has not been called since.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let mut wanted = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut wanted, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// A rank that is called only when its last `arm` says so.
struct Sleeper {
    rank: usize,
    sleep: Sleep,
}

impl Sleeper {
    fn new(job: &mut Job, rank: usize) -> Self {
        Self { rank, sleep: job.rank(rank).arm() }
    }

    fn is_asleep(&self) -> bool {
        matches!(self.sleep, Sleep::Descriptor(descriptor) if !is_readable(descriptor))
    }

    /// If awake, polls and does `work` until nothing moves, then goes back to sleep.
    fn turn(&mut self, job: &mut Job, mut work: impl FnMut(&mut Job)) {
        if self.is_asleep() {
            return;
        }
        work(job);
        while job.poll(self.rank) {
            work(job);
        }
        self.sleep = job.rank(self.rank).arm();
    }
}

fn an_idle_rank_may_sleep(start: Start) {
    let mut job = start(2);
    job.greet(0, 1);
    for rank in 0..2 {
        let mut sleeper = Sleeper::new(&mut job, rank);
        job.repeat_until("an idle rank sleeps", |job| {
            sleeper.turn(job, |_| {});
            sleeper.sleep == Sleep::Timed || sleeper.is_asleep()
        });
    }
}

fn the_first_packet_wakes_its_receiver(start: Start) {
    let mut job = start(2);
    let mut sleepers = [0, 1].map(|rank| Sleeper::new(&mut job, rank));
    for round in 0..50 {
        let (from, to) = (round % 2, 1 - round % 2);
        let packet = pattern(round as u64, 1 + round * 20);
        let mut is_taken = false;
        sleepers[from].sleep = Sleep::NotNow;
        job.repeat_until("the packet wakes its receiver", |job| {
            sleepers[from].turn(job, |job| {
                is_taken = is_taken || job.try_send(from, to, &packet) == Posted::Taken;
            });
            sleepers[to].turn(job, |_| {});
            !job.events[to].packets.is_empty()
        });
        job.expect_packets(from, to, &[packet]);
    }
}

fn a_packet_that_came_before_arming_is_not_slept_through(start: Start) {
    let mut job = start(2);
    job.greet(0, 1);
    job.send(0, 1, b"early");
    job.poll(0);
    let mut receiver = Sleeper::new(&mut job, 1);
    job.repeat_until("the receiver notices the packet", |job| {
        job.poll(0);
        receiver.turn(job, |_| {});
        !job.events[1].packets.is_empty()
    });
    job.expect_packets(0, 1, &[b"early".to_vec()]);
}

fn sleeping_ranks_finish_a_long_fragment(start: Start) {
    let mut job = start(2);
    let len = job.limits().bulk.min(12 << 20);
    let transfer = Transfer::new(&mut job, (0, 1), 1, len, len);
    transfer.post_receive(&mut job);
    transfer.post_send(&mut job);
    let mut sleepers = [0, 1].map(|rank| Sleeper::new(&mut job, rank));
    job.repeat_until("both halves finish", |job| {
        sleepers.iter_mut().for_each(|sleeper| sleeper.turn(job, |_| {}));
        job.events.iter().all(|events| !events.fragments.is_empty())
    });
    transfer.finish(&mut job);
}

fn room_wakes_a_sender_that_was_busy(start: Start) {
    let mut job = start(2);
    job.greet(0, 1);
    let eager = job.limits().eager;
    let mut packets = fill(&mut job, 1, eager);
    let mut sent = packets.len();
    packets.extend((0..20).map(|index| pattern(index, eager)));
    let mut sender = Sleeper::new(&mut job, 0);
    job.repeat_until("the sender has woken and sent the rest", |job| {
        sender.turn(job, |job| {
            while sent < packets.len() && job.try_send(0, 1, &packets[sent]) == Posted::Taken {
                sent += 1;
            }
        });
        job.poll(1);
        job.events[1].packets.len() == packets.len()
    });
    job.expect_packets(0, 1, &packets);
}
