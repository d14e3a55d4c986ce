//! A rank's rows of the matrix.

use std::ops::Range;

use rankwire::{Communicator, Result};
use sprs::CsMat;

/// Compressed rows: row `i` has the entries from `starts[i]` to `starts[i + 1]`.
#[derive(Clone)]
pub struct Sparse {
    pub starts: Vec<usize>,
    pub columns: Vec<usize>,
    pub values: Vec<f64>,
}

pub struct Rows {
    /// The rows of the whole matrix.
    pub size: usize,
    /// The rows of each rank.
    pub blocks: Vec<Range<usize>>,
    pub own: Sparse,
    /// The inverse of the own part of the diagonal.
    pub preconditioner: Sparse,
}

impl Rows {
    /// Deals out the matrix, which only rank 0 has.
    pub fn scatter(world: &Communicator, whole: Option<&CsMat<f64>>) -> Result<Self> {
        let mut size = whole.map_or(0, CsMat::rows);
        world.broadcast(&mut size, 0)?;
        let mut starts = whole.map_or_else(|| vec![0; size + 1], |it| it.proper_indptr().to_vec());
        world.broadcast(&mut starts, 0)?;

        let first_row = |rank| size * rank / world.size();
        let blocks: Vec<_> =
            (0..world.size()).map(|rank| first_row(rank)..first_row(rank + 1)).collect();
        let entries: Vec<_> =
            blocks.iter().map(|rows| starts[rows.start]..starts[rows.end]).collect();
        let (rows, own_entries) = (blocks[world.rank()].clone(), &entries[world.rank()]);
        let (mut columns, mut values) = (vec![0; own_entries.len()], vec![0.0; own_entries.len()]);
        world.scatterv(whole.map_or(&[][..], CsMat::indices), &mut columns, &entries, 0)?;
        world.scatterv(whole.map_or(&[][..], CsMat::data), &mut values, &entries, 0)?;
        let starts: Vec<_> =
            starts[rows.start..=rows.end].iter().map(|it| it - own_entries.start).collect();

        let inverses = starts.windows(2).zip(rows.clone()).map(|(ends, row)| {
            let diagonal = (ends[0]..ends[1]).filter(|&entry| columns[entry] == row);
            diagonal.map(|entry| values[entry]).sum::<f64>().recip()
        });
        let preconditioner = Sparse {
            starts: (0..=rows.len()).collect(),
            columns: (0..rows.len()).collect(),
            values: inverses.collect(),
        };
        Ok(Self { size, blocks, own: Sparse { starts, columns, values }, preconditioner })
    }
}
