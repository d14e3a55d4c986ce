//! Messages that start together on a stream.

use std::fmt;

use super::messages::Message;
use super::{Region, Stream, StreamBuffer, StreamBufferMut};
use crate::communicator::Context;
use crate::{Error, Result, Source, Tag};

/// The messages of [`OnStream::group`](super::OnStream::group). If one is invalid, none starts.
pub struct Group<'a> {
    context: &'a Context,
    stream: &'a Stream,
    members: Result<Vec<(Message, Region<'a>)>>,
}

impl<'a> Group<'a> {
    pub(super) fn collect(
        context: &'a Context,
        stream: &'a Stream,
        list: impl FnOnce(&mut Self),
    ) -> Result<Vec<(Message, Region<'a>)>> {
        let mut group = Self { context, stream, members: Ok(Vec::new()) };
        list(&mut group);
        // Its buffers are ordered on the stream that the group was made for.
        if !std::ptr::eq(group.context, context) || group.stream != stream {
            return Err(Error::invalid(
                "the group was swapped with that of another stream or communicator; add each \
                 message to the group of the call that is to queue it",
            ));
        }
        group.members
    }

    /// Adds a send of what the buffer holds when the stream gets here.
    pub fn send(&mut self, buffer: &'a impl StreamBuffer, to: usize, tag: u32) {
        self.add(Message::send(self.context, to, tag), |stream| buffer.borrow_on(stream));
    }

    /// Adds a receive, whose message the stream's later work sees.
    pub fn recv(
        &mut self,
        buffer: &'a mut impl StreamBufferMut,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) {
        let message = Message::receive(self.context, from.into(), tag.into());
        self.add(message, |stream| buffer.borrow_mut_on(stream));
    }

    fn add(
        &mut self,
        message: Result<Message>,
        borrow: impl FnOnce(&'a Stream) -> Result<Region<'a>>,
    ) {
        let Ok(members) = &mut self.members else { return };
        let with_region =
            |it: Message| Ok((it, it.call.explain(self.context, borrow(self.stream))?));
        match message.and_then(with_region) {
            Ok(member) => members.push(member),
            Err(error) => self.members = Err(error),
        }
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("stream", self.stream).finish_non_exhaustive()
    }
}
