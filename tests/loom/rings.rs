//! Records arrive whole, once and in order, and no byte is written while it is read.

use std::sync::Arc;

use loom::thread::{self, JoinHandle};

use crate::check;
use crate::layout::CAPACITY;
use crate::region::Region;
use crate::ring::{Consumer, FRONT, Producer};
use crate::streaming::{Buffer, read};

/// Each record is its byte and its length.
type Records = &'static [(u8, usize)];

fn region() -> Arc<Region> {
    Arc::new(Region::placeholder(FRONT + CAPACITY).unwrap())
}

fn produce(mut ring: Producer, records: Records) -> JoinHandle<()> {
    thread::spawn(move || {
        for &(byte, len) in records {
            while !ring.push_cell(&[], &Buffer(byte), 0, len) {
                thread::yield_now();
            }
        }
    })
}

fn consume(region: &Arc<Region>, count: usize) -> [Vec<(u8, usize)>; 2] {
    let mut ring = Consumer::new(region, 0, CAPACITY);
    let mut by_source = [Vec::new(), Vec::new()];
    while by_source[0].len() + by_source[1].len() < count {
        if !ring.drain(|_, source, record| {
            by_source[source].push(read(record));
            false
        }) {
            thread::yield_now();
        }
    }
    assert!(ring.is_empty());
    by_source
}

fn pass_through_a_lane(records: Records) {
    let region = region();
    let producer = produce(Producer::new(&region, 0, CAPACITY, 1, true), records);
    assert_eq!(consume(&region, records.len()), [&[], records]);
    producer.join().unwrap();
}

#[test]
fn a_lane_reuses_its_slots() {
    check(2, || pass_through_a_lane(&[(1, 8), (2, 56), (3, 1), (4, 8), (5, 8), (6, 8)]));
}

#[test]
fn a_lane_reuses_its_bytes_and_skips_their_end() {
    check(3, || pass_through_a_lane(&[(1, 57), (2, 128), (3, 100), (4, 64)]));
}

#[test]
fn tiny_packets_never_overrun_a_lane() {
    check(2, || {
        let region = region();
        let mut ring = Producer::new(&region, 0, CAPACITY, 0, true);
        let producer = thread::spawn(move || {
            for byte in 1..=6 {
                while !ring.push_tiny(&[byte], &[byte]) && !ring.push_packet(&[byte], &[byte]) {
                    thread::yield_now();
                }
            }
        });
        assert_eq!(consume(&region, 6)[0], [1, 2, 3, 4, 5, 6].map(|byte| (byte, 2)));
        producer.join().unwrap();
    });
}

#[test]
fn two_producers_share_the_common_ring() {
    check(2, || {
        const RECORDS: [Records; 2] = [&[(1, 128), (2, 128)], &[(3, 64)]];
        let region = region();
        let open = |source| Producer::new(&region, 0, CAPACITY, source as u16, false);
        let producers = [0, 1].map(|source| produce(open(source), RECORDS[source]));
        assert_eq!(consume(&region, 3), RECORDS);
        producers.into_iter().for_each(|producer| producer.join().unwrap());
    });
}
