//! A member that sleeps is woken by a record, by room, and by the leaving of a full inbox's owner.

use loom::thread;

use crate::check;
use crate::mail::{self, Mail};
use crate::node::Node;
use crate::streaming::{Buffer, read};

/// Two such records do not fit a ring.
const LONG: usize = 128;

struct Rank {
    node: Node,
    mail: Mail,
}

impl Rank {
    fn new(node: Node) -> Self {
        Self { mail: Mail::new(&node), node }
    }

    fn rest(&mut self) {
        if self.mail.may_sleep(&mut self.node) {
            self.node.sleep();
        } else {
            thread::yield_now();
        }
        self.node.calm(self.node.me).get_up();
    }

    fn send(&mut self, byte: u8, len: usize) {
        while !self.mail.send(&self.node, 0, |ring| ring.push_cell(&[], &Buffer(byte), 0, len)) {
            self.rest();
        }
    }

    fn receive(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < count {
            if !self.mail.receive(&self.node, |_, _, record| {
                bytes.push(read(record).0);
                false
            }) {
                self.rest();
            }
        }
        bytes
    }
}

/// Member 1 sends member 0 the bytes from 1 to `count`, each as a record of `len`.
fn pass(has_common_ring: bool, count: u8, len: usize) {
    let [mut receiver, mut sender] = Node::all(1, has_common_ring).map(Rank::new);
    let sending = thread::spawn(move || (1..=count).for_each(|byte| sender.send(byte, len)));
    assert_eq!(receiver.receive(count.into()), Vec::from_iter(1..=count));
    sending.join().unwrap();
}

#[test]
fn records_wake_their_receiver() {
    check(3, || pass(false, 2, 8));
}

#[test]
fn tiny_packets_wake_their_receiver() {
    check(3, || {
        let [mut receiver, mut sender] = Node::all(1, false).map(Rank::new);
        sender.send(1, 8);
        let sending = thread::spawn(move || sender.mail.send_tiny(&sender.node, 0, &[2], &[]));
        assert_eq!(receiver.receive(2), [1, 2]);
        assert!(sending.join().unwrap());
    });
}

#[test]
fn room_wakes_a_sender() {
    check(3, || pass(false, 2, LONG));
}

#[test]
fn a_sender_that_moves_to_a_lane_overtakes_nothing() {
    check(3, || pass(true, 3, 8));
}

#[test]
fn two_senders_wake_one_receiver() {
    check(2, || {
        let [mut receiver, first, second] = Node::all(2, false).map(Rank::new);
        let senders = [(first, 1), (second, 2)]
            .map(|(mut sender, byte)| thread::spawn(move || sender.send(byte, 8)));
        assert!(matches!(receiver.receive(2)[..], [1, 2] | [2, 1]));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}

#[test]
fn a_member_that_leaves_wakes_those_who_wait_for_its_room() {
    check(4, || {
        let [leaver, mut sender] = Node::all(1, false).map(Rank::new);
        let sending = thread::spawn(move || (1..=2).for_each(|byte| sender.send(byte, LONG)));
        leaver.node.calm(0).close();
        mail::announce_room(&leaver.node);
        sending.join().unwrap();
    });
}
