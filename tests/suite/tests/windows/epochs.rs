//! Locks, signals and errors, on windows that peers map and on those that they do not.

use std::time::{Duration, Instant};

use rankwire::collective::Op;
use rankwire::layout::Layout;
use rankwire::window::{At, Window};
use rankwire::{BufferMut, Communicator, ErrorKind, RawBuffer, SharedBuffer};

/// Calls a test with a window of `len` zeros of each sort.
macro_rules! on_both {
    ($world:expr, $len:expr, $test:expr) => {
        $test($world, $world.window(SharedBuffer::<u64>::new($len).unwrap()).unwrap());
        $test($world, $world.window(vec![0_u64; $len]).unwrap());
    };
}

pub fn exclusion(world: &Communicator) {
    fn test<B: BufferMut<Element = u64> + Send>(world: &Communicator, mut window: Window<B>) {
        for _ in 0..50 {
            if world.rank() == 0 {
                window.local().unwrap().as_mut_slice().unwrap().iter_mut().for_each(|it| *it += 1);
                continue;
            }
            let (epoch, mut counts) = (window.lock(0).unwrap(), vec![0; 2000]);
            epoch.get(&mut counts, (0, 0)).and_then(|()| epoch.flush()).unwrap();
            counts.iter_mut().for_each(|it| *it += 1);
            epoch.put(&counts, (0, 0)).unwrap();
        }
        world.barrier().unwrap();
        let expected = if world.rank() == 0 { 50 * world.size() as u64 } else { 0 };
        assert!(window.local().unwrap().as_slice().unwrap().iter().all(|&it| it == expected));
    }
    on_both!(world, 2000, test);
}

/// The target makes no call until it sees the origin's last put in its memory.
pub fn passive(world: &Communicator) {
    const LEN: usize = 300_000;
    let mut memory: Vec<u64> = (0..LEN as u64).collect();
    let flag = memory.as_mut_ptr();
    // SAFETY: the memory outlives the window.
    let mut window = world.window(unsafe { RawBuffer::new(flag, LEN) }).unwrap();
    world.barrier().unwrap();
    if world.rank() == 0 {
        let (epoch, mut seen) = (window.lock(1).unwrap(), vec![0; LEN]);
        for _ in 0..2 {
            epoch.get(&mut seen, (1, 0)).and_then(|()| epoch.flush()).unwrap();
            assert!(seen.iter().copied().eq(0..LEN as u64));
        }
        epoch.end().and_then(|()| window.lock(1)?.put(&[1], (1, 0))).unwrap();
    } else {
        let deadline = Instant::now() + Duration::from_secs(60);
        // SAFETY: it is the first element.
        while unsafe { flag.read_volatile() } == 0 {
            assert!(Instant::now() < deadline, "the origin was not served");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    window.free().unwrap();
}

pub fn signals(world: &Communicator) {
    fn test<B: BufferMut<Element = u64> + Send>(world: &Communicator, mut window: Window<B>) {
        let (rank, epoch) = (world.rank(), window.lock_all().unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for (round, len) in (1..).zip([1, 50_000, 3, 50_000]) {
            let mut seen = vec![round; len];
            if rank == 0 {
                epoch.flush().and_then(|()| epoch.put_with_signal(&seen, (1, 0))).unwrap();
            }
            runtime.block_on(epoch.signalled(round)).unwrap();
            epoch.get(&mut seen, (rank, 0)).unwrap();
            assert!(seen.iter().all(|&it| it == round));
            if rank == 1 {
                epoch.put_with_signal(&seen, (0, 0)).unwrap();
            }
        }
        assert!(epoch.signalled(5).cancel().unwrap().1.is_none());
    }
    on_both!(world, 50_000, test);
}

pub fn refusals(world: &Communicator) {
    fn test<B: BufferMut<Element = u64> + Send>(world: &Communicator, mut window: Window<B>) {
        let (rank, peer) = (world.rank(), 1 - world.rank());
        let (epoch, wide) =
            (window.lock(peer).unwrap(), Layout::of::<u64>().strided(2, 1, 8).unwrap());
        let outcomes = [
            (epoch.put(&[1; 2], (peer, 7)), ErrorKind::OutsideWindow),
            (epoch.get(&mut [1; 9], (peer, 0)), ErrorKind::OutsideWindow),
            (epoch.accumulate(&[1], (peer, usize::MAX), Op::Sum), ErrorKind::OutsideWindow),
            (epoch.put(&[1; 2], At::laid_out(peer, 0, &wide)), ErrorKind::OutsideWindow),
            (epoch.put(&[1; 3], At::laid_out(peer, 0, &wide)), ErrorKind::InvalidArgument),
            (epoch.put(&[1], (rank, 0)), ErrorKind::WrongEpoch),
            (
                epoch.iput([1], (2, 0)).wait().map(drop).map_err(|it| it.error),
                ErrorKind::InvalidRank,
            ),
        ];
        for (place, (outcome, kind)) in outcomes.into_iter().enumerate() {
            assert_eq!(outcome.map_err(|error| error.kind()), Err(kind), "access {place}");
        }
        epoch.end().and_then(|()| world.barrier()).unwrap();
        assert_eq!(window.local().unwrap().as_slice().unwrap(), [0; 8]);
    }
    on_both!(world, 8, test);
}

/// A window whose epoch never ends cannot be freed, so its memory stays for the peer.
pub fn forgetting(world: &Communicator) {
    let mut window = world.window(vec![7_u8; 1 << 20]).unwrap();
    if world.rank() == 0 {
        std::mem::forget(window.lock_all().unwrap());
        assert_eq!(window.local().unwrap_err().kind(), ErrorKind::WrongEpoch);
        assert_eq!(window.free().unwrap_err().kind(), ErrorKind::WrongEpoch);
        return (0..2).for_each(|_| world.barrier().unwrap());
    }
    world.barrier().unwrap();
    let mut seen = vec![0; 1 << 20];
    window.lock_shared(0).unwrap().get(&mut seen, (0, 0)).unwrap();
    assert!(seen.iter().all(|&it| it == 7));
    std::mem::forget(window);
    world.barrier().unwrap();
}
