//! The tile operations on the CPU. They work on sub-tiles, so that they can nest.

use std::iter::Sum;
use std::ops::{AddAssign, Mul};

use rankwire::Result;
use rankwire::coherent::SubTile;

use crate::matrix::Tile;

/// Sub-tiles of this many rows are not split again.
const LEAF: usize = 32;

type Input<'a> = SubTile<&'a [f32]>;
type InOut<'a> = SubTile<&'a mut [f32]>;

pub fn read(tile: &Tile, columns: usize) -> Result<Input<'_>> {
    SubTile::new(tile.read()?, tile.len() / columns, columns)
}

pub fn write(tile: &mut Tile, columns: usize) -> Result<InOut<'_>> {
    let rows = tile.len() / columns;
    SubTile::new(tile.write()?, rows, columns)
}

/// As [`factor`], by quarters.
pub fn factor_by_splitting(tile: InOut<'_>) -> Result<()> {
    if tile.rows() <= LEAF {
        factor(tile);
        return Ok(());
    }
    let half = tile.rows() / 2;
    let (top, bottom) = tile.split_rows(half)?;
    let ((mut first, mut above), (mut below, mut last)) =
        (top.split_columns(half)?, bottom.split_columns(half)?);
    factor_by_splitting(first.reborrow())?;
    (0..half).for_each(|row| above.row_mut(row).fill(0.0));
    solve(below.reborrow(), first.as_shared());
    update(last.reborrow(), below.as_shared(), below.as_shared());
    factor_by_splitting(last)
}

/// Replaces a tile by its lower triangular factor.
pub fn factor(mut tile: InOut<'_>) {
    for i in 0..tile.rows() {
        for j in 0..=i {
            let rest = tile.row(i)[j] - dot::<f32>(&tile.row(i)[..j], &tile.row(j)[..j]);
            tile.row_mut(i)[j] = if i == j { rest.sqrt() } else { rest / tile.row(j)[j] };
        }
        tile.row_mut(i)[i + 1..].fill(0.0);
    }
}

/// Multiplies a tile by the inverse of `diagonal`ᵀ.
pub fn solve(mut tile: InOut<'_>, diagonal: Input<'_>) {
    for i in 0..tile.rows() {
        let row = tile.row_mut(i);
        for j in 0..row.len() {
            row[j] = (row[j] - dot::<f32>(&row[..j], &diagonal.row(j)[..j])) / diagonal.row(j)[j];
        }
    }
}

/// Subtracts `left`·`right`ᵀ from a tile.
pub fn update(mut tile: InOut<'_>, left: Input<'_>, right: Input<'_>) {
    for i in 0..tile.rows() {
        for (j, element) in tile.row_mut(i).iter_mut().enumerate() {
            *element -= dot::<f32>(left.row(i), right.row(j));
        }
    }
}

/// The inner product in the precision of `T`. Separate sums let the compiler vectorise it.
pub fn dot<T: From<f32> + Copy + AddAssign + Mul<Output = T> + Sum>(a: &[f32], b: &[f32]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [T::from(0.0); 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += T::from(a[lane]) * T::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| T::from(a) * T::from(b));
    sums.into_iter().chain(rest).sum()
}
