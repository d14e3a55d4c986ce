//! The connection on which a rank reads from one peer.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::TcpStream;

use rankwire_core::{Fragment, MAX_HEAD, Sink, Span};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::{EAGER, PACKET, RECORD_HEAD};

/// Room for several of the largest packets.
pub(crate) const SCRATCH: usize = 4 * EAGER;

/// The posted receives of one peer, by lane.
pub(crate) type Receives<A> = FxHashMap<u64, Fragment<A>>;

pub(crate) struct Inbound {
    pub stream: TcpStream,
    /// The start of a packet, or of a record's head, whose end has not come.
    unfinished: Vec<u8>,
    filling: Option<Filling>,
}

/// A fragment that is arriving.
#[derive(Clone, Copy)]
struct Filling {
    lane: u64,
    len: usize,
    filled: usize,
}

impl Inbound {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, unfinished: Vec::new(), filling: None }
    }

    /// Reads once, and reports what has come whole. After an error nothing more comes.
    pub fn read<A: Copy>(
        &mut self,
        peer: usize,
        receives: &mut Receives<A>,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        if let Some(Filling { lane, len, filled }) = self.filling {
            let came = self.read_into(receives[&lane].span.part(filled, len - filled))?;
            self.advance(Filling { lane, len, filled: filled + came }, receives, sink);
            return Ok(());
        }
        let kept = self.unfinished.len();
        scratch[..kept].copy_from_slice(&self.unfinished);
        let came = outcome(recv(&self.stream, &mut scratch[kept..], RecvFlags::empty()))?;
        let mut rest = &scratch[..kept + came];
        while let Some((head, body)) = rest.split_first_chunk::<RECORD_HEAD>() {
            let [lane, len] = bytemuck::pod_read_unaligned::<[u64; 2]>(head).map(u64::from_le);
            let (len, span) = (len as usize, receives.get(&lane).map(|it| it.span));
            if let Some(span) = span.filter(|span| len <= span.len()) {
                let filled = len.min(body.len());
                span.write(&body[..filled]);
                self.advance(Filling { lane, len, filled }, receives, sink);
                rest = &body[filled..];
            } else if lane != PACKET || len > MAX_HEAD + EAGER {
                return Err(io::Error::new(ErrorKind::InvalidData, "a record is damaged"));
            } else if let Some((packet, after)) = body.split_at_checked(len) {
                sink.packet(peer, packet);
                rest = after;
            } else {
                break;
            }
        }
        rest.clone_into(&mut self.unfinished);
        Ok(())
    }

    fn read_into<A: Copy>(&self, span: Span<A>) -> io::Result<usize> {
        assert!(!span.is_device(), "CPU write to device memory");
        let start = std::ptr::with_exposed_provenance_mut::<MaybeUninit<u8>>(span.address());
        // SAFETY: it is host memory, lent for writing to us alone until its fragment has ended.
        let room = unsafe { std::slice::from_raw_parts_mut(start, span.len()) };
        outcome(recv(&self.stream, room, RecvFlags::empty()))
    }

    fn advance<A>(&mut self, now: Filling, receives: &mut Receives<A>, sink: &mut dyn Sink) {
        self.filling = (now.filled < now.len).then_some(now);
        if self.filling.is_none()
            && let Some(fragment) = receives.remove(&now.lane)
        {
            sink.fragment_done(fragment.token, now.len);
        }
    }
}

/// The bytes that a read has brought. The end of the connection is an error.
fn outcome<T>(read: Result<(T, usize), Errno>) -> io::Result<usize> {
    match read {
        Ok((_, 0)) => Err(ErrorKind::UnexpectedEof.into()),
        Ok((_, len)) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(error) => Err(error.into()),
    }
}
