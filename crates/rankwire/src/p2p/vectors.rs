//! Sends vectors of any [`Datatype`], and receives those of unknown length.

use bytes::Bytes;

use crate::buffer::AnyRoom;
use crate::{Communicator, Datatype, Incoming, Operation, Result, Source, Status, Tag};

fn elements<T: Datatype>(room: &mut dyn AnyRoom) -> Result<Vec<T>> {
    room.take_elements()
}

/// Messages whose receiver need not know their length.
impl Communicator {
    /// As [`send`](Self::send), for elements that need not be plain data.
    pub fn send_vec<T: Datatype>(&self, elements: &[T], to: usize, tag: u32) -> Result<Status> {
        self.send(&*T::to_message(elements), to, tag)
    }

    /// Starts [`send_vec`](Self::send_vec) with a copy of the elements. Plain data needs no copy if
    /// you give its `Vec` to [`isend`](Self::isend).
    pub fn isend_vec<T: Datatype>(&self, elements: &[T], to: usize, tag: u32) -> Operation<Status> {
        self.start_bytes(T::to_message(elements).into_owned(), to, tag)
    }

    pub(super) fn start_bytes(&self, bytes: Vec<u8>, to: usize, tag: u32) -> Operation<Status> {
        Operation::new(self.isend(bytes, to, tag), |request| Ok(request.wait()?.1))
    }

    /// Receives a message of any number of `T`s.
    ///
    /// If its length does not fit `T`, or memory, that is an error and the message stays to be
    /// received. If one of its elements is no valid `T`, that is an error and the message is gone.
    pub fn recv_vec<T: Datatype>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        self.recv_whole::<T, _>(from.into(), tag.into(), elements)
    }

    /// As [`recv_vec`](Self::recv_vec), for a task. Dropping the future loses no message.
    ///
    /// A long message that it had begun to receive is kept for the next matching receive of unknown
    /// length, be that of a vector, bytes or a value, or a stream of them. A probe, or a receive into
    /// your own buffer, no longer sees that message.
    pub async fn recv_vec_async<T: Datatype>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        self.incoming_vecs(from, tag).one().await
    }

    /// The stream of what [`recv_vec`](Self::recv_vec) would give, call after call.
    pub fn incoming_vecs<T: Datatype>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Incoming<Vec<T>> {
        Incoming::new::<T>(self, from.into(), tag.into(), elements)
    }

    /// Receives a message of any length.
    pub fn recv_bytes(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Bytes> {
        self.recv_vec::<u8>(from, tag).map(|(bytes, _)| bytes.into())
    }

    /// As [`recv_bytes`](Self::recv_bytes), for a task. It may be dropped, as
    /// [`recv_vec_async`](Self::recv_vec_async) may.
    pub async fn recv_bytes_async(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Bytes> {
        self.recv_vec_async::<u8>(from, tag).await.map(|(bytes, _)| bytes.into())
    }
}
