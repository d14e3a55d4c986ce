//! The phases of a run that works in its node's shared memory, or sets that up.

use rankwire_core::collective::{Collective, SMALL_REDUCTION, Sequence, Share, Tag};
use rankwire_core::{Attached, Failure, Mappable};

use super::{Next, Phase, Run, Site};
use crate::buffer::Span;
use crate::collective::census::Census;
use crate::collective::channel::{SET_UP, Sharing, in_job};
use crate::collective::dissent::{Dissent, Sign, wrong_length};
use crate::collective::interpreter::Interpreter;
use crate::collective::messages::failed_with;
use crate::collective::node::{Halt, Node, Outside, Part, SharedSlots};
use crate::collective::task::Task;
use crate::communicator::Context;
use crate::p2p::error_of;
use crate::progress::{Engine, Errands, Step};
use crate::{Error, Result};

/// About a microsecond.
const SPINS: u32 = 24;

#[inline(always)]
pub(super) fn wake_sleepers(node: &Node, context: &Context, engine: &mut Engine) {
    node.slots.take_sleepers(|rank| {
        context.members.find(rank).into_iter().for_each(|it| engine.wake(it))
    });
}

/// Lends a call in shared memory the run's interpreter, which is taken on first need.
struct Helper<'a, 'b> {
    interpreter: &'a mut Option<Box<Interpreter>>,
    site: &'a mut Site<'b>,
    task: &'a Task,
    sequence: Sequence,
}

impl<'b> Helper<'_, 'b> {
    fn parts(&mut self) -> (&mut Interpreter, &mut Site<'b>) {
        let take = || self.site.channel.take_interpreter(&self.task.call);
        (self.interpreter.get_or_insert_with(take), self.site)
    }
}

impl Outside for Helper<'_, '_> {
    fn copy(&mut self, to: Span, from: Span) {
        let (interpreter, site) = self.parts();
        interpreter.copy(site, to, from);
    }

    fn have_copies_ended(&mut self) -> Result<bool> {
        let (interpreter, site) = self.parts();
        interpreter.has_gpu_ended(site)
    }

    fn receive(&mut self, from: usize, to: Span) -> Result<()> {
        let (tag, has_room) = (Tag::of(self.sequence, &self.task.call), self.task.call.has_room);
        let (interpreter, site) = self.parts();
        interpreter.messages.receive(site, from, tag, to, has_room)
    }

    fn errands(&mut self) -> Option<&mut Errands> {
        self.site.errands.as_deref_mut()
    }

    fn start_messages(&mut self) {
        self.site.engine.progress();
    }

    fn expose(&mut self, buffer: &Span, is_exposed: &mut bool) -> Option<Mappable> {
        let context = self.site.context;
        let transport = self.site.engine.transport(context.members.find(0)?)?;
        let memory = transport.locate(buffer)?;
        *is_exposed = *is_exposed || in_job(context).all(|peer| transport.expose_to(peer as usize));
        is_exposed.then_some(memory)
    }

    fn attach(&mut self, rank: usize, memory: &Mappable) -> Option<Attached> {
        let owner = self.site.context.members.find(rank)?;
        self.site.engine.transport(owner)?.attach(owner as usize, memory)
    }
}

impl Run {
    /// The first rank makes the memory, and leaves it with the others before it answers the census.
    pub(super) fn share_memory(&mut self, task: &Task, site: &mut Site<'_>) -> Phase {
        let (context, interpreter) = (site.context, self.interpreter(task, site));
        interpreter.rewind();
        interpreter.census[0] = Census::roll_call(true);
        if context.rank == 0 {
            let others: Vec<_> = in_job(context).skip(1).collect();
            let (key, len) = (context.collective_id().into(), SharedSlots::len(others.len() + 1));
            let memory =
                site.engine.transport(others[0]).and_then(|it| it.share(key, len, &others));
            site.channel.mapped = memory;
        }
        Phase::Sharing
    }

    pub(super) fn set_up_sharing(&mut self, task: &Task, site: &mut Site<'_>) -> Next {
        let (context, size) = (site.context, site.context.members.len());
        let answers =
            match self.count_answers(task, site, Tag::of(Sequence::of(SET_UP), &Census::call()))? {
                Step::Done(answers) => answers,
                step => return Ok(step.map(|_| self.phase)),
            };
        if self.phase == Phase::Sharing {
            let (key, first) = (context.collective_id().into(), context.members.in_job(0)?);
            let memory = site.channel.mapped.take().or_else(|| {
                site.engine.transport(first)?.map(first as usize, key, SharedSlots::len(size))
            });
            let slots =
                memory.zip(site.workshop.lock().count_sharing()).and_then(|(it, counted)| {
                    // SAFETY: it was made for this communicator, with this length.
                    unsafe { SharedSlots::new(it, context.rank, size, counted) }
                });
            self.interpreter.as_mut().expect("it has counted").census[0] =
                Census::roll_call(slots.is_some());
            site.channel.offered = slots.map(|slots| Node::new(slots, size));
            return Ok(Step::Done(Phase::Mapping));
        }
        let Some(mut node) = site.channel.offered.take().filter(|_| answers.are_all_present())
        else {
            tracing::info!(
                "a communicator gets no shared memory, so its collectives send messages"
            );
            site.channel.sharing = Sharing::Never;
            self.end_turn(site, false);
            return Ok(Step::Done(Phase::Gated));
        };
        node.slots.begin(self.number, self.signature);
        site.channel.sharing = Sharing::Now(node);
        Ok(Step::Done(Phase::Turn))
    }

    /// A call that a stream may hold back for long does not keep the later ones from their turns.
    pub(super) fn start_turn(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        self.error.clone().map_or(Ok(()), Err)?;
        let reduction = match &task.call.collective {
            Collective::Reduce(reduction) => Some(reduction.clone()),
            _ => None,
        };
        if !task.are_gates_open()? {
            let is_broadcast = matches!(task.call.collective, Collective::Broadcast { .. });
            let goes_on = is_broadcast || reduction.is_some_and(|it| it.share == Share::All);
            return Ok(if goes_on { Step::Done(Phase::Shared) } else { Step::Polling });
        }
        let is_on_gpu = task.areas().iter().any(|span| span.is_device());
        let own = site.context.members.in_job(site.context.rank)?;
        let suits_cpu = |&len: &usize| {
            len <= SMALL_REDUCTION
                || site.engine.transport(own).is_some_and(|it| it.avoids_gpu(len))
        };
        let Some(len) = reduction.filter(|_| is_on_gpu).map(|it| it.len).filter(suits_cpu) else {
            return Ok(Step::Done(Phase::Shared));
        };
        let (operand, scratch) =
            (task.areas()[usize::from(task.call.in_place)], self.stage(task, site, len)?);
        self.interpreter(task, site).copy(site, scratch, operand.part(0, len));
        Ok(Step::Done(Phase::StagingIn))
    }

    /// Has the call work in `len` bytes of scratch memory, in place of its buffers.
    fn stage(&mut self, task: &Task, site: &mut Site<'_>, len: usize) -> Result<Span> {
        let is_on_gpu = task.areas().iter().any(|span| span.is_device());
        let (interpreter, mut workshop) = (self.interpreter(task, site), site.workshop.lock());
        interpreter
            .scratch
            .take()
            .into_iter()
            .for_each(|unsuited| workshop.store.give_back(unsuited));
        let scratch = workshop.host(len, is_on_gpu)?;
        let span = interpreter.scratch.insert(scratch).span.part(0, len);
        self.is_staged = true;
        Ok(span)
    }

    /// The scratch memory of a staged call.
    fn staged(&self, task: &Task) -> Span {
        let scratch = self.interpreter.as_ref().and_then(|it| it.scratch.as_ref());
        let len = task.input.len().max(task.output.len());
        scratch.expect("the call is staged").span.part(0, len)
    }

    pub(super) fn stage_out(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        if !task.are_gates_open()? {
            return Ok(Step::Polling);
        }
        let len = task.result_len(site.context.rank);
        let (to, from) = (task.output.span().part(0, len), self.staged(task).part(0, len));
        self.interpreter(task, site).copy(site, to, from);
        Ok(Step::Done(Phase::Settling))
    }

    #[inline(always)]
    pub(super) fn work_in_node(&mut self, task: &Task, site: &mut Site<'_>) -> Next {
        let staged = self.is_staged.then(|| self.staged(task));
        let [input, output] = staged.as_ref().map_or(task.areas(), |staged| [staged; 2]);
        // The helper needs the rest of the channel meanwhile.
        let Sharing::Now(mut node) = std::mem::replace(&mut site.channel.sharing, Sharing::Later)
        else {
            unreachable!("the call has its turn")
        };
        let (context, before, sequence) = (site.context, self.cursor, self.sequence());
        let is_blocked = site.request.is_none() && !context.progress.is_crowded();
        let flow = Part {
            node: &mut node,
            cursor: &mut self.cursor,
            outside: &mut Helper { interpreter: &mut self.interpreter, site, task, sequence },
            rank: context.rank,
            size: context.members.len(),
            call: &task.call,
            signature: self.signature,
            combiner: task.combiner.as_ref(),
            in_place: task.call.in_place | self.is_staged,
            input,
            output,
            is_gated: !self.is_staged && task.is_gated(),
            spins: if is_blocked { SPINS } else { 0 },
            likely_len: 0,
        }
        .advance();
        if flow.is_err() && self.cursor != before {
            wake_sleepers(&node, context, site.engine);
        }
        // What stood in its place owns nothing.
        std::mem::forget(std::mem::replace(&mut site.channel.sharing, Sharing::Now(node)));
        match flow {
            Ok(()) => {
                self.end_turn(site, false);
                Ok(Step::Done(match &self.interpreter {
                    None => Phase::Ended,
                    Some(_) if self.is_staged => Phase::StagingOut,
                    Some(_) => Phase::Settling,
                }))
            }
            Err(Halt::ForPost(_) | Halt::ForRoom(_)) if self.cursor != before => Ok(Step::Moved),
            Err(Halt::ForPost(_) | Halt::ForRoom(_)) if !self.is_due_to_look(site) => {
                Ok(Step::Waiting)
            }
            Err(halt) => self.deal_with(halt, task, site),
        }
    }

    #[inline(never)]
    fn deal_with(&mut self, halt: Halt, task: &Task, site: &mut Site<'_>) -> Next {
        match halt {
            Halt::ForPost(peer) => self.look_at(peer, true, task, site),
            Halt::ForRoom(peer) => self.look_at(peer, false, task, site),
            Halt::ForGpu => Ok(Step::Polling),
            Halt::Paused => Ok(Step::Moved),
            Halt::Messages => {
                self.is_staged = false;
                self.end_turn(site, false);
                Ok(Step::Done(Phase::Gated))
            }
            Halt::MessageToRoot(root) => {
                self.end_turn(site, false);
                let tag = self.tag(task);
                self.interpreter(task, site).messages.send(site, root, tag, *task.input.span())?;
                Ok(Step::Done(Phase::Settling))
            }
            Halt::ForOutput => {
                self.stage(task, site, task.output.len()).map(|_| Step::Done(Phase::Shared))
            }
            Halt::Dissent(peer) => Err(self.blame_post(task, site, peer)),
            Halt::Length { rank, came, due } => Err(wrong_length(rank, came, due)),
            Halt::Failed(error) => Err(error),
        }
    }

    /// Fails if a rank that this one waits for will never post, or never make room.
    fn look_at(
        &mut self,
        peer: usize,
        awaits_post: bool,
        task: &Task,
        site: &mut Site<'_>,
    ) -> Next {
        let (Sharing::Now(node), context) = (&mut site.channel.sharing, site.context) else {
            unreachable!("the call has its turn")
        };
        site.engine.trouble_in(context.id).map_or(Ok(()), |it| Err(error_of(it)))?;
        let in_job = context.members.in_job(peer)?;
        if site.is_about_to_sleep {
            node.slots.ask_to_be_woken(peer);
            site.engine.knock(in_job);
        }
        let (has_finalized, has_left) =
            (site.engine.has_finalized(in_job), node.slots.has_left(peer));
        // Whatever the peer did before those is seen by now.
        if !node.slots.is_held_up_by(peer, awaits_post.then_some(self.cursor.step)) {
            return Ok(Step::Done(Phase::Shared));
        }
        if let Some(has_given_up) = has_left.filter(|_| awaits_post) {
            let sign = if has_given_up { Sign::GivenUp } else { Sign::Absence };
            return Err(self.blame(task, Dissent { peer, sign }));
        } else if has_finalized {
            return Err(failed_with(peer, Failure::PeerFinalized));
        }
        let other = node.slots.find_dissent(self.number, self.signature);
        other.map_or(Ok(Step::Waiting), |peer| Err(self.blame_post(task, site, peer)))
    }

    /// The error for a rank whose first post shows that it takes the call for another.
    #[cold]
    pub(super) fn blame_post(&mut self, task: &Task, site: &Site<'_>, peer: usize) -> Error {
        let post = match &site.channel.sharing {
            Sharing::Now(node) if node.slots.call() == self.number => node.slots.read(peer, 0),
            _ => None,
        };
        let sign = post.map(|post| Sign::Post { signature: post.signature, len: post.total });
        self.blame(task, Dissent { peer, sign: sign.unwrap_or(Sign::Absence) })
    }
}
