//! The ranks of this node: how they come to share a segment, wake each other and leave.
//!
//! Members are numbered in the order of their ranks. Member 0 makes the segment and leaves it with
//! the others' sockets. Until it comes, a member works on a placeholder and sends nothing.

use std::hash::BuildHasher;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::{Duration, Instant};

use rankwire_core::{Fault, Sleep};
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use crate::address::Address;
use crate::descriptors::{DescriptorSocket, Label};
use crate::doorbell::Doorbell;
use crate::header::{Calm, MemberHeader, NodeHeader};
use crate::layout::Layout;
use crate::os_fault;
use crate::region::{self, Region, View};
use crate::watch::Watch;

/// How long a member that leaves at once waits for the segment to go round.
const PARTING_WAIT: Duration = Duration::from_secs(2);

/// How many of the members after it each one watches from the start. Whoever sees a member die
/// tells the whole node, so that a large node needs no descriptor for every pair.
const WATCHED_NEIGHBOURS: usize = 16;

pub struct Member {
    pub rank: usize,
    pub address: Address,
    pub header: View<MemberHeader>,
    bell: SocketAddrUnix,
    is_watched: bool,
}

pub struct Node {
    pub me: usize,
    pub members: Vec<Member>,
    pub layout: Layout,
    pub segment: Arc<Region>,
    pub is_joined: bool,
    /// The first failure, which the next poll reports.
    pub fault: Option<Fault>,
    /// The members that have died, in the order in which this one learnt of it.
    pub lost: Vec<usize>,
    losses_seen: u32,
    header: View<NodeHeader>,
    doorbell: Doorbell,
    descriptor_socket: DescriptorSocket,
    watch: Watch,
    /// How many of the ended processes have been looked into.
    ends_judged: usize,
    digest: u64,
    /// The segment's file, while some members have not been sent it.
    undelivered: Option<(OwnedFd, Vec<usize>)>,
    passed: FxHashMap<(usize, Label), OwnedFd>,
}

impl Node {
    pub fn new(
        me: usize,
        ranks: &[(usize, Address)],
        doorbell: Doorbell,
        descriptor_socket: DescriptorSocket,
    ) -> Result<Self, Fault> {
        let layout = Layout::new(ranks.len());
        let segment = Region::placeholder(layout.len())
            .map_err(|error| os_fault(&format!("map {} bytes", layout.len()), error))?;
        let segment = Arc::new(segment);
        let watch =
            Watch::new(doorbell.as_fd(), descriptor_socket.as_fd()).map_err(cannot_watch)?;
        let members = ranks.iter().enumerate().map(|(member, &(rank, address))| Member {
            rank,
            address,
            header: segment.view(layout.part(member).start),
            bell: Doorbell::name(&address),
            is_watched: address.pid == ranks[me].1.pid,
        });
        let mut node = Self {
            me,
            members: members.collect(),
            layout,
            header: segment.view(0),
            segment,
            is_joined: false,
            fault: None,
            lost: Vec::new(),
            losses_seen: 0,
            doorbell,
            descriptor_socket,
            watch,
            ends_judged: 0,
            digest: FxBuildHasher.hash_one(ranks),
            undelivered: None,
            passed: FxHashMap::default(),
        };
        let next =
            (me + 1..ranks.len()).chain(0..me).filter(|&it| ranks[it].1.pid != ranks[me].1.pid);
        // The founder's end must be seen before there is a segment to tell it in.
        next.take(WATCHED_NEIGHBOURS).chain([0]).for_each(|member| node.watch(member));
        if me == 0 {
            node.found()?;
        }
        node.look();
        // A lost peer is for `poll` to report, after the packets that it sent.
        match node.fault {
            Some(fault @ Fault::Transport(_)) => Err(fault),
            _ => Ok(node),
        }
    }

    fn found(&mut self) -> Result<(), Fault> {
        let len = self.layout.len();
        let making = |error| os_fault(&format!("make a segment of {len} bytes"), error);
        let file = region::memory_file("rankwire").map_err(making)?;
        region::resize(file.as_fd(), len).map_err(making)?;
        region::reserve(file.as_fd(), 0, self.layout.node_header().end).map_err(making)?;
        self.undelivered =
            Some((file.try_clone().map_err(|_| making(Errno::MFILE))?, self.others()));
        self.deliver_segment();
        self.join(file.as_fd())
    }

    fn others(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|&member| member != self.me).collect()
    }

    fn deliver_segment(&mut self) {
        let Some((file, mut waiting)) = self.undelivered.take() else { return };
        waiting.retain(|&member| {
            match self.send(member, Label::Segment(self.digest), file.as_fd()) {
                Ok(()) => return false,
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => return true,
                Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => self.lose(member),
                Err(error) => self.fail(os_fault("pass the segment to a rank", error)),
            }
            false
        });
        self.undelivered = (!waiting.is_empty()).then_some((file, waiting));
    }

    /// Each member backs its own part, which so lies on its own NUMA node.
    fn join(&mut self, file: BorrowedFd) -> Result<(), Fault> {
        let part = self.layout.part(self.me);
        let reserving = |error| os_fault(&format!("reserve {} bytes", part.len()), error);
        region::reserve(file, part.start, part.len()).map_err(reserving)?;
        self.segment.replace(file, self.layout.offers(self.me)).map_err(reserving)?;
        self.segment.prefault(part.start, part.len());
        self.is_joined = true;
        Ok(())
    }

    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// Before the segment has gone round, a death fails the whole transport.
    fn lose(&mut self, member: usize) {
        self.fail(Fault::PeerLost(self.members[member].rank));
    }

    #[inline]
    pub fn calm(&self, member: usize) -> &Calm {
        &self.members[member].header.calm.0
    }

    /// Whether a member is a thread of this process.
    #[inline]
    pub fn shares_process(&self, member: usize) -> bool {
        self.members[member].address.pid == self.members[self.me].address.pid
    }

    /// Sees to it that [`Self::has_ended`] will know of a member's end.
    #[inline]
    pub fn watch(&mut self, member: usize) {
        if !std::mem::replace(&mut self.members[member].is_watched, true)
            && let Err(error) = self.watch.add_process(self.members[member].address.pid)
        {
            self.fail(cannot_watch(error));
        }
    }

    /// Whether a watched member's process is known to have ended.
    pub fn has_ended(&self, member: usize) -> bool {
        self.watch.ended.contains(&self.members[member].address.pid)
    }

    /// Whether a member will never again read its inbox.
    pub fn has_left(&self, member: usize) -> bool {
        self.calm(member).is_closed()
    }

    /// Rings a member's doorbell if it sleeps. The news must have been stored first.
    #[inline]
    pub fn wake(&self, member: usize) {
        self.calm(member).wake(|| self.ring_bell(member));
    }

    #[cold]
    fn ring_bell(&self, member: usize) {
        self.doorbell.ring(&self.members[member].bell);
    }

    /// Leaves a descriptor with a member.
    pub fn send(&self, member: usize, label: Label, descriptor: BorrowedFd) -> Result<(), Errno> {
        DescriptorSocket::send(&self.members[member].address, self.me, label, descriptor)
    }

    /// Says once for the job that a driver has refused to map a peer's GPU memory.
    pub fn tell_of_refused_ipc(&self, why: &str) {
        if self.members[0].rank == 0 && self.header.has_told_of_ipc.swap(1, Release) == 0 {
            eprintln!(
                "rankwire: rank {} cannot map another rank's GPU memory, so messages between GPUs \
                 may pass through the host: {why}; let each rank see all of the node's GPUs, which \
                 under Slurm takes --gpu-bind=none, or set RANKWIRE_IPC=0",
                self.members[self.me].rank
            );
        }
    }

    /// Takes a descriptor that `sender` has left.
    pub fn take_descriptor(&mut self, sender: usize, label: Label) -> Option<OwnedFd> {
        if !self.passed.contains_key(&(sender, label)) {
            self.collect();
        }
        self.passed.remove(&(sender, label))
    }

    /// The file of a member's shared buffers, if it has been sent.
    pub fn arena(&mut self, owner: usize) -> Option<BorrowedFd<'_>> {
        if !self.passed.contains_key(&(owner, Label::Arena)) {
            self.collect();
        }
        self.passed.get(&(owner, Label::Arena)).map(AsFd::as_fd)
    }

    fn collect(&mut self) {
        let members = &self.members;
        let passed =
            match self.descriptor_socket.collect(|member| Some(members.get(member)?.address.pid)) {
                Ok(passed) => passed,
                Err(error) => return self.fail(os_fault("receive a descriptor", error)),
            };
        for arrival in passed {
            match arrival.label {
                Label::Segment(digest) if digest != self.digest || self.is_joined => {
                    self.fail(Fault::Transport(format!(
                        "shared memory: ranks {} and {} disagree on which ranks share their node; \
                         give every rank the same RANKWIRE_TRANSPORT",
                        self.members[arrival.sender].rank, self.members[self.me].rank
                    )));
                }
                Label::Segment(_) => {
                    if let Err(fault) = self.join(arrival.descriptor.as_fd()) {
                        self.fail(fault);
                    }
                }
                label => drop(self.passed.insert((arrival.sender, label), arrival.descriptor)),
            }
        }
    }

    /// Deals with whatever made the descriptor readable. Costs a system call.
    pub fn look(&mut self) {
        let ready = self.watch.look();
        if ready.doorbell {
            self.doorbell.silence();
        }
        // A founder that has ended may have left the segment just before.
        if ready.descriptor_socket || self.descriptor_socket.is_expecting() || !self.is_joined {
            self.collect();
        }
        self.deliver_segment();
        if !self.is_joined {
            if self.has_ended(0) {
                self.lose(0);
            }
            return;
        }
        if self.ends_judged < self.watch.ended.len() {
            self.ends_judged = self.watch.ended.len();
            let has_died = |&member: &usize| !self.has_left(member) && self.has_ended(member);
            (0..self.members.len()).filter(has_died).for_each(|member| self.announce_loss(member));
        }
        let losses = self.header.losses.load(Acquire);
        if std::mem::replace(&mut self.losses_seen, losses) != losses {
            let is_news =
                |&member: &usize| self.calm(member).is_lost() && !self.lost.contains(&member);
            let mut news: Vec<_> = self.others().into_iter().filter(is_news).collect();
            news.sort_by_key(|&member| member as u32 + 1 != self.header.first_lost.load(Acquire));
            self.lost.extend(news);
        }
    }

    /// As `look`, and also finds the ends that no descriptor announces.
    pub fn look_thoroughly(&mut self) {
        self.watch.ask_after_unwatched();
        self.look();
    }

    /// How to wait, once nothing is left to do.
    pub fn sleep(&self) -> Sleep {
        if self.undelivered.is_some() || self.descriptor_socket.is_expecting() {
            Sleep::Timed
        } else {
            Sleep::Descriptor(self.watch.descriptor())
        }
    }

    /// Whether this member has the segment, and has sent it to all that it must.
    pub fn is_drained(&self) -> bool {
        self.is_joined && self.undelivered.is_none()
    }

    /// Tells the others that this member has gone, in order or not.
    pub fn leave(&mut self, in_order: bool) {
        // The farewell is written in the segment, so even a member that never spoke needs it.
        let deadline = Instant::now() + PARTING_WAIT;
        while !self.is_drained() && self.fault.is_none() {
            self.look();
            if Instant::now() > deadline || (!self.is_joined && self.shares_process(0)) {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        if in_order {
            self.calm(self.me).close();
        } else {
            self.announce_loss(self.me);
        }
    }

    /// Wakes the whole node to a loss.
    fn announce_loss(&self, lost: usize) {
        let _ = self.header.first_lost.compare_exchange(0, lost as u32 + 1, Release, Acquire);
        self.calm(lost).mark_lost();
        self.header.losses.fetch_add(1, Release);
        std::sync::atomic::fence(SeqCst);
        self.others().into_iter().for_each(|member| self.wake(member));
    }
}

#[cold]
fn cannot_watch(error: Errno) -> Fault {
    os_fault("watch the node's ranks", error)
}
