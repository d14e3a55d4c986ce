//! Ranks that disagree, or pass bad arguments, get errors; and the communicator goes on working.

use rankwire::collective::{InPlace, Op, Reducer};
use rankwire::{Communicator, ErrorKind, Result};
use rankwire_suite::{Case, Setup};

use crate::warmed;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("two_ranks_that_disagree_both_fail", 2, all_fail),
        Case::new("five_ranks_fail_if_one_disagrees", 5, all_fail),
        Case::new("five_ranks_fail_if_one_disagrees", 5, all_fail).over(Setup::TwoNodes),
        Case::new("a_rooted_call_that_disagrees_gives_no_wrong_data", 3, rooted),
        Case::new("two_ranks_that_disagree_in_shared_memory_both_fail", 2, |it| {
            all_fail(warmed(it))
        }),
        Case::new("a_rooted_call_that_disagrees_in_shared_memory_gives_no_wrong_data", 3, |it| {
            rooted(warmed(it));
        }),
        Case::new("a_rank_that_has_left_shared_memory_fails_the_others", 3, |world| {
            if warmed(world).rank() > 0 {
                world.allreduce(InPlace, &mut 1, Op::Sum).unwrap_err();
            }
        }),
        Case::new("bad_arguments_are_named", 2, bad_arguments),
        Case::new("a_rank_that_has_left_fails_the_others", 3, |world| {
            if world.rank() > 0 {
                world.allreduce(InPlace, &mut 1, Op::Sum).unwrap_err();
            }
        }),
        Case::new("lengths_that_differ_are_both_named", 2, both_lengths),
        Case::new("lengths_that_differ_are_both_named", 2, both_lengths).over(Setup::TwoNodes),
        Case::new("lengths_that_differ_among_five_ranks_are_both_named", 5, both_lengths),
        Case::new("an_error_names_its_rank_once_and_no_tag", 2, plain_words),
    ]
}

fn still_works(world: &Communicator) {
    let mut ones = vec![1_usize; 10];
    world.allreduce(InPlace, &mut ones, Op::Sum).unwrap();
    assert_eq!(ones, [world.size(); 10]);
}

#[track_caller]
fn fails(world: &Communicator, outcome: Result<()>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{:?}: {error}",
        error.kind()
    );
    still_works(world);
}

fn all_fail(world: &Communicator) {
    let is_odd_one = world.rank() == 1;
    let differ = |outcome| fails(world, outcome, ErrorKind::Mismatch, "all ranks must");
    // The pairs that differ by multiples of 4093 have the same signature.
    for counts in [
        [1, 2],
        [0, 1],
        [3, 100_000],
        [100_000, 200_000],
        [1, 4094],
        [131_072, 131_072 + 4093],
        [40, 40 + 20 * 4093],
        [64, 64 + 20 * 4093],
    ] {
        let mut bytes = vec![1_u8; counts[usize::from(is_odd_one)]];
        differ(world.allreduce(InPlace, &mut bytes, Op::Sum));
        differ(world.iallreduce(InPlace, bytes, Op::Sum).wait().map(drop).map_err(Into::into));
    }
    for count in [1, 100_000] {
        let op = if is_odd_one { Op::Min } else { Op::Max };
        differ(world.allreduce(InPlace, &mut vec![1; count], op));
    }
    differ(world.reduce(InPlace, &mut vec![1; 100_000], Op::Sum, usize::from(is_odd_one)));
    differ(match is_odd_one {
        true => world.allreduce(InPlace, &mut 1_f32, Op::Sum),
        false => world.allreduce(InPlace, &mut 1_i32, Op::Sum),
    });
    differ(if is_odd_one { world.barrier() } else { world.allreduce(InPlace, &mut 1, Op::Sum) });
    let mut blocks = vec![0_u8; world.size() * if is_odd_one { 50_000 } else { 60_000 }];
    differ(world.alltoall(blocks.clone(), &mut blocks));
    differ(world.allgather(InPlace, &mut blocks));

    let outcome = world.allreduce(&[1, 2][..if is_odd_one { 1 } else { 2 }], &mut [0, 0], Op::Sum);
    match is_odd_one {
        true => fails(world, outcome, ErrorKind::InvalidArgument, "the input has 1 elements"),
        false => fails(world, outcome, ErrorKind::Mismatch, "rank 1 has given it up"),
    }
}

/// The last rank has another length than the rest, and each call is tried in shared memory too.
fn both_lengths(world: &Communicator) {
    type Call = fn(&Communicator, usize) -> Result<()>;
    let calls: [Call; 5] = [
        |world, len| world.broadcast(&mut vec![0_u8; len], 0),
        |world, len| world.scatter(&vec![0_u8; len * world.size()], vec![0; len], 0),
        |world, len| world.allgather(InPlace, &mut vec![0_u8; len * world.size()]),
        |world, len| world.alltoall(InPlace, &mut vec![0_u8; len * world.size()]),
        |world, len| world.allreduce(InPlace, &mut vec![0_u8; len], Op::Sum),
    ];
    let (is_last, warm) = (world.rank() == world.size() - 1, world.duplicate().unwrap());
    warmed(&warm);
    for lens in [[40, 16], [16, 40], [3_000_000, 16], [700_000, 900_000], [900_000, 4_200_000]] {
        for (call, is_warm) in calls.iter().flat_map(|call| [(call, false), (call, true)]) {
            let ranks = if is_warm { warm.clone() } else { world.duplicate().unwrap() };
            let outcome = call(&ranks, lens[usize::from(is_last)]);
            let text = outcome.map_or_else(|error| error.to_string(), |()| String::new());
            let mut sums = vec![1_u64; 20_000];
            ranks.allreduce(InPlace, &mut sums, Op::Sum).unwrap();
            assert!(sums.iter().all(|&sum| sum == world.size() as u64));
            let texts = world.allgather_value(&text).unwrap();
            let has =
                |text: &str, len: usize| text.split([' ', ';']).any(|it| it == len.to_string());
            let has_both = |text: &String| lens.iter().all(|&len| has(text, len));
            assert!(texts.iter().any(has_both), "{lens:?}: {texts:#?}");
            assert!(
                world.size() > 2 || !is_last || has_both(&text) || text.contains("its own error"),
                "{lens:?}: {text}"
            );
        }
    }
}

fn plain_words(world: &Communicator) {
    if world.rank() == 0 {
        let errors = [
            ("barrier", world.barrier().unwrap_err()),
            ("split: allgather", world.split(0, 0).unwrap_err()),
            ("gather_vec", world.gather_vec(&[1], 0).unwrap_err()),
        ];
        for (call, error) in errors {
            let start = format!("rank 0: {call}: rank 1 has finalized without doing its part;");
            assert!(error.to_string().starts_with(&start), "{error}");
        }
    }
}

fn rooted(world: &Communicator) {
    let rank = world.rank();
    for len in [4, 1 << 20] {
        let mut data = vec![rank as u8; if rank == 2 { len + 1 } else { len }];
        match world.broadcast(&mut data, 0) {
            Ok(()) => assert!(rank != 2 && data.iter().all(|&byte| byte == 0)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}"),
        }
        // Rank 2 is in no collective now, and the root's send must end all the same.
        match rank {
            0 => drop(world.send(&0, 2, 0).unwrap()),
            2 => drop(world.recv(&mut 0, 0, 0).unwrap()),
            _ => {}
        }
        still_works(world);

        let mut data = vec![rank as u8; len];
        let outcome = world.broadcast(&mut data, usize::from(rank == 2));
        assert!(outcome.is_err() || rank != 2 && data.iter().all(|&byte| byte == 0));
        still_works(world);

        let blocks = [0..len, len..2 * len, 2 * len..3 * len];
        let input = vec![0_u8; len - usize::from(rank == 1)];
        let outcome = world.gatherv(&input, &mut vec![0; 3 * len], &blocks, 0);
        assert!(rank != 0 || outcome.is_err_and(|error| error.to_string().contains("rank 1 sent")));
        still_works(world);
    }
}

#[expect(clippy::single_range_in_vec_init, reason = "too few blocks are the point")]
fn bad_arguments(world: &Communicator) {
    let invalid = |outcome, words| fails(world, outcome, ErrorKind::InvalidArgument, words);
    fails(world, world.broadcast(&mut 0, 2), ErrorKind::InvalidRank, "no rank 2");
    invalid(world.allreduce(1.0, &mut 1.0, Op::BitOr), "takes integers");
    invalid(world.allgather([1], &mut [0; 3]), "do not divide among 2");
    invalid(world.allgather([1], &mut [0; 4]), "has 2 elements");
    invalid(world.allgatherv([1], &mut [0; 2], &[0..1]), "one for each");
    invalid(world.allgatherv([1], &mut [0; 2], &[0..1, 2..3]), "2..3 is not a part");
    invalid(world.allgatherv([1], &mut [0; 2], &[1..2, 1..2]), "overlap");
    invalid(world.reduce_scatterv([1; 4], &mut [0], &[1, 1], Op::Sum), "the counts' sum");
    invalid(world.reduce_scatterv([1; 4], &mut [0], &[1, usize::MAX], Op::Sum), "not a part");
    let floats = Reducer::<f32>::from(Op::Sum).on_bytes();
    invalid(world.allreduce(InPlace, &mut [0_u8; 6], floats), "not whole elements");
    invalid(
        world.allreduce(InPlace, &mut [0_u8; 6], Reducer::from_slices(0, |_, _| {})),
        "of 0 bytes",
    );

    let panics = Reducer::new(|_: u8, _| std::panic::resume_unwind(Box::new(())));
    let error = world.allreduce(InPlace, &mut 1_u8, panics).unwrap_err();
    assert!(error.to_string().contains("panicked") || error.kind() == ErrorKind::Mismatch);
    still_works(world);
}
