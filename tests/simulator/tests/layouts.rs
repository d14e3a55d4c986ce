//! Layouts against a naive list of their bytes, and at their limits.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use rankwire_core::{Axis, Buffer, Layout, LayoutError, Run, Span};
use rankwire_simulator::{Shape, for_seeds};

fn random_range(rng: &mut Rng, len: usize) -> Range<usize> {
    let (a, b) = (rng.usize(..=len), rng.usize(..=len));
    if rng.u8(..4) == 0 { 0..len } else { a.min(b)..a.max(b) }
}

fn runs(layout: &Layout, range: Range<usize>) -> Vec<Run> {
    let mut runs = Vec::new();
    layout.runs(range, &mut |run| runs.push(run));
    runs
}

/// Lends `memory` to `work` with a layout over it.
fn with_buffer(memory: &mut [u8], origin: isize, layout: &Layout, work: impl FnOnce(Buffer<()>)) {
    let address = memory.as_mut_ptr().expose_provenance();
    // SAFETY: `memory` is borrowed exclusively until `work` returns.
    let span = unsafe { Span::new(address, memory.len(), false, ()) };
    work(Buffer::laid_out(span, origin, layout).unwrap());
}

fn cube(size: usize, parts: [Range<usize>; 3]) -> Layout {
    let axes = parts.map(|part| Axis { size, start: part.start, count: part.len() });
    Layout::contiguous(8).unwrap().subarray(8, &axes).unwrap()
}

#[test]
fn runs_list_each_byte_of_any_range_once() {
    for_seeds(3000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let Shape { layout, offsets } = Shape::random(rng, 3);
        let hull = offsets.iter().min().zip(offsets.iter().max());
        assert_eq!(layout.touched(), hull.map_or(0..0, |(low, high)| *low..high + 1));
        assert_eq!(layout.len(), offsets.len());
        let range = random_range(rng, offsets.len());
        let mut found = vec![None; range.len()];
        for block in runs(&layout, range.clone()).into_iter().flat_map(Run::blocks) {
            for n in 0..block.block {
                assert_eq!(found[block.packed + n].replace(block.offset + n as isize), None);
            }
        }
        assert!(found.into_iter().eq(offsets[range].iter().copied().map(Some)), "{layout:?}");
    });
}

#[test]
fn any_range_packs_and_unpacks_like_a_naive_packer() {
    for_seeds(2000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let shape = if seed % 20 == 0 { Shape::apart(rng, 50_000) } else { Shape::random(rng, 3) };
        let touched = shape.layout.touched();
        let (mut memory, origin) = (vec![0; touched.len() + 2], 1 - touched.start);
        rng.fill(&mut memory);
        let range = random_range(rng, shape.offsets.len());
        let (skipped, mut packed) = (rng.usize(..=range.start), vec![0; range.len()]);
        let part = |all: Buffer<()>| all.part(skipped, range.end - skipped);
        with_buffer(&mut memory, origin, &shape.layout, |all| {
            part(all).pack(range.start - skipped, &mut packed)
        });
        assert!(packed == shape.pack(&memory, origin)[range.clone()], "{shape:?}");
        if shape.layout.overlaps_itself() {
            return;
        }
        rng.fill(&mut packed);
        let (mut expected, mut whole) = (memory.clone(), shape.pack(&memory, origin));
        whole[range.clone()].copy_from_slice(&packed);
        shape.unpack(&whole, &mut expected, origin);
        with_buffer(&mut memory, origin, &shape.layout, |all| {
            part(all).unpack(range.start - skipped, &packed)
        });
        assert!(memory == expected, "{shape:?}");
    });
}

#[test]
fn overlap_is_found_exactly() {
    for_seeds(4000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let a = Shape::random(rng, 2 + seed as usize % 2);
        let b = if rng.bool() { a.clone() } else { Shape::random(rng, 2) };
        let bytes = BTreeSet::from_iter(a.offsets.iter().copied());
        assert_eq!(a.layout.overlaps_itself(), bytes.len() < a.offsets.len(), "{a:?}");
        for _ in 0..8 {
            let shift = rng.isize(-100..100);
            let expected = b.offsets.iter().any(|offset| bytes.contains(&(offset + shift)));
            let moved = b.layout.shifted(shift).unwrap();
            assert_eq!(a.layout.overlaps(&moved), expected, "{a:?} {moved:?}");
            assert_eq!(moved.overlaps(&a.layout), expected, "{a:?} {moved:?}");
        }
    });
}

#[test]
fn one_shared_byte_is_found_among_many_shuffled_blocks() {
    const BLOCKS: isize = 100_000;
    let byte = Layout::contiguous(1).unwrap();
    for gap in [7, 7000] {
        let blocks = || (0..BLOCKS).map(|n| (n * 7919 % BLOCKS * gap, 6));
        let with = |place| byte.indexed(1, blocks().chain([(place, 1)])).unwrap();
        for place in [63 * gap - 1, 63 * gap, 63 * gap + 5, 63 * gap + 6] {
            assert_eq!(with(place).overlaps_itself(), place % gap < 6, "{gap} {place}");
        }
    }
}

#[test]
fn layouts_are_as_flat_as_they_can_be() {
    assert!(cube(10, [2..5, 0..10, 0..10]).is_contiguous());
    assert_eq!(cube(10, [0..10, 0..10, 3..4]).depth(), 1);
    assert_eq!(cube(10, [1..9, 1..9, 3..4]).depth(), 2);
    let word = Layout::contiguous(4).unwrap();
    assert!(word.indexed(4, [(8, 2), (16, 0), (16, 3)]).unwrap().is_contiguous());
    let regular = word.indexed(4, (0..1000).map(|n| (n * 24, 2))).unwrap();
    assert_eq!(runs(&regular, 0..regular.len()).len(), 1);
}

#[test]
fn repeated_structs_take_a_run_for_each_field() {
    let field = |at, len| (at, Layout::contiguous(len).unwrap());
    let particle = Layout::structure([field(0, 24), field(32, 4), field(40, 1)]).unwrap();
    let all = particle.repeated(1 << 40, 48).unwrap();
    assert_eq!(runs(&all, 0..all.len()).len(), 3);
    assert!(runs(&all, 1000..all.len() - 1000).len() <= 9);
}

#[test]
fn faces_of_a_vast_grid_are_told_apart_without_visiting_their_blocks() {
    const N: usize = 1 << 18;
    let faces = (0..3).flat_map(|axis| {
        [0, N - 1].map(|at| {
            cube(N, std::array::from_fn(|n| if n == axis { at..at + 1 } else { 1..N - 1 }))
        })
    });
    let parts: Vec<_> = faces.chain([cube(N, [1..N - 1, 1..N - 1, 1..N - 1])]).collect();
    for (i, a) in parts.iter().enumerate() {
        assert!(!a.overlaps_itself());
        for (j, b) in parts.iter().enumerate() {
            assert_eq!(a.overlaps(b), i == j, "{i} {j}");
        }
    }
}

#[test]
fn layouts_past_a_limit_are_refused() {
    let word = Layout::contiguous(8).unwrap();
    let too_large = [
        Layout::contiguous(usize::MAX),
        word.repeated(usize::MAX, 0),
        word.repeated(3, isize::MAX),
        word.repeated(2, isize::MIN),
        word.shifted(isize::MAX),
        word.subarray(8, &[Axis { size: 1 << 40, start: 0, count: 1 }; 2]),
        Layout::structure((0..64).map(|_| (0, Layout::contiguous(1 << 59).unwrap()))),
    ];
    too_large.into_iter().for_each(|it| assert_eq!(it.unwrap_err(), LayoutError::TooLarge));
    let axis = Axis { size: 4, start: 3, count: usize::MAX };
    assert_eq!(
        word.subarray(8, &[axis]).unwrap_err(),
        LayoutError::OutsideArray { index: 0, axis }
    );
    let nest = |depth| (0..depth).try_fold(word.clone(), |inner, _| inner.repeated(2, 1));
    assert_eq!(nest(Layout::MAX_DEPTH).unwrap().depth(), Layout::MAX_DEPTH);
    assert_eq!(nest(Layout::MAX_DEPTH + 1).unwrap_err(), LayoutError::TooDeep);
}

#[test]
fn a_layout_that_leaves_its_buffer_is_refused() {
    // SAFETY: nothing is done with the span.
    let memory = unsafe { Span::new(4096, 100, true, ()) };
    let downwards = Layout::strided(10, 10, -10).unwrap();
    assert!(Buffer::laid_out(memory, 90, &downwards).is_ok());
    for (origin, touched) in [(89, -1..99), (91, 1..101)] {
        let refusal = Buffer::laid_out(memory, origin, &downwards).unwrap_err();
        assert_eq!(refusal, LayoutError::OutsideBuffer { touched, len: 100 });
    }
}
