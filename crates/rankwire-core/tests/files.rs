//! Checks the planning of file access against lists of single bytes.

use std::collections::BTreeSet;

use fastrand::Rng;
use rankwire_core::file::{self, Aggregation, Outline, Piece, View};
use rankwire_core::{Layout, Order};

/// The offset of each byte, found without the code under test.
fn bytes_of(layout: &Layout) -> Vec<isize> {
    let mut offsets = vec![0; layout.len()];
    layout.runs(0..layout.len(), &mut |run| {
        for block in run.blocks() {
            (0..block.block).for_each(|at| offsets[block.packed + at] = block.offset + at as isize);
        }
    });
    offsets
}

/// `overlap` is how far a part may start before the end of the one that it follows.
fn random_layout(rng: &mut Rng, depth: usize, overlap: isize) -> Layout {
    if depth == 0 {
        return Layout::contiguous(rng.usize(1..9)).unwrap();
    }
    if rng.bool() {
        let element = random_layout(rng, depth - 1, overlap);
        let stride = element.touched().len() as isize + rng.isize(-overlap..5);
        return element.repeated(rng.usize(1..5), stride).unwrap();
    }
    let mut end = 0;
    let fields = (0..rng.usize(1..4)).map(|_| {
        let (field, at) = (random_layout(rng, depth - 1, overlap), end + rng.isize(-overlap..5));
        end = at + field.touched().end;
        (at, field)
    });
    Layout::structure(fields).unwrap()
}

#[test]
fn a_layout_is_ascending_exactly_when_its_bytes_are() {
    for seed in 0..500 {
        let layout = random_layout(&mut Rng::with_seed(seed), 3, seed as isize % 3);
        let ascends = bytes_of(&layout).is_sorted_by(|a, b| a < b);
        assert_eq!(layout.order() == Order::Ascending, ascends, "seed {seed}");
    }
}

#[test]
fn a_view_repeats_its_tile_from_any_position() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let tile = random_layout(rng, 1 + seed as usize % 9, 0);
        let extent = tile.touched().end + rng.isize(0..4);
        let all = bytes_of(&tile.repeated(3, extent).unwrap());
        let (view, position) = (View::new(tile, extent).unwrap(), rng.usize(..all.len()));
        let len = rng.usize(..=all.len() - position);
        let access = view.access(position as u64, len).unwrap();
        assert_eq!(bytes_of(&access), all[position..position + len], "seed {seed}");
        assert_eq!(view.offset_of(position as u64), Ok(all[position] as u64), "seed {seed}");
        let file = rng.isize(0..=*all.last().unwrap());
        assert_eq!(view.end_in(file as u64), all.partition_point(|&it| it < file) as u64);
    }
}

#[test]
fn rounds_take_each_byte_to_one_aggregator_once_and_touch_no_hole() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut access = |_| {
            let far = if rng.u8(..8) == 0 { 1 << 40 } else { 0 };
            let depth = rng.usize(..5);
            random_layout(rng, depth, 0).shifted(far + rng.isize(0..900)).unwrap()
        };
        let accesses: Vec<_> = (0..1 + seed % 5).map(&mut access).collect();
        let aggregators = file::choose_aggregators(&[0; 5], Some(rng.usize(1..4)));
        let aggregation = Aggregation { domain: rng.usize(16..1500), aggregators };
        let mut outlines: Vec<_> = accesses.iter().map(Outline::of).collect();
        let (mut moved, mut written) = (vec![Vec::new(); accesses.len()], Vec::new());
        while let Some(round) = aggregation.next_round(&outlines) {
            let before = written.len();
            for (_, domain) in round.domains() {
                let mut layouts = Vec::new();
                for rank in (0..accesses.len()).filter(|&it| outlines[it].meets(&domain)) {
                    let piece = Piece::of(&accesses[rank], &domain).unwrap();
                    let layout = Piece::decode(&piece.encode(), aggregation.domain).unwrap();
                    assert_eq!(piece.packed.start, moved[rank].len(), "seed {seed}");
                    moved[rank]
                        .extend(bytes_of(&layout).iter().map(|it| it + domain.start as isize));
                    layouts.push(layout);
                }
                let ranges = file::covered(layouts.iter(), 0);
                assert!(ranges.is_sorted_by(|a, b| a.end < b.start), "seed {seed}");
                written.extend(
                    ranges.into_iter().flatten().map(|it| (it as u64 + domain.start) as isize),
                );
            }
            assert!(written.len() > before, "seed {seed} has an empty round");
            for (outline, access) in outlines.iter_mut().zip(&accesses) {
                *outline = outline.past(access, round.end());
            }
        }
        let expected: Vec<_> = accesses.iter().map(bytes_of).collect();
        assert_eq!(moved, expected, "seed {seed}");
        assert_eq!(written, Vec::from_iter(BTreeSet::from_iter(expected.concat())), "seed {seed}");
    }
}

#[test]
fn only_small_blocks_of_several_ranks_are_gathered() {
    let is_gathered = |ranks: isize, count, block: usize| {
        let own = Layout::strided(count, block, ranks * block as isize).unwrap();
        let outline = |rank| Outline::of(&own.shifted(rank * block as isize).unwrap());
        file::is_worth_gathering(&(0..ranks).map(outline).collect::<Vec<_>>())
    };
    assert!(is_gathered(4, 100_000, 64) && is_gathered(4, 1, 64));
    assert!(!is_gathered(4, 100, 1 << 20) && !is_gathered(4, 1, 1 << 20) && !is_gathered(1, 9, 64));
}

#[test]
fn aggregators_are_spread_over_the_nodes() {
    let nodes = [0, 0, 0, 0, 0, 5, 5, 7];
    assert_eq!(file::choose_aggregators(&nodes, None), [0, 5, 7, 1]);
    assert_eq!(file::choose_aggregators(&nodes, Some(2)), [0, 5]);
    assert_eq!(file::choose_aggregators(&nodes, Some(99)).len(), 8);
}
