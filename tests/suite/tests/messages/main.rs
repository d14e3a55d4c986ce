//! Tests of point-to-point messages on launched ranks.

use rankwire::Communicator;
use rankwire_suite::{BACKENDS, Case, Gpu, Setup};

fn bytes_arrive(world: &Communicator, gpu: &Gpu) {
    for kind in gpu.kinds() {
        let buffer = gpu.buffer(kind, 3 << 20);
        if world.rank() == 0 {
            buffer.fill(.., 7);
            world.send(&buffer.part(..), 1, 0).unwrap();
        } else {
            world.recv(&mut buffer.part(..), 0, 0).unwrap();
            buffer.expect(.., 7, kind);
        }
    }
}

fn main() -> std::process::ExitCode {
    use Setup::*;
    let setups = [SharedMemory, Tcp, Tcp2, FabricShm, Strict, StrictRefusing, TwoNodes];
    let case = |backend, setup| Case::on_gpu(backend, "bytes_arrive", 2, bytes_arrive).over(setup);
    rankwire_suite::main(setups.into_iter().flat_map(|setup| BACKENDS.map(|it| case(it, setup))))
}
