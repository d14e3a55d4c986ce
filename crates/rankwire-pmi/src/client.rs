//! A rank's end of the protocol: blocking, with one request in flight at a time.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send};

use crate::line::{self, field};
use crate::{Error, environment};

/// How long [`Client::barrier_while`] sleeps between calls of its closure.
const IDLE_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// Room in a `put` line for all but the store's name and the value: field names and our key.
const PUT_OVERHEAD: usize = 100;

/// A rank's connection to its launcher.
///
/// Dropping it without [`finalize`](Self::finalize) tells the launcher that the rank has failed.
#[derive(Debug)]
pub struct Client {
    socket: UnixStream,
    received: Vec<u8>,
    rank: usize,
    size: usize,
    store: String,
    /// The most characters that one `put` carries.
    value_limit: usize,
    /// Counts gathers, since a key may be put only once.
    round: u64,
}

impl Client {
    /// Joins the job that this process was launched in; `None` if it was started alone.
    ///
    /// It is an error to join twice, to be the child of a rank that has joined, or to be one of
    /// several processes under a launcher that does not speak PMI-1.
    pub fn from_env() -> Result<Option<Client>, Error> {
        let lookup = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let Some(invitation) = environment::invitation(lookup)? else { return Ok(None) };
        let socket = environment::claim_socket(invitation.descriptor)?;
        Client::join(socket, invitation.rank, invitation.size).map(Some)
    }

    /// Joins a job over a socket that the caller has connected to its launcher.
    pub fn join(socket: UnixStream, rank: usize, size: usize) -> Result<Client, Error> {
        socket.set_nonblocking(false)?;
        let (received, store) = (Vec::new(), String::new());
        let mut client = Client { socket, received, rank, size, store, value_limit: 0, round: 0 };
        client.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        client.store = client.ask("cmd=get_my_kvsname", "my_kvsname", |reply| {
            field(reply, "kvsname").map(str::to_owned)
        })?;
        let room = line::REQUEST_LIMIT.saturating_sub(PUT_OVERHEAD + client.store.len());
        client.value_limit = client.ask("cmd=get_maxes", "maxes", |reply| {
            // The advertised maximum counts a C string's terminator.
            let advertised = field(reply, "vallen_max")?.parse::<usize>().ok()?.checked_sub(1)?;
            Some(advertised.min(room)).filter(|&limit| limit >= 32)
        })?;
        Ok(client)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Gives `bytes` to every rank and returns every rank's, in rank order. All ranks must call it.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.round += 1;
        // Hex, because launchers cut a value at a space. The length tells readers when to stop.
        let text = format!("{}:{}", bytes.len(), hex::encode(bytes));
        for (part, start) in (0..text.len()).step_by(self.value_limit).enumerate() {
            let value = &text[start..text.len().min(start + self.value_limit)];
            let request = format!("cmd=put {} value={value}", self.key(self.rank, part));
            self.call(&request, "put_result")?;
        }
        self.call("cmd=barrier_in", "barrier_out")?;
        (0..self.size)
            .map(|rank| if rank == self.rank { Ok(bytes.to_vec()) } else { self.fetch(rank) })
            .collect()
    }

    /// Waits for all ranks, calling `idle` several times a millisecond meanwhile.
    pub fn barrier_while(&mut self, mut idle: impl FnMut()) -> Result<(), Error> {
        let request = "cmd=barrier_in";
        self.send(request)?;
        loop {
            idle();
            match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&IDLE_INTERVAL)) {
                Ok(0) | Err(Errno::INTR) => {}
                Ok(_) => return self.receive(request, "barrier_out").map(drop),
                Err(errno) => return Err(io::Error::from(errno).into()),
            }
        }
    }

    /// Asks the launcher to end the whole job with `code`. No answer comes: the caller should flush
    /// its output first, and exit with the same code afterwards.
    pub fn abort(&self, code: i32) {
        // A launcher that cannot be told is already ending the job.
        let _ = self.send(&format!("cmd=abort exitcode={code}"));
    }

    /// Tells the launcher that this rank is leaving in good order. It does not wait for other ranks.
    pub fn finalize(mut self) -> Result<(), Error> {
        self.call("cmd=finalize", "finalize_ack").map(drop)
    }

    fn key(&self, rank: usize, part: usize) -> String {
        format!("kvsname={} key=rw-{}-{rank}-{part}", self.store, self.round)
    }

    /// Reads what `rank` put in this round.
    fn fetch(&mut self, rank: usize) -> Result<Vec<u8>, Error> {
        let mut request = format!("cmd=get {}", self.key(rank, 0));
        let (digit_count, mut digits) = self.ask(&request, "get_result", |reply| {
            let (len, digits) = field(reply, "value")?.split_once(':')?;
            Some((len.parse::<usize>().ok()?.checked_mul(2)?, digits.to_owned()))
        })?;
        let mut part = 0;
        while digits.len() < digit_count {
            part += 1;
            request = format!("cmd=get {}", self.key(rank, part));
            self.ask(&request, "get_result", |reply| {
                field(reply, "value").filter(|more| !more.is_empty()).map(|more| digits += more)
            })?;
        }
        let bytes = hex::decode(&digits).ok().filter(|_| digits.len() == digit_count);
        bytes.ok_or_else(|| bad_reply(&request, &digits))
    }

    fn ask<T>(
        &mut self,
        request: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let reply = self.call(request, expected)?;
        parse(&reply).ok_or_else(|| bad_reply(request, &reply))
    }

    fn call(&mut self, request: &str, expected: &str) -> Result<String, Error> {
        self.send(request)?;
        self.receive(request, expected)
    }

    /// Sends the line in one write, as Slurm requires, and without risk of SIGPIPE.
    fn send(&self, request: &str) -> io::Result<()> {
        let line = format!("{request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            rest = &rest[retry_on_intr(|| send(&self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    fn receive(&mut self, request: &str, expected: &str) -> Result<String, Error> {
        let reply = loop {
            if let Some(reply) = line::take(&mut self.received) {
                break reply;
            }
            if self.received.len() > line::RECEIVE_LIMIT {
                return Err(bad_reply(request, &String::from_utf8_lossy(&self.received)));
            }
            let mut block = [0; 2048];
            match self.socket.read(&mut block) {
                Ok(0) => return Err(io::Error::other("it closed the socket").into()),
                Ok(len) => self.received.extend_from_slice(&block[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        };
        if field(&reply, "cmd") != Some(expected) || field(&reply, "rc").is_some_and(|rc| rc != "0")
        {
            return Err(bad_reply(request, &reply));
        }
        Ok(reply)
    }
}

fn bad_reply(request: &str, reply: &str) -> Error {
    Error::BadReply { request: line::excerpt(request), reply: line::excerpt(reply) }
}
