//! Gives communicators workers of their own, so that the threads that use them do not take turns.
//!
//! All ranks of the job open a worker together. So only a communicator that is made from the world
//! gets one, and any other shares its parent's.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::survey::{lookup_in, parts_of, share_of};
use crate::collective::{InPlace, Op};
use crate::progress::{MOST_WORKERS, Progress};
use crate::{Communicator, Error, Result};

/// The most further workers that are opened unasked. Each has its own connections to its peers.
const MOST_ON_ONE_NODE: usize = 16;
const MOST_WITH_NETWORK: usize = 4;

/// Whose turn it is among the workers after the first.
pub(super) struct Rota {
    /// How many this rank would use, and how many all ranks would.
    wanted: usize,
    agreed: OnceLock<usize>,
    turns: AtomicUsize,
    /// Whether every blocking duplicate or split of the world takes a turn.
    is_automatic: AtomicBool,
}

impl Rota {
    /// `setting` counts the first worker too.
    pub fn new(setting: Option<usize>, cores: usize, has_network: bool) -> Self {
        let most = if has_network { MOST_WITH_NETWORK } else { MOST_ON_ONE_NODE };
        let by_cores = if cores > 1 { cores.min(most) } else { 0 };
        let wanted = setting.map_or(by_cores, |all| all.clamp(1, MOST_WORKERS) - 1);
        let (agreed, turns, is_automatic) = Default::default();
        Self { wanted, agreed, turns, is_automatic }
    }
}

impl Communicator {
    /// As [`duplicate`](Self::duplicate), for a thread that will call at the same time as others.
    ///
    /// A duplicate of the world that is made this way has a lock, rings and connections of its own,
    /// as far as the rank has cores for them. Any other shares those of its original.
    pub fn duplicate_for_thread(&self) -> Result<Self> {
        let id = self.agree_on_shared_id("duplicate_for_thread", ())?;
        Ok(self.twin_at(self.next_worker()?, id))
    }

    /// Has all that is made from the world take workers in turn, if every rank `is_threaded`.
    pub(crate) fn spread_over_workers(&self, mut is_threaded: u8) -> Result<()> {
        self.allreduce(InPlace, &mut is_threaded, Op::Min)?;
        self.membership.rota.is_automatic.store(is_threaded != 0, Relaxed);
        Ok(())
    }

    /// The worker of a communicator that all of this one's ranks are making.
    pub(crate) fn worker_of_child(&self) -> Result<Arc<Progress>> {
        match self.membership.rota.is_automatic.load(Relaxed) {
            true => self.next_worker(),
            false => Ok(Arc::clone(&self.context.progress)),
        }
    }

    fn next_worker(&self) -> Result<Arc<Progress>> {
        let (rota, own) = (&self.membership.rota, &self.context.progress);
        if self.context.id != 0 {
            return Ok(Arc::clone(own));
        }
        if rota.agreed.get().is_none() {
            let mut least = rota.wanted;
            self.allreduce(InPlace, &mut least, Op::Min)?;
            rota.agreed.get_or_init(|| least);
        }
        let count = rota.agreed.get().copied().unwrap_or(0);
        let turn = rota.turns.fetch_add(1, Relaxed);
        let index = turn.checked_rem(count).map_or(0, |place| place + 1);
        let opened = if turn < count { self.open_worker(index)? } else { None };
        Ok(opened.unwrap_or_else(|| Arc::clone(self.membership.workers.get(index).unwrap_or(own))))
    }

    /// `None`, on every rank, if any lacks the means.
    fn open_worker(&self, index: usize) -> Result<Option<Arc<Progress>>> {
        let wiring = &self.membership.wiring;
        let excuse =
            |error: Error| tracing::info!("a communicator gets no worker of its own: {error}");
        let endpoints = wiring.open_shm().and_then(|shm| Ok((shm, wiring.open_ofi()?)));
        let endpoints = endpoints.map_err(excuse).ok();
        let are_all = |is_this: bool| -> Result<bool> {
            let mut least = u8::from(is_this);
            self.allreduce(InPlace, &mut least, Op::Min).map(|()| least != 0)
        };
        // The launcher's fence makes no progress, so it may start only once all ranks are here.
        let are_all_open = are_all(endpoints.is_some())?;
        let Some((shm, ofi)) = endpoints.filter(|_| are_all_open) else { return Ok(None) };
        let shares = self.membership.publish(&share_of(&shm.address(), ofi.as_ref()))?;
        let near = wiring.near.iter().map(|&rank| shares.get(rank)).collect::<Result<Vec<_>>>();
        let lookup = lookup_in(Arc::new(shares));
        let engine = near.and_then(|near| {
            wiring.connect((shm, ofi), near.iter().map(|it| parts_of(it).0), lookup)
        });
        let engine = engine.map_err(excuse).ok();
        let are_all_ready = are_all(engine.is_some())?;
        let engine = engine.filter(|_| are_all_ready);
        engine.map(|engine| wiring.start(&self.membership.workers, index, engine)).transpose()
    }
}
