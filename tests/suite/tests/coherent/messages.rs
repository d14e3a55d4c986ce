//! Coherent buffers between two ranks.

use rankwire::coherent::{Coherent, Place};
use rankwire::{Communicator, ErrorKind, Route};
use rankwire_suite::{Gpu, Setup};

use crate::{contents, numbers};

const LARGE: usize = 1 << 20;

pub fn cheapest(world: &Communicator, gpu: &Gpu, setup: Setup) {
    let device = gpu.device();
    let copies = [(true, false), (false, true), (true, true)];
    for (len, (on_host, on_gpu)) in
        [0, 10, LARGE].into_iter().flat_map(|len| copies.map(|it| (len, it)))
    {
        let what = format!("{len} elements, on host {on_host}, on GPU {on_gpu}");
        let mut buffer = Coherent::from(numbers(world.rank() as u32, len));
        if world.rank() == 1 {
            let place = if on_gpu { Place::Device(device) } else { Place::Host };
            world.recv_coherent(&mut buffer, place, 0, 0).unwrap();
            assert_eq!(
                (buffer.is_current(device), buffer.is_current(Place::Host)),
                (on_gpu, !on_gpu)
            );
            assert!(contents(world, &buffer, place) == numbers(0, len), "{what}");
            assert_eq!(buffer.transfers(), 0, "{what}");
            continue;
        }
        match (on_host, on_gpu) {
            (true, true) => _ = buffer.read_on(device).unwrap(),
            (false, _) => _ = buffer.write_on(device).unwrap(),
            _ => {}
        }
        let status = world.send_coherent(&buffer, 1, 0).unwrap();
        assert_eq!((buffer.is_current(Place::Host), buffer.is_current(device)), (on_host, on_gpu));
        assert_eq!(buffer.transfers(), u64::from(on_gpu), "{what}");
        let is_shared = matches!(setup, Setup::SharedMemory);
        if is_shared && on_gpu && len == LARGE {
            assert_eq!(status.route(), Route::Ipc, "{what}: {status:?}");
        } else if on_host || !is_shared {
            assert_eq!(status.is_staged(), !on_host && len > 0, "{what}: {status:?}");
        }
    }
}

pub fn late_cancel(world: &Communicator) {
    if world.rank() == 0 {
        world.ssend(&numbers(5, LARGE), 1, 0).unwrap();
        world.barrier().unwrap();
        return;
    }
    let receive = world.irecv_coherent(Coherent::from(vec![0_u32; LARGE]), Place::Host, 0, 0);
    world.barrier().unwrap();
    let (buffer, status) = receive.cancel().unwrap();
    assert_eq!((status.map(|status| status.bytes()), buffer.version()), (Some(4 * LARGE), 2));
    assert!(buffer.read().unwrap() == numbers(5, LARGE));
}

/// Rank 0 leaves without sending.
pub fn unmatched(world: &Communicator) {
    if world.rank() == 1 {
        let mut buffer = Coherent::from(numbers(5, 10));
        for (from, kind) in [(2, ErrorKind::InvalidRank), (0, ErrorKind::PeerFinalized)] {
            let error = world.recv_coherent(&mut buffer, Place::Host, from, 0).unwrap_err();
            let failed = world.irecv_coherent(buffer, Place::Host, from, 0).wait().unwrap_err();
            assert_eq!([error.kind(), failed.error.kind()], [kind; 2]);
            buffer = failed.buffer;
        }
        assert_eq!((buffer.read().unwrap(), buffer.version()), (&numbers(5, 10)[..], 1));
    }
}
