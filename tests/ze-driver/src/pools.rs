//! Small allocations that are cut from larger ones, under [`Switch::PoolSmallAllocations`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use test_gpu::entry::{Error, Outcome};
use test_gpu::memory::{self, Allocation, Kind, Owner, PAGE};
use test_gpu::state::is_on;

use crate::Switch;

const LARGEST_PART: usize = 2 << 20;
const POOL_LEN: usize = 256 << 20;

struct Pool {
    base: usize,
    /// Lengths by address.
    parts: BTreeMap<usize, usize>,
}

static POOLS: Mutex<BTreeMap<(Kind, Owner), Pool>> = Mutex::new(BTreeMap::new());

pub fn serves(kind: Kind, len: usize) -> bool {
    is_on(Switch::PoolSmallAllocations)
        && kind != Kind::Managed
        && (1..=LARGEST_PART).contains(&len)
}

pub fn cut(kind: Kind, owner: Owner, len: usize) -> Outcome<usize> {
    let mut pools = POOLS.lock().unwrap();
    let pool = pools.entry((kind, owner)).or_insert_with(|| Pool {
        base: memory::allocate(kind, owner, POOL_LEN).expect("room for a pool"),
        parts: BTreeMap::new(),
    });
    let mut start = pool.base;
    for (&taken, &taken_len) in &pool.parts {
        if start + len > taken {
            start = taken + taken_len.next_multiple_of(PAGE);
        }
    }
    assert!(start + len <= pool.base + POOL_LEN, "the pool is full");
    pool.parts.insert(start, len);
    Ok(start)
}

fn with_pool<T>(whole: &Allocation, act: impl FnOnce(&mut Pool) -> T) -> Option<T> {
    let mut pools = POOLS.lock().unwrap();
    pools.get_mut(&(whole.kind, whole.owner)).filter(|pool| pool.base == whole.base).map(act)
}

/// What the user was given around an address: a part of `whole` if that is a pool, else all of it.
pub fn range(whole: &Allocation, address: usize) -> Outcome<Range<usize>> {
    let part = |pool: &mut Pool| {
        let (&start, &len) = pool.parts.range(..=address).next_back()?;
        Some(start..start + len).filter(|part| part.contains(&address))
    };
    with_pool(whole, part).unwrap_or(Some(whole.base..whole.base + whole.len)).ok_or(Error::Invalid)
}

/// Frees a part, and says whether `whole` is a pool.
pub fn give_back(whole: &Allocation, address: usize) -> bool {
    with_pool(whole, |pool| pool.parts.remove(&address)).is_some()
}
