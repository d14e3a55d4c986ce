//! The phases of a run that follows a schedule of messages.

use gpu_mem::Device;
use rankwire_core::collective::{Collective, Placement, Tag};

use super::{Next, Phase, Run, Site};
use crate::Result;
use crate::collective::census::{Census, Wish};
use crate::collective::channel::{Sharing, in_job};
use crate::collective::interpreter::Job;
use crate::collective::task::Task;
use crate::p2p::error_of;
use crate::progress::Step;

impl Run {
    pub(super) fn start_schedule(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        if !task.are_gates_open()? {
            return Ok(Step::Polling);
        }
        self.error.clone().map_or(Ok(()), Err)?;
        let uses_network = || site.channel.uses_network(site.context, site.engine);
        if task.call.large_reduction().is_some() && uses_network() {
            task.call.placement = Placement::Network;
        }
        let (signature, interpreter) = (self.signature, self.interpreter(task, site));
        interpreter.rewind();
        let (ranks, is_one_node) =
            (site.context.members.len(), site.channel.topology.is_one_node());
        let (len, gpu) = if let Some((reduction, combiner)) =
            task.call.large_reduction().zip(task.combiner.as_ref())
        {
            interpreter.gpu = site.workshop.lock().gpu_for(combiner, task.areas().map(|it| *it));
            if !task.call.is_reduction_to_place() {
                return Ok(Step::Done(Phase::Scheduled));
            }
            (reduction.len, interpreter.gpu.clone())
        } else if let Some(len) = task.call.long_copy(ranks, is_one_node) {
            let data = Some(task.output.span()).filter(|it| it.is_device());
            (len, data.and_then(|it| Device::of(it.attributes()).ok()))
        } else {
            return Ok(Step::Done(Phase::Scheduled));
        };
        let wish = match gpu {
            Some(gpu) => {
                let neighbours = in_job(site.context).take_while(|_| is_one_node);
                let turns = neighbours.filter(|&peer| site.engine.has_gpu_turn(peer)).count();
                Wish::Gpu { name: bytemuck::cast(gpu.uuid().0), turns }
            }
            None if site.channel.uses_network(site.context, site.engine) => Wish::Network,
            None => Wish::Host,
        };
        interpreter.census[0] = Census::new(len, signature, site.context.rank, wish);
        Ok(Step::Done(Phase::Census))
    }

    /// Advances the allreduce of the interpreter's census, and gives all ranks' answers.
    pub(super) fn count_answers(
        &mut self,
        task: &Task,
        site: &mut Site<'_>,
        tag: Tag,
    ) -> Result<Step<Census>> {
        let interpreter = self.interpreter.as_mut().expect("the census has been filled in");
        let ([input, output], call) = (interpreter.census_areas(), Census::call());
        let job =
            Job { call: &call, combiner: Some(&Census::COMBINER), tag, areas: [&input, &output] };
        let step = interpreter.advance(site, job)?.map(|()| {
            interpreter.rewind();
            interpreter.census[1]
        });
        self.watch(step, task, site, tag)
    }

    pub(super) fn take_census(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        let answers = match self.count_answers(task, site, self.tag(task))? {
            Step::Done(answers) => answers,
            step => return Ok(step.map(|_| Phase::Census)),
        };
        let placement = answers.placement(site.channel.topology.is_one_node());
        task.call.placement = placement.ok_or_else(|| answers.disagreement())?;
        if let Placement::OneGpu { leader } = task.call.placement {
            let leader = match task.call.collective {
                Collective::Broadcast { root, .. } => root,
                _ => leader,
            };
            let own = site.context.members.in_job(site.context.rank)?;
            let transport = site.engine.transport(own);
            transport.into_iter().for_each(|it| it.follow_gpu_leader(leader == site.context.rank));
        }
        Ok(Step::Done(Phase::Scheduled))
    }

    pub(super) fn follow_schedule(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        let tag = self.tag(task);
        let job =
            Job { call: &task.call, combiner: task.combiner.as_ref(), tag, areas: task.areas() };
        let step = self.interpreter(task, site).advance(site, job)?;
        self.watch(step.map(|()| Phase::Ended), task, site, tag)
    }

    /// Waits for the interpreter's messages and copies.
    pub(super) fn settle(&mut self, task: &Task, site: &mut Site<'_>, next: Phase) -> Next {
        let interpreter = self.interpreter(task, site);
        let step =
            if interpreter.is_settled(site)? { Step::Done(next) } else { interpreter.pause() };
        self.watch(step, task, site, self.tag(task))
    }

    /// Now and then looks for a sign that a wait is in vain. A wait for messages is parked.
    fn watch<T>(
        &mut self,
        step: Step<T>,
        task: &Task,
        site: &mut Site<'_>,
        tag: Tag,
    ) -> Result<Step<T>> {
        let waits = matches!(step, Step::Waiting | Step::Polling);
        if waits && site.engine.has_trouble() {
            site.engine.trouble_in(site.context.id).map_or(Ok(()), |it| Err(error_of(it)))?;
        }
        if waits && self.is_due_to_look(site) {
            if let Some(dissent) = site.channel.find_dissent(site.context, site.engine, tag) {
                return Err(self.blame(task, dissent));
            }
            // A call from before the shared memory would take an empty slot for a post.
            if let Sharing::Now(node) = &site.channel.sharing
                && site.channel.takes_turns(self.number)
                && let Some(peer) = node.slots.find_dissent(self.number, self.signature)
            {
                return Err(self.blame_post(task, site, peer));
            }
        }
        Ok(if matches!(step, Step::Waiting) { Step::Parked } else { step })
    }
}
