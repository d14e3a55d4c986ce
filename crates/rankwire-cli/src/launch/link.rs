//! The connection between the launcher and an agent, over the remote shell's stdin and stdout.
//!
//! It carries messages, heartbeats and byte streams. A stream has only a few chunks under way, so a
//! slow reader holds back its writer but never a message.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rankwire_pmi::frame::{self, Frames};
use rustix::io::{ioctl_fionbio, read, write};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::sys;

const CHUNK: usize = 64 * 1024;

/// Chunks of one stream that may be under way.
const WINDOW: usize = 8;

/// Heartbeats within the time that the other end waits for one.
const BEATS: u32 = 5;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame<T> {
    Beat,
    Message(T),
    /// The next bytes of a stream; none at its end.
    Chunk(usize, Vec<u8>),
    /// A chunk of this stream has been delivered.
    Delivered(usize),
    /// The stream's reader has left.
    Refused(usize),
}

/// Why a link ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Broken {
    Closed,
    Silent,
    Garbled,
}

/// One direction of a pipe or socket.
pub struct End(AsyncFd<OwnedFd>);

impl End {
    pub fn reading(descriptor: impl Into<OwnedFd>) -> io::Result<End> {
        End::new(descriptor.into(), Interest::READABLE)
    }

    pub fn writing(descriptor: impl Into<OwnedFd>) -> io::Result<End> {
        End::new(descriptor.into(), Interest::WRITABLE)
    }

    fn new(descriptor: OwnedFd, interest: Interest) -> io::Result<End> {
        ioctl_fionbio(&descriptor, true)?;
        sys::register(descriptor, interest).map(End)
    }

    /// The next bytes, or `None` at the end. Cancelling it loses nothing.
    pub async fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(CHUNK);
        let fill = |end: &OwnedFd| Ok(read(end, rustix::buffer::spare_capacity(&mut bytes))?);
        let len = self.0.async_io(Interest::READABLE, fill).await.ok()?;
        (len > 0).then_some(bytes)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes =
                &bytes[self.0.async_io(Interest::WRITABLE, |end| Ok(write(end, bytes)?)).await?..];
        }
        Ok(())
    }
}

/// The streams of a link. Each direction numbers its own, in the order they are added.
pub struct Link {
    patience: Duration,
    /// Encoded frames from the streams' tasks.
    queue: (mpsc::UnboundedSender<Vec<u8>>, mpsc::UnboundedReceiver<Vec<u8>>),
    windows: Vec<Arc<Semaphore>>,
    sinks: Vec<mpsc::UnboundedSender<Vec<u8>>>,
}

impl Link {
    /// A link that breaks when the other end has been silent for `patience`.
    pub fn new(patience: Duration) -> Link {
        Link { patience, queue: mpsc::unbounded_channel(), windows: Vec::new(), sinks: Vec::new() }
    }

    /// Sends all that `source` gives as the next outgoing stream.
    pub fn send_stream(&mut self, source: End) {
        let (stream, queue) = (self.windows.len(), self.queue.0.clone());
        let window = Arc::new(Semaphore::new(WINDOW));
        self.windows.push(window.clone());
        tokio::spawn(async move {
            while let Ok(permit) = window.acquire().await {
                permit.forget();
                let bytes = source.read().await.unwrap_or_default();
                let is_last = bytes.is_empty();
                if queue.send(frame::encode(&Frame::<()>::Chunk(stream, bytes))).is_err() || is_last
                {
                    break;
                }
            }
        });
    }

    /// Writes the next incoming stream to `sink`. The task says whether the link outlasted it.
    pub fn receive_stream(&mut self, sink: End) -> JoinHandle<bool> {
        let (stream, queue) = (self.sinks.len(), self.queue.0.clone());
        let (sender, mut chunks) = mpsc::unbounded_channel::<Vec<u8>>();
        self.sinks.push(sender);
        tokio::spawn(async move {
            while let Some(bytes) = chunks.recv().await {
                if bytes.is_empty() {
                    return true;
                }
                if sink.write_all(&bytes).await.is_err() {
                    let _ = queue.send(frame::encode(&Frame::<()>::Refused(stream)));
                    return true;
                }
                let _ = queue.send(frame::encode(&Frame::<()>::Delivered(stream)));
            }
            false
        })
    }

    /// Runs the link until it breaks. `frames` holds what was read from `from` beforehand.
    pub async fn run<In: DeserializeOwned, Out: Serialize>(
        self,
        (mut frames, from, to): (Frames, End, End),
        mut outgoing: mpsc::Receiver<Out>,
        mut deliver: impl FnMut(In),
    ) -> Broken {
        let Link { patience, queue: (_open, mut queue), windows, sinks } = self;
        let sending = async {
            loop {
                let bytes = tokio::select! {
                    biased;
                    Some(message) = outgoing.recv() => frame::encode(&Frame::Message(message)),
                    Some(bytes) = queue.recv() => bytes,
                    () = sleep(patience / BEATS) => frame::encode(&Frame::<()>::Beat),
                };
                if to.write_all(&bytes).await.is_err() {
                    // What the other end said before it left is still worth reading.
                    return std::future::pending().await;
                }
            }
        };
        let receiving = async {
            loop {
                let understood = match frames.take() {
                    Ok(Some(Frame::Beat)) => Some(()),
                    Ok(Some(Frame::Message(message))) => Some(message).map(&mut deliver),
                    Ok(Some(Frame::Chunk(stream, bytes))) => {
                        sinks.get(stream).map(|sink| drop(sink.send(bytes)))
                    }
                    Ok(Some(Frame::Delivered(stream))) => {
                        windows.get(stream).map(|window| window.add_permits(1))
                    }
                    Ok(Some(Frame::Refused(stream))) => windows.get(stream).map(|it| it.close()),
                    Ok(None) => match timeout(patience, from.read()).await {
                        Ok(Some(bytes)) => {
                            frames.push(&bytes);
                            continue;
                        }
                        Ok(None) => return Broken::Closed,
                        Err(_) => return Broken::Silent,
                    },
                    Err(frame::Garbled) => None,
                };
                if understood.is_none() {
                    return Broken::Garbled;
                }
            }
        };
        let broken = tokio::select! {
            broken = sending => broken,
            broken = receiving => broken,
        };
        windows.iter().for_each(|window| window.close());
        broken
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::agent::Report;
    use super::super::damage::damaged;
    use super::super::node::News;
    use super::*;

    /// How a link takes `bytes` and then the end of its input, and how many messages it delivers.
    async fn feed(bytes: &[u8]) -> (Broken, usize) {
        let ((from, mut feeder), (_drain, to)) = (io::pipe().unwrap(), io::pipe().unwrap());
        feeder.write_all(bytes).unwrap();
        drop(feeder);
        let mut link = Link::new(Duration::from_secs(60));
        let (source, sink) = io::pipe().unwrap();
        link.send_stream(End::reading(source).unwrap());
        link.receive_stream(End::writing(sink).unwrap());
        let ends = (Frames::default(), End::reading(from).unwrap(), End::writing(to).unwrap());
        let mut count = 0;
        let broken = link.run(ends, mpsc::channel::<()>(1).1, |_: Report| count += 1).await;
        tokio::task::yield_now().await;
        (broken, count)
    }

    #[tokio::test]
    async fn damaged_frames_end_the_link_without_a_panic_or_a_hang() {
        let news = vec![(1, News::Sent(b"cmd=init\n".into())), (300, News::Killed(9))];
        let honest = [
            Frame::Message(Report::News(0, news)),
            Frame::Beat,
            Frame::Chunk(0, b"output".into()),
            Frame::Delivered(0),
            Frame::Refused(0),
            Frame::Message(Report::Idle(0)),
        ];
        let honest = honest.map(|frame| frame::encode(&frame)).concat();
        assert_eq!(feed(&honest).await, (Broken::Closed, 2));
        let mut garbled = 0;
        for (seed, bytes) in damaged(&honest, 2000) {
            let (broken, _) = feed(&bytes).await;
            assert_ne!(broken, Broken::Silent, "seed {seed}");
            garbled += usize::from(broken == Broken::Garbled);
        }
        assert!(garbled > 500, "{garbled}");
    }
}
