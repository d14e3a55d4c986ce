//! The collectives of `serde` values.

use std::convert::identity;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sized::{Shape, only};
use crate::p2p::values::{decode, encode};
use crate::{Communicator, Operation, Result};

/// [Collectives](crate::collective) that return the `serde` values that arrived.
impl Communicator {
    /// Gives every rank the root's value. The other ranks may pass `None`.
    pub fn broadcast_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Result<T> {
        self.ibroadcast_value(value, root).wait()
    }

    /// Starts [`broadcast_value`](Self::broadcast_value), with a copy of its input.
    pub fn ibroadcast_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Operation<T> {
        let input = (value.iter().len(), |_| encode(value.expect("it was counted")));
        self.start_sized(("broadcast_value", Shape::Broadcast(root)), input, decode, only)
    }

    /// Gives the root each rank's value, in the order of the ranks. The others get an empty list.
    pub fn gather_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: &T,
        root: usize,
    ) -> Result<Vec<T>> {
        self.igather_value(value, root).wait()
    }

    /// Starts [`gather_value`](Self::gather_value), with a copy of its input.
    pub fn igather_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: &T,
        root: usize,
    ) -> Operation<Vec<T>> {
        let input = (1, |_| encode(value));
        self.start_sized(("gather_value", Shape::Gather(root)), input, decode, identity)
    }

    /// Gives every rank each rank's value, in the order of the ranks.
    pub fn allgather_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: &T,
    ) -> Result<Vec<T>> {
        self.iallgather_value(value).wait()
    }

    /// Starts [`allgather_value`](Self::allgather_value), with a copy of its input.
    pub fn iallgather_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        value: &T,
    ) -> Operation<Vec<T>> {
        let input = (1, |_| encode(value));
        self.start_sized(("allgather_value", Shape::Allgather), input, decode, identity)
    }

    /// Gives rank `i` the root's `values[i]`. The values of other ranks are ignored.
    pub fn scatter_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        values: &[T],
        root: usize,
    ) -> Result<T> {
        self.iscatter_value(values, root).wait()
    }

    /// Starts [`scatter_value`](Self::scatter_value), with a copy of its input.
    pub fn iscatter_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        values: &[T],
        root: usize,
    ) -> Operation<T> {
        let input = (values.len(), |rank: usize| encode(&values[rank]));
        self.start_sized(("scatter_value", Shape::Scatter(root)), input, decode, only)
    }

    /// Sends `values[i]` to rank `i`, and gives what each rank sent to this one, in their order.
    pub fn alltoall_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        values: &[T],
    ) -> Result<Vec<T>> {
        self.ialltoall_value(values).wait()
    }

    /// Starts [`alltoall_value`](Self::alltoall_value), with a copy of its input.
    pub fn ialltoall_value<T: Serialize + DeserializeOwned + 'static>(
        &self,
        values: &[T],
    ) -> Operation<Vec<T>> {
        let input = (values.len(), |rank: usize| encode(&values[rank]));
        self.start_sized(("alltoall_value", Shape::Alltoall), input, decode, identity)
    }
}
