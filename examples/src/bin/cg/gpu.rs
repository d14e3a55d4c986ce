//! The linear algebra on a CUDA GPU.

use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use rankwire::GpuBuffer;
use rankwire_examples::Cuda;

use crate::rows::Sparse;
use crate::solver::Algebra;

/// Every kernel runs this many threads, whatever the length.
const THREADS: u32 = 8192;

type Vector = GpuBuffer<f64>;

pub struct Gpu {
    cuda: Cuda,
    multiply: CudaFunction,
    combine: CudaFunction,
    dot: CudaFunction,
    /// Each thread's part of an inner product.
    sums: Vector,
}

impl Gpu {
    pub fn new(cuda: Cuda) -> Result<Self> {
        let [multiply, combine, dot] =
            ["multiply", "combine", "inner"].map(|name| cuda.module.load_function(name));
        let sums = upload(&cuda, &vec![0.0; THREADS as usize])?;
        Ok(Self { cuda, multiply: multiply?, combine: combine?, dot: dot?, sums })
    }

    /// # Safety
    /// These are the kernel's parameters, which all have 64 bits.
    unsafe fn launch(&self, kernel: &CudaFunction, parameters: &[usize]) -> Result<()> {
        let mut launch = self.cuda.stream.launch_builder(kernel);
        for parameter in parameters {
            launch.arg(parameter);
        }
        let config = LaunchConfig {
            grid_dim: (THREADS / 128, 1, 1),
            block_dim: (128, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the caller's promise.
        unsafe { launch.launch(config) }?;
        Ok(())
    }
}

/// Since the buffer knows its stream, collectives and reads wait for the kernels before them.
fn upload<T: Pod>(cuda: &Cuda, elements: &[T]) -> Result<GpuBuffer<T>> {
    let mut buffer = cuda.device.alloc(elements.len())?;
    buffer.write(0, elements)?;
    buffer.set_stream(&cuda.stream)?;
    Ok(buffer)
}

impl Algebra for Gpu {
    type Vector = Vector;
    type Matrix = (GpuBuffer<usize>, GpuBuffer<usize>, Vector);

    fn vector(&self, values: Vec<f64>) -> Result<Vector> {
        upload(&self.cuda, &values)
    }

    fn matrix(&self, Sparse { starts, columns, values }: &Sparse) -> Result<Self::Matrix> {
        Ok((upload(&self.cuda, starts)?, upload(&self.cuda, columns)?, upload(&self.cuda, values)?))
    }

    fn multiply(&self, y: &mut Vector, matrix: &Self::Matrix, x: &Vector) -> Result<()> {
        let (starts, columns, values) =
            (matrix.0.address(), matrix.1.address(), matrix.2.address());
        // SAFETY: `y` has an element for each row, and `x` for each column.
        unsafe {
            self.launch(
                &self.multiply,
                &[y.address(), starts, columns, values, x.address(), y.len()],
            )
        }
    }

    fn combine(&self, y: &mut Vector, a: f64, x: &Vector, b: f64) -> Result<()> {
        let [a, b] = [a, b].map(bytemuck::cast);
        // SAFETY: the vectors have one length.
        unsafe { self.launch(&self.combine, &[y.address(), a, x.address(), b, y.len()]) }
    }

    fn dot(&self, x: &Vector, y: &Vector) -> Result<f64> {
        // SAFETY: the vectors have one length, and there is a sum for each thread.
        unsafe {
            self.launch(&self.dot, &[self.sums.address(), x.address(), y.address(), x.len()])
        }?;
        Ok(self.sums.to_vec()?.iter().sum())
    }
}
