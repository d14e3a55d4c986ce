//! A rank's end of start-up, under any launcher.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::connection::Connection;
use crate::directory::{Directory, Failures, Source};
use crate::environment::{self, Invitation};
use crate::line::field;
use crate::mapping::Mapping;
use crate::pmix::Pmix;
use crate::spawn::{self, Spawn};
use crate::store::{Pmi1, Store};
use crate::{Error, Inquiries, Secret, extension, frame, names};

/// How long [`Client::barrier_while`] sleeps between calls of its closure, at least and at most.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// What `rankwire run` offers beyond PMI-1.
#[derive(Debug)]
struct Extensions {
    connection: Arc<Connection>,
    has_directory: bool,
    keeps_going: bool,
    spawns: bool,
    is_spawned: bool,
    inquiries_taken: bool,
}

/// A rank's connection to its launcher.
///
/// Dropping it without [`finalize`](Self::finalize) tells the launcher that the rank has failed.
#[derive(Debug)]
pub struct Client {
    store: Arc<dyn Store>,
    rank: usize,
    size: usize,
    /// Counts fences with data, since a key may be put only once.
    round: u64,
    extensions: Option<Extensions>,
    secret: Option<Secret>,
    mapping: Option<Arc<Mapping>>,
}

impl Client {
    /// Joins the job that this process was launched in; `None` if it was started alone.
    ///
    /// It is an error to join twice, to be the child of a rank that has joined, or to be one of
    /// several processes under a launcher that speaks neither PMI-1 nor PMIx.
    pub fn from_env() -> Result<Option<Client>, Error> {
        let lookup = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        match environment::invitation(lookup)? {
            None => Ok(None),
            Some(Invitation::Socket { descriptor, rank, size }) => {
                Client::join(environment::claim_socket(descriptor)?, rank, size).map(Some)
            }
            Some(Invitation::Pmix) => {
                let pmix = Pmix::join()?;
                let (rank, size) = (pmix.rank(), pmix.size());
                Ok(Some(Client::new(Arc::new(pmix), rank, size)))
            }
        }
    }

    /// Joins a job over a socket that the caller has connected to its launcher.
    pub fn join(socket: UnixStream, rank: usize, size: usize) -> Result<Client, Error> {
        let connection = Arc::new(Connection::new(socket)?);
        let request = "cmd=init pmi_version=1 pmi_subversion=1";
        let welcome = connection.call(request, "response_to_init")?.line;
        let secret = field(&welcome, "secret").and_then(Secret::from_hex);
        if secret.is_none() || field(&welcome, "rankwire") != Some(extension::VERSION) {
            return Ok(Client::new(Arc::new(Pmi1::open(connection, rank)?), rank, size));
        }
        let store = Arc::new(Pmi1::of_our_launcher(connection.clone(), rank));
        let offers = |name| field(&welcome, name) == Some("1");
        let extensions = Some(Extensions {
            connection,
            has_directory: offers("directory"),
            keeps_going: offers("keep_going"),
            spawns: offers("spawn"),
            is_spawned: offers("spawned"),
            inquiries_taken: false,
        });
        Ok(Client { extensions, secret, ..Client::new(store, rank, size) })
    }

    fn new(store: Arc<dyn Store>, rank: usize, size: usize) -> Client {
        Client { store, rank, size, round: 0, extensions: None, secret: None, mapping: None }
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
    pub fn program_index(&self) -> Option<usize> {
        self.store.program_index()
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
            self.store.put(self.round, &Secret::random().map_err(Error::NoRandomness)?.0)?;
        }
        self.store.fence(&mut || LONGEST_NAP)?;
        let bytes = self.store.get(self.round, 0)?.try_into();
        let bytes = bytes.map_err(|_| Error::bad_reply("cmd=get", "a secret of another length"))?;
        self.secret = Some(Secret(bytes));
        Ok(bytes)
    }

    /// Opens the socket for hang reports and traces. `None` under another launcher, and after the
    /// first call.
    pub fn take_inquiries(&mut self) -> Option<Inquiries> {
        let extensions = self.extensions.as_mut()?;
        if std::mem::replace(&mut extensions.inquiries_taken, true) {
            return None;
        }
        extensions.connection.open_socket("cmd=rw_inquiries").ok().map(Inquiries::new)
    }

    /// The news of dead ranks. `None` unless the launcher was told to let the job outlive them.
    pub fn failures(&self) -> Option<Failures> {
        let extensions = self.extensions.as_ref().filter(|offered| offered.keeps_going)?;
        Some(Failures(Arc::downgrade(&extensions.connection)))
    }

    /// Leaves `bytes` with the launcher for any rank to fetch, and waits until all ranks have left
    /// theirs. What a rank receives grows with the ranks on its host, not with the job.
    pub fn publish(&mut self, bytes: &[u8]) -> Result<Directory, Error> {
        self.round += 1;
        let (round, size) = (self.round, self.size);
        if let Some(Extensions { connection, has_directory: true, .. }) = &self.extensions {
            let request = format!("cmd=rw_publish round={round} len={}", bytes.len());
            let reply = connection.fence((&request, bytes), "rw_published", || LONGEST_NAP)?;
            let read = || {
                let mut near_shares = extension::split_shares(&reply.payload)?;
                let mapping = Arc::new(Mapping::parse(str::from_utf8(&near_shares.pop()?).ok()?)?);
                let neighbours = mapping.neighbours(self.rank, size);
                let source = Source::OurLauncher(Arc::downgrade(connection));
                let fits = neighbours.len() == near_shares.len();
                fits.then_some(Directory { source, round, size, mapping, neighbours, near_shares })
            };
            return read().ok_or_else(|| Error::bad_reply(&request, &reply.line));
        }
        self.store.put(round, bytes)?;
        self.store.fence(&mut || LONGEST_NAP)?;
        let mapping = match &self.mapping {
            Some(mapping) => mapping.clone(),
            None => self.mapping.insert(Arc::new(self.store.mapping()?)).clone(),
        };
        let neighbours = mapping.neighbours(self.rank, size);
        let source = Source::Store(Arc::downgrade(&self.store));
        Ok(Directory { source, round, size, mapping, neighbours, near_shares: Vec::new() })
    }

    /// Gives `bytes` to every rank and returns every rank's, in rank order. All ranks must call it.
    /// Its cost on each grows with the job, which that of [`publish`](Self::publish) does not.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        if let Some(Extensions { connection, .. }) = &self.extensions {
            let request = format!("cmd=rw_gather len={}", bytes.len());
            let reply = connection.fence((&request, bytes), "rw_gathered", || LONGEST_NAP)?;
            let shares = extension::split_shares(&reply.payload);
            let shares = shares.filter(|shares| shares.len() == self.size);
            return shares.ok_or_else(|| Error::bad_reply(&request, &reply.line));
        }
        self.round += 1;
        self.store.put(self.round, bytes)?;
        self.store.fence(&mut || LONGEST_NAP)?;
        let share = |rank| match rank == self.rank {
            true => Ok(bytes.to_vec()),
            false => self.store.get(self.round, rank),
        };
        (0..self.size).map(share).collect()
    }

    /// Waits for all ranks that have not failed, and calls `idle` meanwhile: the longer it waits,
    /// the less often, so that early ranks leave the cores to late ones.
    pub fn barrier_while(&mut self, mut idle: impl FnMut()) -> Result<(), Error> {
        let start = Instant::now();
        self.store.barrier(&mut || {
            idle();
            (start.elapsed() / 2).clamp(SHORTEST_NAP, LONGEST_NAP)
        })
    }

    /// How many ranks the job's hosts have slots for. `None` under another launcher.
    pub fn universe_size(&self) -> Option<usize> {
        let size = |reply: &str| field(reply, "size")?.parse().ok();
        self.extensions
            .as_ref()?
            .connection
            .ask("cmd=get_universe_size", "universe_size", size)
            .ok()
    }

    /// Has the launcher start a further job, and waits until every rank of that has joined it. It
    /// calls `idle` meanwhile. One rank calls it, not all.
    ///
    /// The launcher waits for both jobs, and ends both if either fails. If the error is
    /// [`Error::NotOffered`], [`Offspring`](spawn::Offspring) can start the job.
    pub fn spawn_while(&mut self, spawn: &Spawn, mut idle: impl FnMut()) -> Result<(), Error> {
        let (connection, payload) = (self.spawner("spawning")?, frame::encode(&spawn.anchored()?));
        if payload.len() > extension::GATHER_LIMIT {
            return Err(Error::SpawnFailed("its arguments and variables are too long".into()));
        }
        let nap = || {
            idle();
            spawn::NAP
        };
        let request = format!("cmd=rw_spawn len={}", payload.len());
        match &connection.fence((&request, &payload), "rw_spawned", nap)?.payload[..] {
            [] => Ok(()),
            why => Err(Error::SpawnFailed(String::from_utf8_lossy(why).into_owned())),
        }
    }

    /// What the rank that spawned this job gave as [`Spawn::greeting`]. `None` if none did.
    pub fn greeting(&self) -> Result<Option<Vec<u8>>, Error> {
        let Some(Extensions { connection, is_spawned: true, .. }) = &self.extensions else {
            return Ok(None);
        };
        Ok(Some(connection.call("cmd=rw_greeting", "rw_greeted")?.payload))
    }

    /// Publishes `port` for this job and all that are related to it by spawning. False if the name
    /// is in use.
    pub fn publish_name(&self, name: &[u8], port: &[u8]) -> Result<bool, Error> {
        let request = format!("cmd=publish_name service={} port={}", spell(name)?, spell(port)?);
        Ok(self.ask_names(&request)?.is_some())
    }

    /// The port that is published under `name`, if one is.
    pub fn lookup_name(&self, name: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let request = format!("cmd=lookup_name service={}", spell(name)?);
        let port = |reply: String| {
            let port = field(&reply, "port").and_then(|digits| hex::decode(digits).ok());
            port.ok_or_else(|| Error::bad_reply(&request, &reply))
        };
        self.ask_names(&request)?.map(port).transpose()
    }

    /// Takes a name back. False if it is not published.
    pub fn unpublish_name(&self, name: &[u8]) -> Result<bool, Error> {
        Ok(self.ask_names(&format!("cmd=unpublish_name service={}", spell(name)?))?.is_some())
    }

    /// The name service's reply; `None` if it has the name and should not, or the other way round.
    fn ask_names(&self, request: &str) -> Result<Option<String>, Error> {
        let reply = self.spawner("a name service")?.exchange(request, &[])?.line;
        match field(&reply, "rc") {
            Some("0") => Ok(Some(reply)),
            Some("1") => Ok(None),
            _ => Err(Error::bad_reply(request, &reply)),
        }
    }

    fn spawner(&self, service: &'static str) -> Result<&Connection, Error> {
        let extensions = self.extensions.as_ref().filter(|offered| offered.spawns);
        Ok(&extensions.ok_or(Error::NotOffered(service))?.connection)
    }

    /// Asks the launcher to end the whole job with `code`. No answer comes: the caller should flush
    /// its output first, and exit with the same code afterwards.
    pub fn abort(&self, code: i32) {
        self.store.abort(code);
    }

    /// Tells the launcher that this rank is leaving in good order. It does not wait for other ranks.
    pub fn finalize(self) -> Result<(), Error> {
        self.store.finalize()
    }
}

/// A name or a port as one word of a request.
fn spell(bytes: &[u8]) -> Result<String, Error> {
    (bytes.len() <= names::LENGTH_LIMIT)
        .then(|| hex::encode(bytes))
        .ok_or(Error::NameTooLong(bytes.len()))
}
