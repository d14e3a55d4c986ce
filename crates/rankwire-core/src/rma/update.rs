//! The steps of an accumulate at its target.
//!
//! Host memory is updated in one step. Device memory is updated by a kernel or through a copy on
//! the host, and by one accumulate at a time, which is what makes that atomic.

use super::record::{Record, verdict};
use super::scratch::{Messages, lend};
use super::target::{Client, Exposed, Turn, Wait};
use super::{Place, Rule, Update, tag};
use crate::{Buffer, Engine, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// Another origin's accumulate may have the device memory.
    Queued,
    /// The operand is coming, and so is the host's copy of device memory.
    ForCpu,
    /// The operand is coming to the GPU, and the old elements are leaving.
    ForKernel,
    Kernel,
    /// The new elements are going into device memory.
    Storing,
}

/// Which bytes a message brings.
#[derive(Clone, Copy)]
enum Brings {
    Operand,
    Copy,
}

pub(super) struct Accumulate<A> {
    place: Place,
    memory: Buffer<A>,
    update: Update,
    fetches: bool,
    step: Step,
    /// `None` until it has come.
    operand: Option<Vec<u8>>,
    /// The host's copy of device memory.
    copy: Vec<u8>,
    arriving: Messages<Brings>,
    others: Messages<()>,
    has_failed: bool,
}

/// Updates host memory, and sends the old elements if they are wanted.
#[inline]
fn on_cpu<A: Copy>(
    client: &mut Client<A>,
    turn: &mut Turn<'_, A, impl Exposed<A>>,
    (place, memory): (&Place, &Buffer<A>),
    (update, fetches): (Update, bool),
    operand: Option<&[u8]>,
) -> bool {
    let mut old = vec![0; if fetches { place.len } else { 0 }];
    let is_done = operand.is_some_and(|operand| {
        turn.window.update(place, memory, update, operand, fetches.then_some(&mut old))
    });
    if !is_done && fetches {
        // Too long an answer tells the origin of the failure.
        old.push(0);
    } else if !is_done {
        client.fail(verdict::FAILED);
    }
    if fetches {
        client.messages.send_bytes(turn.engine, (client.peer, tag::ANSWER), &mut old, ());
    }
    is_done
}

impl<A: Copy> Accumulate<A> {
    /// `None` if it has been done at once.
    #[inline]
    pub fn start(
        client: &mut Client<A>,
        turn: &mut Turn<'_, A, impl Exposed<A>>,
        Record { place, inline, .. }: Record<'_>,
        memory: Buffer<A>,
        (update, fetches): (Update, bool),
    ) -> Option<Box<Self>> {
        if inline.is_some() && !memory.is_device() {
            on_cpu(client, turn, (&place, &memory), (update, fetches), inline);
            return None;
        }
        let parent = Some(turn.request);
        Some(Box::new(Self {
            place,
            memory,
            update,
            fetches,
            step: Step::Queued,
            operand: inline.map(<[u8]>::to_vec),
            copy: Vec::new(),
            arriving: Messages::new(turn.communicator, parent),
            others: Messages::new(turn.communicator, parent),
            has_failed: false,
        }))
    }

    /// Goes as far as it can. `None` once it has ended.
    pub fn advance(
        &mut self,
        client: &mut Client<A>,
        turn: &mut Turn<'_, A, impl Exposed<A>>,
    ) -> Option<Wait> {
        let (peer, is_on_gpu) = (client.peer, self.memory.is_device());
        loop {
            if !self.settle(turn.engine) {
                return Some(Wait::Messages);
            }
            self.step = match self.step {
                Step::Queued if is_on_gpu && *turn.updating.get_or_insert(peer) != peer => {
                    return Some(Wait::Polling);
                }
                Step::Queued => self.gather(peer, turn),
                Step::ForCpu => {
                    let copy = is_on_gpu.then(|| lend(&mut self.copy, turn.engine).into());
                    let bytes = (&self.place, copy.as_ref().unwrap_or(&self.memory));
                    let operand = self.operand.as_deref().filter(|_| !self.has_failed);
                    let is_done = on_cpu(client, turn, bytes, (self.update, self.fetches), operand);
                    if is_done && is_on_gpu && self.update.rule != Rule::Keep {
                        turn.store(&mut self.others, &mut self.copy, &self.memory);
                    }
                    Step::Storing
                }
                Step::ForKernel => Step::Kernel,
                Step::Kernel => {
                    let memory = self.memory.contiguous().filter(|_| !self.has_failed);
                    let Some(is_done) = turn.window.run_kernel(memory, self.update) else {
                        return Some(Wait::Polling);
                    };
                    self.has_failed |= !is_done;
                    Step::Storing
                }
                Step::Storing => {
                    turn.updating.take_if(|_| is_on_gpu);
                    if self.has_failed {
                        client.fail(verdict::FAILED);
                    }
                    return None;
                }
            };
        }
    }

    /// Asks for what the update needs, and gives the step that waits for it.
    fn gather(&mut self, peer: u32, turn: &mut Turn<'_, A, impl Exposed<A>>) -> Step {
        let on_gpu: Option<Span<A>> = self.memory.contiguous().filter(Span::is_device);
        if self.memory.is_device() && self.update.rule == Rule::Replace && !self.fetches {
            turn.land(&mut self.others, peer, self.operand.as_deref(), &self.memory);
            return Step::Storing;
        } else if let Some(room) =
            on_gpu.and_then(|memory| turn.window.room_on_gpu(&memory, self.update))
        {
            turn.land(&mut self.others, peer, self.operand.as_deref(), &room.into());
            if self.fetches {
                self.others.send(turn.engine, (peer, tag::ANSWER), &self.memory, ());
            }
            return Step::ForKernel;
        }
        if self.operand.is_none() {
            let len = self.update.operand_len(self.place.len);
            self.arriving.receive_bytes(
                turn.engine,
                (peer, tag::DATA),
                Vec::new(),
                len,
                Brings::Operand,
            );
        }
        if self.memory.is_device() {
            let (own, len) = ((turn.own, tag::COPY), self.place.len);
            self.arriving.receive_bytes(turn.engine, own, Vec::new(), len, Brings::Copy);
            self.others.send(turn.engine, own, &self.memory, ());
        }
        Step::ForCpu
    }

    /// Takes in the messages that have ended, and says whether that was all.
    fn settle(&mut self, engine: &mut Engine<A>) -> bool {
        while let Some((report, brings, bytes)) = self.arriving.pop(engine) {
            self.has_failed |= report.failure.is_some() || report.len != bytes.len();
            match brings {
                Brings::Operand => self.operand = Some(bytes),
                Brings::Copy => self.copy = bytes,
            }
        }
        while let Some((report, (), _)) = self.others.pop(engine) {
            self.has_failed |= report.failure.is_some();
        }
        self.arriving.is_empty() && self.others.is_empty()
    }
}
