//! Finds out, through the launcher, the little that a rank must know of the whole job.

use std::sync::Arc;

use rankwire_core::{Fault, NodeMap, Survey};

use super::launcher::{Directory, Launcher};
use crate::{Error, ErrorKind, Result};

/// What a rank publishes for a worker: a first part, and its address for libfabric.
pub(super) fn share_of(first: &[u8], ofi: Option<&netmod_ofi::Rails>) -> Vec<u8> {
    let address = ofi.map(netmod_ofi::Rails::address).unwrap_or_default();
    [&[first.len() as u8], first, &address].concat()
}

/// The two parts of such a share.
pub(super) fn parts_of(share: &[u8]) -> (&[u8], &[u8]) {
    let parts = share.split_first().and_then(|(&len, rest)| rest.split_at_checked(len.into()));
    parts.unwrap_or_default()
}

/// Lets libfabric fetch a peer's address from such shares, at first contact.
pub(super) fn lookup_in(directory: Arc<Directory>) -> netmod_ofi::Lookup {
    Arc::new(move |rank| match directory.get(rank) {
        Ok(share) => Ok(Some(parts_of(&share).1.to_vec())),
        Err(error) => {
            Err(Fault::Transport(format!("cannot learn the address of rank {rank}: {error}")))
        }
    })
}

/// The survey of the whole job. Each rank has published its `own` as the first part of its share.
pub(super) fn complete(
    launcher: &mut Launcher,
    first: &Directory,
    mut own: Survey,
) -> Result<Survey> {
    let (rank, size) = (launcher.rank(), launcher.size());
    // What the ranks of one host have published is at hand.
    if first.neighbours().len() == size {
        return (0..size).try_fold(own, |all, rank| Ok(all.merge(read(first, rank)?)));
    }
    let mut latest = None;
    for mut sources in Survey::rounds(rank, size) {
        let directory = latest.as_ref().unwrap_or(first);
        own = sources.try_fold(own, |all, rank| read(directory, rank).map(|it| all.merge(it)))?;
        latest = Some(launcher.publish(&share_of(bytemuck::bytes_of(&own), None))?);
    }
    read(latest.as_ref().unwrap_or(first), 0)
}

fn read(directory: &Directory, rank: usize) -> Result<Survey> {
    bytemuck::try_pod_read_unaligned(parts_of(&directory.get(rank)?).0)
        .map_err(|_| unreadable(rank))
}

/// The job's nodes. Only if they are irregular does each rank hear from all.
pub(super) fn map_nodes(
    launcher: &mut Launcher,
    survey: Survey,
    own_node: usize,
) -> Result<NodeMap> {
    if let Some(nodes) = survey.nodes(launcher.size()) {
        return Ok(nodes);
    }
    let all = launcher.all_gather(&(own_node as u32).to_le_bytes())?;
    let node_of = |(rank, bytes): (usize, &Vec<u8>)| {
        let node = bytes[..].try_into().map(u32::from_le_bytes).ok();
        node.filter(|&node| node as usize <= rank).ok_or_else(|| unreadable(rank))
    };
    all.iter().enumerate().map(node_of).collect::<Result<_>>().map(NodeMap::listed)
}

fn unreadable(rank: usize) -> Error {
    let text = format!(
        "rank {rank} starts up in another way; build all ranks with one release of rankwire"
    );
    Error::new(ErrorKind::Mismatch, text)
}
