//! Derived communicators, groups and grids.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rankwire::collective::{InPlace, Op};
use rankwire::topology::{Axis, Grid, Group};
use rankwire::{Communicator, ErrorKind, Source, Tag};
use rankwire_suite::{Case, Setup};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("splits_order_ranks_by_key", 6, splits).over(Setup::TwoNodes),
        Case::new("groups_follow_their_algebra", 5, groups),
        Case::new("grids_shift_and_divide", 7, grids),
        Case::new("traffic_never_crosses_communicators", 2, traffic),
        Case::new("threads_derive_and_reduce_at_the_same_time", 3, threads),
        Case::new("a_hundred_thousand_communicators_leak_nothing", 2, no_leak),
        Case::new("a_short_allreduce_allocates_nothing", 2, no_allocation),
    ]
}

/// The world's rank of each member.
fn members(communicator: &Communicator, world: &Communicator) -> Vec<usize> {
    let mut all = vec![0; communicator.size()];
    communicator.allgather(world.rank(), &mut all).unwrap();
    assert_eq!(all[communicator.rank()], world.rank());
    all
}

fn splits(world: &Communicator) {
    let rank = world.rank();
    let half = world.split(rank % 2, -(rank as i64)).unwrap();
    assert_eq!(members(&half, world), [[4, 2, 0], [5, 3, 1]][rank % 2]);
    assert_eq!(members(&half.duplicate().unwrap(), world), members(&half, world));
    let node = world.split_by_node().unwrap();
    assert_eq!(members(&node, world), [[0, 1, 2], [3, 4, 5]][rank / 3]);
    let some = world.split_some((rank > 1).then_some(0), 0).unwrap();
    assert_eq!(some.map(|some| members(&some, world)), (rank > 1).then(|| vec![2, 3, 4, 5]));
    // Neighbours in this order are on different nodes.
    let dealt = world.split(0, rank as i64 % 3).unwrap();
    assert_eq!(members(&dealt, world), [0, 3, 1, 4, 2, 5]);
    crate::model::check_all(
        &crate::rig::Rig::new(&dealt, None, &[rankwire_suite::Kind::Host]),
        &[2],
    );
}

fn groups(world: &Communicator) {
    let all = world.group();
    let list = |group: &Group| -> Vec<usize> {
        (0..group.size()).map(|rank| group.translate(rank, &all).unwrap().unwrap()).collect()
    };
    let (a, b) = (all.include([3, 0, 1]).unwrap(), all.exclude([0, 2]).unwrap());
    assert_eq!(list(&b), [1, 3, 4]);
    assert_eq!(list(&a.union(&b)), [3, 0, 1, 4]);
    assert_eq!(list(&a.intersection(&b)), [3, 1]);
    assert_eq!(list(&a.difference(&b)), [0]);
    assert!(a.union(&b) != b.union(&a) && a.union(&b).has_same_members(&b.union(&a)));
    assert_eq!((a.translate(1, &b).unwrap(), a.has_same_members(&b)), (None, false));
    assert_eq!(all.include([1, 1]).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(a.exclude([3]).unwrap_err().kind(), ErrorKind::InvalidRank);

    let made = world.create(&a).unwrap();
    assert_eq!(made.as_ref().map(Communicator::rank), a.rank());
    if let Some(made) = made {
        assert_eq!(members(&made, world), [3, 0, 1]);
        assert_eq!(made.create(&b).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let own = if a.rank().is_some() { a.clone() } else { all.difference(&a) };
    assert_eq!(members(&world.create(&own).unwrap().unwrap(), world), list(&own));
    assert!(world.create(&a.difference(&a)).unwrap().is_none());
    let differing = if world.rank() == 0 { &a } else { &all };
    assert_eq!(world.create(differing).unwrap_err().kind(), ErrorKind::Mismatch);
}

fn grids(world: &Communicator) {
    for (size, lens) in
        [(72, &[9, 8][..]), (360, &[9, 8, 5]), (7, &[7, 1]), (1, &[]), (16, &[4, 2, 2])]
    {
        assert_eq!(Grid::balanced(size, lens.len()).unwrap(), lens);
    }
    assert!(Grid::balanced(0, 2).is_err() && Grid::balanced(2, 0).is_err());
    assert!(Grid::balanced(usize::MAX, 2).is_err());
    for len in [0, 8] {
        assert_eq!(
            world.grid(&[Axis::bounded(len)]).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
    let differing = [Axis::bounded(1 + world.rank() % 2)];
    assert_eq!(world.grid(&differing).unwrap_err().kind(), ErrorKind::Mismatch);

    let Some(grid) = world.grid(&[Axis::bounded(2), Axis::periodic(3)]).unwrap() else {
        return assert_eq!(world.rank(), 6);
    };
    let (rank, row, column) = (grid.rank(), grid.rank() / 3, grid.rank() % 3);
    assert_eq!(grid.coordinates(rank).unwrap(), [row, column]);
    assert_eq!((grid.rank_at(&[1, -1]).unwrap(), grid.rank_at(&[2, 0]).unwrap()), (Some(5), None));
    assert_eq!(grid.shift(0, 1).unwrap(), (rank.checked_sub(3), (row == 0).then_some(rank + 3)));
    let in_row = |step| Some(row * 3 + (column + step) % 3);
    assert_eq!(grid.shift(1, -4).unwrap(), (in_row(1), in_row(2)));
    assert!(
        grid.shift(2, 1).is_err() && grid.rank_at(&[0]).is_err() && grid.coordinates(6).is_err()
    );
    let own_column = grid.subgrid(&[true, false]).unwrap();
    assert_eq!(own_column.axes(), [Axis::bounded(2)]);
    assert_eq!(members(&own_column, world), [column, column + 3]);
    assert_eq!(members(&grid.subgrid(&[false, false]).unwrap(), world), [rank]);
}

fn traffic(world: &Communicator) {
    let peer = 1 - world.rank();
    // A message that nobody receives must not reach a later communicator.
    world.duplicate().unwrap().send(&99_usize, peer, 0).unwrap();
    let mut all: Vec<_> = (0..20).map(|_| world.duplicate().unwrap()).collect();
    all.push(world.clone());
    for (index, communicator) in all.iter().enumerate() {
        communicator.send(&index, peer, 0).unwrap();
    }
    // The two ranks start the collectives of different communicators in opposite orders.
    let mut order: Vec<_> = all.iter().enumerate().collect();
    if peer == 0 {
        order.reverse();
    }
    let start =
        |&(index, on): &(usize, &Communicator)| (index, on.iallreduce(InPlace, index, Op::Sum));
    for (index, request) in order.iter().map(start).collect::<Vec<_>>() {
        assert_eq!(request.wait().unwrap().0.1, 2 * index);
    }
    for (index, communicator) in all.iter().enumerate().rev() {
        let mut heard = 0_usize;
        communicator.recv(&mut heard, Source::Any, Tag::Any).unwrap();
        assert_eq!(heard, index);
    }
}

fn threads(world: &Communicator) {
    std::thread::scope(|scope| {
        for thread in 0..4_usize {
            let mut own = world.duplicate().unwrap();
            scope.spawn(move || {
                for turn in 0..40 {
                    own = if turn % 2 == 0 { own.duplicate() } else { own.split(0, 0) }.unwrap();
                    let mut sums = vec![thread + turn; 1 + turn * 300];
                    own.allreduce(InPlace, &mut sums, Op::Sum).unwrap();
                    assert!(sums.iter().all(|&sum| sum == 3 * (thread + turn)));
                }
            });
        }
    });
}

struct Counting;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

fn no_leak(world: &Communicator) {
    let churn = |count| {
        for turn in 0..count {
            let made = if turn % 8 == 0 { world.split(0, 0) } else { world.duplicate() }.unwrap();
            if turn % 4 == 0 {
                made.barrier().unwrap();
            }
        }
        LIVE_BYTES.load(Relaxed)
    };
    let (before, after) = (churn(1000), churn(100_000));
    assert!(after < before + 50_000, "the heap grew from {before} to {after} bytes");
}

fn no_allocation(world: &Communicator) {
    let mut quiet_calls = 0;
    for _ in 0..1000 {
        let before = ALLOCATIONS.load(Relaxed);
        world.allreduce([1.0_f32; 2], &mut [0.0; 2], Op::Sum).unwrap();
        world.allreduce(InPlace, &mut 1.0_f64, Op::Max).unwrap();
        quiet_calls += usize::from(ALLOCATIONS.load(Relaxed) == before);
    }
    // First calls fill caches, and a rank that has to sleep may allocate.
    assert!(quiet_calls > 500, "only {quiet_calls} of 1000 rounds allocated nothing");
}
