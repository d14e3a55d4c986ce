//! A set of ranks with a message space of its own.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use qcell::QCell;
use rankwire_core::collective::Topology;
use rustc_hash::FxHashMap;

use crate::collective::{Channel, MessageSpace};
use crate::job::Membership;
use crate::p2p::Interrupted;
use crate::progress::Progress;
use crate::{Error, ErrorKind, Result};

/// A set of ranks that send each other messages. Clones are the same communicator.
///
/// Any thread may call. Messages from one rank to another that match the same receive arrive in
/// the order in which they were posted. Dropping a rank's last communicator
/// [finalizes](Self::finalize) it, unless the thread is panicking.
#[derive(Clone)]
pub struct Communicator {
    pub(crate) context: Arc<Context>,
    pub(crate) membership: Arc<Membership>,
}

/// What requests keep of a communicator. It does not hold the rank in the job.
pub(crate) struct Context {
    pub progress: Arc<Progress>,
    /// Even. Users' messages carry it, and those of collectives the next number.
    pub id: u32,
    pub rank: usize,
    /// The ranks that its messages name, which in an inter-communicator are the remote group.
    pub members: Members,
    pub groups: Groups,
    /// All its ranks. The engine knows the communicator while this is kept.
    pub roster: Option<Arc<Members>>,
    /// Made for the first collective, and shared with duplicates.
    pub topology: Arc<OnceLock<Topology>>,
    /// That of a persistent collective, whose messages stay apart from the communicator's.
    pub own_space: Option<Box<MessageSpace>>,
    /// See [`binding::allow_spare_room`](crate::binding::allow_spare_room).
    pub allows_spare_room: AtomicBool,
    pub channel: OnceLock<Box<QCell<Channel>>>,
    pub interrupted: Interrupted,
}

/// How a communicator's ranks are divided.
#[derive(Clone)]
pub(crate) enum Groups {
    One,
    /// It is an inter-communicator.
    Two(Box<Inter>),
    /// It carries an inter-communicator's collectives, and this many ranks are of the first group.
    Joined(usize),
}

#[derive(Clone)]
pub(crate) struct Inter {
    pub local: Members,
    /// Whether the local group comes first in `both`.
    pub is_first: bool,
    /// Both groups as one, under the same id.
    pub both: Arc<Context>,
}

impl Context {
    pub fn new(progress: Arc<Progress>, id: u32, rank: usize, members: Members) -> Self {
        let (topology, own_space, allows_spare_room, channel) = Default::default();
        let groups = Groups::One;
        Self {
            progress,
            id,
            rank,
            members,
            groups,
            roster: None,
            topology,
            own_space,
            allows_spare_room,
            channel,
            interrupted: Interrupted::default(),
        }
    }

    /// The same ranks under an id. That of a persistent collective gets a space of its own.
    pub fn twin(&self, progress: &Arc<Progress>, id: u32, is_persistent: bool) -> Self {
        let mut groups = self.groups.clone();
        if let Groups::Two(inter) = &mut groups {
            inter.both = Arc::new(inter.both.twin(progress, id, is_persistent));
        }
        Self {
            groups,
            topology: Arc::clone(&self.topology),
            roster: self.roster.clone().filter(|_| is_persistent),
            own_space: is_persistent.then(Box::default),
            allows_spare_room: self.allows_spare_room().into(),
            ..Self::new(Arc::clone(progress), id, self.rank, self.members.clone())
        }
    }

    #[inline(always)]
    pub fn inter(&self) -> Option<&Inter> {
        match &self.groups {
            Groups::Two(inter) => Some(inter),
            _ => None,
        }
    }

    /// The group of which this rank is a member.
    #[inline(always)]
    pub fn local(&self) -> &Members {
        self.inter().map_or(&self.members, |inter| &inter.local)
    }

    /// The context that has all the ranks, and carries the collectives.
    #[inline(always)]
    pub fn whole(self: &Arc<Self>) -> &Arc<Self> {
        self.inter().map_or(self, |inter| &inter.both)
    }

    #[inline]
    pub fn allows_spare_room(&self) -> bool {
        self.allows_spare_room.load(Relaxed)
    }

    /// What the messages of its collectives carry.
    #[inline(always)]
    pub fn collective_id(&self) -> u32 {
        self.own_space.as_ref().map_or(self.id, |space| space.id()) + 1
    }

    /// The state of its collectives, once [`Communicator::make_channel`] has been called.
    #[inline(always)]
    pub fn channel(&self) -> &QCell<Channel> {
        self.channel.get().expect("the channel has been made")
    }
}

/// The job's ranks that are in a communicator, in its order. Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) enum Members {
    /// The job's first so many ranks, in its order.
    First(usize),
    Listed {
        in_job: Arc<[u32]>,
        position: Arc<FxHashMap<u32, u32>>,
    },
}

impl Members {
    pub fn listed(in_job: Vec<u32>) -> Self {
        if in_job.iter().copied().eq(0..in_job.len() as u32) {
            return Self::First(in_job.len());
        }
        let position = Arc::new(in_job.iter().copied().zip(0..).collect());
        Self::Listed { position, in_job: in_job.into() }
    }

    /// The job's rank of each member.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        (0..self.len()).filter_map(|rank| self.find(rank))
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::First(size) => *size,
            Self::Listed { in_job, .. } => in_job.len(),
        }
    }

    /// A member's rank in the job.
    #[inline]
    pub fn in_job(&self, rank: usize) -> Result<u32> {
        self.find(rank).ok_or_else(|| self.no_such_rank(rank))
    }

    /// As [`Self::in_job`], with no words for a rank that is no member.
    #[inline(always)]
    pub fn find(&self, rank: usize) -> Option<u32> {
        match self {
            Self::First(size) => (rank < *size).then_some(rank as u32),
            Self::Listed { in_job, .. } => in_job.get(rank).copied(),
        }
    }

    /// The position of one of the job's ranks, if it is a member.
    #[inline(always)]
    pub fn position(&self, in_job: u32) -> Option<u32> {
        #[inline(never)]
        fn look_up(position: &FxHashMap<u32, u32>, in_job: u32) -> Option<u32> {
            position.get(&in_job).copied()
        }
        match self {
            &Self::First(size) => ((in_job as usize) < size).then_some(in_job),
            Self::Listed { position, .. } => look_up(position, in_job),
        }
    }

    #[cold]
    fn no_such_rank(&self, rank: usize) -> Error {
        let cure = match self.len() {
            1 => "only rank 0; start more with `rankwire run -n N`".to_owned(),
            size => format!("ranks 0 to {}", size - 1),
        };
        let text = format!("there is no rank {rank}: the communicator has {cure}");
        Error::new(ErrorKind::InvalidRank, text)
    }
}

impl rankwire_core::Roster for Members {
    fn size(&self) -> u32 {
        self.len() as u32
    }

    fn peer(&self, position: u32) -> u32 {
        self.find(position as usize).expect("the engine names a member")
    }

    fn position(&self, peer: u32) -> Option<u32> {
        Members::position(self, peer)
    }
}

impl Communicator {
    /// Its members have agreed on the context's id.
    pub(crate) fn new(membership: Arc<Membership>, mut context: Context) -> Self {
        if context.id != crate::topology::FOUNDERS_ID {
            let whole = context.inter().map_or(&context, |inter| &inter.both);
            let (roster, own) = (Arc::new(whole.members.clone()), whole.rank as u32);
            let known = Arc::downgrade(&roster);
            context.progress.enter().worker.engine.enrol(context.id, known, own);
            context.roster = Some(roster);
        }
        Self { context: Arc::new(context), membership }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.context.rank
    }

    /// The number of ranks. An inter-communicator counts those of this rank's group.
    #[inline]
    pub fn size(&self) -> usize {
        self.context.local().len()
    }

    /// This rank's number among the job's ranks on its node, by which to pick a GPU.
    pub fn local_rank(&self) -> usize {
        let Membership { nodes, rank, .. } = &*self.membership;
        nodes.neighbours(*rank).take_while(|other| other < rank).count()
    }

    /// A number for this rank's node, which the job's other nodes do not have.
    #[doc(hidden)]
    pub fn node(&self) -> usize {
        self.membership.nodes.node_of(self.membership.rank)
    }

    /// Which of the programs on the launcher's command line this rank runs: MPI's `MPI_APPNUM`.
    #[doc(hidden)]
    pub fn program_index(&self) -> Option<usize> {
        self.membership.program_index()
    }

    /// Leaves the job, for all of this rank's communicators.
    ///
    /// Every send is delivered first, dropped ones too. Receives that have not matched fail, as do
    /// later calls. It returns once every rank has finalized, or has died in a job that outlives it.
    pub fn finalize(self) -> Result<()> {
        self.membership.finalize()
    }

    /// Ends the whole job at once, with this exit code.
    pub fn abort(&self, code: i32) -> ! {
        self.membership.abort(code)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
