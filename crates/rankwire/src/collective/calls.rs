//! The collectives as users call them.

use std::ops::Range;

use rankwire_core::collective::Share;

use super::task::Task;
use super::{InPlace, Input, Op, Output, Reducer};
use crate::request::Held;
use crate::{Buffer, BufferMut, Communicator, Request, Result};

/// Declares the blocking and the request form of collectives that have an input and an output.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident, $request:ident($($argument:ident: $type:ty),*) => |$arguments:ident| $task:expr;
    )*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name<O: BufferMut + ?Sized>(
            &self,
            input: impl Input<O::Element>,
            mut output: &mut O,
            $($argument: $type),*
        ) -> Result<()> {
            self.complete(stringify!($name), &input, &mut output, #[inline(always)] |$arguments| $task)
        }

        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ")")]
        /// as a request, which owns both buffers until it ends.
        pub fn $request<I, O>(&self, input: I, output: O, $($argument: $type),*) -> Request<(I, O)>
        where
            I: Input<O::Element> + Send + 'static,
            O: BufferMut + Send + 'static,
        {
            self.launch(stringify!($name), (input, output), |$arguments| $task)
        }
    )*};
}

/// Collectives. The [module](crate::collective) has the rules that they share.
impl Communicator {
    /// Blocks until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.wait_for_task("barrier", &mut Task::barrier(), Ok(()))
    }

    /// Blocks until every rank has called it, and is no match for a barrier. Errors and hang reports
    /// call it by `name`.
    pub(crate) fn meet_in(&self, name: &'static str) -> Result<()> {
        let greatest = Reducer::<u8>::from(Op::Max).combiner;
        self.complete(name, &InPlace, &mut 0_u8, |it| it.reduce(Share::All, greatest))
    }

    /// Starts a request that ends once every rank has started its own.
    pub fn ibarrier(&self) -> Request<()> {
        self.request("barrier", Held::new((), false), &mut Task::barrier(), Ok(()))
    }

    /// Copies the root's buffer into those of the other ranks, which have the same length.
    /// [`broadcast_vec`](Self::broadcast_vec) is for a length that only the root knows.
    pub fn broadcast(&self, mut buffer: &mut (impl BufferMut + ?Sized), root: usize) -> Result<()> {
        self.complete("broadcast", &InPlace, &mut buffer, |it| it.broadcast(root))
    }

    /// Starts [`broadcast`](Self::broadcast) as a request, which owns the buffer until it ends.
    pub fn ibroadcast<B: BufferMut + Send + 'static>(
        &self,
        mut buffer: B,
        root: usize,
    ) -> Request<B> {
        let mut task = Task::barrier();
        if buffer.as_bool().is_some() {
            let (held, output) = Held::with_bool(buffer, B::as_bool);
            let checked = self.describe_bool(&mut task, Ok(None), output, |it| it.broadcast(root));
            return self.request("broadcast", held, &mut task, checked);
        }
        let mut held = Held::new(buffer, B::IS_INLINE);
        let checked = self.describe(&mut task, &InPlace, held.get(), |it| it.broadcast(root));
        self.request("broadcast", held, &mut task, checked)
    }

    /// Divides the root's input evenly, and gives each rank its block. Other inputs are ignored.
    ///
    /// The root may pass [`InPlace`] as its output, to leave its own block where it is.
    pub fn scatter<I: Buffer + ?Sized>(
        &self,
        input: &I,
        mut output: impl Output<I::Element>,
        root: usize,
    ) -> Result<()> {
        self.complete("scatter", &input, &mut output, |it| it.scatter(None, root))
    }

    /// Starts [`scatter`](Self::scatter) as a request, which owns both buffers until it ends.
    pub fn iscatter<I, O>(&self, input: I, output: O, root: usize) -> Request<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: Output<I::Element> + Send + 'static,
    {
        self.launch("scatter", (input, output), |it| it.scatter(None, root))
    }

    /// As [`scatter`](Self::scatter), with a range of the input for each rank. Only the root's
    /// `blocks` are read.
    pub fn scatterv<I: Buffer + ?Sized>(
        &self,
        input: &I,
        mut output: impl Output<I::Element>,
        blocks: &[Range<usize>],
        root: usize,
    ) -> Result<()> {
        self.complete("scatterv", &input, &mut output, |it| it.scatter(Some(blocks), root))
    }

    /// Starts [`scatterv`](Self::scatterv) as a request, which owns both buffers until it ends.
    pub fn iscatterv<I, O>(
        &self,
        input: I,
        output: O,
        blocks: &[Range<usize>],
        root: usize,
    ) -> Request<(I, O)>
    where
        I: Buffer + Send + 'static,
        O: Output<I::Element> + Send + 'static,
    {
        self.launch("scatterv", (input, output), |it| it.scatter(Some(blocks), root))
    }

    collectives! {
        /// Puts the ranks' inputs, which have one length, side by side in the root's output. Other
        /// outputs are ignored.
        ///
        /// The root may pass [`InPlace`] if its own block is there already.
        gather, igather(root: usize) => |it| it.gather(None, root);

        /// As [`gather`](Self::gather), with a range of the output for each rank. Only the root's
        /// `blocks` are read.
        gatherv, igatherv(blocks: &[Range<usize>], root: usize) => |it| it.gather(Some(blocks), root);

        /// Puts the ranks' inputs, which have one length, side by side in every output.
        ///
        /// A rank may pass [`InPlace`] if its own block is there already.
        allgather, iallgather() => |it| it.allgather(None);

        /// As [`allgather`](Self::allgather), with a range of the output for each rank.
        allgatherv, iallgatherv(blocks: &[Range<usize>]) => |it| it.allgather(Some(blocks));

        /// Divides both buffers evenly. Block `j` of rank `i`'s input goes to block `i` of rank
        /// `j`'s output.
        ///
        /// With [`InPlace`], which all ranks or none must pass, the output's blocks are exchanged.
        alltoall, ialltoall() => |it| it.alltoall(None);

        /// As [`alltoall`](Self::alltoall), with a range of each buffer for each rank. In place,
        /// `sent` is ignored.
        alltoallv, ialltoallv(sent: &[Range<usize>], received: &[Range<usize>])
            => |it| it.alltoall(Some([sent, received]));

        /// Combines the inputs, element by element, into every output. All get the same bits.
        allreduce, iallreduce(reducer: impl Into<Reducer<O::Element>>)
            => |it| it.reduce(Share::All, reducer.into().combiner);

        /// Combines the inputs, element by element, into the root's output. Other outputs are left
        /// alone.
        reduce, ireduce(reducer: impl Into<Reducer<O::Element>>, root: usize)
            => |it| it.reduce(Share::Root(root), reducer.into().combiner);

        /// Combines the inputs, divides the result evenly, and gives each rank its block.
        ///
        /// With [`InPlace`], the output holds the whole input, and the block replaces its start.
        reduce_scatter, ireduce_scatter(reducer: impl Into<Reducer<O::Element>>)
            => |it| it.reduce_scatter(None, reducer.into().combiner);

        /// As [`reduce_scatter`](Self::reduce_scatter), with a count of elements for each rank.
        reduce_scatterv, ireduce_scatterv(counts: &[usize], reducer: impl Into<Reducer<O::Element>>)
            => |it| it.reduce_scatter(Some(counts), reducer.into().combiner);

        /// Gives each rank the inputs of the ranks up to and including itself, combined.
        scan, iscan(reducer: impl Into<Reducer<O::Element>>)
            => |it| it.reduce(Share::Inclusive, reducer.into().combiner);

        /// Gives each rank the inputs of the ranks before it, combined. The output of rank 0 is left
        /// alone.
        exscan, iexscan(reducer: impl Into<Reducer<O::Element>>)
            => |it| it.reduce(Share::Exclusive, reducer.into().combiner);
    }
}
