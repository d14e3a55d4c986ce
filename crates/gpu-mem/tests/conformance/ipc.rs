//! Trials of exporting memory to a child process.

use std::os::fd::AsFd;
use std::process::Stdio;

use gpu_attr::{MemoryKind, Placement};
use gpu_mem::{Allocation, Copies, Device, HANDLE_LEN, Handle, Mapping, export};

use crate::rig::{self, Buffer, assert_same, device_kind, kinds, pattern, run};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    a_child_reads_and_writes_exported_memory,
    other_kinds_are_exported_or_refused_with_a_reason,
    bytes_that_are_no_handle_are_refused,
];

const LEN: usize = 100_001;

/// The child finds pattern 1 in the first half, and leaves pattern 2 in the second.
fn share(device: &Device, kind: MemoryKind) {
    // Small allocations share a block, in which this keeps ours from lying first.
    let _neighbour = Allocation::new(device, kind, 512).unwrap();
    let allocation = Allocation::new(device, kind, 2 * LEN).unwrap();
    allocation.write(0, &pattern(1, LEN)).unwrap();
    let inside = std::ptr::with_exposed_provenance(allocation.address() + 5);
    let exported = export(&gpu_attr::query(inside, 1).unwrap()).unwrap();
    assert_eq!(exported.handle.uuid(), device.uuid());
    assert_eq!(exported.handle.needs_fd(), exported.fd.is_some());

    let input = exported.fd.map_or_else(Stdio::null, Stdio::from);
    rig::run_child(&["map", &kind.to_string(), &hex::encode(exported.handle.0)], input);
    let mut found = vec![0; LEN];
    allocation.read(LEN, &mut found).unwrap();
    assert_same(&found, &pattern(2, LEN), &format!("{kind} memory that the child wrote"));
}

pub fn child(arguments: &[&str]) {
    let _watchdog = rig::watchdog("the importer".into());
    let handle = Handle(hex::decode(arguments[1]).unwrap().try_into().unwrap());
    let device = Device::open(handle.backend().unwrap(), 0).unwrap();
    let (input, own, mut copies) = (std::io::stdin(), Buffer::on(&device, LEN), Copies::new());
    let heap = Buffer::heap(vec![0; LEN]);
    // A closed mapping can be opened again, and works with the backend's kernels too.
    for _ in 0..2 {
        // SAFETY: the parent keeps the allocation until we have exited, and we wait for each copy.
        let (mapping, span) = unsafe {
            let fd = handle.needs_fd().then(|| input.as_fd());
            let mapping = Mapping::open(&device, &handle, fd).unwrap();
            let span = mapping.span();
            (mapping, span)
        };
        assert!(mapping.size() >= 2 * LEN && mapping.attributes().is_device(), "{mapping:?}");
        run(&mut copies, &[(own.span, span.part(0, LEN)), (heap.span, span.part(0, LEN))]);
        own.assert_holds(&pattern(1, LEN), "mapping to device");
        heap.assert_holds(&pattern(1, LEN), "mapping to host");
        own.write(&pattern(2, LEN));
        run(&mut copies, &[(span.part(LEN, LEN), own.span)]);
        copies.prepare(&device).unwrap();
    }
}

fn a_child_reads_and_writes_exported_memory(device: &Device) {
    share(device, device_kind(device));
}

fn other_kinds_are_exported_or_refused_with_a_reason(device: &Device) {
    for kind in kinds(device).skip(1) {
        let allocation = Allocation::new(device, kind, 64).unwrap();
        let never = matches!(kind.placement(), Placement::Managed | Placement::Pinned);
        match export(allocation.attributes()) {
            Ok(_) if never => panic!("{kind} memory was exported"),
            Ok(_) => share(device, kind),
            Err(refusal) if kind == MemoryKind::CudaPool => panic!("our own pool: {refusal}"),
            Err(refusal) => assert!(refusal.reason.contains(' '), "{kind}: {refusal}"),
        }
    }
}

fn bytes_that_are_no_handle_are_refused(device: &Device) {
    for byte in [0, 0xFF] {
        // SAFETY: these bytes name no backend, so they reach no driver.
        assert!(unsafe { Mapping::open(device, &Handle([byte; HANDLE_LEN]), None) }.is_err());
    }
}
