//! Every collective, blocking and as a request, in place and not, against a sequential model.

use std::ops::Range;

use rankwire::collective::{InPlace, Op, Reducer};

use crate::rig::Rig;

const UNTOUCHED: u64 = 0xdead_beef;

/// Makes a call in one form or the other, whichever the other ranks take.
macro_rules! call {
    ($rig:expr, $name:ident | $request:ident, $input:expr, $output:expr $(, $argument:expr)*) => {
        if $rig.draw(2) == 0 {
            $rig.world.$name($input, &mut $output $(, $argument)*).unwrap();
        } else {
            $rig.world.$request($input, $output $(, $argument)*).wait().unwrap();
        }
    };
}

/// Checks a call with an `input` and an output that must become `expected`. In place, the output
/// starts as `held`.
macro_rules! check {
    ($rig:expr, $name:ident | $request:ident ($($argument:expr),*), $input:expr, $held:expr, $expected:expr) => {{
        let (held, expected): (Option<Vec<u64>>, &[u64]) = ($held, &$expected);
        let what = format!("{} of {} (in place: {})", stringify!($name), $input.len(), held.is_some());
        if let Some(mut held) = held {
            let output = $rig.data(&held);
            call!($rig, $name | $request, InPlace, output.lend() $(, $argument)*);
            held[..expected.len()].copy_from_slice(expected);
            output.expect(&held, what);
        } else {
            let (input, output) = ($rig.data(&$input), $rig.data(&vec![UNTOUCHED; expected.len()]));
            call!($rig, $name | $request, input.lend(), output.lend() $(, $argument)*);
            output.expect(expected, &what);
            input.expect(&$input, format_args!("the input of {what}"));
        }
    }};
}

fn words(rank: usize, count: usize) -> Vec<u64> {
    let mixed = |index: u64| ((rank as u64) << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (1..=count as u64).map(mixed).collect()
}

/// Composes two maps `x -> ax + b`, which is associative but does not commute.
fn compose(first: u64, second: u64) -> u64 {
    let split = |map: u64| ((map >> 32) as u32 | 1, map as u32);
    let ((a, b), (c, d)) = (split(first), split(second));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

/// The blocks that `rank` has for its peers. Uneven ones lie backwards, with gaps, and some are empty.
fn blocks(rank: usize, size: usize, count: usize, is_even: bool) -> Vec<Range<usize>> {
    if is_even {
        return (0..size).map(|peer| peer * count..(peer + 1) * count).collect();
    }
    let (mut blocks, mut end) = (vec![0..0; size], 0);
    for peer in (0..size).rev() {
        blocks[peer] = end + 1..end + 1 + (rank + peer + 1) % 3 * count;
        end = blocks[peer].end;
    }
    blocks
}

fn extent(blocks: &[Range<usize>]) -> usize {
    blocks.iter().map(|block| block.end).max().unwrap()
}

/// A buffer that holds, for each of `ranks`, its block.
fn assemble(
    blocks: &[Range<usize>],
    ranks: Range<usize>,
    block: impl Fn(usize) -> Vec<u64>,
) -> Vec<u64> {
    let mut all = vec![UNTOUCHED; extent(blocks)];
    ranks.for_each(|rank| all[blocks[rank].clone()].copy_from_slice(&block(rank)));
    all
}

pub fn check_all(rig: &Rig, counts: &[usize]) {
    for (turn, &count) in counts.iter().enumerate() {
        for in_place in [false, true] {
            let root = (2 * turn + usize::from(in_place)) % rig.world.size();
            broadcast(rig, count, root);
            for is_even in [true, false] {
                gathers(rig, count, root, is_even, in_place);
                scatter(rig, count, root, is_even, in_place);
                alltoall(rig, count, is_even, in_place);
            }
            reductions(rig, count, root, in_place, Op::Sum.into(), u64::wrapping_add);
            reductions(rig, count, root, in_place, Reducer::new(compose), compose);
        }
        rig.world.barrier().unwrap();
    }
}

pub fn check_long(rig: &Rig, count: usize) {
    broadcast(rig, count, 1);
    reductions(rig, count, 1, rig.world.rank() == 0, Op::Sum.into(), u64::wrapping_add);
}

fn broadcast(rig: &Rig, count: usize, root: usize) {
    let data = rig.data(&words(rig.world.rank(), count));
    if rig.draw(2) == 0 {
        rig.world.broadcast(&mut data.lend(), root).unwrap();
    } else {
        rig.world.ibroadcast(data.lend(), root).wait().unwrap();
    }
    data.expect(&words(root, count), "broadcast");
}

fn gathers(rig: &Rig, count: usize, root: usize, is_even: bool, in_place: bool) {
    let (rank, size) = (rig.world.rank(), rig.world.size());
    let blocks = blocks(0, size, count, is_even);
    let block = |rank: usize| words(rank, blocks[rank].len());
    let (input, all) = (block(rank), assemble(&blocks, 0..size, block));
    let held = |holds: bool| (in_place && holds).then(|| assemble(&blocks, rank..rank + 1, block));
    let at_root = if rank == root { &all[..] } else { &[] };
    if is_even {
        check!(rig, gather | igather(root), input, held(rank == root), at_root);
        check!(rig, allgather | iallgather(), input, held(true), all);
    } else {
        let known = if rank == root { &blocks[..] } else { &[] };
        check!(rig, gatherv | igatherv(known, root), input, held(rank == root), at_root);
        check!(rig, allgatherv | iallgatherv(&blocks), input, held(true), all);
    }
}

fn scatter(rig: &Rig, count: usize, root: usize, is_even: bool, in_place: bool) {
    let (world, rank) = (rig.world, rig.world.rank());
    let blocks = blocks(0, world.size(), count, is_even);
    let all = words(root, extent(&blocks));
    let input = rig.data(if rank == root { &all[..] } else { &[] });
    macro_rules! scatter_into {
        ($output:expr) => {
            match (is_even, rig.draw(2)) {
                (true, 0) => world.scatter(&input.lend(), $output, root).unwrap(),
                (true, _) => drop(world.iscatter(input.lend(), $output, root).wait().unwrap()),
                (_, 0) => world.scatterv(&input.lend(), $output, &blocks, root).unwrap(),
                _ => drop(world.iscatterv(input.lend(), $output, &blocks, root).wait().unwrap()),
            }
        };
    }
    if in_place && rank == root {
        scatter_into!(InPlace);
        return input.expect(&all, "the input of scatter");
    }
    let output = rig.data(&vec![UNTOUCHED; blocks[rank].len()]);
    scatter_into!(output.lend());
    output.expect(&all[blocks[rank].clone()], "scatter");
}

fn alltoall(rig: &Rig, count: usize, is_even: bool, in_place: bool) {
    let (rank, size) = (rig.world.rank(), rig.world.size());
    let own = blocks(rank, size, count, is_even);
    let block = |from: usize, to: usize| words(from * size + to, own[from + to - rank].len());
    let input = assemble(&own, 0..size, |peer| block(rank, peer));
    let expected = assemble(&own, 0..size, |peer| block(peer, rank));
    let held = in_place.then(|| input.clone());
    if is_even {
        check!(rig, alltoall | ialltoall(), input, held, expected);
    } else {
        check!(rig, alltoallv | ialltoallv(&own, &own), input, held, expected);
    }
}

fn reductions(
    rig: &Rig,
    count: usize,
    root: usize,
    in_place: bool,
    reducer: Reducer<u64>,
    combine: fn(u64, u64) -> u64,
) {
    let (rank, size) = (rig.world.rank(), rig.world.size());
    let each = count.div_ceil(size);
    let count = each * size;
    let over = |ranks: usize| {
        let add = |sum: Vec<u64>, next| sum.iter().zip(next).map(|(&a, b)| combine(a, b)).collect();
        (0..ranks).map(|rank| words(rank, count)).reduce(add).unwrap_or_default()
    };
    let (input, total) = (words(rank, count), over(size));
    let held = || in_place.then(|| input.clone());
    let at_root = if rank == root { &total[..] } else { &[] };
    check!(rig, allreduce | iallreduce(&reducer), input, held(), total);
    check!(rig, reduce | ireduce(&reducer, root), input, held(), at_root);
    check!(rig, scan | iscan(&reducer), input, held(), over(rank + 1));
    check!(rig, exscan | iexscan(&reducer), input, held(), over(rank));
    check!(
        rig,
        reduce_scatter | ireduce_scatter(&reducer),
        input,
        held(),
        total[rank * each..][..each]
    );
    let edge = |rank: usize| count * rank.saturating_sub(1).pow(2) / (size - 1).max(1).pow(2);
    let edge = |rank: usize| if rank == size { count } else { edge(rank) };
    let counts: Vec<_> = (0..size).map(|rank| edge(rank + 1) - edge(rank)).collect();
    let own = &total[edge(rank)..edge(rank + 1)];
    check!(rig, reduce_scatterv | ireduce_scatterv(&counts, &reducer), input, held(), own);
}
