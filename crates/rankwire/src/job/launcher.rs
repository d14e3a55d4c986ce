//! How the ranks of a job find each other before they can send.

use std::sync::Arc;

use rankwire_pmi::{Client, Failures, Inquiries, Secret};

use super::local::Meeting;
use crate::{Error, ErrorKind, Result};

pub(super) enum Launcher {
    Pmi(Client),
    /// Ranks in one process, of which a process started alone is the smallest case.
    Threads {
        meeting: Arc<Meeting>,
        rank: usize,
    },
}

/// What the ranks gave to one call of [`Launcher::publish`]. Any thread may use it, until the rank
/// has finalized, and also from the closure of [`Launcher::barrier_while`].
pub(crate) enum Directory {
    Pmi(rankwire_pmi::Directory),
    Threads { shares: Vec<Vec<u8>>, ranks: Vec<usize> },
}

impl Directory {
    /// What `rank` published. It may wait for the launcher, but never for a rank.
    pub fn get(&self, rank: usize) -> Result<Vec<u8>> {
        match self {
            Self::Pmi(directory) => directory.get(rank).map_err(error_of),
            Self::Threads { shares, .. } => Ok(shares[rank].clone()),
        }
    }

    /// The ranks on this one's host, in order and with it; all ranks, if the launcher does not say.
    pub fn neighbours(&self) -> &[usize] {
        match self {
            Self::Pmi(directory) => directory.neighbours(),
            Self::Threads { ranks, .. } => ranks,
        }
    }
}

pub(super) fn error_of(error: rankwire_pmi::Error) -> Error {
    Error::new(ErrorKind::Launcher, error.to_string())
}

impl Launcher {
    pub fn from_env() -> Result<Self> {
        let alone = || Self::Threads { meeting: Meeting::new(1), rank: 0 };
        Ok(Client::from_env().map_err(error_of)?.map_or_else(alone, Self::Pmi))
    }

    pub fn rank(&self) -> usize {
        match self {
            Self::Pmi(client) => client.rank(),
            Self::Threads { rank, .. } => *rank,
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Pmi(client) => client.size(),
            Self::Threads { meeting, .. } => meeting.size(),
        }
    }

    /// Leaves `bytes` for any rank to fetch, and waits until all ranks have left theirs.
    pub fn publish(&mut self, bytes: &[u8]) -> Result<Directory> {
        if let Self::Pmi(client) = self {
            return client.publish(bytes).map(Directory::Pmi).map_err(error_of);
        }
        Ok(Directory::Threads {
            shares: self.all_gather(bytes)?,
            ranks: (0..self.size()).collect(),
        })
    }

    /// The news of dead ranks, if the launcher lets the job outlive them.
    pub fn failures(&self) -> Option<Failures> {
        match self {
            Self::Pmi(client) => client.failures(),
            Self::Threads { .. } => None,
        }
    }

    /// Gives `bytes` to every rank, and returns every rank's.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self {
            Self::Pmi(client) => client.all_gather(bytes).map_err(error_of),
            Self::Threads { meeting, rank } => meeting.all_gather(*rank, bytes, || {}),
        }
    }

    /// The bytes that only this job's ranks know. All of them must call it.
    pub fn secret(&mut self) -> Result<[u8; 32]> {
        if let Self::Pmi(client) = self {
            return client.secret().map_err(error_of);
        }
        let own = Secret::random().map_err(rankwire_pmi::Error::NoRandomness).map_err(error_of)?;
        Ok(bytemuck::pod_read_unaligned(&self.all_gather(&own.bytes())?[0]))
    }

    pub fn program_index(&mut self) -> Option<usize> {
        match self {
            Self::Pmi(client) => client.program_index(),
            Self::Threads { .. } => None,
        }
    }

    /// The port of the ranks that spawned this job, if any did.
    pub fn parents_port(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Pmi(client) => client.greeting().map_err(error_of),
            Self::Threads { .. } => Ok(None),
        }
    }

    pub fn take_inquiries(&mut self) -> Option<Inquiries> {
        match self {
            Self::Pmi(client) => client.take_inquiries(),
            Self::Threads { .. } => None,
        }
    }

    /// Waits for all ranks, and calls `idle` meanwhile.
    pub fn barrier_while(&mut self, idle: impl FnMut()) -> Result<()> {
        match self {
            Self::Pmi(client) => client.barrier_while(idle).map_err(error_of),
            Self::Threads { meeting, rank } => meeting.all_gather(*rank, &[], idle).map(drop),
        }
    }

    pub fn abort(&self, code: i32) {
        if let Self::Pmi(client) = self {
            client.abort(code);
        }
    }

    pub fn finalize(self) -> Result<()> {
        match self {
            Self::Pmi(client) => client.finalize().map_err(error_of),
            Self::Threads { .. } => Ok(()),
        }
    }
}
