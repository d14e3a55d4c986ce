//! The tile operations on a CUDA GPU; `cpu` says what each does.

use anyhow::Result;
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use rankwire::Communicator;
use rankwire_examples::{Cuda, Memory};

use crate::matrix::Tile;

/// The side of `update`'s blocks, as in the kernel.
const SIDE: u32 = 16;

pub struct Gpu {
    pub cuda: Cuda,
    factor: CudaFunction,
    solve: CudaFunction,
    update: CudaFunction,
}

impl Gpu {
    pub fn open(world: &Communicator, memory: Memory) -> Result<Option<Self>> {
        let ptx = include_str!("../../../kernels/cholesky.ptx");
        let Some(cuda) = Cuda::open(world, memory, ptx)? else { return Ok(None) };
        let [factor, solve, update] =
            ["factor", "solve", "update"].map(|name| cuda.module.load_function(name));
        Ok(Some(Self { cuda, factor: factor?, solve: solve?, update: update? }))
    }

    pub fn factor(&self, tile: &mut Tile, len: usize) -> Result<()> {
        let (tile, len) = (tile.write_on(&self.cuda.device)?.address(), len as u32);
        let config =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: these are the kernel's parameters, and the tile knows of the stream.
        unsafe {
            self.cuda.stream.launch_builder(&self.factor).arg(&tile).arg(&len).launch(config)
        }?;
        Ok(())
    }

    pub fn solve(&self, tile: &mut Tile, diagonal: &Tile, columns: usize) -> Result<()> {
        let Cuda { device, stream, .. } = &self.cuda;
        let (rows, columns) = ((tile.len() / columns) as u32, columns as u32);
        let (tile, diagonal) =
            (tile.write_on(device)?.address(), diagonal.read_on(device)?.address());
        let config =
            LaunchConfig { grid_dim: (rows, 1, 1), block_dim: (128, 1, 1), shared_mem_bytes: 0 };
        let mut launch = stream.launch_builder(&self.solve);
        // SAFETY: these are the kernel's parameters, and the tiles know of the stream.
        unsafe { launch.arg(&tile).arg(&diagonal).arg(&columns).launch(config) }?;
        Ok(())
    }

    pub fn update(&self, tile: &mut Tile, left: &Tile, right: &Tile, depth: usize) -> Result<()> {
        let Cuda { device, stream, .. } = &self.cuda;
        let [rows, columns, depth] =
            [left.len() / depth, right.len() / depth, depth].map(|n| n as u32);
        let tile = tile.write_on(device)?.address();
        let (left, right) = (left.read_on(device)?.address(), right.read_on(device)?.address());
        let grid_dim = (columns.div_ceil(SIDE), rows.div_ceil(SIDE), 1);
        let config = LaunchConfig { grid_dim, block_dim: (SIDE, SIDE, 1), shared_mem_bytes: 0 };
        let mut launch = stream.launch_builder(&self.update);
        launch.arg(&tile).arg(&left).arg(&right).arg(&rows).arg(&columns).arg(&depth);
        // SAFETY: these are the kernel's parameters, and the tiles know of the stream.
        unsafe { launch.launch(config) }?;
        Ok(())
    }
}
