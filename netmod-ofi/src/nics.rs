//! Puts the NICs that this rank should use at the head of the candidates.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Config;
use crate::choice::Candidate;
use crate::fabric::Offering;
use crate::placement::{self, Machine, Place, Seat};

/// The candidates in the order in which they are tried.
pub(crate) struct Order {
    pub candidates: Vec<Candidate>,
    /// How many of the first are this rank's share of the node's NICs.
    pub own: usize,
}

pub(crate) fn arrange(candidates: Vec<Candidate>, config: &Config) -> Order {
    let pool = pool(&candidates, config);
    let (mut first, mut own) = (pool.clone(), 1);
    if pool.len() > 1 {
        let (machine, alone) = (Machine::this(), [own_cpus()]);
        let (ranks, local_rank) = match config.local_rank < config.neighbours.len() {
            true => (&config.neighbours[..], config.local_rank),
            false => (&alone[..], 0),
        };
        let seat = Seat { ranks, local_rank, nics_per_rank: config.nics_per_rank };
        let places = places(&machine, &candidates, &pool);
        let (share, gpu) = placement::share_of_rank(&machine, &places, seat);
        let anchor = gpu.map_or("this rank's cores".into(), |it| format!("GPU {}", it.address));
        tracing::debug!("of {} NICs, taking those nearest {anchor}", pool.len());
        first = share.own.iter().chain(&share.spare).map(|&nic| pool[nic]).collect();
        own = share.own.len();
    }
    let mut numbered: Vec<_> = candidates.into_iter().enumerate().collect();
    numbered
        .sort_by_key(|(index, _)| first.iter().position(|it| it == index).unwrap_or(usize::MAX));
    Order { candidates: numbered.into_iter().map(|(_, candidate)| candidate).collect(), own }
}

/// Each GPU of the node by its PCI address, with the NICs of a rank that uses it.
pub(crate) fn of_gpus(candidates: &[Candidate], config: &Config) -> Vec<(String, Vec<String>)> {
    let (machine, pool) = (Machine::this(), pool(candidates, config));
    let places = places(&machine, candidates, &pool);
    let shares = placement::shares_of_gpus(&machine, &places, config.nics_per_rank);
    let has_tiles = shares.iter().any(|(gpu, _)| gpu.tile > 0);
    let name = |&nic: &usize| candidates[pool[nic]].plain.offering.domain.clone();
    let row = |(gpu, share): (placement::Gpu, placement::Share)| {
        let tile = if has_tiles { format!(" tile {}", gpu.tile) } else { String::new() };
        (gpu.address + &tile, share.own.iter().map(name).collect())
    };
    shares.into_iter().map(row).collect()
}

/// The candidates that ranks share out: one for each NIC of the best provider.
///
/// Unless the user has named them, only those count that seem to be on the same network as its
/// fastest. Which of a host's TCP interfaces reach each other cannot be known, and psm3 chooses
/// for itself.
fn pool(candidates: &[Candidate], config: &Config) -> Vec<usize> {
    let offering = |index: usize| &candidates[index].plain.offering;
    let (best, are_named) = (offering(0), !config.nics.is_empty());
    if !are_named && (best.is_slow() || best.core() == "psm3") {
        return vec![0];
    }
    let alike: Vec<_> =
        (0..candidates.len()).filter(|&it| offering(it).speaks_like(best)).collect();
    let fastest = alike.iter().map(|&it| offering(it)).rev().max_by_key(|it| it.nic.speed);
    let network = |it: &Offering| (it.fabric.clone(), it.nic.network.clone(), it.nic.speed);
    let mut pool: Vec<usize> = Vec::new();
    for index in alike {
        let is_new = pool.iter().all(|&it| offering(it).nic.name != offering(index).nic.name);
        if is_new && (are_named || Some(network(offering(index))) == fastest.map(network)) {
            pool.push(index);
        }
    }
    pool.sort_by_key(|&it| config.nics.iter().position(|name| offering(it).is_on(name)));
    pool
}

fn places(machine: &Machine, candidates: &[Candidate], pool: &[usize]) -> Vec<Place> {
    let nics = pool.iter().map(|&index| &candidates[index].plain.offering.nic);
    nics.map(|nic| machine.nic(&nic.name, nic.pci.as_deref())).collect()
}

fn own_cpus() -> [u32; 2] {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cpus = || (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    [cpus().next(), cpus().next_back()].map(|cpu| cpu.unwrap_or(0) as u32)
}
