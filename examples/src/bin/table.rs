//! A hash table that is spread over the ranks, in a window.
//!
//! Every rank counts keys of its own into it. No rank ever receives: a slot is claimed with a
//! compare-and-swap, and counted in with an accumulate.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};
use rankwire::collective::Op;
use rankwire::window::{Epoch, Window};
use rankwire::{Backend, BufferMut, Communicator, SharedBuffer};
use rankwire_examples::Memory;

/// Counts pseudo-random keys in a hash table that is spread over the ranks.
///
/// Start it with `rankwire run -n 4 table`.
#[derive(Parser)]
#[command(name = "table")]
struct Options {
    /// How many different keys there are
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    keys: u32,
    /// How many keys each rank counts
    #[arg(long, default_value_t = 20_000)]
    inserts: u32,
    /// The slots that each rank holds
    #[arg(long, default_value_t = 1 << 15, value_parser = value_parser!(u32).range(1..=1 << 26))]
    slots: u32,
    /// Where the table is kept
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Auto)]
    memory: Memory,
}

/// A slot is a key, followed by its count.
const SLOT: usize = 2;
/// What a free slot has in place of a key.
const FREE: u64 = 0;

fn main() {
    let options = Options::parse();
    rankwire_examples::run("table", |world| {
        let len = SLOT * options.slots as usize;
        match options.memory.device(world, Backend::ALL)? {
            Some(device) => count(world, world.window(device.alloc(len)?)?, &options),
            None => count(world, world.window(SharedBuffer::new(len)?)?, &options),
        }
    });
}

fn count<B>(world: &Communicator, mut window: Window<B>, options: &Options) -> Result<()>
where
    B: BufferMut<Element = u64> + Send,
{
    let start = Instant::now();
    let epoch = window.lock_all()?;
    let table = Table { epoch: &epoch, ranks: world.size(), slots: options.slots as usize };
    for key in keys_of(world.rank(), options) {
        table.insert(key)?;
    }
    epoch.flush()?;
    world.barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    if world.rank() == 0 {
        let mut expected = HashMap::new();
        for key in (0..world.size()).flat_map(|rank| keys_of(rank, options)) {
            *expected.entry(key).or_insert(0) += 1;
        }
        let found = table.contents()?;
        ensure!(found == expected, "the table differs from a count on one rank");
        let total: u64 = found.values().sum();
        println!("different keys: {}\ncounted: {total}", found.len());
        println!("inserts per second: {:.0}", total as f64 / seconds);
    }
    Ok(epoch.end()?)
}

struct Table<'a> {
    epoch: &'a Epoch<'a, u64>,
    ranks: usize,
    slots: usize,
}

impl Table<'_> {
    /// Probes from the key's own slot onwards, from one rank into the next.
    fn insert(&self, key: u64) -> Result<()> {
        let all = self.ranks * self.slots;
        let first = scramble(key) as usize % all;
        for slot in (first..all).chain(0..first) {
            let (rank, index) = (slot / self.slots, slot % self.slots * SLOT);
            let holder = self.epoch.compare_and_swap(FREE, key, (rank, index))?;
            if holder == FREE || holder == key {
                return Ok(self.epoch.accumulate(&[1], (rank, index + 1), Op::Sum)?);
            }
        }
        bail!("all {all} slots are taken; pass more `--slots`, or fewer `--keys`")
    }

    fn contents(&self) -> Result<HashMap<u64, u64>> {
        let (mut counts, mut part) = (HashMap::new(), vec![0; SLOT * self.slots]);
        for rank in 0..self.ranks {
            self.epoch.get(&mut part, (rank, 0))?;
            let taken = part.chunks(SLOT).filter(|slot| slot[0] != FREE);
            counts.extend(taken.map(|slot| (slot[0], slot[1])));
        }
        Ok(counts)
    }
}

fn keys_of(rank: usize, options: &Options) -> impl Iterator<Item = u64> {
    let (first, keys) = ((rank as u64) << 32, u64::from(options.keys));
    (first..first + u64::from(options.inserts)).map(move |number| 1 + scramble(number) % keys)
}

/// Fibonacci hashing, with the well-mixed high bits folded into the low ones.
fn scramble(number: u64) -> u64 {
    let product = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
