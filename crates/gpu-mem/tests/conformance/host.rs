//! Trials that need no GPU.

use gpu_attr::{Attributes, Backend};
use gpu_mem::{Copies, Device, Element, Operation, Strided};
use rankwire_core::{Copier, Token};

use crate::named;
use crate::rig::{Buffer, assert_same, pattern, run};

pub const TRIALS: &[(&str, fn())] = named![
    host_copies_call_no_driver,
    mismatched_or_overlapping_spans_are_faults,
    impossible_shapes_are_faults,
    impossible_reductions_are_faults,
    only_whole_unpinned_pages_can_be_pinned,
    impossible_staging_is_a_fault,
    host_memory_has_no_device_and_no_handle,
    a_missing_device_is_a_fault,
];

fn host_copies_call_no_driver() {
    let (mut copies, bytes) = (Copies::new(), pattern(1, 3 << 20));
    // SAFETY: the copier outlives the span's use.
    let (from, to) = (Buffer::heap(bytes.clone()), unsafe { copies.staging(bytes.len()) }.unwrap());
    assert_eq!(to.address() % rustix::param::page_size(), 0);
    run(&mut copies, &[(to, from.span)]);
    assert_same(to.bytes(), &bytes, "staging");
    assert_eq!((copies.counts().copies, copies.counts().driver_calls), (1, 0));
}

fn mismatched_or_overlapping_spans_are_faults() {
    let (mut copies, buffer) = (Copies::new(), Buffer::heap(pattern(1, 64)));
    copies.copy(buffer.span.part(0, 8), buffer.span.part(32, 9), Token(0));
    copies.copy(buffer.span.part(0, 8), buffer.span.part(7, 8), Token(1));
    let mut ended = Vec::new();
    copies.poll(&mut ended);
    let texts: Vec<_> = ended.into_iter().map(|(_, end)| end.unwrap_err().to_string()).collect();
    assert!(texts[0].contains("9 bytes") && texts[1].contains("overlap"), "{texts:?}");
    buffer.assert_holds(&pattern(1, 64), "after refused copies");
}

#[track_caller]
fn assert_refused(copies: &mut Copies, reason: &str) {
    let mut ended = Vec::new();
    copies.poll(&mut ended);
    let [(_, Err(fault))] = &ended[..] else { panic!("{ended:?} instead of: {reason}") };
    assert!(fault.to_string().contains(reason), "{fault}");
}

fn impossible_shapes_are_faults() {
    let (mut copies, buffer) = (Copies::new(), Buffer::heap(pattern(1, 128)));
    let from = Strided::contiguous(buffer.span.part(64, 16));
    for (start, block, stride, count, reason) in [
        (0, 8, 57, 2, "leave a span"),
        (0, 8, usize::MAX, 2, "leave a span"),
        (0, 1 << 40, 1 << 40, 1 << 40, "leave a span"),
        (0, 8, 7, 2, "overlap"),
        (0, 8, 9, 3, "16 bytes into a span of 24"),
        (0, 8, 9, 0, "16 bytes into a span of 0"),
        (60, 8, 9, 2, "overlap"),
    ] {
        let to = Strided { span: buffer.span.part(start, 64), block, stride, count };
        copies.copy_strided(to, from, Token(0));
        assert_refused(&mut copies, reason);
    }
    buffer.assert_holds(&pattern(1, 128), "after refused copies");
}

fn impossible_reductions_are_faults() {
    let (mut copies, buffer) = (Copies::new(), Buffer::heap(pattern(1, 64)));
    assert!(!copies.can_reduce(&buffer.span));
    for (start, len, element, operation, reason) in [
        (16, 12, Element::F32, Operation::BitOr, "only integers"),
        (16, 8, Element::I32, Operation::Sum, "same number"),
        (16, 12, Element::I64, Operation::Sum, "whole elements"),
        (4, 12, Element::I32, Operation::Sum, "overlaps"),
        (16, 12, Element::I32, Operation::Sum, "no GPU"),
    ] {
        let (to, right) = (buffer.span.part(0, 12), buffer.span.part(start, len));
        copies.reduce(to, to, right, element, operation, Token(0));
        assert_refused(&mut copies, reason);
    }
}

fn only_whole_unpinned_pages_can_be_pinned() {
    let (mut owner, page) = (Copies::new(), rustix::param::page_size());
    // SAFETY: the copier outlives the span's use.
    let start = unsafe { owner.staging(4 * page) }.unwrap().address();
    let mut copies = Copies::new();
    // SAFETY: `owner` keeps the pages until `copies` has dropped, and nothing is copied.
    unsafe {
        assert!(copies.pin(start + 1, page).is_err() && copies.pin(start, 0).is_err());
        copies.pin(start + page, 2 * page).unwrap();
        assert!(copies.pin(start, 2 * page).is_err() && copies.pin(start + 2 * page, 1).is_err());
        copies.pin(start, page).unwrap();
        copies.unpin(start + page);
        copies.pin(start + page, 3 * page).unwrap();
    }
}

fn impossible_staging_is_a_fault() {
    for len in [usize::MAX, 1 << 62] {
        // SAFETY: the copier outlives the span's use.
        assert!(unsafe { Copies::new().staging(len) }.is_err());
    }
}

fn host_memory_has_no_device_and_no_handle() {
    assert!(Device::of(&Attributes::HOST).is_err());
    assert!(gpu_mem::export(&Attributes::HOST).unwrap_err().reason.contains("host memory"));
}

fn a_missing_device_is_a_fault() {
    for &backend in Backend::ALL {
        assert!(Device::open(backend, u32::MAX).is_err());
    }
}
