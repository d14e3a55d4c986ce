//! The linear algebra in host memory.

use anyhow::Result;

use crate::rows::Sparse;
use crate::solver::Algebra;

pub struct Host;

type Vector = Vec<f64>;

impl Algebra for Host {
    type Vector = Vector;
    type Matrix = Sparse;

    fn vector(&self, values: Vec<f64>) -> Result<Vector> {
        Ok(values)
    }

    fn matrix(&self, rows: &Sparse) -> Result<Sparse> {
        Ok(rows.clone())
    }

    fn multiply(&self, y: &mut Vector, matrix: &Sparse, x: &Vector) -> Result<()> {
        for (y, ends) in y.iter_mut().zip(matrix.starts.windows(2)) {
            *y = (ends[0]..ends[1]).map(|at| matrix.values[at] * x[matrix.columns[at]]).sum();
        }
        Ok(())
    }

    fn combine(&self, y: &mut Vector, a: f64, x: &Vector, b: f64) -> Result<()> {
        y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x + b * *y);
        Ok(())
    }

    fn dot(&self, x: &Vector, y: &Vector) -> Result<f64> {
        Ok(x.iter().zip(y).map(|(x, y)| x * y).sum())
    }
}
