//! The iteration, written once for host and GPU memory.

use anyhow::{Result, ensure};
use rankwire::collective::{InPlace, Op};
use rankwire::{BufferMut, Communicator};

use crate::rows::{Rows, Sparse};

/// Linear algebra on one rank's data.
pub trait Algebra {
    type Vector: BufferMut<Element = f64>;
    type Matrix;

    fn vector(&self, values: Vec<f64>) -> Result<Self::Vector>;
    fn matrix(&self, rows: &Sparse) -> Result<Self::Matrix>;
    /// `y = matrix·x`
    fn multiply(&self, y: &mut Self::Vector, matrix: &Self::Matrix, x: &Self::Vector)
    -> Result<()>;
    /// `y = a·x + b·y`
    fn combine(&self, y: &mut Self::Vector, a: f64, x: &Self::Vector, b: f64) -> Result<()>;
    fn dot(&self, x: &Self::Vector, y: &Self::Vector) -> Result<f64>;
}

pub struct Solution {
    pub x: Vec<f64>,
    pub iterations: u32,
    /// ‖b − A·x‖ / ‖b‖, worked out afresh from `x`.
    pub residual: f64,
}

/// Conjugate gradients with Jacobi's preconditioner, in the usual letters.
pub fn solve<A: Algebra>(
    world: &Communicator,
    algebra: &A,
    rows: &Rows,
    tolerance: f64,
    max_iterations: u32,
) -> Result<Solution> {
    let (matrix, preconditioner) =
        (algebra.matrix(&rows.own)?, algebra.matrix(&rows.preconditioner)?);
    let filled = |value| algebra.vector(vec![value; rows.blocks[world.rank()].len()]);
    let (b, mut r) = (filled(1.0)?, filled(1.0)?);
    let (mut x, mut z, mut p, mut q) = (filled(0.0)?, filled(0.0)?, filled(0.0)?, filled(0.0)?);
    let mut gathered = algebra.vector(vec![0.0; rows.size])?;
    let mut apply = |y: &mut A::Vector, x: &A::Vector| {
        world.allgatherv(x, &mut gathered, &rows.blocks)?;
        algebra.multiply(y, &matrix, &gathered)
    };
    // Every rank gets the same bits, and so takes the same branches.
    let dot = |x: &A::Vector, y: &A::Vector| -> Result<f64> {
        let mut sum = algebra.dot(x, y)?;
        world.allreduce(InPlace, &mut sum, Op::Sum)?;
        Ok(sum)
    };
    let relative = |r: &A::Vector| dot(r, r).map(|square| (square / rows.size as f64).sqrt());

    let (mut iterations, mut last_rz) = (0, f64::INFINITY);
    // `r` drifts from the true residual, so it is taken somewhat further.
    while iterations < max_iterations && relative(&r)? > tolerance / 8.0 {
        algebra.multiply(&mut z, &preconditioner, &r)?;
        let rz = dot(&r, &z)?;
        algebra.combine(&mut p, 1.0, &z, rz / last_rz)?;
        apply(&mut q, &p)?;
        let curvature = dot(&p, &q)?;
        ensure!(curvature > 0.0, "the matrix is not positive definite, so this method cannot work");
        algebra.combine(&mut x, rz / curvature, &p, 1.0)?;
        algebra.combine(&mut r, -rz / curvature, &q, 1.0)?;
        (iterations, last_rz) = (iterations + 1, rz);
    }

    apply(&mut r, &x)?;
    algebra.combine(&mut r, 1.0, &b, -1.0)?;
    let mut on_host = vec![0.0; rows.size];
    world.allgatherv(&x, &mut on_host, &rows.blocks)?;
    Ok(Solution { x: on_host, iterations, residual: relative(&r)? })
}
