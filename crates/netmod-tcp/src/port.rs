//! Ports, at which the leaders of two groups meet and swap one message each.
//!
//! The caller proves the secret in the port's name, and the port then does. The caller's message
//! comes first, which shows the port that it has not given up meanwhile. Nothing here blocks: a
//! call that has to wait calls `idle`, and ends with any error of that.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, str};

use rankwire_core::WIRE_VERSION;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::address::{Address, Name, random};
use crate::listener::Listener;

const SCHEME: &str = "rankwire";

/// Ample for the addresses of the largest job.
const LONGEST_MESSAGE: usize = 1 << 30;

/// Ample for a port's name.
const NAME_ROOM: usize = 128;

type Idle<'a> = &'a mut dyn FnMut() -> io::Result<()>;

/// An open port. Dropping it turns away those that wait there.
pub struct Port {
    name: PortName,
    waiting: Mutex<(Listener, VecDeque<(Name, TcpStream)>)>,
}

/// All that a caller needs, the secret too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PortName(Address);

impl Port {
    /// Listens on an interface, or on the one that other hosts most likely reach.
    pub fn open(interface: Option<&str>) -> io::Result<Self> {
        let listener = Listener::open(interface)?;
        Ok(Self { name: PortName(listener.address), waiting: (listener, VecDeque::new()).into() })
    }

    /// Its name.
    pub fn name(&self) -> PortName {
        self.name
    }

    /// Waits for a caller, and gives its message for ours.
    pub fn accept(&self, message: &[u8], idle: Idle) -> io::Result<Vec<u8>> {
        loop {
            let Some((name, stream)) = self.next_caller()? else {
                idle()?;
                continue;
            };
            let (socket, mut is_callers_fault) = (stream.as_fd(), true);
            let idle = &mut || idle().inspect_err(|_| is_callers_fault = false);
            let swapped = write(socket, &self.name.0.answer(name), idle)
                .and_then(|()| read_message(socket, idle))
                .and_then(|theirs| write_message(socket, message, idle).map(|()| theirs));
            match swapped {
                Err(error) if is_callers_fault => tracing::info!("a caller has gone: {error}"),
                outcome => return outcome,
            }
        }
    }

    fn next_caller(&self) -> io::Result<Option<(Name, TcpStream)>> {
        let (listener, callers) = &mut *self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        callers.extend(listener.admit()?);
        Ok(callers.pop_front())
    }

    /// Swaps messages with the process at the other end of a socket, which makes the same call.
    /// Only the names of two ports pass through that socket.
    pub fn join(self, socket: BorrowedFd, message: &[u8], idle: Idle) -> io::Result<Vec<u8>> {
        let (ours, mut theirs) = (format!("{:NAME_ROOM$}", self.name.to_string()), [0; NAME_ROOM]);
        write(socket, ours.as_bytes(), idle)?;
        read(socket, &mut theirs, idle)?;
        let other = PortName::parse(&theirs)?;
        match ours.as_bytes() < &theirs[..] {
            true => self.accept(message, idle),
            false => other.connect(message, Duration::MAX, idle),
        }
    }
}

impl PortName {
    /// Reads what `Display` has written, with any white space around it.
    pub fn parse(text: &[u8]) -> io::Result<Self> {
        let parts = || {
            let rest = str::from_utf8(text).ok()?.trim().strip_prefix(SCHEME)?;
            let (version, rest) = rest.split_once("://")?;
            let (socket, secret) = rest.split_once('/')?;
            let address = Address::new(socket.parse().ok()?, hex::FromHex::from_hex(secret).ok()?);
            Some((version.parse::<u32>().ok()?, address))
        };
        match parts() {
            Some((WIRE_VERSION, address)) => Ok(Self(address)),
            Some((version, _)) => Err(io::Error::other(format!(
                "the port speaks wire version {version} and this rank {WIRE_VERSION}; build both \
                 jobs with one release of rankwire"
            ))),
            None => Err(io::Error::other(
                "that is not the name of a port; pass the whole of what MPI_Open_port gave",
            )),
        }
    }

    /// Waits up to `patience` to be accepted, and gives the port's message for ours.
    pub fn connect(&self, message: &[u8], patience: Duration, idle: Idle) -> io::Result<Vec<u8>> {
        self.call(message, patience, idle).map_err(|error| {
            let cure = match error.kind() {
                ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => "; it is not open",
                ErrorKind::UnexpectedEof => "; it is not open, or its name was not copied exactly",
                _ => "",
            };
            io::Error::new(error.kind(), format!("the port at {}: {error}{cure}", self.0.socket()))
        })
    }

    fn call(&self, message: &[u8], patience: Duration, idle: Idle) -> io::Result<Vec<u8>> {
        let (stream, name, start) = (self.0.dial()?, random()?, Instant::now());
        let (socket, mut answer) = (stream.as_fd(), [0; 16]);
        let text = format!(
            "nobody has accepted in {patience:?}; the hint `timeout` or RANKWIRE_ACCEPT_TIMEOUT \
             allows longer"
        );
        let impatient = &mut || match start.elapsed() > patience {
            true => Err(io::Error::new(ErrorKind::TimedOut, text.as_str())),
            false => idle(),
        };
        write(socket, self.0.hello(name).as_flattened(), impatient)?;
        read(socket, &mut answer, impatient)?;
        if answer != self.0.answer(name) {
            return Err(io::Error::other("what listens there does not know the port's secret"));
        }
        write_message(socket, message, idle)?;
        read_message(socket, idle)
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{WIRE_VERSION}://{}/{}", self.0.socket(), hex::encode(self.0.secret))
    }
}

fn write(socket: BorrowedFd, mut bytes: &[u8], idle: Idle) -> io::Result<()> {
    while !bytes.is_empty() {
        match send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::AGAIN | Errno::INTR) => idle()?,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn read(socket: BorrowedFd, mut room: &mut [u8], idle: Idle) -> io::Result<()> {
    while !room.is_empty() {
        match recv(socket, &mut *room, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it has hung up")),
            Ok((len, _)) => room = &mut room[len..],
            Err(Errno::AGAIN | Errno::INTR) => idle()?,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn write_message(socket: BorrowedFd, message: &[u8], idle: Idle) -> io::Result<()> {
    write(socket, &[&(message.len() as u64).to_le_bytes(), message].concat(), idle)
}

fn read_message(socket: BorrowedFd, idle: Idle) -> io::Result<Vec<u8>> {
    let mut len = [0; 8];
    read(socket, &mut len, idle)?;
    let len = usize::try_from(u64::from_le_bytes(len)).ok().filter(|&len| len <= LONGEST_MESSAGE);
    let mut message = vec![0; len.ok_or(ErrorKind::InvalidData)?];
    read(socket, &mut message, idle).map(|()| message)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn nap() -> io::Result<()> {
        thread::sleep(Duration::from_millis(1));
        Ok(())
    }

    #[test]
    fn a_port_serves_its_caller_and_tells_nobody_else_anything() {
        let port = Port::open(Some("lo")).unwrap();
        let name = PortName::parse(format!(" {}\r\n", port.name()).as_bytes()).unwrap();
        let has_left = name.connect(b"early", Duration::ZERO, &mut nap).unwrap_err();
        assert_eq!(has_left.kind(), ErrorKind::TimedOut);
        let _silent = TcpStream::connect(name.0.socket()).unwrap();
        thread::scope(|scope| {
            let served = scope.spawn(|| port.accept(b"ours", &mut nap).unwrap());
            let (mut stranger, mut heard) = (TcpStream::connect(name.0.socket()).unwrap(), vec![]);
            stranger.write_all(&[7; 32]).unwrap();
            assert_eq!(stranger.read_to_end(&mut heard).unwrap(), 0);
            let guess = PortName(Address::new(name.0.socket(), [0; 16]));
            let refusal = guess.connect(b"guess", LONG, &mut nap).unwrap_err();
            assert!(refusal.to_string().contains("not copied exactly"), "{refusal}");
            assert_eq!(name.connect(b"theirs", LONG, &mut nap).unwrap(), b"ours");
            assert_eq!(served.join().unwrap(), b"theirs");
        });
    }

    #[test]
    fn a_caller_tells_nothing_to_a_listener_without_the_secret() {
        let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
        let name = PortName(Address::new(impostor.local_addr().unwrap(), [1; 16]));
        let caller = thread::spawn(move || name.connect(b"ours", LONG, &mut nap).unwrap_err());
        let (mut stream, mut heard) = (impostor.accept().unwrap().0, Vec::new());
        stream.write_all(&[7; 16]).unwrap();
        assert_eq!(stream.read_to_end(&mut heard).unwrap(), size_of::<crate::address::Hello>());
        assert!(caller.join().unwrap().to_string().contains("does not know"));
    }

    #[test]
    fn a_name_that_is_cut_short_or_of_another_release_is_refused() {
        let name = Port::open(Some("lo")).unwrap().name().to_string();
        assert!((0..name.len()).all(|len| PortName::parse(&name.as_bytes()[..len]).is_err()));
        let other = PortName::parse(name.replace("://", "9://").as_bytes()).err().unwrap();
        assert!(other.to_string().contains("one release"), "{other}");
    }
}
