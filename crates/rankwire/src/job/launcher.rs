//! How the ranks of a job find each other before they can send.

use std::sync::Arc;

use rankwire_pmi::{Client, Inquiries, Secret};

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

fn error_of(error: rankwire_pmi::Error) -> Error {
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
