//! Connects a list of operations, and turns it into the commands of one step.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use gpu_attr::Attributes;
use gpu_mem::{Allocation, Device, Direct, Element, Mapping, Rect, Word};
use rankwire_core::{Envelope, Mappable, Pattern};

use super::handshake::{Card, answer, exchange};
use super::links::{FlagPages, Flags, Link, Links, Service};
use crate::buffer::{Picked, Span};
use crate::peer_memory::PeerMemory;
use crate::stream::keeper::ThreadsConnected;
use crate::stream::messages::Message;
use crate::topology::partitioned_address;
use crate::{Communicator, Error, ErrorKind, Result, Stream};

/// As a step of a collective's schedule. Those between two waits may run together.
pub(in crate::stream) enum Operation {
    Message(Message, Picked),
    Copy {
        to: Span,
        from: Picked,
    },
    /// The result and the two operands.
    Reduce([Span; 3], (Element, gpu_mem::Operation)),
    Wait,
}

/// Device memory of ours, which peers can map.
#[derive(Default)]
pub(in crate::stream) struct Workspace(Vec<Allocation>);

impl Workspace {
    /// `len` bytes on the GPU of `beside`.
    pub fn take(&mut self, beside: &Span, len: usize) -> Result<Span> {
        if len == 0 {
            return Ok(beside.part(0, 0));
        }
        let allocate = || Allocation::for_scratch(&Device::of(beside.attributes())?, len);
        let allocation = allocate().map_err(Error::of_fault)?;
        // SAFETY: the program keeps its workspace for as long as any stream uses it.
        let span = unsafe { allocation.span() };
        self.0.push(allocation);
        Ok(span)
    }
}

enum Command {
    Words(Vec<Word>),
    Copy(Vec<Rect>),
    Reduce([Span; 3], (Element, gpu_mem::Operation)),
}

pub(in crate::stream) struct Program {
    pub(super) stream: Stream,
    /// `None` if it has nothing to move.
    direct: Option<Box<dyn Direct>>,
    commands: Vec<Command>,
    _mappings: Vec<Mapping>,
    pub(super) links: Arc<Links>,
    _workspace: Workspace,
    threads: Option<ThreadsConnected>,
}

/// Where a message's bytes lie without gaps, while they pass from one stream to the other.
type Packed = Span;

/// What connecting has made so far.
struct Builder<'a> {
    ranks: &'a Communicator,
    stream: &'a Stream,
    direct: Box<dyn Direct>,
    workspace: Workspace,
    mappings: Vec<Mapping>,
    /// Dropped in order: pins come before their memory.
    memory: Vec<Box<dyn Send + Sync>>,
    /// This rank's flags, one for each of its messages.
    flags: Span,
    /// The peers' flags that have been pinned.
    pinned: Vec<usize>,
    threads: Option<ThreadsConnected>,
}

impl Program {
    /// Blocks until the other end of each message has called it.
    pub(in crate::stream) fn new(
        ranks: &Communicator,
        stream: &Stream,
        operations: Vec<Operation>,
        workspace: Workspace,
    ) -> Result<Self> {
        let during = |error: Error| error.during(format_args!("rank {}: connect", ranks.rank()));
        Self::connect(ranks, stream, operations, workspace).map_err(during)
    }

    fn connect(
        ranks: &Communicator,
        stream: &Stream,
        operations: Vec<Operation>,
        workspace: Workspace,
    ) -> Result<Self> {
        let messages = operations.iter().filter_map(|it| match it {
            Operation::Message(message, buffer) => Some((*message, buffer)),
            _ => None,
        });
        let messages: Vec<_> = messages.collect();
        let copied = operations.iter().filter_map(|it| match it {
            Operation::Copy { from, .. } => Some(from),
            _ => None,
        });
        let buffers = messages.iter().map(|it| it.1).chain(copied).filter(|it| !it.is_empty());
        let directs = buffers.map(|it| stream.commands().direct(it.span().attributes()));
        let Some(directs) = directs.collect::<Option<Vec<_>>>() else {
            let text = "it needs a CUDA stream or a list of Intel's Level Zero driver, and memory of that \
                 stream's own context; use ordinary stream calls";
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        let (stream, direct) = (stream.clone(), directs.into_iter().next());
        let Some(direct) = direct else {
            if !messages.is_empty() {
                return Err(Error::invalid("all of its messages are empty; leave them out"));
            }
            let (links, commands, mappings) =
                (Arc::new(Links::new(0, vec![], vec![])), vec![], vec![]);
            return Ok(Self {
                stream,
                direct: None,
                commands,
                _mappings: mappings,
                links,
                _workspace: workspace,
                threads: None,
            });
        };
        let mut builder = Builder::new(ranks, &stream, direct, workspace, messages.len())?;
        let ends = match builder.match_up(&messages) {
            Ok(ends) => ends,
            Err(error) => {
                builder.threads = None;
                // A peer whose own messages have matched may go on to copy from this rank.
                std::mem::forget(builder);
                return Err(error);
            }
        };
        let commands = compile(&operations, &ends);
        let Builder { direct, workspace, mappings, memory, threads, .. } = builder;
        let links = ends.into_iter().map(|(link, _)| link).collect();
        let links = Arc::new(Links::new(ranks.rank(), links, memory));
        let mut entered = ranks.context.progress.enter();
        let service = entered.start(Box::new(Service::new(&links)));
        entered.adopt(service, Box::new(()));
        entered.hand_over();
        Ok(Self {
            stream,
            direct: Some(direct),
            commands,
            _mappings: mappings,
            links,
            _workspace: workspace,
            threads,
        })
    }

    /// # Safety
    /// This value and the operations' memory stay until the stream has run the step.
    pub(super) unsafe fn queue(&self) -> Result<()> {
        self.links.check()?;
        let Some(direct) = &self.direct else { return Ok(()) };
        // SAFETY: passed on. A peer keeps what we copy from until we have closed our end.
        let queue = |command: &Command| unsafe {
            match command {
                Command::Words(words) => direct.words(words),
                Command::Copy(copies) => direct.copy(copies),
                Command::Reduce(spans, kernel) => {
                    direct.reduce(spans.map(|it| it.address()), spans[0].len(), *kernel)
                }
            }
        };
        self.commands.iter().try_for_each(queue).map_err(Error::of_fault)
    }

    /// Follows the stream's last step. The peers may then free their memory.
    pub(super) fn close(&mut self) {
        self.commands.clear();
        self.links.close();
        self.threads = None;
    }
}

impl<'a> Builder<'a> {
    fn new(
        ranks: &'a Communicator,
        stream: &'a Stream,
        direct: Box<dyn Direct>,
        workspace: Workspace,
        count: usize,
    ) -> Result<Self> {
        let pages = FlagPages::new(&*direct, count)?;
        let (flags, mappings, pinned) = (pages.span(), vec![], vec![]);
        let memory: Vec<Box<dyn Send + Sync>> = vec![Box::new(pages)];
        Ok(Self {
            ranks,
            stream,
            direct,
            workspace,
            mappings,
            memory,
            flags,
            pinned,
            threads: None,
        })
    }

    fn own_flags(&self, index: usize) -> Span {
        self.flags.part(index * size_of::<Flags>(), size_of::<Flags>())
    }

    /// Gives each message its link, and the place that its bytes pass through.
    fn match_up(&mut self, messages: &[(Message, &Picked)]) -> Result<Vec<(Link, Packed)>> {
        let (ranks, id) = (self.ranks, self.ranks.private_id()?);
        let (mut sent, mut awaited, mut offered) = (Vec::new(), Vec::new(), Vec::new());
        for (index, &(message, buffer)) in messages.iter().enumerate() {
            let wild = || Error::invalid("a connected receive must name its source and its tag");
            let (peer, tag) = message.peer().zip(message.tag()).ok_or_else(wild)?;
            let (communicator, first_tag) = partitioned_address(ranks.context.id, !tag);
            let (label, address) = ([ranks.context.id, tag], [id, index as u32]);
            if message.is_receive() {
                let pattern = Pattern { communicator, source: Some(peer), tag: Some(first_tag) };
                awaited.push((index, label, pattern));
            } else {
                let (packed, memory, flags) = self.offer(index, peer, buffer)?;
                let process = std::process::id() as usize;
                let card = Card { label, address, len: buffer.len(), process, memory, flags };
                sent.push((Envelope { communicator, peer, tag: first_tag }, card));
                offered.push((index, peer, packed));
            }
        }
        let cards = exchange(ranks, &sent, awaited.iter().map(|it| it.2))?;

        let (mut ends, mut answers) = (Vec::new(), Vec::new());
        for (&(index, label, Pattern { source, .. }), card) in awaited.iter().zip(&cards) {
            let ([communicator, tag], peer) = (card.address, source.expect("it is named"));
            let (envelope, (message, buffer)) =
                (Envelope { communicator, peer, tag }, messages[index]);
            let descriptor = card.memory.take_descriptor(ranks, peer);
            let end = match card.label == label && card.len <= buffer.len() {
                true => self.accept(index, envelope, card, descriptor),
                false => {
                    Err(mismatch(format!("a message of {} bytes meets {}", card.len, message.call)))
                }
            };
            answers.push((
                envelope,
                match &end {
                    Ok((Link { relay: None, .. }, _)) => answer::PULLS,
                    Ok(_) => answer::WANTS_RELAY,
                    Err(_) => answer::REFUSES,
                },
            ));
            ends.push((index, end));
        }
        let asked = offered.iter().map(|&(index, peer, _)| Pattern {
            communicator: id,
            source: Some(peer),
            tag: Some(index as u32),
        });
        for (&(index, peer, packed), heard) in offered.iter().zip(exchange(ranks, &answers, asked)?)
        {
            let envelope = Envelope { communicator: id, peer, tag: index as u32 };
            let (message, buffer) = messages[index];
            let flags = self.own_flags(index).address();
            ends.push((
                index,
                match (heard, packed) {
                    (answer::PULLS, Some(packed)) => {
                        Ok((Link { is_receive: false, envelope, flags, relay: None }, packed))
                    }
                    (answer::WANTS_RELAY, _) => self.relayed(index, envelope, buffer.len(), false),
                    _ => Err(mismatch(format!("the receiver has refused {}", message.call))),
                },
            ));
        }
        ends.sort_by_key(|(index, _)| *index);
        let (ends, errors): (Vec<_>, Vec<_>) =
            ends.into_iter().map(|it| it.1).partition(Result::is_ok);
        let ends = ends.into_iter().flatten().collect::<Vec<_>>();
        match errors.into_iter().find_map(Result::err) {
            None => Ok(ends),
            Some(error) => {
                // Peers whose own messages have matched must not wait for us.
                ends.iter().for_each(|(link, _)| link.leave());
                Err(error)
            }
        }
    }

    /// Readies a send for a peer that may pull it. Memory that it could not map is packed first.
    fn offer(
        &mut self,
        index: usize,
        peer: u32,
        buffer: &Picked,
    ) -> Result<(Option<Packed>, PeerMemory, Mappable)> {
        let flags = {
            let mut entered = self.ranks.context.progress.enter();
            let transport = entered.worker.engine.transport(peer);
            transport.and_then(|it| {
                it.locate(&self.own_flags(index)).filter(|_| it.expose_to(peer as usize))
            })
        };
        let Some(flags) = flags.filter(|_| !buffer.is_empty()) else {
            return Ok(Default::default());
        };
        let described =
            buffer.contiguous().map(|span| (span, PeerMemory::describe(self.ranks, span)));
        if let Some((span, memory)) = described.filter(|(_, memory)| memory.is_exported()) {
            return Ok((Some(span), memory, flags));
        }
        let packed = self.workspace.take(buffer.span(), buffer.len())?;
        Ok((Some(packed), PeerMemory::describe_to(self.ranks, packed, peer), flags))
    }

    fn accept(
        &mut self,
        index: usize,
        envelope: Envelope,
        card: &Card,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Link, Packed)> {
        if card.process == std::process::id() as usize {
            self.threads.get_or_insert_with(ThreadsConnected::new);
        }
        match (card.flags.size > 0).then(|| self.map(envelope.peer, card, descriptor)).flatten() {
            Some((flags, packed)) => {
                Ok((Link { is_receive: true, envelope, flags, relay: None }, packed))
            }
            None => self.relayed(index, envelope, card.len, true),
        }
    }

    /// The address of a sender's flags, and its bytes, as this rank's GPU reaches them.
    fn map(
        &mut self,
        peer: u32,
        card: &Card,
        descriptor: Option<OwnedFd>,
    ) -> Option<(usize, Packed)> {
        let Mappable { address, base, size, .. } = card.flags;
        let mut entered = self.ranks.context.progress.enter();
        let flags = entered.worker.engine.transport(peer)?.attach(peer as usize, &card.flags)?;
        drop(entered);
        // SAFETY: the sender keeps its memory until we have left, and we keep the flags' mapping.
        unsafe {
            let (packed, mapping) =
                card.memory.open(self.ranks, &self.direct.device(), descriptor)?;
            let start = flags.address - (address - base);
            if flags.mapping.is_none() {
                self.memory.push(Box::new(FlagPages::find(start)?));
            } else if !self.pinned.contains(&start) {
                self.memory.extend([self.direct.pin(start, size).ok()?, Box::new(flags.mapping)]);
                self.pinned.push(start);
            }
            self.mappings.extend(mapping);
            Some((flags.address, packed))
        }
    }

    fn relayed(
        &mut self,
        index: usize,
        envelope: Envelope,
        len: usize,
        is_receive: bool,
    ) -> Result<(Link, Packed)> {
        let relay = self.stream.commands().relay(len.max(1)).map_err(Error::of_fault)?;
        let (address, flags) = (relay.address(), self.own_flags(index).address());
        self.memory.push(Box::new(relay));
        // SAFETY: the relay is host memory, which the links keep.
        let packed = unsafe { Span::new(address, len, false, Attributes::HOST) };
        Ok((Link { is_receive, envelope, flags, relay: Some((address, len)) }, packed))
    }
}

fn mismatch(text: String) -> Error {
    Error::new(ErrorKind::Mismatch, format!("{text}; make both ends agree"))
}

/// Each round packs its sends, signals them, waits for its receives, copies, and signals again.
fn compile(operations: &[Operation], ends: &[(Link, Packed)]) -> Vec<Command> {
    let (mut commands, mut ends) = (Vec::new(), ends.iter());
    for round in operations.split(|it| matches!(it, Operation::Wait)) {
        let (mut packs, mut copies, mut reductions) = (Vec::new(), Vec::new(), Vec::new());
        let [mut before, mut after] = [Vec::new(), Vec::new()];
        for operation in round {
            match operation {
                Operation::Message(_, buffer) => {
                    let (link, packed) = ends.next().expect("each message has an end");
                    let Flags { ready, done, .. } = link.flags();
                    let [ready, done] = [ready, done].map(|it| it.as_ptr().expose_provenance());
                    let own = buffer.part(0, packed.len());
                    if link.is_receive {
                        pair(&own, *packed, |own, packed| copies.push(Rect::between(own, packed)));
                        before.push(Word::Take(ready));
                        after.insert(0, Word::Set(done));
                    } else {
                        pair(&own, *packed, |own, packed| packs.push(Rect::between(packed, own)));
                        before.insert(0, Word::Set(ready));
                        after.push(Word::Take(done));
                    }
                }
                Operation::Copy { to, from } => {
                    pair(from, *to, |from, to| copies.push(Rect::between(to, from)));
                }
                Operation::Reduce(spans, kernel) => {
                    reductions.push(Command::Reduce(*spans, *kernel))
                }
                Operation::Wait => {}
            }
        }
        let all = [
            Command::Copy(packs),
            Command::Words(before),
            Command::Copy(copies),
            Command::Words(after),
        ];
        all.into_iter().chain(reductions).for_each(|command| append(&mut commands, command));
    }
    commands
}

/// Pairs a buffer's runs with their packed form, unless that is the buffer itself.
fn pair(buffer: &Picked, packed: Span, each: impl FnMut(gpu_mem::Strided, gpu_mem::Strided)) {
    if !buffer.is_empty() && buffer.contiguous().is_none_or(|it| it.address() != packed.address()) {
        buffer.pair_with(packed, each);
    }
}

fn append(commands: &mut Vec<Command>, command: Command) {
    match (commands.last_mut(), command) {
        (_, Command::Copy(copies)) if copies.is_empty() => {}
        (_, Command::Words(words)) if words.is_empty() => {}
        (Some(Command::Words(earlier)), Command::Words(words)) => earlier.extend(words),
        (_, command) => commands.push(command),
    }
}
