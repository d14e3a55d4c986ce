//! Counts what start-up, a barrier and finalizing cost a rank, in jobs of up to 16,384.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rankwire_core::collective::{Call, Collective, Schedule, Step, Topology};
use rankwire_core::{Buffer, Envelope, NodeMap, Pattern, RADIX, SendMode, Span, Survey};
use rankwire_simulator::{Job, Setup};

const PER_NODE: usize = 16;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The whole survey of a job with these nodes, and the most surveys that any rank read for it.
fn survey(nodes: &NodeMap) -> (Survey, usize) {
    let size = nodes.size();
    let own = |rank| {
        Survey::of_rank(size, &Vec::from_iter(nodes.neighbours(rank)), (2 * size - rank) as u64)
    };
    let (mut surveys, mut reads): (Vec<_>, _) = ((0..size).map(own).collect(), vec![1; size]);
    for round in 0..Survey::rounds(0, size).count() {
        let published = surveys.clone();
        for rank in 0..size {
            for source in Survey::rounds(rank, size).nth(round).unwrap() {
                (surveys[rank], reads[rank]) =
                    (surveys[rank].merge(published[source]), reads[rank] + 1);
            }
        }
    }
    (surveys[0], reads.into_iter().max().unwrap())
}

#[derive(Debug)]
struct Cost {
    most_reads: usize,
    most_peers: usize,
    most_packets: usize,
    mean_bytes: usize,
}

fn cost_of(size: usize) -> Cost {
    let (whole, most_reads) = survey(&NodeMap::in_blocks(size, PER_NODE));
    assert_eq!(whole.eager_room, size as u64 + 1);
    let (block, before) = (whole.nodes(size).unwrap().block().unwrap(), HELD.get());
    let mut job = Job::new(0, Setup::calm(size, PER_NODE));
    let plan = |rank| {
        let mut schedule = Schedule::default();
        schedule.plan(
            &Call::new(Collective::Barrier, false),
            &Topology::in_blocks(size, block),
            rank,
            0,
        );
        (schedule, 0)
    };
    let (mut plans, mut packets): (Vec<_>, _) = ((0..size).map(plan).collect(), vec![0; size]);
    let mut open: Vec<usize> = (0..size).collect();
    while !open.is_empty() {
        open.retain(|&rank| {
            if job.engine(rank).arm(&mut Vec::new()).is_some() {
                packets[rank] += job.progress_unmodelled(rank);
            }
            let (engine, (schedule, next)) = (job.engine(rank), &mut plans[rank]);
            let nothing = Buffer::from(Span::empty(engine.host()));
            while let Some(&step) = schedule.steps().get(*next) {
                match step {
                    Step::Send { peer, .. } => {
                        let to = Envelope { peer: peer as u32, ..Envelope::default() };
                        engine.send(to, &nothing, SendMode::default());
                    }
                    Step::Receive { peer, .. } => {
                        let from = Pattern { source: Some(peer as u32), ..Pattern::default() };
                        engine.receive(from, &nothing, false);
                    }
                    _ if engine.needs_progress() => return true,
                    _ => {}
                }
                *next += 1;
            }
            engine.close(|_| false);
            !engine.is_closed()
        });
    }
    let most_peers = (0..size).map(|rank| job.engine(rank).contacts().len()).max().unwrap();
    let mean_bytes = (HELD.get() - before) as usize / size;
    Cost { most_reads, most_peers, most_packets: packets.into_iter().max().unwrap(), mean_bytes }
}

#[test]
fn a_ranks_costs_grow_no_faster_than_the_logarithm_of_the_job() {
    let [small, large] = [1024, 16_384].map(cost_of);
    println!("1,024 ranks: {small:?}\n16,384 ranks: {large:?}");
    assert!(large.most_reads <= 14_usize.div_ceil(RADIX.ilog2() as usize) * RADIX);
    assert!(large.most_peers <= 14 && large.most_packets <= 2 * 14);
    assert!(10 * large.mean_bytes <= 14 * small.mean_bytes);
}

#[test]
fn a_survey_gives_the_map_of_regular_nodes_and_of_no_others() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        let (size, block, is_dealt) = (rng.u32(1..200), rng.u32(1..9), rng.u8(..4) == 0);
        let odd = rng.u32(..2 * size);
        let node_of = |rank| match (is_dealt, rank < odd) {
            (true, _) => rank % block,
            (false, true) => rank - rank % block,
            (false, false) => odd,
        };
        let nodes = NodeMap::listed((0..size).map(node_of).collect());
        assert_eq!(survey(&nodes).0.nodes(size as usize), nodes.block().map(|_| nodes.clone()));
    }
}
