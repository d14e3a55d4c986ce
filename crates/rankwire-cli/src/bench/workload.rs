//! The yardstick's steps, its way of timing them, and its check of the payload.

use std::time::Instant;

use rankwire::collective::Op;
use rankwire::layout::{LaidOut, Layout};
use rankwire::{Buffer, BufferMut, Communicator};

use super::arena::{ARENA, Arena, Window};
use super::{Result, Test};

const SIZES: [usize; 7] = [8, 256, 4096, 65536, 1 << 20, 16 << 20, 64 << 20];
const PENDING_RECEIVES: [usize; 2] = [1000, 100_000];
const ROUNDS: usize = 5;
const ROUND_SECONDS: f64 = 0.04;
const WINDOW: usize = 64;
const BLOCK: usize = 64;
/// Elements between scattered buffers. It varies nothing else, since it keeps their alignment.
const GAP: usize = 64;

/// Each test and size to measure, in the yardstick's order.
pub fn rows(tests: &[Test]) -> Vec<(Test, usize)> {
    let at = |bytes: usize| {
        let rows = [
            (Test::Latency, true),
            (Test::Rate, bytes == 8),
            (Test::Bandwidth, bytes >= 4096),
            (Test::Strided, bytes == 65536 || bytes == 1 << 20),
            (Test::Allreduce, bytes <= 16 << 20),
            (Test::Copy, bytes == 64 << 20),
        ];
        rows.into_iter().filter_map(move |(test, applies)| applies.then_some((test, bytes)))
    };
    let matching = PENDING_RECEIVES.map(|pending| (Test::Match, pending));
    SIZES.into_iter().flat_map(at).chain(matching).filter(|row| tests.contains(&row.0)).collect()
}

/// The median, over the rounds, of rank 0's seconds for one step.
pub fn seconds_per_step(
    world: &Communicator,
    bytes: usize,
    mut step: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut timed = |steps: usize| -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        let mut seconds = start.elapsed().as_secs_f64() / steps as f64;
        world.broadcast(&mut seconds, 0)?;
        Ok(seconds)
    };
    timed(2)?;
    let steps = 1 + (ROUND_SECONDS / timed(if bytes <= 4096 { 50 } else { 2 })?) as usize;
    let mut rounds = (0..ROUNDS).map(|_| timed(steps)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

/// Small whole numbers, so that a sum is exact in any order.
fn pattern(rank: usize, index: usize) -> f32 {
    (((index * 2_654_435_761) >> 7) % 1021 + rank + 1) as f32
}

fn half_ping_pong(
    world: &Communicator,
    bytes: usize,
    outgoing: impl Buffer,
    mut incoming: impl BufferMut,
) -> Result<f64> {
    let rank = world.rank();
    let seconds = seconds_per_step(world, bytes, || {
        if rank == 0 {
            world.send(&outgoing, 1, 1)?;
            world.recv(&mut incoming, 1, 1)?;
        } else if rank == 1 {
            world.recv(&mut incoming, 0, 1)?;
            world.send(&outgoing, 0, 1)?;
        }
        Ok(())
    });
    Ok(seconds? / 2.0)
}

pub struct Workload<'a, A> {
    world: &'a Communicator,
    outgoing: A,
    incoming: A,
    gap: usize,
}

impl<'a, A: Arena> Workload<'a, A> {
    pub fn new(world: &'a Communicator, outgoing: A, incoming: A, scatter: bool) -> Self {
        Self { world, outgoing, incoming, gap: if scatter { GAP } else { 0 } }
    }

    /// Seconds for half a ping-pong.
    pub fn latency(&mut self, bytes: usize) -> Result<f64> {
        let (world, window) = (self.world, Window::single(bytes / size_of::<f32>()));
        self.fill(window)?;
        let (outgoing, incoming) = self.whole(window)?;
        let seconds = half_ping_pong(world, bytes, outgoing, incoming)?;
        self.check(window).map(|()| seconds)
    }

    /// As [`Self::latency`], with gaps as long as the blocks.
    pub fn strided(&mut self, bytes: usize) -> Result<f64> {
        let (world, len) = (self.world, BLOCK / size_of::<f32>());
        let blocks = Window { count: bytes / BLOCK, len, pitch: 2 * len };
        let layout = Layout::of::<f32>().strided(blocks.count, blocks.len, blocks.pitch)?;
        self.fill(blocks)?;
        let (outgoing, incoming) = self.whole(Window::single(blocks.extent()))?;
        let (outgoing, incoming) =
            (LaidOut::new(outgoing, &layout), LaidOut::new(incoming, &layout));
        let seconds = half_ping_pong(world, bytes, outgoing, incoming)?;
        self.check(blocks).map(|()| seconds)
    }

    /// Seconds for one sum.
    pub fn allreduce(&mut self, bytes: usize) -> Result<f64> {
        let (world, window) = (self.world, Window::single(bytes / size_of::<f32>()));
        self.fill(window)?;
        let (terms, mut sums) = self.whole(window)?;
        let step = move || Ok(world.allreduce(&terms, &mut sums, Op::Sum)?);
        let seconds = seconds_per_step(world, bytes, step)?;
        let sum = |index| (0..world.size()).map(|rank| pattern(rank, index)).sum();
        self.compare(window.len, sum).map(|()| seconds)
    }

    /// The first part of each arena.
    fn whole(
        &mut self,
        window: Window,
    ) -> Result<(impl Buffer<Element = f32>, impl BufferMut<Element = f32>)> {
        Ok((self.outgoing.parts(window)?.remove(0), self.incoming.parts_mut(window)?.remove(0)))
    }

    /// Messages a second, in windows that each end with an empty reply.
    pub fn rate(&mut self, bytes: usize) -> Result<f64> {
        let (world, len) = (self.world, bytes / size_of::<f32>());
        let window = Window { count: (ARENA / 4 / bytes).min(WINDOW), len, pitch: len + self.gap };
        self.fill(window)?;
        let seconds = {
            let (outgoing, mut incoming) =
                (self.outgoing.parts(window)?, self.incoming.parts_mut(window)?);
            seconds_per_step(world, bytes, || {
                if world.rank() == 0 {
                    world.scope(|it| outgoing.iter().for_each(|part| _ = it.isend(part, 1, 2)))?;
                    world.recv(&mut [0_u8; 0], 1, 3)?;
                } else if world.rank() == 1 {
                    let parts = incoming.iter_mut();
                    world.scope(|it| parts.for_each(|part| _ = it.irecv(part, 0, 2)))?;
                    world.send(&[0_u8; 0], 0, 3)?;
                }
                Ok(())
            })?
        };
        self.check(window)?;
        Ok(window.count as f64 / seconds)
    }

    fn fill(&mut self, window: Window) -> Result<()> {
        let mut mirror = vec![0.0; window.extent()];
        self.incoming.write(&mirror)?;
        let rank = self.world.rank();
        mirror.iter_mut().enumerate().for_each(|(index, value)| *value = pattern(rank, index));
        self.outgoing.write(&mirror)
    }

    /// Rank 1 has what rank 0 sent, and nothing in the gaps.
    fn check(&self, window: Window) -> Result<()> {
        let expected =
            |index| if index % window.pitch < window.len { pattern(0, index) } else { 0.0 };
        if self.world.rank() == 1 { self.compare(window.extent(), expected) } else { Ok(()) }
    }

    fn compare(&self, len: usize, expected: impl Fn(usize) -> f32) -> Result<()> {
        let mut mirror = vec![0.0; len];
        self.incoming.read(&mut mirror)?;
        match (0..len).find(|&index| mirror[index] != expected(index)) {
            Some(index) => {
                Err(format!("wrong payload at element {index}; please report this").into())
            }
            None => Ok(()),
        }
    }
}
