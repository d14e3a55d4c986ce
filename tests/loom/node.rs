//! A node whose doorbells are loom's, and whose sleep has no time-out: a lost wake-up is a deadlock.

use std::sync::Arc;

use loom::sync::{Condvar, Mutex};

use crate::header::{Calm, MemberHeader};
use crate::layout::{CAPACITY, Layout};
use crate::region::{Region, View};

#[derive(Clone)]
pub struct Member {
    pub header: View<MemberHeader>,
    /// The rings that are unread.
    bell: Arc<(Mutex<usize>, Condvar)>,
}

#[derive(Clone)]
pub struct Node {
    pub me: usize,
    pub members: Vec<Member>,
    pub layout: Layout,
    pub segment: Arc<Region>,
    pub is_joined: bool,
}

impl Node {
    pub fn all<const MEMBERS: usize>(lanes: usize, has_common_ring: bool) -> [Self; MEMBERS] {
        let layout = Layout { lanes, has_common_ring, capacity: CAPACITY };
        let segment = Arc::new(Region::placeholder(layout.part(MEMBERS)).unwrap());
        let member = |it| Member { header: segment.view(layout.part(it)), bell: Arc::default() };
        let members = (0..MEMBERS).map(member).collect();
        let node = Self { me: 0, members, layout, segment, is_joined: true };
        std::array::from_fn(|me| Self { me, ..node.clone() })
    }

    pub fn calm(&self, member: usize) -> &Calm {
        &self.members[member].header.calm.0
    }

    pub fn has_left(&self, member: usize) -> bool {
        self.calm(member).is_closed()
    }

    pub fn wake(&self, member: usize) {
        self.calm(member).wake(|| {
            let (rings, readable) = &*self.members[member].bell;
            *rings.lock().unwrap() += 1;
            readable.notify_one();
        });
    }

    /// Takes one ring.
    pub fn look(&mut self) {
        let mut rings = self.members[self.me].bell.0.lock().unwrap();
        *rings = rings.saturating_sub(1);
    }

    pub fn sleep(&self) {
        let (rings, readable) = &*self.members[self.me].bell;
        let mut rings = rings.lock().unwrap();
        while *rings == 0 {
            rings = readable.wait(rings).unwrap();
        }
    }
}
