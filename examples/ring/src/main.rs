//! Passes a buffer round a ring of ranks: `rankwire run -n 4 ring`.

use rankwire::{Backend, Device};

fn main() -> rankwire::Result<()> {
    let world = rankwire::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mine, mut theirs) = (vec![rank as f32; 1 << 20], vec![0.0_f32; 1 << 20]);

    let status = if let Some(device) = Device::for_rank(&world, Backend::Cuda)? {
        let mut on_gpu = device.alloc::<f32>(mine.len())?;
        on_gpu.write(0, &mine)?;
        world.sendrecv(&on_gpu, next, 0, &mut theirs, previous, 0)?
    } else {
        world.sendrecv(&mine, next, 0, &mut theirs, previous, 0)?
    };
    println!("rank {rank} got {} from rank {previous} by {}", theirs[0], status.route());
    Ok(())
}
