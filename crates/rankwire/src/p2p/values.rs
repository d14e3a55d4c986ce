//! Sends `serde` values, as MessagePack with field names, so that a wrong type is an error.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Call;
use crate::{Communicator, Error, ErrorKind, Incoming, Operation, Result, Source, Status, Tag};

pub(crate) fn encode(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|error| Error::invalid(format!("the value cannot be serialized: {error}")))
}

pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let mismatch = |cause: &dyn std::fmt::Display| {
        let wanted = std::any::type_name::<T>();
        let text = format!("the message is not a {wanted} that was sent as a value: {cause}");
        Error::new(ErrorKind::Mismatch, text)
    };
    let value = rmp_serde::from_read(&mut bytes).map_err(|error| mismatch(&error))?;
    bytes.is_empty().then_some(value).ok_or_else(|| mismatch(&"it goes on"))
}

/// Messages that hold one `serde` value.
impl Communicator {
    /// Sends any value that `serde` can write, for [`recv_value`](Self::recv_value).
    pub fn send_value(
        &self,
        value: &(impl Serialize + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<Status> {
        self.send(&Call::send(to, tag).explain(&self.context, encode(value))?, to, tag)
    }

    /// Starts [`send_value`](Self::send_value). The value has been serialized when this returns.
    pub fn isend_value(
        &self,
        value: &(impl Serialize + ?Sized),
        to: usize,
        tag: u32,
    ) -> Operation<Status> {
        let bytes = Call::send(to, tag).explain(&self.context, encode(value));
        bytes.map_or_else(Operation::failed, |bytes| self.start_bytes(bytes, to, tag))
    }

    /// Receives what [`send_value`](Self::send_value) sent. A message that is not a `T` is an
    /// error, and is gone.
    pub fn recv_value<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(T, Status)> {
        self.recv_whole::<u8, _>(from.into(), tag.into(), |room| decode(room.bytes()))
    }

    /// As [`recv_value`](Self::recv_value), for a task. It may be dropped, as
    /// [`recv_vec_async`](Self::recv_vec_async) may.
    pub async fn recv_value_async<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(T, Status)> {
        self.incoming_values(from, tag).one().await
    }

    /// The stream of what [`recv_value`](Self::recv_value) would give, call after call.
    pub fn incoming_values<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Incoming<T> {
        Incoming::new::<u8>(self, from.into(), tag.into(), |room| decode(room.bytes()))
    }
}
