//! Puts, gets and accumulates, in every kind of memory.

use rankwire::collective::Op;
use rankwire::layout::{LaidOut, Layout};
use rankwire::window::{At, Window};
use rankwire::{BufferMut, Communicator, SharedBuffer};
use rankwire_suite::Gpu;

/// Elements: one, an inline record's worth, and more than one part of an accumulate.
const LENS: [usize; 3] = [1, 700, 70_000];
const WINDOW: usize = 150_000;

fn numbers(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

pub fn matrix(world: &Communicator, gpu: &Gpu) {
    exchange(world, gpu, world.window(SharedBuffer::new(WINDOW).unwrap()).unwrap());
    for kind in gpu.kinds() {
        let memory = gpu.buffer(kind, 4 * WINDOW);
        exchange(world, gpu, world.window(memory.part_of::<u32>(..)).unwrap());
    }
}

fn exchange<B: BufferMut<Element = u32> + Send>(
    world: &Communicator,
    gpu: &Gpu,
    mut window: Window<B>,
) {
    let peer = 1 - world.rank();
    assert_eq!(window.len_at(peer).unwrap(), WINDOW);
    for (kind, len) in gpu.kinds().into_iter().flat_map(|kind| LENS.map(|len| (kind, len))) {
        let [from, to] = [(); 2].map(|()| gpu.buffer(kind, 4 * len));
        let (what, sent) = (format!("{len} elements of {kind}"), numbers(len as u32, len));
        from.write(0, &sent);
        let epoch = window.lock(peer).unwrap();
        let fetch =
            |at: At| epoch.get(&mut to.part_of(..), at).map(|()| to.read::<u32>(..)).unwrap();

        epoch.put(&from.part_of(..), (peer, 3)).and_then(|()| epoch.flush()).unwrap();
        assert!(fetch((peer, 3).into()) == sent, "put of {what}");
        let requests = [(); 2].map(|()| epoch.iaccumulate(from.part_of(..), (peer, 3), Op::Sum));
        requests.into_iter().for_each(|request| _ = request.wait().unwrap());
        assert_eq!(epoch.swap(5, (peer, 3)).unwrap(), 3 * sent[0], "swap after {what}");
        assert_eq!(epoch.compare_and_swap(4, 9, (peer, 3)).unwrap(), 5);
        assert_eq!(epoch.compare_and_swap(5, 3 * sent[0], (peer, 3)).unwrap(), 5);
        epoch.iflush().wait().unwrap();
        assert!(
            fetch((peer, 3).into()).iter().zip(&sent).all(|(sum, one)| *sum == 3 * one),
            "sum of {what}"
        );

        let every_other = Layout::of::<u32>().strided(len, 1, 2).unwrap();
        let spread = || At::laid_out(peer, 1, &every_other);
        epoch.put(&vec![7; 2 * len + 1], (peer, 0)).and_then(|()| epoch.flush()).unwrap();
        epoch.iput(from.part_of(..), spread()).wait().unwrap();
        epoch
            .flush()
            .and_then(|()| epoch.accumulate(&from.part_of(..), spread(), Op::Sum))
            .unwrap();
        epoch.flush().unwrap();
        assert!(
            fetch(spread()).iter().zip(&sent).all(|(sum, one)| *sum == 2 * one),
            "strided {what}"
        );
        let gaps = LaidOut::new(vec![0; 2 * len], &every_other);
        let (gaps, _) = epoch.iget(gaps, At::laid_out(peer, 0, &every_other)).wait().unwrap();
        assert!(gaps.into_inner().chunks(2).all(|pair| pair == [7, 0]), "gaps of {what}");
        epoch.end().unwrap();
    }
    window.free().unwrap();
}

pub fn contention(world: &Communicator, gpu: &Gpu) {
    let memory = gpu.buffer(gpu.device_kind(), 4 * 10_000);
    memory.write(0, &[0_u32; 10_000]);
    count(world, world.window(SharedBuffer::new(10_000).unwrap()).unwrap());
    count(world, world.window(vec![0; 10_000]).unwrap());
    count(world, world.window(memory.part_of(..)).unwrap());
}

/// Single elements and whole arrays are updated at once, from the target's node and from another.
fn count<B: BufferMut<Element = u32> + Send>(world: &Communicator, mut window: Window<B>) {
    const ROUNDS: usize = 40;
    let ones = vec![1 << 16; 10_000];
    let take_tickets = |epoch: &rankwire::window::Epoch<'_, u32>| {
        let ticket = |_| {
            epoch.accumulate(&ones, (0, 0), Op::Sum)?;
            Ok(epoch.ifetch_and_op(1, (0, 777), Op::Sum).wait()?.0[1] & 0xffff)
        };
        (0..ROUNDS).map(ticket).collect::<rankwire::Result<Vec<_>>>()
    };
    let (own, total) = (window.fence(take_tickets).unwrap(), ROUNDS * world.size());
    let mut tickets = vec![0; total];
    world.allgather(&own, &mut tickets).unwrap();
    tickets.sort_unstable();
    assert_eq!(tickets, numbers(0, total));
    let (mut sums, total) = (ones, total as u32);
    window.lock_shared(0).unwrap().get(&mut sums, (0, 0)).unwrap();
    assert_eq!(std::mem::replace(&mut sums[777], total << 16), total << 16 | total);
    assert!(sums.iter().all(|&sum| sum == total << 16));
}
