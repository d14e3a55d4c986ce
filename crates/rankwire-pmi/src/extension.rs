//! What `rankwire run` offers beyond PMI-1. Its reply to `init` says so, and holds the secret.
//!
//! - `cmd=rw_gather len=N` and N bytes is a barrier, answered by `cmd=rw_gathered len=M` and M
//!   bytes: every rank's, each after its length.
//! - `cmd=rw_inquiries` carries the socket for hang reports and traces, and has no answer.

/// The value of the `rankwire` field. A client that knows another version keeps to plain PMI-1.
pub(crate) const VERSION: &str = "1";

/// The most that one gather carries, from all ranks together.
pub(crate) const GATHER_LIMIT: usize = 64 << 20;

/// The most that each of `size` ranks may give.
pub(crate) fn share_limit(size: usize) -> usize {
    (GATHER_LIMIT / size).saturating_sub(size_of::<u32>())
}

pub(crate) fn append_share(gathered: &mut Vec<u8>, share: &[u8]) {
    gathered.extend_from_slice(&(share.len() as u32).to_le_bytes());
    gathered.extend_from_slice(share);
}

pub(crate) fn split_shares(mut gathered: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let next_share = |_| {
        let (len, rest) = gathered.split_first_chunk()?;
        let (share, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        gathered = rest;
        Some(share.to_vec())
    };
    let shares = (0..size).map(next_share).collect::<Option<_>>()?;
    gathered.is_empty().then_some(shares)
}
