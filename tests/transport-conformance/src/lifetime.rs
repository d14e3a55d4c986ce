//! Dropping a transport ends its use of the memory that it was lent.

use crate::fragments::Transfer;
use crate::packets::fill;
use crate::{Job, Start, cases};

cases![
    a_transport_that_was_never_used_can_be_dropped,
    a_transport_can_be_dropped_with_its_queues_full,
    a_dropped_receiver_is_written_no_more,
];

/// Polls a rank whose peer is gone. It may report that, or a fault, but must not crash.
fn outlive_peer(job: &mut Job, rank: usize) {
    let (transport, events) = job.parts(rank);
    events.expects_loss = true;
    for _ in 0..200 {
        if transport.poll(events).is_err() {
            break;
        }
    }
    job.end(rank);
}

fn a_transport_that_was_never_used_can_be_dropped(start: Start) {
    let mut job = start(3);
    job.end(2);
    job.greet(0, 1);
}

fn a_transport_can_be_dropped_with_its_queues_full(start: Start) {
    let mut job = start(2);
    job.greet(0, 1);
    Transfer::new(&mut job, (1, 0), 1, 1000, 1000).post_receive(&mut job);
    let taken = fill(&mut job, 1, 1000);
    job.end(0);
    outlive_peer(&mut job, 1);
    let came = &job.events[1].packets;
    assert!(came.iter().map(|(_, bytes)| bytes).eq(&taken[..came.len()]), "a packet was damaged");
}

fn a_dropped_receiver_is_written_no_more(start: Start) {
    let mut job = start(2);
    job.greet(0, 1);
    let len = job.limits().bulk.min(12 << 20);
    let transfer = Transfer::new(&mut job, (0, 1), 1, len, len);
    transfer.post_receive(&mut job);
    transfer.post_send(&mut job);
    job.poll_all();
    job.end(1);
    let at_drop = transfer.receive.span.bytes().to_vec();
    outlive_peer(&mut job, 0);
    assert!(transfer.receive.span.bytes() == at_drop, "the buffer changed after the drop");
}
