//! The two ends of a neighbour collective's edges pair and bundle their blocks alike.

use fastrand::Rng;
use rankwire_core::collective::{Bundle, Edges, bundle};

/// Each rank's edges, and for each block of its output the source's block that is due there.
type Job = (Vec<Edges>, Vec<Vec<Option<usize>>>);

fn graph(random: &mut Rng) -> Job {
    let size = random.usize(1..6);
    let blank = Edges { sources: vec![], destinations: vec![], is_grid: false };
    let (mut all, mut due) = (vec![blank; size], vec![Vec::new(); size]);
    for _ in 0..random.usize(..30) {
        let (from, to) = (random.usize(..size), random.usize(..size));
        let is_hole = random.usize(..8) == 0;
        due[to].push((!is_hole).then_some(all[from].destinations.len()));
        all[from].destinations.push((!is_hole).then_some(to));
        all[to].sources.push((!is_hole).then_some(from));
    }
    (all, due)
}

fn grid(random: &mut Rng) -> Job {
    let axes: Vec<_> =
        (0..random.usize(..4)).map(|_| (random.usize(1..4), random.bool())).collect();
    let of = |rank: usize| {
        let (mut stride, mut sources) = (1, Vec::new());
        for &(len, is_periodic) in &axes {
            let at = rank / stride % len;
            for (to, is_inside) in [((at + len - 1) % len, at > 0), ((at + 1) % len, at + 1 < len)]
            {
                sources.push((is_periodic || is_inside).then(|| rank - at * stride + to * stride));
            }
            stride *= len;
        }
        // The lower neighbour's upper block, and the upper neighbour's lower one.
        let opposite = |block: usize| if block.is_multiple_of(2) { block + 1 } else { block - 1 };
        let due =
            sources.iter().enumerate().map(|(block, it)| it.map(|_| opposite(block))).collect();
        (Edges { destinations: sources.clone(), sources, is_grid: true }, due)
    };
    (0..axes.iter().map(|axis| axis.0).product()).map(of).unzip()
}

fn check(seed: u64, make: fn(&mut Rng) -> Job) {
    let random = &mut Rng::with_seed(seed);
    let ((all, due), most) = (make(random), random.usize(..40));
    let mut draw = |_| [0, random.usize(..10), random.usize(..50)][random.usize(..3)];
    let lens: Vec<Vec<_>> =
        all.iter().map(|it| it.destinations.iter().map(&mut draw).collect()).collect();
    for (rank, edges) in all.iter().enumerate() {
        let len_of =
            |(from, block): (&Option<usize>, &Option<usize>)| Some(lens[(*from)?][(*block)?]);
        let rooms: Vec<_> =
            edges.sources.iter().zip(&due[rank]).map(|it| len_of(it).unwrap_or(7)).collect();
        let receives = bundle(edges.incoming(), &rooms, |_| most);
        let mut arrived = vec![None; rooms.len()];
        for (from, theirs) in all.iter().enumerate() {
            let sends = bundle(theirs.outgoing(), &lens[from], |_| most);
            let sends: Vec<&Bundle> = sends.iter().filter(|it| it.peer == rank).collect();
            let receives: Vec<_> = receives.iter().filter(|it| it.peer == from).collect();
            assert_eq!(sends.len(), receives.len(), "seed {seed}");
            assert!(sends.windows(2).all(|it| it[0].len + it[1].len > most), "seed {seed}");
            for (send, receive) in sends.into_iter().zip(receives) {
                assert_eq!(
                    (send.len, send.blocks.len()),
                    (receive.len, receive.blocks.len()),
                    "seed {seed}"
                );
                assert!(send.len <= most || send.blocks.len() == 1, "seed {seed}");
                for (&sent, &received) in send.blocks.iter().zip(&receive.blocks) {
                    assert_eq!(arrived[received].replace(sent), None, "seed {seed}");
                }
            }
        }
        let filled = due[rank].iter().zip(&rooms).map(|(block, &len)| block.filter(|_| len > 0));
        assert_eq!(arrived, filled.collect::<Vec<_>>(), "seed {seed}, rank {rank}");
    }
}

#[test]
fn repeated_edges_of_a_graph_pair_in_order_however_they_are_bundled() {
    (0..2000).for_each(|seed| check(seed, graph));
}

#[test]
fn each_face_of_a_grid_fills_the_opposite_one_however_short_the_axes() {
    (0..500).for_each(|seed| check(seed, grid));
}
