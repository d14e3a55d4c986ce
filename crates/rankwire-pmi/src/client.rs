//! A rank's end of the protocol: blocking, with one request in flight at a time.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::line::{self, field};
use crate::{Error, Inquiries, Secret, environment, extension, socket};

/// How long [`Client::barrier_while`] sleeps between calls of its closure, at least and at most.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(100);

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
    /// The launcher is ours, and offers more than PMI-1.
    extended: bool,
    secret: Option<Secret>,
    inquiries_taken: bool,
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
        let mut client = Client {
            socket,
            received: Vec::new(),
            rank,
            size,
            store: String::new(),
            value_limit: 0,
            round: 0,
            extended: false,
            secret: None,
            inquiries_taken: false,
        };
        let welcome = client.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        if field(&welcome, "rankwire") == Some(extension::VERSION)
            && let Some(secret) = field(&welcome, "secret").and_then(Secret::from_hex)
        {
            (client.extended, client.secret) = (true, Some(secret));
            return Ok(client);
        }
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

    /// Which of the programs on the launcher's command line this rank runs, from 0. `None` if the
    /// launcher does not say.
    pub fn program_index(&mut self) -> Option<usize> {
        self.ask("cmd=get_appnum", "appnum", |reply| field(reply, "appnum")?.parse().ok()).ok()
    }

    /// The job's secret: random bytes that only its ranks know.
    ///
    /// Under another launcher rank 0 draws it and the first call is a barrier, so all ranks must
    /// make that call, at the same point among their gathers and barriers.
    pub fn secret(&mut self) -> Result<[u8; 32], Error> {
        if let Some(Secret(bytes)) = self.secret {
            return Ok(bytes);
        }
        self.round += 1;
        if self.rank == 0 {
            self.put(&Secret::random().map_err(Error::NoRandomness)?.0)?;
        }
        self.call("cmd=barrier_in", "barrier_out")?;
        let bytes = self.fetch(0)?.try_into();
        let bytes = bytes.map_err(|_| bad_reply("cmd=get", "a secret of another length"))?;
        self.secret = Some(Secret(bytes));
        Ok(bytes)
    }

    /// Opens the socket for hang reports and traces. `None` under another launcher, and after the
    /// first call.
    pub fn take_inquiries(&mut self) -> Option<Inquiries> {
        if !self.extended || std::mem::replace(&mut self.inquiries_taken, true) {
            return None;
        }
        let (ours, theirs) = UnixStream::pair().ok()?;
        socket::send_with(&self.socket, b"cmd=rw_inquiries\n", theirs.as_fd()).ok()?;
        Some(Inquiries::new(ours))
    }

    /// Gives `bytes` to every rank and returns every rank's, in rank order. All ranks must call it.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        if self.extended {
            return self.gather_at_once(bytes);
        }
        self.round += 1;
        self.put(bytes)?;
        self.call("cmd=barrier_in", "barrier_out")?;
        (0..self.size)
            .map(|rank| if rank == self.rank { Ok(bytes.to_vec()) } else { self.fetch(rank) })
            .collect()
    }

    /// Waits for all ranks, and calls `idle` meanwhile: the longer it waits, the less often, so
    /// that early ranks leave the cores to late ones.
    pub fn barrier_while(&mut self, mut idle: impl FnMut()) -> Result<(), Error> {
        let request = "cmd=barrier_in";
        self.send(request)?;
        let start = Instant::now();
        loop {
            idle();
            let nap = (start.elapsed() / 2).clamp(SHORTEST_NAP, LONGEST_NAP);
            let nap = Timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
            match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&nap)) {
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

    fn gather_at_once(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let request = format!("cmd=rw_gather len={}", bytes.len());
        socket::send_all(&self.socket, &[request.as_bytes(), b"\n", bytes].concat())?;
        let reply = self.receive(&request, "rw_gathered")?;
        let len = field(&reply, "len").and_then(|len| len.parse::<usize>().ok());
        let len = len.filter(|&len| len <= extension::GATHER_LIMIT);
        let len = len.ok_or_else(|| bad_reply(&request, &reply))?;
        let mut gathered: Vec<_> = self.received.drain(..len.min(self.received.len())).collect();
        let known = gathered.len();
        gathered.resize(len, 0);
        self.socket.read_exact(&mut gathered[known..])?;
        extension::split_shares(&gathered, self.size).ok_or_else(|| bad_reply(&request, &reply))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<(), Error> {
        // Hex, because launchers cut a value at a space. The length tells readers when to stop.
        let text = format!("{}:{}", bytes.len(), hex::encode(bytes));
        for (part, start) in (0..text.len()).step_by(self.value_limit).enumerate() {
            let value = &text[start..text.len().min(start + self.value_limit)];
            let request = format!("cmd=put {} value={value}", self.key(self.rank, part));
            self.call(&request, "put_result")?;
        }
        Ok(())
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

    fn send(&self, request: &str) -> io::Result<()> {
        socket::send_all(&self.socket, format!("{request}\n").as_bytes())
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
                Ok(0) => return Err(socket::closed()),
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
