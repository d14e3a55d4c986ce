//! Shares a node's NICs out among its ranks: nearest the rank's GPU, else nearest its cores.
//!
//! Every rank works out the whole node's shares from the same facts, so no message is needed.

mod gpus;
mod machine;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

pub(crate) use gpus::Gpu;
pub(crate) use machine::{Machine, Place};

/// The most NICs that a rank takes unasked. Each costs an endpoint's memory and a registration.
const MOST_UNASKED: usize = 4;

/// The NUMA distance, then the PCI switches that are shared. Lower is nearer.
type Distance = (u32, Reverse<usize>);

/// One rank among those of its machine.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'a> {
    /// The lowest and highest CPU of each rank.
    pub ranks: &'a [[u32; 2]],
    pub local_rank: usize,
    pub nics_per_rank: Option<usize>,
}

/// The NICs of a rank or a GPU, as indices.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// Those to use, of which the first carries small messages.
    pub own: Vec<usize>,
    /// The others, nearest first, in case none of those opens.
    pub spare: Vec<usize>,
}

/// The share of a rank, and the GPU that decided it.
pub(crate) fn share_of_rank(machine: &Machine, nics: &[Place], seat: Seat) -> (Share, Option<Gpu>) {
    let mut gpus = gpus::list(machine);
    let Some(index) = gpus::of_rank(machine, &gpus, seat.local_rank) else {
        let from_cores = |&cpus: &[u32; 2]| {
            nics.iter().map(|nic| (machine.distance_from_cpus(cpus, nic), Reverse(0))).collect()
        };
        let distances: Vec<_> = seat.ranks.iter().map(from_cores).collect();
        return (share_out(&distances, seat.nics_per_rank).swap_remove(seat.local_rank), None);
    };
    let mut share = shares_of(machine, &gpus, nics, seat.nics_per_rank).swap_remove(index);
    // Ranks that share a GPU start at different NICs of its share.
    let turn = seat.local_rank / gpus.len() % share.own.len();
    share.own.rotate_left(turn);
    (share, Some(gpus.swap_remove(index)))
}

/// The share of each of the node's GPUs.
pub(crate) fn shares_of_gpus(
    machine: &Machine,
    nics: &[Place],
    nics_per_rank: Option<usize>,
) -> Vec<(Gpu, Share)> {
    let gpus = gpus::list(machine);
    let shares = shares_of(machine, &gpus, nics, nics_per_rank);
    gpus.into_iter().zip(shares).collect()
}

/// GPUs that are hidden from this rank get their shares too, since its neighbours use them.
fn shares_of(machine: &Machine, gpus: &[Gpu], nics: &[Place], each: Option<usize>) -> Vec<Share> {
    let between = |gpu: &Gpu, nic: &Place| {
        (machine.distance(&gpu.place, nic), Reverse(gpu.place.bridges_shared_with(nic)))
    };
    let distances: Vec<_> =
        gpus.iter().map(|gpu| nics.iter().map(|nic| between(gpu, nic)).collect()).collect();
    share_out(&distances, each)
}

/// Deals in rounds. `distances` has a row for each taker, with a column for each NIC.
fn share_out(distances: &[Vec<Distance>], each: Option<usize>) -> Vec<Share> {
    let nics = distances.first().map_or(0, Vec::len);
    let mut takers = vec![0_usize; nics];
    let mut shares: Vec<_> =
        distances.iter().map(|_| Share { own: Vec::new(), spare: (0..nics).collect() }).collect();
    for round in 0..each.unwrap_or(MOST_UNASKED).clamp(1, nics.max(1)) {
        for (share, row) in shares.iter_mut().zip(distances) {
            share.spare.sort_by_key(|&nic| (row[nic], takers[nic], nic));
            let Some(&nic) = share.spare.first() else { continue };
            if round == 0 || each.is_some() || (takers[nic] == 0 && row[nic] == row[share.own[0]]) {
                takers[nic] += 1;
                share.own.push(share.spare.remove(0));
            }
        }
    }
    shares
}
