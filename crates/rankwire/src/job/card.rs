//! What each rank tells the others of its host at start-up.

use std::hash::BuildHasher;

use bytemuck::{Pod, Zeroable};
use rankwire_core::WIRE_VERSION;
use rustc_hash::FxBuildHasher;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::settings::{Settings, TransportChoice};
use crate::{Error, ErrorKind, Result};

/// The fixed part of a card. The version comes first in every release.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Facts {
    wire_version: u32,
    pub shares_memory: u32,
    pub node_name: u64,
    pub unexpected_bytes: u64,
    /// Random. That of rank 0 names the job.
    pub mark: u64,
    /// The lowest and highest CPU that the rank may run on, and how many there are.
    cpus: [u32; 3],
    padding: u32,
}

pub(super) struct Card {
    pub facts: Facts,
    pub shm_address: Vec<u8>,
}

impl Card {
    pub fn new(settings: &Settings, mark: u64, shm_address: Vec<u8>) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: Vec<u32> =
            (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u32).collect();
        let (lowest, highest) = (cpus.first().unwrap_or(&0), cpus.last().unwrap_or(&0));
        let facts = Facts {
            wire_version: WIRE_VERSION,
            shares_memory: (settings.transport != TransportChoice::Ofi).into(),
            node_name: FxBuildHasher.hash_one(&settings.node),
            unexpected_bytes: settings.unexpected_bytes as u64,
            mark,
            cpus: [*lowest, *highest, cpus.len() as u32],
            padding: 0,
        };
        Self { facts, shm_address }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [bytemuck::bytes_of(&self.facts), &self.shm_address].concat()
    }

    pub fn parse(rank: usize, bytes: &[u8]) -> Result<Self> {
        let version = bytes.first_chunk().map_or(0, |version| u32::from_ne_bytes(*version));
        let parts = bytes.split_at_checked(size_of::<Facts>());
        let Some((facts, address)) = parts.filter(|_| version == WIRE_VERSION) else {
            let text = format!(
                "rank {rank} speaks wire version {version} and this rank {WIRE_VERSION}; build all \
                 ranks with one release of rankwire"
            );
            return Err(Error::new(ErrorKind::Mismatch, text));
        };
        Ok(Self { facts: bytemuck::pod_read_unaligned(facts), shm_address: address.to_vec() })
    }

    /// The lowest and highest CPU that the rank may run on.
    pub fn cpus(&self) -> [u32; 2] {
        [self.facts.cpus[0], self.facts.cpus[1]]
    }

    /// How many of these ranks of one machine compete for each of this one's CPUs, rounded up.
    pub fn ranks_per_core<'a>(&self, neighbours: impl Iterator<Item = &'a Card>) -> u32 {
        self.rivals(neighbours).div_ceil(self.facts.cpus[2].max(1))
    }

    /// This rank's share of its CPUs, rounded down.
    pub fn cores_per_rank<'a>(&self, neighbours: impl Iterator<Item = &'a Card>) -> usize {
        (self.facts.cpus[2] / self.rivals(neighbours)) as usize
    }

    fn rivals<'a>(&self, neighbours: impl Iterator<Item = &'a Card>) -> u32 {
        let [lowest, highest, _] = self.facts.cpus;
        let rivals =
            neighbours.filter(|it| it.facts.cpus[0] <= highest && it.facts.cpus[1] >= lowest);
        (rivals.count() as u32).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_wire_version_is_refused_by_name() {
        let mut bytes = Card::new(&Settings::default(), 0, vec![7]).to_bytes();
        assert_eq!(Card::parse(3, &bytes).unwrap().shm_address, [7]);
        bytes[..4].copy_from_slice(&999_u32.to_ne_bytes());
        let text = Card::parse(3, &bytes).err().unwrap().to_string();
        assert!(text.starts_with("rank 3 speaks wire version 999 and this rank"), "{text}");
        assert!(Card::parse(3, &[]).is_err());
    }
}
