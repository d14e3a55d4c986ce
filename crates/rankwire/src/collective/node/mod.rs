//! Collectives among the ranks of one node, straight through shared memory.
//!
//! Every call starts here once its communicator has [slots](slots). A rank whose data is better
//! sent, such as a GPU's, says so in its first post, and those that read it follow.

mod cells;
mod mapped;
mod moving;
mod reducing;
mod shares;
mod slots;

use rankwire_core::collective::{Call, Collective, Reduction, Share};
use rankwire_core::{Attached, Mappable};

use self::mapped::Mapped;
use self::slots::{Form, Post, Room};
pub(super) use self::slots::{MAX_RANKS, SharedSlots};
use super::combine::Operands;
use super::reducer::Combiner;
use super::scratch::Line;
use crate::buffer::Span;
use crate::progress::{Errand, Errands};
use crate::{Error, Result};

/// Longer data would run out of steps.
const MAX_LEN: usize = 4 << 30;

const SHORTEST_FRAGMENT: usize = 4 << 10;
const LONGEST_FRAGMENT: usize = 32 << 10;

/// Other threads get the lock, and messages a poll, after so many steps.
const STEPS_AT_ONCE: u32 = 32;

/// Why a call has stopped before its end.
pub(super) enum Halt {
    /// This rank has yet to post.
    ForPost(usize),
    /// This rank has yet to read what is in the room that the next post needs.
    ForRoom(usize),
    /// A GPU has yet to copy out of the slots, or a user's function to combine what is there.
    ForGpu,
    /// It could go on.
    Paused,
    /// The call goes by messages, on every rank.
    Messages,
    /// This rank's block of a gather goes in a message to the root.
    MessageToRoot(usize),
    /// The root of a broadcast has posted data, for which the output is not ready.
    ForOutput,
    /// This rank takes the call for another.
    Dissent(usize),
    /// A rank has posted `came` bytes where `due` were.
    Length {
        rank: usize,
        came: usize,
        due: usize,
    },
    Failed(Error),
}

type Flow<T = ()> = std::result::Result<T, Halt>;

/// What a call does outside the slots.
pub(super) trait Outside {
    /// Starts a copy that has a GPU end.
    fn copy(&mut self, to: Span, from: Span);
    /// Whether all such copies have ended.
    fn have_copies_ended(&mut self) -> Result<bool>;
    fn receive(&mut self, from: usize, to: Span) -> Result<()>;
    /// Takes work that should not run under the lock, if any other thread may want that.
    fn errands(&mut self) -> Option<&mut Errands>;

    /// Answers the senders of those receives.
    fn start_messages(&mut self);
    /// Describes a buffer that all other ranks can map. `is_exposed` remembers that they may.
    fn expose(&mut self, buffer: &Span, is_exposed: &mut bool) -> Option<Mappable>;
    fn attach(&mut self, rank: usize, memory: &Mappable) -> Option<Attached>;
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Post,
    Agree,
    Read,
    /// The second step of a split reduction.
    PostResult,
    ReadResults,
    Pass,
    /// Other ranks may still be reading this one's buffers.
    Release,
}

/// How far a call has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    pub step: u32,
    /// The steps that the call is so far known to have.
    steps: u32,
    /// The next rank to read from.
    next: u32,
    stage: Stage,
    is_copying_on_gpu: bool,
    /// This rank has posted where a buffer lies, in its first post or in any.
    is_input_mapped: bool,
    is_read_in_place: bool,
    /// Every rank's first post has done that.
    are_all_mapped: bool,
    has_attached: bool,
    /// How the cells lay when the ranks agreed to use them.
    were_cells_swapped: bool,
}

/// A communicator's slots, and the lists that its calls reuse.
pub(super) struct Node {
    pub slots: SharedSlots,
    /// By rank: the length of the block that it is streaming.
    totals: Vec<usize>,
    operands: Operands,
    /// What a user's function makes of them, outside the lock.
    combined: Option<Errand<Result<Vec<Line>>>>,
    mapped: Vec<Mapped>,
    is_exposed: bool,
}

impl Node {
    /// Ends a call's turn.
    #[inline(always)]
    pub fn end(&mut self, has_given_up: bool) {
        if has_given_up {
            self.combined = None;
        }
        self.slots.end(has_given_up);
    }

    pub fn new(slots: SharedSlots, size: usize) -> Box<Self> {
        let (totals, mapped) = (vec![0; size], (0..size).map(|_| Mapped::default()).collect());
        Box::new(Self {
            slots,
            totals,
            operands: Operands::new(size),
            combined: None,
            mapped,
            is_exposed: false,
        })
    }
}

/// One rank's part in one call.
pub(super) struct Part<'a> {
    pub node: &'a mut Node,
    pub cursor: &'a mut Cursor,
    pub outside: &'a mut dyn Outside,
    pub rank: usize,
    pub size: usize,
    pub call: &'a Call,
    pub signature: u32,
    pub combiner: Option<&'a Combiner>,
    pub in_place: bool,
    pub input: &'a Span,
    pub output: &'a Span,
    /// GPU work still uses the buffers. Only an allreduce and a broadcast start like that.
    pub is_gated: bool,
    /// How often to look again for a post before halting, which takes longer than a post to come.
    pub spins: u32,
    /// About how long the other ranks' posts are. It is only a hint for the cache.
    pub likely_len: usize,
}

impl Part<'_> {
    /// Goes as far as it can.
    #[inline(always)]
    pub fn advance(&mut self) -> Flow {
        if self.cursor.stage != Stage::Release {
            self.exchange()?;
        }
        if self.cursor.is_read_in_place | self.cursor.has_attached {
            self.release_buffers()
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn exchange(&mut self) -> Flow {
        let others = self.size - 1;
        match &self.call.collective {
            Collective::Barrier => self.barrier(),
            Collective::Broadcast { root, len } => self.expecting(*len).broadcast(*root),
            Collective::Gather { root, own, blocks } => {
                self.expecting(*own).gather(*root, *own, blocks)
            }
            Collective::Scatter { root, own, blocks } => {
                self.expecting(own.saturating_mul(others)).scatter(*root, *own, blocks)
            }
            Collective::Allgather { own, blocks } => self.expecting(*own).allgather(*own, blocks),
            Collective::Alltoall { sent, received } => {
                let len = received.of(self.rank).len().saturating_mul(others);
                self.expecting(len).alltoall(sent, received)
            }
            Collective::Reduce(reduction) => self.expecting(reduction.len).reduce(reduction),
        }
    }

    #[inline(always)]
    fn expecting(&mut self, len: usize) -> &mut Self {
        self.likely_len = len;
        self
    }

    #[inline(always)]
    fn barrier(&mut self) -> Flow {
        if self.cursor.stage == Stage::Post {
            self.post_nothing(Form::Data, 0)?;
            self.enter(Stage::Agree);
        }
        self.agree()
    }

    /// The length of the fragments in which `total` bytes are streamed: short enough for the readers
    /// to start early, and long enough for the flags not to count.
    #[inline(always)]
    fn fragment_len(&self, total: usize) -> usize {
        let shortest = match &self.call.collective {
            // Ranks that both write and read overlap nothing, and wait for each other at each flag.
            Collective::Allgather { .. }
            | Collective::Reduce(Reduction { share: Share::All, .. }) => LONGEST_FRAGMENT,
            Collective::Broadcast { .. } if self.size > 2 => SHORTEST_FRAGMENT,
            _ => LONGEST_FRAGMENT / 2,
        };
        (total / 8).next_power_of_two().clamp(shortest, LONGEST_FRAGMENT)
    }

    /// Whether the CPU can use both buffers now.
    #[inline(always)]
    fn is_on_host(&self) -> bool {
        !(self.is_gated | self.input.is_device() | self.output.is_device())
    }

    #[inline(always)]
    fn enter(&mut self, stage: Stage) {
        (self.cursor.stage, self.cursor.next) = (stage, 0);
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Flow<Room> {
        self.reserve_for(self.cursor.step, len)
    }

    #[inline(always)]
    fn reserve_for(&mut self, step: u32, len: usize) -> Flow<Room> {
        // A user's function is promised aligned operands.
        let is_aligned = matches!(self.combiner, Some(Combiner::Function { .. }));
        self.node.slots.reserve(step, len, is_aligned).map_err(Halt::ForRoom)
    }

    /// Posts a fragment of `total` bytes.
    #[inline(always)]
    fn post(&mut self, fragment: Span, total: usize) -> Flow {
        let room = self.reserve(fragment.len())?;
        self.node.slots.fill(room.bytes(), fragment);
        self.node.slots.publish(room, Form::Data, total);
        Ok(())
    }

    #[inline(always)]
    fn post_nothing(&mut self, form: Form, total: usize) -> Flow {
        let room = self.reserve(0)?;
        self.node.slots.publish(room, form, total);
        Ok(())
    }

    /// Tells the readers that this rank's data goes in messages.
    #[cold]
    fn turn_to(&mut self, messages: Halt) -> Flow {
        self.post_nothing(Form::Messages, 0).and(Err(messages))
    }

    /// A rank's post in this step.
    #[inline(always)]
    fn read(&self, rank: usize) -> Flow<Post> {
        let mut spins = self.spins;
        loop {
            self.node.slots.fetch_bytes(rank, self.cursor.step, self.likely_len);
            match self.node.slots.read(rank, self.cursor.step) {
                None => spins = spins.checked_sub(1).ok_or(Halt::ForPost(rank))?,
                Some(post) if post.signature != self.signature => return Err(Halt::Dissent(rank)),
                Some(post) => return Ok(post),
            }
            std::hint::spin_loop();
        }
    }

    /// As [`Self::read`], where the whole call follows a writer that turns to messages.
    #[inline(always)]
    fn follow(&self, rank: usize) -> Flow<Post> {
        self.read(rank)
            .and_then(|it| if it.form == Form::Messages { Err(Halt::Messages) } else { Ok(it) })
    }

    /// Visits the other ranks among the first `count`, from where the last halt left off. Each rank
    /// starts after itself, since a cache that all read at once serves them one after the other.
    #[inline(always)]
    fn with_others(
        &mut self,
        count: usize,
        mut visit: impl FnMut(&mut Self, usize) -> Flow,
    ) -> Flow {
        if self.cursor.next == 0 && count > 2 {
            self.node.slots.fetch(0..count, self.cursor.step);
        }
        let first = if self.rank < count { self.rank } else { 0 };
        while let visited = self.cursor.next as usize
            && visited < count
        {
            let rank =
                if first + visited < count { first + visited } else { first + visited - count };
            if rank != self.rank {
                visit(self, rank)?;
            }
            self.cursor.next += 1;
        }
        Ok(())
    }

    /// Waits for every rank's first post. No buffer is written before, so all can turn to messages.
    #[inline(always)]
    fn agree(&mut self) -> Flow {
        self.with_others(self.size, |this, rank| this.follow(rank).map(drop))?;
        self.node.slots.note_all_here();
        self.enter(Stage::Read);
        Ok(())
    }

    /// Ends a step, and says whether another follows.
    #[inline(always)]
    fn pass(&mut self) -> Flow<bool> {
        self.enter(Stage::Pass);
        if self.cursor.is_copying_on_gpu
            && !self.outside.have_copies_ended().map_err(Halt::Failed)?
        {
            return Err(Halt::ForGpu);
        }
        self.cursor.step += 1;
        if self.cursor.step >= self.cursor.steps {
            return Ok(false);
        }
        self.node.slots.pass(self.cursor.step);
        self.enter(Stage::Post);
        if self.cursor.step.is_multiple_of(STEPS_AT_ONCE) { Err(Halt::Paused) } else { Ok(true) }
    }

    /// Copies into the start of a user's buffer, of any kind.
    #[inline(always)]
    fn deliver(&mut self, to: Span, from: Span) {
        if !(to.is_device() | from.is_device()) {
            to.copy_from(from);
        } else if !from.is_empty() && to.address() != from.address() {
            self.outside.copy(to.part(0, from.len()), from);
            self.cursor.is_copying_on_gpu = true;
        }
    }
}

/// The part of `whole` that starts at `offset` and has at most `most` bytes. It may be empty.
#[inline(always)]
fn clipped(whole: &Span, offset: usize, most: usize) -> Span {
    let offset = offset.min(whole.len());
    whole.part(offset, most.min(whole.len() - offset))
}

/// Asks for the first lines of what one of many ranks has posted, so that the cache misses overlap.
#[inline(always)]
fn fetch_start(bytes: Span) {
    netmod_shm::prefetch_lines(std::ptr::without_provenance(bytes.address()), bytes.len().min(512));
}
