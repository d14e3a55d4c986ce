//! The order of the work, and the messages. Ranks take the rows of tiles in turn.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use rankwire::coherent::{Access, Coherent, Place};
use rankwire::{Communicator, Request};

use crate::cpu;
use crate::gpu::Gpu;
use crate::matrix::{Tile, Tiling};

const FINISHED_TILE: u32 = 0;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Split {
    /// Every diagonal tile
    Always,
    /// None
    Never,
    /// Every other one
    Sometimes,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub tiles: u64,
    /// Counted from before the split is weighed until the tile is factored.
    pub transfers: u64,
    /// What the splits were said to cost.
    pub bytes: u64,
}

#[derive(Default)]
pub struct Splits {
    pub taken: Tally,
    pub declined: Tally,
}

pub struct Factorisation<'a> {
    world: &'a Communicator,
    tiling: Tiling,
    gpu: Option<&'a Gpu>,
    /// This rank's tiles that are still being updated, by row and column.
    unfinished: HashMap<(usize, usize), Tile>,
    /// The finished tiles of every rank, by row and column.
    pub factor: Vec<Vec<Arc<Tile>>>,
    pub splits: Splits,
    sends: VecDeque<Request<Arc<Tile>>>,
}

impl<'a> Factorisation<'a> {
    /// Puts this rank's tiles where the updates will run.
    pub fn new(world: &'a Communicator, tiling: Tiling, gpu: Option<&'a Gpu>) -> Result<Self> {
        let factor = vec![Vec::new(); tiling.count()];
        let (unfinished, splits, sends) = Default::default();
        let mut this = Self { world, tiling, gpu, unfinished, factor, splits, sends };
        for row in this.own_rows() {
            for column in 0..=row {
                let mut tile = Coherent::from(tiling.elements(row, column));
                if let Some(gpu) = gpu {
                    tile.set_stream(&gpu.cuda.device, &gpu.cuda.stream)?;
                    tile.write_on(&gpu.cuda.device)?;
                }
                this.unfinished.insert((row, column), tile);
            }
        }
        Ok(this)
    }

    pub fn own_rows(&self) -> impl Iterator<Item = usize> + use<> {
        (self.world.rank()..self.tiling.count()).step_by(self.world.size())
    }

    pub fn run(&mut self, split: Split) -> Result<()> {
        for step in 0..self.tiling.count() {
            let diagonal = self.unfinished.remove(&(step, step));
            let diagonal =
                diagonal.map(|tile| self.factor_diagonal(tile, step, split)).transpose()?;
            self.share(step, step, vec![diagonal])?;

            let mut column: Vec<_> = (step + 1..self.tiling.count())
                .map(|row| self.unfinished.remove(&(row, step)))
                .collect();
            for tile in column.iter_mut().flatten() {
                let (diagonal, columns) = (&self.factor[step][step], self.tiling.len(step));
                match self.gpu {
                    Some(gpu) => gpu.solve(tile, diagonal, columns)?,
                    None => cpu::solve(cpu::write(tile, columns)?, cpu::read(diagonal, columns)?),
                }
            }
            self.share(step + 1, step, column)?;
            self.update_with(step)?;
        }
        for send in self.sends.drain(..) {
            send.wait()?;
        }
        Ok(self.gpu.map_or(Ok(()), |gpu| gpu.cuda.stream.synchronize())?)
    }

    /// Weighs a recursive split on the CPU, and takes it or declines.
    fn factor_diagonal(&mut self, mut tile: Tile, step: usize, split: Split) -> Result<Tile> {
        let (len, transfers_before) = (self.tiling.len(step), tile.transfers());
        let cost = tile.cost(Place::Host, Access::Write).unwrap_or(0);
        let is_taken = match split {
            Split::Always => true,
            Split::Never => false,
            Split::Sometimes => step % 2 == 1,
        };
        match self.gpu {
            _ if is_taken => cpu::factor_by_splitting(cpu::write(&mut tile, len)?)?,
            Some(gpu) => gpu.factor(&mut tile, len)?,
            None => cpu::factor(cpu::write(&mut tile, len)?),
        }
        let tally = if is_taken { &mut self.splits.taken } else { &mut self.splits.declined };
        tally.tiles += 1;
        tally.transfers += tile.transfers() - transfers_before;
        tally.bytes += cost as u64;
        Ok(tile)
    }

    /// Gives every rank the finished tiles of a column from `first_row` on. Others' are `None`.
    fn share(&mut self, first_row: usize, column: usize, tiles: Vec<Option<Tile>>) -> Result<()> {
        let world = self.world;
        let tiles: Vec<_> = tiles.into_iter().map(|tile| tile.map(Arc::new)).collect();
        for tile in tiles.iter().flatten() {
            for to in (0..world.size()).filter(|&to| to != world.rank()) {
                self.sends.push_back(world.isend_coherent(Arc::clone(tile), to, FINISHED_TILE));
            }
        }
        for (row, tile) in (first_row..).zip(tiles) {
            let tile = tile.map_or_else(|| self.receive(row, column).map(Arc::new), Ok)?;
            self.factor[row].push(tile);
        }
        while let Some(mut send) = self.sends.pop_front() {
            if !send.test() {
                self.sends.push_front(send);
                break;
            }
            send.wait()?;
        }
        Ok(())
    }

    fn receive(&self, row: usize, column: usize) -> Result<Tile> {
        let mut tile = Coherent::new(self.tiling.len(row) * self.tiling.len(column))?;
        let mut place = Place::Host;
        if let Some(gpu) = self.gpu {
            tile.set_stream(&gpu.cuda.device, &gpu.cuda.stream)?;
            place = Place::Device(&gpu.cuda.device);
        }
        self.world.recv_coherent(&mut tile, place, row % self.world.size(), FINISHED_TILE)?;
        Ok(tile)
    }

    /// Subtracts a finished column's products from the tiles to its right.
    fn update_with(&mut self, step: usize) -> Result<()> {
        let depth = self.tiling.len(step);
        for (&(row, column), tile) in &mut self.unfinished {
            let (left, right) = (&self.factor[row][step], &self.factor[column][step]);
            let columns = self.tiling.len(column);
            match self.gpu {
                Some(gpu) => gpu.update(tile, left, right, depth)?,
                None => cpu::update(
                    cpu::write(tile, columns)?,
                    cpu::read(left, depth)?,
                    cpu::read(right, depth)?,
                ),
            }
        }
        Ok(())
    }
}
