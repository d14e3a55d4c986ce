//! The collectives of vectors whose lengths only their senders know.

use std::convert::identity;

use super::sized::{Shape, only};
use crate::buffer::from_message;
use crate::{Communicator, Datatype, Operation, Result};

/// [Collectives](crate::collective) that return the vectors that arrived.
impl Communicator {
    /// Gives every rank the root's elements, however many they are. Those of other ranks are ignored.
    pub fn broadcast_vec<T: Datatype>(&self, elements: &[T], root: usize) -> Result<Vec<T>> {
        self.ibroadcast_vec(elements, root).wait()
    }

    /// Starts [`broadcast_vec`](Self::broadcast_vec), with a copy of its input.
    pub fn ibroadcast_vec<T: Datatype>(&self, elements: &[T], root: usize) -> Operation<Vec<T>> {
        let input = (1, |_| Ok(T::to_message(elements)));
        self.start_sized(("broadcast_vec", Shape::Broadcast(root)), input, from_message, only)
    }

    /// Gives the root each rank's elements, in the order of the ranks. The others get an empty list.
    pub fn gather_vec<T: Datatype>(&self, elements: &[T], root: usize) -> Result<Vec<Vec<T>>> {
        self.igather_vec(elements, root).wait()
    }

    /// Starts [`gather_vec`](Self::gather_vec), with a copy of its input.
    pub fn igather_vec<T: Datatype>(&self, elements: &[T], root: usize) -> Operation<Vec<Vec<T>>> {
        let input = (1, |_| Ok(T::to_message(elements)));
        self.start_sized(("gather_vec", Shape::Gather(root)), input, from_message, identity)
    }

    /// Gives every rank each rank's elements, in the order of the ranks.
    pub fn allgather_vec<T: Datatype>(&self, elements: &[T]) -> Result<Vec<Vec<T>>> {
        self.iallgather_vec(elements).wait()
    }

    /// Starts [`allgather_vec`](Self::allgather_vec), with a copy of its input.
    pub fn iallgather_vec<T: Datatype>(&self, elements: &[T]) -> Operation<Vec<Vec<T>>> {
        let input = (1, |_| Ok(T::to_message(elements)));
        self.start_sized(("allgather_vec", Shape::Allgather), input, from_message, identity)
    }

    /// Gives rank `i` the root's `parts[i]`. The parts of other ranks are ignored.
    pub fn scatter_vec<T: Datatype>(
        &self,
        parts: &[impl AsRef<[T]>],
        root: usize,
    ) -> Result<Vec<T>> {
        self.iscatter_vec(parts, root).wait()
    }

    /// Starts [`scatter_vec`](Self::scatter_vec), with a copy of its input.
    pub fn iscatter_vec<T: Datatype>(
        &self,
        parts: &[impl AsRef<[T]>],
        root: usize,
    ) -> Operation<Vec<T>> {
        let input = (parts.len(), |rank: usize| Ok(T::to_message(parts[rank].as_ref())));
        self.start_sized(("scatter_vec", Shape::Scatter(root)), input, from_message, only)
    }

    /// Sends `parts[i]` to rank `i`, and gives what each rank sent to this one, in their order.
    pub fn alltoall_vec<T: Datatype>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        self.ialltoall_vec(parts).wait()
    }

    /// Starts [`alltoall_vec`](Self::alltoall_vec), with a copy of its input.
    pub fn ialltoall_vec<T: Datatype>(&self, parts: &[impl AsRef<[T]>]) -> Operation<Vec<Vec<T>>> {
        let input = (parts.len(), |rank: usize| Ok(T::to_message(parts[rank].as_ref())));
        self.start_sized(("alltoall_vec", Shape::Alltoall), input, from_message, identity)
    }
}
