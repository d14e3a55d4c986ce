//! Trials of `Copies::reduce`, against the obvious host code.

use gpu_attr::{Backend, MemoryKind};
use gpu_mem::{Copies, Device, Element, Operation};
use half::{bf16, f16};
use rankwire_core::{Copier, Token};

use crate::rig::{Buffer, Place, finish, pattern, places};
use crate::{Trials, named};

/// For every backend.
pub const TRIALS: Trials = named![a_reduction_is_made_exactly_where_it_is_offered];

/// For backends with a reduction kernel.
pub const KERNEL_TRIALS: Trials = named![
    every_operation_on_every_type_equals_the_hosts,
    every_16_bit_float_is_rounded_as_on_the_host,
    reductions_work_in_place_at_any_length_and_alignment,
    many_reductions_and_copies_are_in_flight_together,
];

/// Reads a little-endian element.
fn value(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn as_float(element: Element, bits: u64) -> Option<f64> {
    match element {
        Element::F16 => Some(f16::from_bits(bits as u16).into()),
        Element::Bf16 => Some(bf16::from_bits(bits as u16).into()),
        Element::F32 => Some(f32::from_bits(bits as u32).into()),
        Element::F64 => Some(f64::from_bits(bits)),
        _ => None,
    }
}

/// The result, in the low bytes.
fn model(element: Element, operation: Operation, left: u64, right: u64) -> u64 {
    let floats = as_float(element, left).zip(as_float(element, right));
    let is_less = |a: u64, b: u64| match element {
        Element::I8 => (a as i8) < b as i8,
        Element::I16 => (a as i16) < b as i16,
        Element::I32 => (a as i32) < b as i32,
        Element::I64 => (a as i64) < b as i64,
        _ if floats.is_some() => as_float(element, a) < as_float(element, b),
        _ => a < b,
    };
    match (operation, floats) {
        (Operation::Sum | Operation::Product, Some((a, b))) => {
            let is_sum = operation == Operation::Sum;
            let single = if is_sum { a as f32 + b as f32 } else { a as f32 * b as f32 };
            match element {
                Element::F16 => f16::from_f32(single).to_bits().into(),
                Element::Bf16 => bf16::from_f32(single).to_bits().into(),
                Element::F32 => single.to_bits().into(),
                _ => (if is_sum { a + b } else { a * b }).to_bits(),
            }
        }
        (Operation::Sum, _) => left.wrapping_add(right),
        (Operation::Product, _) => left.wrapping_mul(right),
        (Operation::Min, _) if is_less(right, left) => right,
        (Operation::Max, _) if is_less(left, right) => right,
        (Operation::Min | Operation::Max, _) => left,
        (Operation::BitAnd, _) => left & right,
        (Operation::BitOr, _) => left | right,
        (Operation::BitXor, _) => left ^ right,
        (Operation::LogicalAnd, _) => (left != 0 && right != 0).into(),
        (Operation::LogicalOr, _) => (left != 0 || right != 0).into(),
        (Operation::LogicalXor, _) => ((left != 0) != (right != 0)).into(),
    }
}

/// Reduces `inputs` from and to places in buffers, and checks the result and the bytes around it.
#[track_caller]
fn check(
    copies: &mut Copies,
    operands: [(&Buffer, usize); 3],
    inputs: [&[u8]; 2],
    (element, operation): (Element, Operation),
    what: &str,
) {
    let ([(to, start), left, right], len, size) = (operands, inputs[0].len(), element.size());
    to.write(&vec![0xEE; start + len + 32]);
    for ((buffer, offset), input) in [left, right].into_iter().zip(inputs) {
        buffer.write(&[&vec![0xEE; offset], input].concat());
    }
    let what = format!("{what}: {operation:?} of {len} bytes of {element:?}");
    let spans = operands.map(|(buffer, offset)| buffer.span.part(offset, len));
    copies.reduce(spans[0], spans[1], spans[2], element, operation, Token(0));
    finish(copies, 1, &what);

    let found = to.read(start + len + 32);
    let mut around = found[..start].iter().chain(&found[start + len..]);
    assert!(around.all(|&byte| byte == 0xEE), "{what} wrote outside its span");
    let is_arithmetic = matches!(operation, Operation::Sum | Operation::Product);
    let is_nan = |bits| is_arithmetic && as_float(element, bits).is_some_and(f64::is_nan);
    for at in (0..len).step_by(size) {
        let [a, b, is] = [inputs[0], inputs[1], &found[start..]].map(|x| value(&x[at..at + size]));
        let expected = value(&model(element, operation, a, b).to_le_bytes()[..size]);
        let agrees = is == expected || is_nan(is) && is_nan(expected);
        assert!(agrees, "{what}: at byte {at}, {a:#x} and {b:#x} gave {is:#x}, not {expected:#x}");
    }
}

fn prepared(device: &Device, len: usize) -> (Copies, [Buffer; 3]) {
    device.load_kernels();
    (Copies::new(), [(); 3].map(|()| Buffer::on(device, len + 64)))
}

fn a_reduction_is_made_exactly_where_it_is_offered(device: &Device) {
    let (mut copies, [gpu, other, _]) = prepared(device, 4000);
    let has_kernel = device.backend() == Backend::Cuda;
    assert_eq!(copies.can_reduce(&gpu.span), has_kernel);
    let (inputs, sum) =
        ([&pattern(1, 4000)[..], &pattern(2, 4000)], (Element::U32, Operation::Sum));
    for place in places(device) {
        let buffer = Buffer::new(device, place, 4064, &mut copies);
        let offered = copies.can_reduce(&buffer.span);
        assert_eq!(offered, has_kernel && place != Place::Heap, "{place:?}");
        if offered {
            for turn in 0..3 {
                let mut operands = [(&buffer, 0), (&gpu, 0), (&other, 0)];
                operands.rotate_right(turn);
                check(&mut copies, operands, inputs, sum, &format!("{place:?} as operand {turn}"));
            }
        } else {
            let mut ended = Vec::new();
            copies.reduce(gpu.span, gpu.span, buffer.span, sum.0, sum.1, Token(7));
            copies.poll(&mut ended);
            let [(Token(7), Err(fault))] = &ended[..] else { panic!("{place:?}: {ended:?}") };
            assert!(fault.to_string().contains("reduce through the host"), "{fault}");
        }
    }
}

/// Zeros, ones, subnormals, limits, infinities and NaNs of every type of one size.
fn edge_values(size: usize) -> Vec<u64> {
    let top = 1_u64 << (8 * size - 1);
    let exponents = [5, 8, 11].into_iter().filter(|&bits| bits < 8 * size - 1);
    let floats =
        exponents.flat_map(|bits| [top >> bits, top - (top >> bits), top / 2 - (top >> bits)]);
    let near = floats.chain([1, top / 2, top - 2]).flat_map(|bits| [bits - 1, bits, bits + 1]);
    near.flat_map(|bits| [bits, bits | top]).collect()
}

fn every_operation_on_every_type_equals_the_hosts(device: &Device) {
    let (mut copies, buffers) = prepared(device, 1 << 17);
    for element in Element::ALL {
        let (size, edges) = (element.size(), edge_values(element.size()));
        let [mut left, mut right] = [1, 2].map(|seed| pattern(seed, 4001 * size));
        for (a, b) in edges.iter().flat_map(|a| edges.iter().map(move |b| (a, b))) {
            left.extend(&a.to_le_bytes()[..size]);
            right.extend(&b.to_le_bytes()[..size]);
        }
        for operation in Operation::ALL.into_iter().filter(|&each| element.supports(each)) {
            let operands = buffers.each_ref().map(|buffer| (buffer, 0));
            check(&mut copies, operands, [&left, &right], (element, operation), "edges");
        }
    }
}

fn every_16_bit_float_is_rounded_as_on_the_host(device: &Device) {
    let (mut copies, buffers) = prepared(device, 1 << 17);
    let each = |change: fn(u16) -> u16| -> Vec<u8> {
        (0..=u16::MAX).flat_map(|bits| change(bits).to_le_bytes()).collect()
    };
    let left = each(|bits| bits);
    for right in [each(|bits| bits ^ 1), each(|bits| bits ^ 0x0480), pattern(1, 1 << 17)] {
        for element in [Element::F16, Element::Bf16] {
            for operation in [Operation::Sum, Operation::Product] {
                let operands = buffers.each_ref().map(|buffer| (buffer, 0));
                check(&mut copies, operands, [&left, &right], (element, operation), "all bits");
            }
        }
    }
}

fn reductions_work_in_place_at_any_length_and_alignment(device: &Device) {
    const LONG: usize = (17 << 20) + 8;
    let (mut copies, [a, b, c]) = prepared(device, LONG);
    for element in [Element::I8, Element::U16, Element::F32, Element::I64] {
        for count in [1, 2, 3, 15, 17, 4097] {
            let [left, right] = [1, 2].map(|seed| pattern(seed, count * element.size()));
            for [i, j, k] in [[0, 0, 0], [4, 8, 12], [1, 0, 2], [8, 3, 0]] {
                let (a, b, c, what) = ((&a, i), (&b, j), (&c, k), format!("offsets {i}, {j}, {k}"));
                for operands in [[a, b, c], [a, a, b], [a, b, a]] {
                    check(&mut copies, operands, [&left, &right], (element, Operation::Sum), &what);
                }
            }
        }
    }
    let ([left, right], sum) = ([1, 2].map(|seed| pattern(seed, LONG)), Operation::Sum);
    check(&mut copies, [(&a, 0), (&a, 0), (&b, 0)], [&left, &right], (Element::U64, sum), "long");
}

fn many_reductions_and_copies_are_in_flight_together(device: &Device) {
    const PART: usize = 20_000;
    let (mut first, [to, from, _]) = prepared(device, 100 * PART);
    let mut second = Copies::new();
    let managed = Buffer::new(device, Place::Gpu(MemoryKind::CudaManaged), 100 * PART, &mut first);
    let (left, right) = (pattern(1, 100 * PART), pattern(2, 100 * PART));
    from.write(&left);
    managed.write(&right);
    let mut expected = left.clone();
    for part in 0..100 {
        let [to, from, managed] = [&to, &from, &managed].map(|b| b.span.part(part * PART, PART));
        let (copies, token) = ([&mut first, &mut second], Token(part as u64 / 2));
        if part % 3 == 0 {
            copies[part % 2].copy(to, from, token);
        } else {
            copies[part % 2].reduce(to, from, managed, Element::U8, Operation::BitXor, token);
            (part * PART..(part + 1) * PART).for_each(|at| expected[at] ^= right[at]);
        }
        copies[part % 2].flush();
    }
    finish(&mut first, 50, "the first copier");
    finish(&mut second, 50, "the second copier");
    to.assert_holds(&expected, "two copiers");
}
