//! What a rank needs of any launcher, and how plain PMI-1 provides it.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::connection::Connection;
use crate::line::{self, field};
use crate::mapping::{self, Mapping};

/// Room in a `put` line for all but the store's name and the value: field names and our key.
const PUT_OVERHEAD: usize = 100;

/// Called while a rank waits in a fence. It says how long to sleep before the next call.
pub(crate) type Idle<'a> = &'a mut dyn FnMut() -> Duration;

/// A launcher's key-value store, in which each rank puts one value in each round.
pub(crate) trait Store: Debug + Send + Sync {
    fn put(&self, round: u64, bytes: &[u8]) -> Result<(), Error>;

    /// Waits for all ranks, after which their values can be read.
    fn fence(&self, idle: Idle) -> Result<(), Error> {
        self.barrier(idle)
    }

    /// Only waits for all ranks.
    fn barrier(&self, idle: Idle) -> Result<(), Error>;

    /// Any thread may call it, also while another, or this one, is in a fence.
    fn get(&self, round: u64, rank: usize) -> Result<Vec<u8>, Error>;

    /// Which ranks share a host.
    fn mapping(&self) -> Result<Mapping, Error>;

    fn program_index(&self) -> Option<usize>;

    fn abort(&self, code: i32);

    fn finalize(&self) -> Result<(), Error>;
}

/// The store of a launcher that speaks PMI-1.
#[derive(Debug)]
pub(crate) struct Pmi1 {
    connection: Arc<Connection>,
    rank: usize,
    name: String,
    /// The most characters that one `put` carries.
    value_limit: usize,
}

impl Pmi1 {
    /// Asks the launcher for the store's name and limits.
    pub fn open(connection: Arc<Connection>, rank: usize) -> Result<Pmi1, Error> {
        let name = connection.ask("cmd=get_my_kvsname", "my_kvsname", |reply| {
            field(reply, "kvsname").map(str::to_owned)
        })?;
        let room = line::REQUEST_LIMIT.saturating_sub(PUT_OVERHEAD + name.len());
        let value_limit = connection.ask("cmd=get_maxes", "maxes", |reply| {
            // The advertised maximum counts a C string's terminator.
            let advertised = field(reply, "vallen_max")?.parse::<usize>().ok()?.checked_sub(1)?;
            Some(advertised.min(room)).filter(|&limit| limit >= 32)
        })?;
        Ok(Pmi1 { connection, rank, name, value_limit })
    }

    /// Our own launcher has one store, and takes the longest line.
    pub fn of_our_launcher(connection: Arc<Connection>, rank: usize) -> Pmi1 {
        let value_limit = line::REQUEST_LIMIT - PUT_OVERHEAD;
        Pmi1 { connection, rank, name: "job".into(), value_limit }
    }

    fn key(&self, round: u64, rank: usize, part: usize) -> String {
        format!("kvsname={} key=rw-{round}-{rank}-{part}", self.name)
    }
}

impl Store for Pmi1 {
    fn put(&self, round: u64, bytes: &[u8]) -> Result<(), Error> {
        // Hex, because launchers cut a value at a space. The length tells readers when to stop.
        let text = format!("{}:{}", bytes.len(), hex::encode(bytes));
        for (part, start) in (0..text.len()).step_by(self.value_limit).enumerate() {
            let value = &text[start..text.len().min(start + self.value_limit)];
            let request = format!("cmd=put {} value={value}", self.key(round, self.rank, part));
            self.connection.call(&request, "put_result")?;
        }
        Ok(())
    }

    fn barrier(&self, idle: Idle) -> Result<(), Error> {
        self.connection.fence(("cmd=barrier_in", &[]), "barrier_out", idle).map(drop)
    }

    fn get(&self, round: u64, rank: usize) -> Result<Vec<u8>, Error> {
        let mut request = format!("cmd=get {}", self.key(round, rank, 0));
        let (digit_count, mut digits) = self.connection.ask(&request, "get_result", |reply| {
            let (len, digits) = field(reply, "value")?.split_once(':')?;
            Some((len.parse::<usize>().ok()?.checked_mul(2)?, digits.to_owned()))
        })?;
        let mut part = 0;
        while digits.len() < digit_count {
            part += 1;
            request = format!("cmd=get {}", self.key(round, rank, part));
            self.connection.ask(&request, "get_result", |reply| {
                field(reply, "value").filter(|more| !more.is_empty()).map(|more| digits += more)
            })?;
        }
        let bytes = hex::decode(&digits).ok().filter(|_| digits.len() == digit_count);
        bytes.ok_or_else(|| Error::bad_reply(&request, &digits))
    }

    fn mapping(&self) -> Result<Mapping, Error> {
        let request = format!("cmd=get kvsname={} key={}", self.name, mapping::KEY);
        let reply = self.connection.exchange(&request, &[])?;
        // A launcher leaves out a mapping that is too long for one value.
        Ok(field(&reply.line, "value").and_then(Mapping::parse).unwrap_or_default())
    }

    fn program_index(&self) -> Option<usize> {
        let index = |reply: &str| field(reply, "appnum")?.parse().ok();
        self.connection.ask("cmd=get_appnum", "appnum", index).ok()
    }

    fn abort(&self, code: i32) {
        // A launcher that cannot be told is already ending the job.
        let _ = self.connection.send(&format!("cmd=abort exitcode={code}"), &[]);
    }

    fn finalize(&self) -> Result<(), Error> {
        self.connection.call("cmd=finalize", "finalize_ack").map(drop)
    }
}
