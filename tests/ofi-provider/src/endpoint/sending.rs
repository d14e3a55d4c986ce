//! Writes one peer's messages to its stream, in order.

use std::collections::VecDeque;

use ofi_sys::{FI_ECONNRESET, FI_SEND};
use rustix::event::epoll::EventFlags;

use super::{CHUNK, Resources, STEPS, family};
use crate::completions::{Completion, Completions, Context};
use crate::regions::{Buffer, Regions};
use crate::sockets::{Gone, Header, Name, Stream};

pub enum Payload {
    Copied(Vec<u8>),
    /// Read only when its turn comes, which shows up a buffer that was reused too early.
    Lent(Buffer),
}

struct Message {
    header: Header,
    payload: Payload,
    context: Option<Context>,
    /// Bytes that are ready for the stream and not yet in it.
    staged: Vec<u8>,
    /// How much of the payload has been staged.
    offset: usize,
}

impl Message {
    /// Writes what the stream takes. Returns whether the whole message is out.
    fn write(&mut self, stream: &mut Stream, regions: &mut Regions) -> Result<bool, Gone> {
        for _ in 0..STEPS {
            let len = CHUNK.min(self.header.len - self.offset);
            if len > 0 && self.staged.len() < CHUNK {
                match &self.payload {
                    Payload::Copied(bytes) => self.staged.extend(&bytes[self.offset..][..len]),
                    Payload::Lent(from) => regions.read(*from, self.offset, len, &mut self.staged),
                }
                self.offset += len;
            }
            let written = stream.write(&self.staged)?;
            self.staged.drain(..written);
            if self.staged.is_empty() && self.offset == self.header.len {
                return Ok(true);
            }
            if written == 0 {
                break;
            }
        }
        Ok(false)
    }
}

pub struct Link {
    stream: Result<Stream, Gone>,
    messages: VecDeque<Message>,
    awaited: bool,
    /// How many more messages will be lost.
    loses: u64,
}

impl Link {
    pub fn new(peer: Name, loses: u64) -> Self {
        Self { stream: Stream::connect(peer), messages: VecDeque::new(), awaited: false, loses }
    }

    /// Whether a small message could leave at once. If not, the wait object will say when.
    pub fn make_way(&mut self, resources: &mut Resources, completions: &mut Completions) -> bool {
        self.advance(resources, completions);
        let clear = self.is_clear();
        self.awaited |= !clear;
        clear
    }

    /// True once after [`Self::make_way`] has failed, when it would succeed.
    pub fn way_has_cleared(&mut self) -> bool {
        self.awaited && self.is_clear() && std::mem::take(&mut self.awaited)
    }

    fn is_clear(&self) -> bool {
        self.messages.is_empty() && self.stream.as_ref().map_or(true, Stream::is_writable)
    }

    pub fn queue(&mut self, header: Header, payload: Payload, context: Option<Context>) {
        let staged = header.encode();
        self.messages.push_back(Message { header, payload, context, staged, offset: 0 });
    }

    /// A send completes once it is in the stream, where it outlives this process. To a peer that
    /// has closed, a send fails and an inject is lost.
    pub fn advance(&mut self, resources: &mut Resources, completions: &mut Completions) {
        while let Some(message) = self.messages.front_mut() {
            let stream = self.stream.as_mut().ok().filter(|_| self.loses == 0).ok_or(Gone);
            self.loses = self.loses.saturating_sub(1);
            let error = match stream.and_then(|to| message.write(to, &mut resources.regions)) {
                Ok(false) => break,
                Ok(true) => 0,
                Err(Gone) => FI_ECONNRESET,
            };
            if let Some(context) = message.context {
                let flags = FI_SEND | family(message.header.tag);
                completions.promise(context, true);
                completions.finish(Completion { error, ..Completion::new(context, flags) });
            }
            self.messages.pop_front();
        }
        if let Ok(stream) = &mut self.stream {
            let wanted = self.awaited || !self.messages.is_empty();
            resources.waiter.watch(stream, EventFlags::OUT, wanted);
        }
    }
}
