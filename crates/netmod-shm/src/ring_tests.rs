//! Tests of the ring. They stand apart because the loom models compile its file too.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::region::Region;
use crate::ring::{Consumer, FRONT, Producer};

#[test]
fn records_after_abandoned_ones_arrive_whole() {
    const CAPACITY: usize = 8 << 10;
    let region = Arc::new(Region::placeholder(FRONT + CAPACITY).unwrap());
    let mut producer = Producer::new(&region, 0, CAPACITY, 0, false);
    let mut consumer = Consumer::new(&region, 0, CAPACITY);
    let (mut chance, mut due, mut gaps) = (fastrand::Rng::with_seed(1), VecDeque::new(), 0);
    for _ in 0..3000 {
        for step in 0..chance.usize(..12) {
            let record = vec![chance.u8(..); [0, 8, 56, 57, 300, 1000, 3000][chance.usize(..7)]];
            let is_abandoned = chance.u8(..4) == 0;
            let is_taken = match is_abandoned {
                true => producer.abandon(record.len()),
                false => producer.push_packet(&[], &record),
            };
            assert!(is_taken || step > 0, "an empty ring has no room");
            gaps += usize::from(is_taken && is_abandoned);
            due.extend((is_taken && !is_abandoned).then_some(record));
        }
        let mut check = |_, _, record: &[u8]| {
            assert_eq!(Some(record), due.pop_front().as_deref());
            false
        };
        while consumer.drain(&mut check)
            || consumer.held_up().is_some_and(|end| consumer.pass_abandoned(end))
        {}
        assert!(due.is_empty());
    }
    assert!(gaps > 1000);
}
