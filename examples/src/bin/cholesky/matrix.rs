//! The matrix to factor, its tiles, and how far a factor is from it.

use std::fmt;
use std::sync::Arc;

use rankwire::Result;
use rankwire::coherent::Coherent;

use crate::cpu::{self, dot};

/// Stored row by row.
pub type Tile = Coherent<f32>;

#[derive(Clone, Copy)]
pub struct Tiling {
    pub size: usize,
    pub tile: usize,
}

impl Tiling {
    /// The tiles along one side.
    pub fn count(self) -> usize {
        self.size.div_ceil(self.tile)
    }

    /// The rows of the matrix in a row of tiles.
    pub fn len(self, index: usize) -> usize {
        self.tile.min(self.size - index * self.tile)
    }

    pub fn elements(self, row: usize, column: usize) -> Vec<f32> {
        let span = |index| (0..self.len(index)).map(move |offset| index * self.tile + offset);
        span(row).flat_map(|i| span(column).map(move |j| element(i, j))).collect()
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{0} x {0} in tiles of {1}", self.size, self.tile)
    }
}

/// A covariance that fades slowly, so that a mistake in any tile shows in the residual.
fn element(i: usize, j: usize) -> f32 {
    let scale = |index: usize| (index * 7919 % 199) as f32 / 66.0 - 1.5;
    scale(i) * scale(j) / (1.0 + i.abs_diff(j) as f32 / 64.0) + f32::from(i == j)
}

/// The sums of the squares of A − L·Lᵀ and of A, over some rows of tiles and their mirror images.
///
/// They are taken on the CPU's threads in double precision, to check the kernels independently.
pub fn squares(
    tiling: Tiling,
    factor: &[Vec<Arc<Tile>>],
    rows: impl Iterator<Item = usize>,
) -> Result<[f64; 2]> {
    let tiles: Vec<_> = rows.flat_map(|row| (0..=row).map(move |column| (row, column))).collect();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |thread: usize| -> Result<Vec<[f64; 2]>> {
        let own = tiles.iter().skip(thread).step_by(threads);
        own.map(|&(row, column)| squares_of_tile(tiling, factor, row, column)).collect()
    };
    let shares: Result<Vec<_>> = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads).map(|thread| scope.spawn(move || share(thread))).collect();
        workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).collect()
    });
    let parts = shares?.concat();
    Ok([0, 1].map(|which| parts.iter().map(|part| part[which]).sum()))
}

fn squares_of_tile(
    tiling: Tiling,
    factor: &[Vec<Arc<Tile>>],
    row: usize,
    column: usize,
) -> Result<[f64; 2]> {
    let mut rest: Vec<f64> = tiling.elements(row, column).into_iter().map(f64::from).collect();
    let copies = if row == column { 1.0 } else { 2.0 };
    let sum_of_squares = |elements: &[f64]| copies * elements.iter().map(|x| x * x).sum::<f64>();
    let whole = sum_of_squares(&rest);
    for (step, (left, right)) in factor[row].iter().zip(&factor[column]).enumerate() {
        let (left, right) =
            (cpu::read(left, tiling.len(step))?, cpu::read(right, tiling.len(step))?);
        for (i, rest) in rest.chunks_mut(right.rows()).enumerate() {
            for (j, element) in rest.iter_mut().enumerate() {
                *element -= dot::<f64>(left.row(i), right.row(j));
            }
        }
    }
    Ok([sum_of_squares(&rest), whole])
}
