//! The ids of communicators that span jobs.
//!
//! A job's own ids are shared out by rank, so they collide with another job's. Ranks that connect
//! therefore agree on a *block* of ids that none of them has, and share that out by their places in
//! the new group. All that is made from the group takes its ids from the block.
//!
//! Each member [proposes](SharedIds::propose) a block, and all [claim](SharedIds::claim) the highest.
//! If another thread of some member was faster, they all try again.

use std::collections::BTreeMap;

/// A job's own ids are below this.
pub const FIRST_SHARED_ID: u32 = 1 << 31;

/// The shared ids are in four equal parts, each with blocks of one size. Later blocks are smaller,
/// so that a first connection has many ids and a server has many connections.
const PART: u64 = 1 << 29;
const BLOCK_SIZES: [u64; 4] = [1 << 21, 1 << 19, 1 << 17, 1 << 13];

/// The blocks that a rank has claimed. None is ever used again.
#[derive(Debug, Default)]
pub struct SharedIds {
    /// By their first ids.
    blocks: BTreeMap<u64, Share>,
}

/// The ids of a block that are this rank's to give out.
#[derive(Debug)]
struct Share {
    next: u64,
    step: u64,
}

/// The id that follows a block.
fn end_of(block: u64) -> u64 {
    let part = (block - u64::from(FIRST_SHARED_ID)) / PART;
    block + BLOCK_SIZES[(part as usize).min(BLOCK_SIZES.len() - 1)]
}

impl SharedIds {
    /// The first id of a block above all of this rank's, with so many blocks `skipped`.
    pub fn propose(&self, skipped: usize) -> u64 {
        let first = self.blocks.keys().next_back().map_or(FIRST_SHARED_ID.into(), |&it| end_of(it));
        (0..skipped).fold(first, |block, _| end_of(block))
    }

    /// Takes a block for the member at `place` of `members`, unless this rank has it already. The
    /// block's first id is for the group itself.
    pub fn claim(&mut self, block: u64, place: usize, members: usize) -> bool {
        let is_free = !self.blocks.contains_key(&block);
        let share = Share { next: block + 2 + 2 * place as u64, step: 2 * members as u64 };
        self.blocks.entry(block).or_insert(share);
        is_free
    }

    /// A new, even id from the block of `communicator`. `None` once this rank's share is used up.
    pub fn take(&mut self, communicator: u32) -> Option<u64> {
        let (&block, share) = self.blocks.range_mut(..=u64::from(communicator)).next_back()?;
        let id = Some(share.next).filter(|&id| id < end_of(block))?;
        share.next += share.step;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn overlapping_groups_that_connect_at_once_never_give_a_rank_an_id_twice() {
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut ranks: [SharedIds; 5] = Default::default();
            let mut seen: [BTreeSet<u64>; 5] = Default::default();
            let group = |_| rng.choose_multiple(0..5, 3);
            let mut pending: Vec<Vec<usize>> = (0..8).map(group).collect();
            while !pending.is_empty() {
                // All propose before any claims, and each rank hears of the claims in its own order.
                let mut highest = |group: &Vec<usize>| {
                    group.iter().map(|&it| ranks[it].propose(rng.usize(..3))).max().unwrap()
                };
                let blocks: Vec<u64> = pending.iter().map(&mut highest).collect();
                let mut claims: Vec<_> =
                    (0..3 * pending.len()).map(|it| (it / 3, it % 3)).collect();
                rng.shuffle(&mut claims);
                let mut has_won = vec![true; pending.len()];
                for (call, place) in claims {
                    has_won[call] &= ranks[pending[call][place]].claim(blocks[call], place, 3);
                }
                for call in (0..pending.len()).rev().filter(|&call| has_won[call]) {
                    let (group, block) = (pending.remove(call), blocks[call]);
                    let taken = (0..9).map(|it| ranks[group[it % 3]].take(block as u32).unwrap());
                    for id in taken.chain([block]) {
                        assert!(group.iter().all(|&rank| seen[rank].insert(id)), "seed {seed}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_server_has_about_70_000_blocks_and_a_share_ends_with_its_block() {
        let (mut ids, mut count) = (SharedIds::default(), 0);
        while let Ok(block) = u32::try_from(ids.propose(0)) {
            assert!(ids.claim(block.into(), 1, 2));
            count += 1;
            if count == 70_000 {
                assert_eq!(std::iter::from_fn(|| ids.take(block)).count(), 2047);
            }
        }
        assert_eq!(count, 70_912);
    }
}
