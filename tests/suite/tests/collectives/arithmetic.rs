//! The built-in operations, and the bits of floating-point results.

use std::any::type_name;
use std::fmt::Debug;

use half::{bf16, f16};
use rankwire::Communicator;
use rankwire::collective::{InPlace, Number, Op, Reducer};
use rankwire_suite::{Gpu, Kind};

use crate::rig::Rig;

/// Three ranks bracket as `(a op b) op c`, so a plain fold is the model, rounding included.
fn check<T: Number + Debug>(rig: &Rig, op: Op, make: fn(i8) -> T, combine: fn(T, T) -> T) {
    assert_eq!(rig.world.size(), 3);
    // Short, and long enough for a GPU; neither is a whole number of vectors.
    for count in [75, 70_000 / size_of::<T>() + 3] {
        let elements = |rank: usize| {
            let mut random = fastrand::Rng::with_seed(rank as u64);
            let next = |_| make(if random.u8(..4) == 0 { 0 } else { random.i8(..) });
            (0..count).map(next).collect::<Vec<T>>()
        };
        let fold = |sum: Vec<T>, next| sum.iter().zip(next).map(|(&a, b)| combine(a, b)).collect();
        let data = rig.data(&elements(rig.world.rank()));
        rig.world.allreduce(InPlace, &mut data.lend(), op).unwrap();
        let expected = (0..3).map(elements).reduce(fold).unwrap();
        data.expect(&expected, format_args!("{op:?} of {}", type_name::<T>()));
    }
}

pub fn check_all(rig: &Rig) {
    macro_rules! integers {
        ($($type:ty)*) => {$({
            let check = |op, combine| check::<$type>(rig, op, |small| small as $type, combine);
            check(Op::Sum, <$type>::wrapping_add);
            check(Op::Product, <$type>::wrapping_mul);
            check(Op::Min, Ord::min);
            check(Op::Max, Ord::max);
            check(Op::BitAnd, |a, b| a & b);
            check(Op::BitOr, |a, b| a | b);
            check(Op::BitXor, |a, b| a ^ b);
            check(Op::LogicalAnd, |a, b| (a != 0 && b != 0).into());
            check(Op::LogicalOr, |a, b| (a != 0 || b != 0).into());
            check(Op::LogicalXor, |a, b| ((a != 0) != (b != 0)).into());
        })*};
    }
    macro_rules! floats {
        ($($type:ty: $from:expr),*) => {$({
            let check = |op, combine| check::<$type>(rig, op, |small| $from(f32::from(small) / 7.0), combine);
            check(Op::Sum, |a, b| a + b);
            check(Op::Product, |a, b| a * b);
            check(Op::Min, |a, b| if b < a { b } else { a });
            check(Op::Max, |a, b| if b > a { b } else { a });
        })*};
    }
    integers!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);
    floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);
    bytes_may_hold_any_type_at_any_address(rig.world);
    ranks_agree_on_which_nan(rig.world);
}

fn bytes_may_hold_any_type_at_any_address(world: &Communicator) {
    let mut bytes = [0_u8; 801];
    bytes[1..].copy_from_slice(bytemuck::cast_slice(&[1.5_f64; 100]));
    world.allreduce(InPlace, &mut bytes[1..], Reducer::<f64>::from(Op::Sum).on_bytes()).unwrap();
    assert_eq!(&bytes[1..], bytemuck::cast_slice(&[4.5_f64; 100]));

    let keep_first = Reducer::from_slices(3, |first, result| result.copy_from_slice(first));
    let mut triples = [world.rank() as u8 + 1; 6];
    world.allreduce(InPlace, &mut triples, keep_first).unwrap();
    assert_eq!(triples, [1; 6]);
}

fn ranks_agree_on_which_nan(world: &Communicator) {
    let own = [f32::from_bits(0x7fc0_0001 + world.rank() as u32); 40];
    let (mut sum, mut all) = ([0.0; 40], [0.0; 120]);
    world.allreduce(own, &mut sum, Op::Sum).unwrap();
    world.allgather(sum, &mut all).unwrap();
    assert!(all.iter().all(|it| it.is_nan() && it.to_bits() == sum[0].to_bits()));
}

pub fn sums_ignore_memory(world: &Communicator, gpu: &Gpu) {
    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
    let input: Vec<f32> =
        (0..50_000).map(|_| (random.f32() - 0.5) * 3f32.powi(random.i32(-9..9))).collect();
    let mut expected = vec![0.0; input.len()];
    world.allreduce(&input, &mut expected, Op::Sum).unwrap();
    world.broadcast(&mut expected, 0).unwrap();
    let own = if world.rank().is_multiple_of(2) { Kind::Host } else { gpu.device_kind() };
    for kinds in [vec![Kind::Host], vec![gpu.device_kind()], vec![own], gpu.kinds()] {
        let rig = Rig::new(world, Some(gpu), &kinds);
        for count in [10, 5000, input.len()] {
            let (input, output) = (rig.data(&input[..count]), rig.data(&vec![0.0; count]));
            world.allreduce(input.lend(), &mut output.lend(), Op::Sum).unwrap();
            output.expect(&expected[..count], format_args!("a sum among {kinds:?}"));
        }
    }
}

/// A communicator's first calls send messages.
pub fn sums_ignore_the_way(world: &Communicator) {
    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
    let input: Vec<f32> =
        (0..50_000).map(|_| (random.f32() - 0.5) * 3f32.powi(random.i32(-9..9))).collect();
    let (mut sum, mut prefix) = (vec![0.0; input.len()], vec![0.0; input.len()]);
    world.allreduce(&input, &mut sum, Op::Sum).unwrap();
    world.scan(&input, &mut prefix, Op::Sum).unwrap();
    for kind in Kind::HOST {
        let rig = Rig::new(crate::warmed(world), None, &[kind]);
        for count in [10, 1200, input.len()] {
            let (input, output) = (rig.data(&input[..count]), rig.data(&vec![0.0; count]));
            world.allreduce(input.lend(), &mut output.lend(), Op::Sum).unwrap();
            output.expect(&sum[..count], "a sum");
            world.scan(input.lend(), &mut output.lend(), Op::Sum).unwrap();
            output.expect(&prefix[..count], "a scan");
            world.reduce(input.lend(), &mut output.lend(), Op::Sum, 1).unwrap();
            output.expect(&if world.rank() == 1 { &sum } else { &prefix }[..count], "a rooted sum");
        }
    }
}
