//! Messages that are matched once, and that a stream then repeats by itself.

mod handshake;
mod links;
mod program;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use rankwire_core::collective::{self as core, Area, Collective, Place};

pub(super) use self::program::{Operation, Program, Workspace};
use super::messages::Message;
use super::{Fence, OnStream, Region, Stream, StreamBufferMut, keeper};
use crate::buffer::Picked;
use crate::collective::{Combiner, Number, Op, Reducer};
use crate::{Backend, Error, ErrorKind, GpuBuffer, GpuViewMut, Persistent, Result};

/// An exchange or a collective on one buffer, whose partners are known. See [`OnStream::connect`].
///
/// Within a node its steps need no CPU: each receiver's stream waits for a flag, and copies from
/// the sender's GPU. Other messages pass through pinned memory and the rank's service thread.
///
/// Dropping it does not block. The buffer is then dropped once the stream has run all steps, and
/// the ranks that copy from it have dropped theirs.
pub struct Connected<B: Send + 'static> {
    /// `None` once it has been freed. If this value is forgotten, both stay for good.
    parts: Option<(Program, ManuallyDrop<Box<B>>)>,
    /// Orders other uses of the buffer behind a step.
    borrow: for<'a> fn(&'a mut B, &'a Stream) -> Result<Option<Region<'a>>>,
}

impl OnStream<'_> {
    /// Matches the messages of a [`Persistent`] with those that the peers connect, in the order in
    /// which each rank listed them. It blocks until those peers have called it. It needs CUDA
    /// or Level Zero.
    ///
    /// ```no_run
    /// # use rankwire::{Backend, Device, layout::Layout};
    /// # let world = rankwire::init()?;
    /// let (device, peer) = (Device::open(Backend::Cuda, 0)?, 1 - world.rank());
    /// let half = |start| Layout::of::<f32>().indexed([start..start + 512]);
    /// let mut halo = world.persistent(device.alloc::<f32>(1024)?);
    /// halo.add_send(&half(0)?, peer, 0)?.add_recv(&half(512)?, peer, 0)?;
    /// let mut halo = world.on(&device.new_stream()?).connect(halo)?;
    /// for _ in 0..100 {
    ///     halo.step()?;
    /// }
    /// let tile = halo.free()?;
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    pub fn connect<B>(&self, mut messages: Persistent<B>) -> Result<Connected<B>>
    where
        B: StreamBufferMut + Send + 'static,
    {
        self.prepare()?;
        let members = self.members(&mut messages)?.into_iter();
        let exchange = members.map(|(message, region)| Operation::Message(message, region.buffer));
        let exchange = exchange.collect();
        let program = Program::new(self.world, &self.stream, exchange, Workspace::default());
        Connected::new(messages.into_inner(), program)
    }

    /// Connects an [`allreduce`](crate::Communicator::allreduce) in place, which CUDA kernels combine. It
    /// is a collective, and its steps give the same bits as the ordinary call.
    pub fn connect_allreduce<B>(&self, mut buffer: B, op: Op) -> Result<Connected<B>>
    where
        B: StreamBufferMut<Element: Number> + Send + 'static,
    {
        let combiner = Reducer::<B::Element>::from(op).combiner;
        let data = self.prepare().and_then(|()| Ok(buffer.borrow_mut_on(&self.stream)?.buffer));
        let program = self.connect_collective(data, None, Some(&combiner), 0);
        Connected::new(buffer, program)
    }

    /// Connects a [`broadcast`](crate::Communicator::broadcast). It is a collective.
    pub fn connect_broadcast<B>(&self, mut buffer: B, root: usize) -> Result<Connected<B>>
    where
        B: StreamBufferMut + Send + 'static,
    {
        let data = self.prepare().and_then(|()| Ok(buffer.borrow_mut_on(&self.stream)?.buffer));
        let program = self.connect_collective(data, None, None, root);
        Connected::new(buffer, program)
    }

    /// An allreduce if it has a combiner, and else a broadcast. An `input` is first copied to `data`.
    pub(super) fn connect_collective(
        &self,
        data: Result<Picked>,
        input: Option<Picked>,
        combiner: Option<&Combiner>,
        root: usize,
    ) -> Result<Program> {
        let checked = data.and_then(|data| {
            self.world.context.members.in_job(root)?;
            let kernel = combiner
                .map(|it| kernel_for(it, &data, self.stream.commands().backend()))
                .transpose()?;
            match data.contiguous() {
                Some(span) => Ok((span, kernel)),
                None => Err(Error::invalid("a connected collective takes no buffer with gaps")),
            }
        });
        // A rank with bad arguments takes part too, so that all of them fail.
        let terms = checked.as_ref().ok().map(|(span, kernel)| {
            (span.len(), root, kernel.map(|(element, op)| (element as u32, op as u32)))
        });
        let id = self.world.agree_on_id("connect", terms);
        let ((data, kernel), ranks) = (checked?, self.world.twin(id?));
        let len = data.len();
        let collective =
            combiner.map_or(Collective::Broadcast { root, len }, |it| it.allreduce(len));
        let (steps, scratch_len) =
            if len == 0 { Default::default() } else { ranks.record(collective) };
        let mut workspace = Workspace::default();
        let scratch = workspace.take(&data, scratch_len)?;
        let span = |Place { area, offset, len }| match (area, len) {
            (_, 0) => data.part(0, 0),
            (Area::Scratch, _) => scratch.part(offset, len),
            _ => data.part(offset, len),
        };
        let first = input.map(|it| [Operation::Copy { to: data, from: it }, Operation::Wait]);
        let mut operations: Vec<_> = first.into_iter().flatten().collect();
        for step in steps {
            operations.push(match step {
                core::Step::Send { peer, from } => {
                    Operation::Message(Message::send(&ranks.context, peer, 0)?, span(from).into())
                }
                core::Step::Receive { peer, to } => {
                    let message = Message::receive(&ranks.context, peer.into(), 0.into())?;
                    Operation::Message(message, span(to).into())
                }
                core::Step::Copy { to, from } => {
                    Operation::Copy { to: span(to), from: span(from).into() }
                }
                core::Step::Reduce { to, left, right } => Operation::Reduce(
                    [to, left, right].map(span),
                    kernel.expect("it is a reduction"),
                ),
                core::Step::Wait => Operation::Wait,
            });
        }
        Program::new(&ranks, &self.stream, operations, workspace)
    }
}

fn kernel_for(
    combiner: &Combiner,
    data: &Picked,
    backend: Backend,
) -> Result<(gpu_mem::Element, gpu_mem::Operation)> {
    if backend != Backend::Cuda {
        let text = "a connected allreduce needs CUDA's kernels; use the ordinary stream call";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let text = match *combiner {
        Combiner::BuiltIn(element, operation) if !element.supports(operation) => {
            "the operation takes only integers"
        }
        Combiner::BuiltIn(element, _) if !data.span().address().is_multiple_of(element.size()) => {
            "the buffer is not aligned for its elements, as a kernel needs"
        }
        Combiner::BuiltIn(element, operation) => return Ok((element, operation)),
        Combiner::Function { .. } => "a GPU combines only with a built-in operation on numbers",
    };
    Err(Error::invalid(text))
}

impl<B: StreamBufferMut + Send + 'static> Connected<B> {
    fn new(buffer: B, program: Result<Program>) -> Result<Self> {
        let buffer = ManuallyDrop::new(Box::new(buffer));
        let parts = match program {
            Ok(program) => Some((program, buffer)),
            Err(error) => {
                // After any other error, a peer may have been told where the buffer lies.
                if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) {
                    drop(ManuallyDrop::into_inner(buffer));
                }
                return Err(error);
            }
        };
        Ok(Self { parts, borrow: |buffer, stream| buffer.borrow_mut_on(stream).map(Some) })
    }
}

impl<T: Pod + Send> Connected<GpuBuffer<T>> {
    /// A part of the buffer, to write between steps.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<GpuViewMut<'_, T>> {
        self.parts.as_mut().expect("freeing consumes the value").1.slice_mut(range)
    }
}

impl Connected<()> {
    /// For a binding, whose user keeps the memory.
    pub(super) fn of_program(program: Program) -> Self {
        Self { parts: Some((program, ManuallyDrop::new(Box::new(())))), borrow: |(), _| Ok(None) }
    }
}

impl<B: Send + 'static> Connected<B> {
    fn program(&self) -> &Program {
        &self.parts.as_ref().expect("freeing consumes the value").0
    }

    /// Queues one step, and returns at once. It matches the peers' step of the same number.
    ///
    /// It fails if an earlier step has: see [`check`](Self::check).
    pub fn step(&mut self) -> Result<()> {
        let (program, buffer) = self.parts.as_mut().expect("freeing consumes the value");
        program.stream.check_usable()?;
        let region = (self.borrow)(buffer, &program.stream)?;
        // SAFETY: the buffer and the program stay until the stream has passed a fence behind this.
        let queued = unsafe { program.queue() };
        // Its guard queues the event that later users of the buffer wait for.
        let _ = program.stream.with_raw(|_| drop(region));
        queued
    }

    /// Records one step in the CUDA graph that the stream is capturing. Each launch of the graph
    /// then counts as a step.
    ///
    /// If the ranks are threads of one process, all must have uploaded their graphs before any
    /// launches one, or they may deadlock.
    ///
    /// # Safety
    /// The graph is launched only on this stream, and not after this value has been dropped or
    /// freed. No launch is queued while the buffer is in use, other than in the stream's order.
    pub unsafe fn capture(&mut self) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.program().queue() }
    }

    /// Fails if a step has: a peer has died, finalized or freed its end, or a message was lost. The
    /// stream goes on after that, and the received parts of the buffer then hold anything.
    pub fn check(&self) -> Result<()> {
        self.program().links.check()
    }

    /// The buffer, such as for the kernels between the steps.
    pub fn buffer(&self) -> &B {
        &self.parts.as_ref().expect("freeing consumes the value").1
    }

    /// Waits for the stream, and for the ranks that copy from the buffer to free their ends. It
    /// then gives the buffer back, unless a step has failed.
    pub fn free(mut self) -> Result<B> {
        let links = Arc::clone(&self.program().links);
        self.program().stream.synchronize()?;
        self.parts.iter_mut().for_each(|(program, _)| program.close());
        while !links.is_released()? {
            std::thread::yield_now();
        }
        let (program, buffer) = self.parts.take().expect("freeing consumes the value");
        keeper::free_when_idle(move || drop(program));
        Ok(*ManuallyDrop::into_inner(buffer))
    }
}

impl<B: Send + 'static> Drop for Connected<B> {
    fn drop(&mut self) {
        let Some(parts) = self.parts.take() else { return };
        let (mut fence, mut parts) =
            (Fence::new(parts.0.stream.clone()), Some(ManuallyDrop::new(parts)));
        let mut try_free = move || {
            let Some(held) = parts.as_mut().filter(|_| fence.has_passed()) else { return false };
            held.0.close();
            match held.0.links.is_released() {
                Ok(true) => {}
                // After an error a peer may yet be copying, so the memory is leaked.
                outcome => return outcome.is_err(),
            }
            let (program, buffer) = ManuallyDrop::into_inner(parts.take().expect("it is held"));
            drop(ManuallyDrop::into_inner(buffer));
            keeper::free_when_idle(move || drop(program));
            true
        };
        if !try_free() {
            keeper::repeat(try_free);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Connected<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connected").field(&self.program().stream).finish()
    }
}
