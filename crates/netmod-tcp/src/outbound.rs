//! The connection on which a rank writes to one peer.
//!
//! Each direction has a connection of its own. Closing a socket that has unread bytes throws away
//! what it has yet to send, so a rank that ends would otherwise lose its last messages.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;

use rankwire_core::{Fragment, Span, Token};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::address::{Address, Name};
use crate::{PACKET, RECORD_HEAD};

/// No packet is taken while so many bytes of them wait for the kernel.
const MOST_HELD: usize = 256 << 10;

enum Item<A> {
    Copied(Vec<u8>),
    Lent(Span<A>, Token),
}

pub(crate) struct Outbound<A> {
    pub stream: TcpStream,
    /// Whether the socket is being watched for room.
    pub awaits_room: bool,
    queue: VecDeque<Item<A>>,
    /// The bytes of the first item that the kernel has.
    written: usize,
    held: usize,
}

impl<A: Copy> Outbound<A> {
    pub fn open(to: &Address, own: Name) -> io::Result<Self> {
        let (stream, queue) = (to.dial()?, VecDeque::new());
        let mut opened = Self { stream, awaits_room: false, queue, written: 0, held: 0 };
        opened.copy(to.hello(own).as_flattened());
        Ok(opened)
    }

    pub fn is_full(&self) -> bool {
        self.held >= MOST_HELD
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push_packet(&mut self, head: &[u8], payload: &[u8]) {
        self.begin_record(PACKET, head.len() + payload.len());
        self.copy(head);
        self.copy(payload);
    }

    pub fn push_fragment(&mut self, Fragment { lane, span, token, .. }: Fragment<A>) {
        self.begin_record(lane, span.len());
        self.queue.push_back(Item::Lent(span, token));
    }

    fn begin_record(&mut self, lane: u64, len: usize) {
        let head: [u8; RECORD_HEAD] = bytemuck::cast([lane, len as u64].map(u64::to_le));
        self.copy(&head);
    }

    fn copy(&mut self, bytes: &[u8]) {
        self.held += bytes.len();
        match self.queue.back_mut() {
            Some(Item::Copied(last)) => last.extend_from_slice(bytes),
            _ => self.queue.push_back(Item::Copied(bytes.to_vec())),
        }
    }

    /// Writes what the kernel takes, and says whether it took any. Fragments that have left are
    /// added to `ended`.
    pub fn flush(&mut self, ended: &mut Vec<Token>) -> io::Result<bool> {
        let mut moved = false;
        while let Some(item) = self.queue.front() {
            let bytes = match item {
                Item::Copied(bytes) => bytes,
                Item::Lent(span, _) => span.bytes(),
            };
            match send(&self.stream, &bytes[self.written..], SendFlags::NOSIGNAL) {
                Ok(len) => (self.written, moved) = (self.written + len, true),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => return Err(error.into()),
            }
            if self.written < bytes.len() {
                break;
            }
            match item {
                Item::Copied(bytes) => self.held -= bytes.len(),
                Item::Lent(_, token) => ended.push(*token),
            }
            self.written = 0;
            self.queue.pop_front();
        }
        Ok(moved)
    }

    /// The fragments that have not left.
    pub fn unsent(&self) -> impl Iterator<Item = Token> {
        self.queue.iter().filter_map(|item| match item {
            Item::Lent(_, token) => Some(*token),
            Item::Copied(_) => None,
        })
    }
}
