//! Asks peers to unmap an allocation that is about to be freed.

use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use rustc_hash::FxHashSet;
use rustix::thread::futex;

use super::exports;
use crate::header::{MemberHeader, Unmapping};
use crate::lock;
use crate::node::Node;
use crate::region::View;

/// A peer's unmapping may wait for its own GPU work, so the wait for it is bounded.
const PATIENCE: Duration = Duration::from_millis(250);
/// The most exports remembered. Mappings of forgotten ones expire when idle.
const REMEMBERED: usize = 1 << 16;

/// Allocations belong to the process and not to a rank, so their owner finds the ranks here.
static LENDERS: Mutex<Vec<Weak<Loans>>> = Mutex::new(Vec::new());

struct Loans {
    me: usize,
    peers: Vec<View<MemberHeader>>,
    exported: Mutex<FxHashSet<u64>>,
}

/// A rank that has exported allocations.
pub struct Lender(Arc<Loans>);

impl Lender {
    pub fn new(node: &Node) -> Self {
        let others = (0..node.members.len()).filter(|&member| !node.shares_process(member));
        let peers = others.map(|member| node.members[member].header.clone()).collect();
        let loans = Arc::new(Loans { me: node.me, peers, exported: Mutex::default() });
        let mut lenders = lock(&LENDERS);
        lenders.retain(|lender| lender.strong_count() > 0);
        lenders.push(Arc::downgrade(&loans));
        Self(loans)
    }

    pub fn note(&self, key: u64) {
        let mut exported = lock(&self.0.exported);
        if exported.len() >= REMEMBERED {
            exported.clear();
        }
        exported.insert(key);
    }
}

/// The word that asks for an allocation of `owner`'s to be unmapped. Never 0.
pub fn request(owner: usize, key: u64) -> u64 {
    key << 16 | (owner as u64 + 1)
}

/// Wakes the thread that unmaps for a member.
pub fn rouse(unmapping: &Unmapping) {
    unmapping.bell.fetch_add(1, SeqCst);
    let _ = futex::wake(&unmapping.bell, futex::Flags::empty(), 1);
}

/// Has the peers of every rank in this process unmap an allocation, so that freeing it frees its
/// memory. Call it after the allocation's last transfer has ended.
///
/// It needs no poll on any rank, and returns at once for memory that was never exported. It waits
/// a quarter of a second at most, and returns whether every peer has let go.
pub fn take_back(memory: &Attributes) -> bool {
    let key = exports::key(memory);
    let lenders: Vec<_> = lock(&LENDERS).iter().filter_map(Weak::upgrade).collect();
    let deadline = Instant::now() + PATIENCE;
    let mut is_back = true;
    for loans in lenders.iter().filter(|loans| lock(&loans.exported).remove(&key)) {
        for peer in &loans.peers {
            is_back &= recall(&peer.unmapping.0, request(loans.me, key), deadline);
        }
    }
    is_back
}

fn recall(peer: &Unmapping, request: u64, deadline: Instant) -> bool {
    let mut is_posted = false;
    while peer.holds_mappings.load(SeqCst) != 0 {
        if is_posted && peer.request.load(Acquire) != request {
            break;
        }
        if !is_posted && peer.request.compare_exchange(0, request, SeqCst, SeqCst).is_ok() {
            is_posted = true;
            rouse(peer);
        }
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    true
}
