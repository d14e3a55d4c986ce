//! Sends from Rust what `library.c` receives, round a ring. `ci/packaging/install-check` builds and runs it.

use mpi_abi::MpiComm;

#[link(name = "library")]
unsafe extern "C" {
    safe fn receive_from_anyone(comm: MpiComm) -> i32;
    safe fn reversed(comm: MpiComm) -> MpiComm;
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = mpi_abi::init()?;
    let (rank, size, handle) = (world.rank(), world.size(), mpi_abi::to_c(&world)?);
    let sent = world.isend(vec![rank as i32], (rank + 1) % size, 5);
    let theirs = receive_from_anyone(handle);
    drop(sent);
    let backwards = mpi_abi::from_c(reversed(handle))?;
    assert_eq!(backwards.rank(), size - 1 - rank);
    backwards.barrier()?;
    println!("rank {rank} got {theirs} from rank {}", (rank + size - 1) % size);
    Ok(world.finalize()?)
}
