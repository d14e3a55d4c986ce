//! What `rankwire run` offers beyond PMI-1. Its reply to `init` says so, and holds the secret.
//! A line with `len=N` is followed by N bytes.
//!
//! - `cmd=rw_gather len=N` is a barrier, answered by `cmd=rw_gathered len=M`: every rank's bytes,
//!   each after its length.
//! - `cmd=rw_inquiries` carries the socket for hang reports and traces, and has no answer.
//!
//! With `directory=1` in that reply:
//!
//! - `cmd=rw_publish round=R len=N` is a barrier, answered by `cmd=rw_published len=M`: the bytes
//!   of the ranks on the same host and then the mapping of ranks to hosts, each after its length.
//! - `cmd=rw_get round=R rank=K` is answered by `cmd=rw_got len=N`: what that rank published.
//!
//! With `spawn=1`, beside PMI-1's requests to publish names:
//!
//! - `cmd=rw_spawn len=N` holds a framed `Spawn`, and is answered by `cmd=rw_spawned len=M` once
//!   the new job's ranks have joined it: nothing, or why they never will.
//! - `cmd=rw_greeting`, if the reply also has `spawned=1`, is answered by `cmd=rw_greeted len=N`.
//!
//! With `keep_going=1`:
//!
//! - `cmd=rw_watch known=K` is answered once more than K ranks have failed, by
//!   `cmd=rw_failed len=N`: those after the first K, in four bytes each.

/// The value of the `rankwire` field. A client that knows another version keeps to plain PMI-1.
pub(crate) const VERSION: &str = "1";

/// The most that one reply carries, from all ranks together.
pub(crate) const GATHER_LIMIT: usize = 64 << 20;

/// The most that each share may hold, if one reply is to carry `count` of them.
pub(crate) fn share_limit(count: usize) -> usize {
    (GATHER_LIMIT / count).saturating_sub(size_of::<u32>())
}

/// The reply `command`, with `payload` after it.
pub(crate) fn reply(command: &str, payload: &[u8]) -> Vec<u8> {
    [format!("cmd={command} len={}\n", payload.len()).as_bytes(), payload].concat()
}

pub(crate) fn join_shares<'a>(shares: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut joined = Vec::new();
    for share in shares {
        joined.extend_from_slice(&(share.len() as u32).to_le_bytes());
        joined.extend_from_slice(share);
    }
    joined
}

pub(crate) fn split_shares(mut joined: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut shares = Vec::new();
    while !joined.is_empty() {
        let (len, rest) = joined.split_first_chunk()?;
        let (share, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        shares.push(share.to_vec());
        joined = rest;
    }
    Some(shares)
}

pub(crate) fn join_ranks(ranks: &[usize]) -> Vec<u8> {
    ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes()).collect()
}

pub(crate) fn split_ranks(joined: &[u8]) -> Option<Vec<usize>> {
    joined
        .chunks(4)
        .map(|bytes| Some(u32::from_le_bytes(bytes.try_into().ok()?) as usize))
        .collect()
}
