//! Acquiring under strain: nested work, threads, queued GPU work and a driver that refuses.

use cudarc::driver::result::memset_d8_async;
use rankwire::coherent::{Coherent, Place, SubTile};
use rankwire::{Communicator, ErrorKind};
use rankwire_suite::Gpu;
use ze_test_driver::Switch;

use crate::{TO_SELF, contents, numbers};

pub fn nest(world: &Communicator, gpu: &Gpu) {
    let mut tile = Coherent::from(vec![0_u32; 12]);
    let mut on_gpu = tile.write_on(gpu.device()).unwrap();
    world.sendrecv(&numbers(0, 12), 0, TO_SELF, &mut on_gpu, 0, TO_SELF).unwrap();
    let start = on_gpu.address();
    let (_, bottom) = SubTile::new(on_gpu, 3, 4).unwrap().split_rows(1).unwrap();
    let (_, corner) = bottom.split_columns(3).unwrap();
    let shape = (corner.address() - start, corner.rows(), corner.columns(), corner.stride());
    assert_eq!(shape, (7 * 4, 2, 1, 4));

    let (mut top, bottom) =
        SubTile::new(tile.write().unwrap(), 3, 4).unwrap().split_rows(1).unwrap();
    let (left, mut right) = bottom.split_columns(3).unwrap();
    assert_eq!([top.row(0), left.row(1), right.row(0)], [&[0, 1, 2, 3][..], &[8, 9, 10], &[7]]);
    std::thread::scope(|scope| {
        scope.spawn(|| top.row_mut(0).reverse());
        scope.spawn(|| right.row_mut(1)[0] += left.row(0)[0]);
    });
    assert_eq!(left.split_rows(3).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(contents(world, &tile, gpu.device().into()), [3, 2, 1, 0, 4, 5, 6, 7, 8, 9, 10, 15]);
    assert_eq!(tile.transfers(), 3);
    assert!(SubTile::new(tile.read().unwrap(), 4, 4).is_err());
}

pub fn threads(_: &Communicator, gpu: &Gpu) {
    let mut tile = Coherent::from(numbers(0, 100_000));
    tile.write_on(gpu.device()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(tile.read().unwrap() == numbers(0, 100_000)));
        }
    });
    assert_eq!(tile.transfers(), 2);
}

pub fn refusals(world: &Communicator, gpu: &Gpu) {
    let (mut tile, device) = (Coherent::from(numbers(1, 1000)), gpu.device());
    for switch in [Switch::RefuseAllocation, Switch::RefuseCopy] {
        ze_test_driver::set(switch, true);
        assert_eq!(tile.write_on(device).unwrap_err().kind(), ErrorKind::Gpu);
        ze_test_driver::set(switch, false);
        assert!(tile.is_current(Place::Host) && !tile.is_current(device));
        assert_eq!((tile.version(), tile.transfers()), (1, 0));
        // The next refusal is to meet a copy that exists.
        drop(tile.overwrite_on(device).unwrap());
    }
    assert!(contents(world, &tile, device.into()) == numbers(1, 1000));
}

/// Many fills are still queued when the buffer is acquired or sent. The last one must show.
pub fn queued_work(world: &Communicator, gpu: &Gpu) {
    const LEN: usize = 16 << 20;
    let stream = gpu.cuda_stream();
    stream.context().bind_to_thread().unwrap();
    for (is_named, is_sent) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut tile = Coherent::<u8>::new(LEN).unwrap();
        if is_named {
            tile.set_stream(gpu.device(), stream).unwrap();
        }
        // Nothing slow is left to do between the fills and the read.
        drop(tile.overwrite().unwrap());
        let receive = is_sent.then(|| world.irecv(vec![0_u8; LEN], 0, 0));
        let copy = tile.overwrite_on(gpu.device()).unwrap();
        for value in (0..=u8::MAX).cycle().take(2048) {
            // SAFETY: the range is the tile's, which waits for this work.
            unsafe { memset_d8_async(copy.address() as u64, value, LEN, stream.cu_stream()) }
                .unwrap();
        }
        copy.commit();
        let seen = match receive {
            Some(receive) => world.send_coherent(&tile, 0, 0).map(|_| receive.wait().unwrap().0),
            None => tile.read().map(<[u8]>::to_vec),
        };
        let is_last = seen.unwrap().iter().all(|&byte| byte == u8::MAX);
        assert!(is_last, "stream named {is_named}, sent {is_sent}");
    }
}
