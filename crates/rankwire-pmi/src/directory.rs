//! What the ranks have published, from which a rank fetches a peer's share when it first needs it.

use std::sync::{Arc, Weak};

use crate::Error;
use crate::connection::Connection;
use crate::mapping::Mapping;
use crate::store::Store;

/// Where the shares of other hosts' ranks are kept. The links are weak, so that the launcher's
/// socket closes with the client.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Store(Weak<dyn Store>),
    OurLauncher(Weak<Connection>),
}

/// The shares that the ranks gave to one call of [`Client::publish`](crate::Client::publish).
#[derive(Clone, Debug)]
pub struct Directory {
    pub(crate) source: Source,
    pub(crate) round: u64,
    pub(crate) size: usize,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) neighbours: Vec<usize>,
    /// The neighbours' shares, if they came with the end of the fence.
    pub(crate) near_shares: Vec<Vec<u8>>,
}

impl Directory {
    /// What `rank` published. It waits for the launcher, but not for any rank, and keeps no copy.
    ///
    /// Any thread may call it until the client is finalized or dropped, also during a barrier and
    /// from that barrier's closure.
    ///
    /// # Panics
    /// If the job has no such rank.
    pub fn get(&self, rank: usize) -> Result<Vec<u8>, Error> {
        assert!(rank < self.size, "a job of {} ranks has no rank {rank}", self.size);
        let place = self.neighbours.binary_search(&rank).ok();
        if let Some(share) = place.and_then(|place| self.near_shares.get(place)) {
            return Ok(share.clone());
        }
        match &self.source {
            Source::Store(store) => store.upgrade().ok_or(Error::Left)?.get(self.round, rank),
            Source::OurLauncher(connection) => {
                let request = format!("cmd=rw_get round={} rank={rank}", self.round);
                Ok(connection.upgrade().ok_or(Error::Left)?.call(&request, "rw_got")?.payload)
            }
        }
    }

    /// The ranks that the launcher has put on this rank's host, in order and this one included.
    /// If the launcher does not say, they are all ranks.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// The launcher's number for the host of `rank`, or 0 if it does not say. It costs no request.
    pub fn host_of(&self, rank: usize) -> usize {
        self.mapping.host_of(rank)
    }
}

/// The launcher's news of dead ranks, in a job that goes on without them.
#[derive(Clone, Debug)]
pub struct Failures(pub(crate) Weak<Connection>);

impl Failures {
    /// The ranks that are known to have failed. Their processes have ended, or their host is lost.
    ///
    /// The list only grows, and has the same order on every rank. A call does not wait, and costs
    /// one system call when there is no news; news may take two calls to show. Any thread may call.
    pub fn ranks(&self) -> Result<Vec<usize>, Error> {
        self.0.upgrade().ok_or(Error::Left)?.failed_ranks()
    }
}
