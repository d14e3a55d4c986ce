//! The neighbour collectives as users call them.

use std::ops::Range;

use super::NeighbourBlocks;
use super::blocks::Cut;
use super::exchange::{Exchange, complete};
use super::plan::Plan;
use crate::layout::Layout;
use crate::request::Held;
use crate::topology::Graph;
use crate::{Buffer, BufferMut, Request, Result};

/// Declares the blocking and the request form of neighbour collectives.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident, $request:ident($($argument:ident: $type:ty),*) => $sent:expr, $received:expr;
    )*) => {$(
        $(#[$doc])*
        pub fn $name<O: BufferMut + ?Sized>(
            &self,
            input: &(impl Buffer<Element = O::Element> + ?Sized),
            output: &mut O,
            $($argument: $type),*
        ) -> Result<()> {
            let blocks = NeighbourBlocks::cut(self, (input, $sent), (output, $received));
            complete(&self.context, &mut self.direct(stringify!($name), blocks))
        }

        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ")")]
        /// as a request, which owns both buffers until it ends.
        pub fn $request<I, O>(&self, input: I, output: O, $($argument: $type),*) -> Request<(I, O)>
        where
            I: Buffer<Element = O::Element> + Send + 'static,
            O: BufferMut + Send + 'static,
        {
            let mut held = Held::new((input, output), I::IS_INLINE || O::IS_INLINE);
            let (input, output) = held.get();
            let blocks = NeighbourBlocks::cut(self, (&*input, $sent), (output, $received));
            Request::start(held, &self.context, Box::new(self.direct(stringify!($name), blocks)))
        }
    )*};
}

/// Neighbour collectives. All ranks start them in the same order, but each waits only for its
/// neighbours. The block of a neighbour beyond the end of a grid is left alone.
///
/// A rank fails if a block does not have the length that it expects. One with bad arguments sends
/// empty blocks, so its neighbours fail too.
impl Graph {
    collectives! {
        /// Sends the input to each destination, and divides the output evenly among the sources.
        neighbour_allgather, ineighbour_allgather() => Cut::Whole, Cut::Even;

        /// As [`neighbour_allgather`](Self::neighbour_allgather), with a range of the output for
        /// each source.
        neighbour_allgatherv, ineighbour_allgatherv(blocks: &[Range<usize>])
            => Cut::Whole, Cut::Ranges(blocks);

        /// Divides the input evenly among the destinations, and the output among the sources.
        neighbour_alltoall, ineighbour_alltoall() => Cut::Even, Cut::Even;

        /// As [`neighbour_alltoall`](Self::neighbour_alltoall), with a range for each neighbour.
        neighbour_alltoallv, ineighbour_alltoallv(sent: &[Range<usize>], received: &[Range<usize>])
            => Cut::Ranges(sent), Cut::Ranges(received);

        /// As [`neighbour_alltoall`](Self::neighbour_alltoall), with a layout for each neighbour.
        neighbour_alltoallw, ineighbour_alltoallw(sent: &[Layout], received: &[Layout])
            => Cut::Layouts(sent), Cut::Layouts(received);
    }

    /// Exchanges a binding's blocks, and blocks until that has ended.
    #[doc(hidden)]
    pub fn exchange_blocks(&self, name: &'static str, blocks: NeighbourBlocks) -> Result<()> {
        complete(&self.context, &mut self.direct(name, Ok(blocks)))
    }

    /// Starts to exchange a binding's blocks. The request keeps `owner` until it has ended.
    #[doc(hidden)]
    pub fn start_blocks<B: Send>(
        &self,
        name: &'static str,
        blocks: NeighbourBlocks,
        owner: B,
    ) -> Request<B> {
        let exchange = Box::new(self.direct(name, Ok(blocks)));
        Request::start(Held::new(owner, false), &self.context, exchange)
    }

    fn direct(&self, name: &'static str, blocks: Result<NeighbourBlocks>) -> Exchange {
        let plan_of = |blocks| Plan::direct(&self.context, &self.edges, blocks);
        let (plan, error) = match blocks.and_then(|it| it.checked(self)).and_then(plan_of) {
            Ok(plan) => (plan, None),
            Err(error) => (plan_of(NeighbourBlocks::empty(self)).unwrap_or_default(), Some(error)),
        };
        let mut exchange = Exchange::new(self, name, plan);
        (exchange.error, exchange.may_receive_less) = (error, self.context.allows_spare_room());
        exchange
    }
}
