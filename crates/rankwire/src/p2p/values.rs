//! Sends `serde` values, as MessagePack with field names, so that a wrong type is an error.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Call;
use crate::{Communicator, Error, ErrorKind, Result, Source, Status, Tag};

impl Communicator {
    /// Sends any value that `serde` can write, for [`recv_value`](Self::recv_value).
    pub fn send_value(
        &self,
        value: &(impl Serialize + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<Status> {
        let bytes = rmp_serde::to_vec_named(value)
            .map_err(|error| Error::invalid(format!("the value cannot be serialized: {error}")));
        self.send(&Call::send(to, tag).explain(&self.context, bytes)?, to, tag)
    }

    /// Receives what [`send_value`](Self::send_value) sent. A message that is not a `T` is an
    /// error, and is gone.
    pub fn recv_value<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(T, Status)> {
        let (bytes, status) = self.recv_vec::<u8>(from, tag)?;
        let mismatch = |cause: &dyn std::fmt::Display| {
            let wanted = std::any::type_name::<T>();
            let text = format!("the message is not a {wanted} from `send_value`: {cause}");
            Error::new(ErrorKind::Mismatch, text)
        };
        let mut rest = &bytes[..];
        let value = rmp_serde::from_read(&mut rest).map_err(|error| mismatch(&error));
        let value = value
            .and_then(|it| rest.is_empty().then_some(it).ok_or_else(|| mismatch(&"it goes on")));
        let call = Call::receive(status.peer().into(), status.tag().into());
        Ok((call.explain(&self.context, value)?, status))
    }
}
