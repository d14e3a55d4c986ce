//! Matches arriving messages with posted receives, and fills those.

use ofi_sys::{FI_ADDR_NOTAVAIL, FI_ECANCELED, FI_RECV, FI_REMOTE_CQ_DATA};
use rustix::event::epoll::EventFlags;

use super::{CHUNK, Resources, STEPS, family};
use crate::completions::{Completion, Completions, Context};
use crate::regions::Buffer;
use crate::require;
use crate::sockets::{Gone, Header, Listener, Name, Stream, Waiter};

/// A receive that can still match.
pub struct Posted {
    pub context: Context,
    pub buffer: Buffer,
    pub source: Option<Name>,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub multi: bool,
    /// Bytes given to earlier messages.
    pub used: usize,
}

impl Posted {
    fn matches(&self, header: &Header) -> bool {
        let masked = |tag: Option<u64>| tag.map(|tag| tag | self.ignore);
        masked(self.tag) == masked(header.tag)
            && self.source.is_none_or(|source| source == header.source)
    }
}

/// Where a stream stands in its current message.
enum Stage {
    Header {
        bytes: [u8; Header::LEN],
        filled: usize,
    },
    /// An untagged message with no receive holds up its stream, as on some real providers.
    Unmatched(Header),
    Payload {
        into: Buffer,
        filled: usize,
        completion: Completion,
    },
}

const BETWEEN_MESSAGES: Stage = Stage::Header { bytes: [0; Header::LEN], filled: 0 };

pub struct Receiver {
    listener: Listener,
    streams: Vec<(Stream, Stage)>,
    posted: Vec<Posted>,
    min_multi_receive: usize,
    scratch: Vec<u8>,
}

impl Receiver {
    pub fn new(name: Name, min_multi_receive: usize, waiter: &Waiter) -> Self {
        let (listener, scratch) = (Listener::new(name, waiter), vec![0; CHUNK]);
        Self { listener, streams: Vec::new(), posted: Vec::new(), min_multi_receive, scratch }
    }

    pub fn post(&mut self, receive: Posted) {
        self.posted.push(receive);
    }

    pub fn cancel(&mut self, context: Context, completions: &mut Completions) {
        if let Some(index) = self.posted.iter().position(|posted| posted.context == context) {
            let entry = Completion::new(context, FI_RECV | family(self.posted.remove(index).tag));
            completions.cancel(Completion { error: FI_ECANCELED, ..entry });
        }
    }

    /// A receive whose sender dies stays pending, as it does on real providers.
    pub fn advance(&mut self, resources: &mut Resources, completions: &mut Completions) {
        let mut streams = std::mem::take(&mut self.streams);
        while let Some(stream) = self.listener.accept() {
            streams.push((stream, BETWEEN_MESSAGES));
        }
        streams.retain_mut(|(stream, stage)| {
            let open = self.drain(stream, stage, resources, completions).is_ok();
            let wanted = open && !matches!(stage, Stage::Unmatched(_));
            resources.waiter.watch(stream, EventFlags::IN, wanted);
            open
        });
        self.streams = streams;
    }

    /// Stops only where the stream's descriptor or a new receive announces the next step.
    fn drain(
        &mut self,
        stream: &mut Stream,
        stage: &mut Stage,
        resources: &mut Resources,
        completions: &mut Completions,
    ) -> Result<(), Gone> {
        let mut reads = 0..STEPS;
        loop {
            match stage {
                Stage::Header { bytes, filled: Header::LEN } => {
                    *stage = Stage::Unmatched(Header::decode(bytes));
                }
                Stage::Unmatched(header) => match self.claim(header, resources, completions) {
                    Some(payload) => *stage = payload,
                    None => return Ok(()),
                },
                Stage::Payload { filled, completion, .. } if *filled == completion.len => {
                    completions.finish(*completion);
                    *stage = BETWEEN_MESSAGES;
                }
                _ if reads.next().is_none() => return Ok(()),
                Stage::Header { bytes, filled } => match stream.read(&mut bytes[*filled..])? {
                    0 => return Ok(()),
                    len => *filled += len,
                },
                Stage::Payload { into, filled, completion } => {
                    let wanted = CHUNK.min(completion.len - *filled);
                    let len = stream.read(&mut self.scratch[..wanted])?;
                    if len == 0 {
                        return Ok(());
                    }
                    resources.regions.write(*into, *filled, &self.scratch[..len]);
                    *filled += len;
                }
            }
        }
    }

    /// Gives a message its place in the oldest receive that matches.
    fn claim(
        &mut self,
        header: &Header,
        resources: &Resources,
        completions: &mut Completions,
    ) -> Option<Stage> {
        let &Header { source, len, tag, data } = header;
        let found = self.posted.iter().position(|posted| posted.matches(header));
        if let Some(tag) = tag {
            require!(found.is_some(), "a message with tag {tag:#x} found no posted receive");
        }
        let index = found?;
        let posted = &mut self.posted[index];
        let room = posted.buffer.memory.len() - posted.used;
        require!(len <= room, "truncation: a message of {len} bytes met a receive of {room}");
        let into = Buffer { memory: posted.buffer.memory.part(posted.used, len), ..posted.buffer };
        posted.used += len;

        let source = resources.addresses.iter().position(|&name| name == source);
        let completion = Completion {
            context: posted.context,
            flags: FI_RECV | family(tag) | data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len,
            // libfabric promises `buf` only for a multi-receive.
            address: if posted.multi { into.memory.address() } else { 0 },
            data: data.unwrap_or(0),
            tag: tag.unwrap_or(0),
            source: source.map_or(FI_ADDR_NOTAVAIL, |index| index as u64),
            error: 0,
        };
        let last = !posted.multi || room - len < self.min_multi_receive.max(1);
        completions.promise(posted.context, last);
        if last {
            self.posted.remove(index);
        }
        Some(Stage::Payload { into, filled: 0, completion })
    }
}
