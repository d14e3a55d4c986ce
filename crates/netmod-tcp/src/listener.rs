//! Takes connections, and lets through only those whose first bytes prove the secret.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::address::{Address, Hello, Name, own_host, prepare, random};

/// Further callers wait in the kernel, so that strangers cannot use up the descriptors.
const MOST_UNPROVEN: usize = 128;

/// A caller that has said nothing for so long gives way to one that waits.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Listener {
    pub address: Address,
    socket: TcpListener,
    /// Oldest first.
    unproven: VecDeque<Caller>,
    /// Readable when there is a new caller, or one has spoken.
    events: OwnedFd,
}

struct Caller {
    stream: TcpStream,
    since: Instant,
    hello: Hello,
    heard: usize,
}

impl Listener {
    pub fn open(interface: Option<&str>) -> io::Result<Self> {
        let socket = TcpListener::bind((own_host(interface)?, 0))?;
        // All ranks of a job may call while this one computes. The kernel lowers it to its limit.
        rustix::net::listen(&socket, i32::MAX)?;
        socket.set_nonblocking(true)?;
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, &socket, EventData::new_u64(0), EventFlags::IN)?;
        let address = Address::new(socket.local_addr()?, random()?);
        Ok(Self { address, socket, unproven: VecDeque::new(), events })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// The callers that have proved the secret since the last call. Any other is told nothing.
    pub fn admit(&mut self) -> io::Result<Vec<(Name, TcpStream)>> {
        self.take_callers()?;
        let mut admitted = Vec::new();
        for mut caller in std::mem::take(&mut self.unproven) {
            let is_whole = caller.listen();
            if is_whole == Some(false) {
                self.unproven.push_back(caller);
                continue;
            }
            epoll::delete(&self.events, &caller.stream)?;
            let [name, proof] = caller.hello;
            // As one number, so that the time taken does not tell how many bytes were right.
            let [given, due] = [proof, self.address.hello(name)[1]].map(u128::from_ne_bytes);
            if is_whole.is_some() && given == due {
                admitted.push((name, caller.stream));
            } else {
                tracing::info!("dropped a connection that did not prove the secret");
            }
        }
        Ok(admitted)
    }

    fn take_callers(&mut self) -> io::Result<()> {
        while self.unproven.len() < MOST_UNPROVEN || self.unproven[0].since.elapsed() > PATIENCE {
            let stream = match self.socket.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            if self.unproven.len() == MOST_UNPROVEN
                && let Some(oldest) = self.unproven.pop_front()
            {
                epoll::delete(&self.events, &oldest.stream)?;
            }
            prepare(&stream)?;
            epoll::add(&self.events, &stream, EventData::new_u64(0), EventFlags::IN)?;
            let caller =
                Caller { stream, since: Instant::now(), hello: Hello::default(), heard: 0 };
            self.unproven.push_back(caller);
        }
        Ok(())
    }
}

impl Caller {
    /// Reads on, and says whether the hello is whole. `None` if the caller has hung up.
    fn listen(&mut self) -> Option<bool> {
        match self.stream.read(&mut self.hello.as_flattened_mut()[self.heard..]) {
            Ok(0) => return None,
            Ok(len) => self.heard += len,
            Err(error) => (error.kind() == ErrorKind::WouldBlock).then_some(())?,
        }
        Some(self.heard == size_of::<Hello>())
    }
}
