//! A rank's share of the plate: its rows, between two ghost rows that mirror its neighbours'.

use std::ops::Range;

use rankwire::{Buffer, BufferMut, Communicator, Result};

pub const UPWARDS: u32 = 0;
pub const DOWNWARDS: u32 = 1;

/// Centre, radius and temperature of each hot disc, on a plate of side 1.
const DISCS: [(f32, f32, f32, f32); 3] =
    [(0.3, 0.3, 0.17, 1.0), (0.68, 0.52, 0.12, 0.9), (0.4, 0.86, 0.14, 0.7)];
const BACKGROUND: f32 = 0.05;

pub struct Strip {
    pub width: usize,
    pub rows: usize,
    pub above: usize,
    pub below: usize,
    height: usize,
    first_row: usize,
}

impl Strip {
    pub fn new(width: usize, height: usize, rank: usize, ranks: usize) -> Self {
        let first_row = height * rank / ranks;
        let rows = height * (rank + 1) / ranks - first_row;
        let (above, below) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
        Self { width, rows, above, below, height, first_row }
    }

    /// The cells that are not ghosts.
    pub fn own_cells(&self) -> Range<usize> {
        self.width..(self.rows + 1) * self.width
    }

    /// Where the last row starts among those.
    pub fn last_row(&self) -> usize {
        (self.rows - 1) * self.width
    }

    /// All cells at the start, with the ghosts yet to be filled.
    pub fn start(&self) -> Vec<f32> {
        let mut cells = vec![0.0; (self.rows + 2) * self.width];
        for (index, cell) in cells[self.own_cells()].iter_mut().enumerate() {
            let x = ((index % self.width) as f32 + 0.5) / self.width as f32;
            let y = ((index / self.width + self.first_row) as f32 + 0.5) / self.height as f32;
            let disc =
                DISCS.iter().find(|(a, b, r, _)| (x - a) * (x - a) + (y - b) * (y - b) < r * r);
            *cell = disc.map_or(BACKGROUND, |disc| disc.3);
        }
        cells
    }

    /// Swaps edges with both neighbours. The same code serves host and GPU memory.
    pub fn exchange(
        &self,
        world: &Communicator,
        [first, last]: [&(impl Buffer + ?Sized); 2],
        [top_ghost, bottom_ghost]: [&mut (impl BufferMut + ?Sized); 2],
    ) -> Result<()> {
        world.scope(|scope| {
            scope.irecv(top_ghost, self.above, DOWNWARDS);
            scope.irecv(bottom_ghost, self.below, UPWARDS);
            scope.isend(first, self.above, UPWARDS);
            scope.isend(last, self.below, DOWNWARDS);
        })
    }
}
