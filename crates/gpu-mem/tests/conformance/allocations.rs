//! Trials of devices and allocations.

use gpu_attr::MemoryKind;
use gpu_mem::{Allocation, Device};

use crate::rig::{assert_same, device_kind, kinds, pattern};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    every_kind_is_allocated_zeroed_and_described,
    reads_and_writes_keep_within_bounds,
    scratch_is_ordinary_device_memory,
    memory_leads_back_to_its_device,
    impossible_allocations_are_faults,
    dropped_allocations_give_their_memory_back,
];

fn every_kind_is_allocated_zeroed_and_described(device: &Device) {
    for kind in kinds(device) {
        // Repeated, so that dirty memory gets reused.
        for len in [0, 1, 4097, 4097, (2 << 20) + 1] {
            let allocation = Allocation::new(device, kind, len).unwrap();
            let attributes = allocation.attributes();
            assert_eq!((attributes.kind(), allocation.len()), (kind, len), "{attributes:x?}");
            assert_eq!(attributes.base(), allocation.address(), "{attributes:x?}");
            let mut found = vec![1; len];
            allocation.read(0, &mut found).unwrap();
            assert_same(&found, &vec![0; len], &format!("new {allocation:?}"));
            allocation.write(0, &pattern(1, len)).unwrap();
        }
    }
}

fn reads_and_writes_keep_within_bounds(device: &Device) {
    for kind in kinds(device) {
        let allocation = Allocation::new(device, kind, 10).unwrap();
        allocation.write(7, &[1, 2, 3]).unwrap();
        assert!(allocation.write(8, &[9; 3]).is_err(), "{kind}");
        assert!(allocation.read(usize::MAX, &mut [0; 2]).is_err(), "{kind}");
        let mut found = [9; 4];
        allocation.read(6, &mut found).unwrap();
        assert_eq!(found, [0, 1, 2, 3], "{kind}");
    }
}

fn scratch_is_ordinary_device_memory(device: &Device) {
    let (scratch, mut found) = (Allocation::for_scratch(device, 10).unwrap(), [0; 3]);
    assert_eq!((scratch.attributes().kind(), scratch.len()), (device_kind(device), 10));
    scratch.write(7, &[1, 2, 3]).unwrap();
    scratch.read(7, &mut found).unwrap();
    assert_eq!(found, [1, 2, 3]);
}

fn memory_leads_back_to_its_device(device: &Device) {
    for kind in kinds(device) {
        let allocation = Allocation::new(device, kind, 64).unwrap();
        let owner = Device::of(allocation.attributes()).unwrap();
        assert_eq!((owner.uuid(), owner.context()), (device.uuid(), device.context()), "{kind}");
        owner.synchronize().unwrap();
    }
}

fn impossible_allocations_are_faults(device: &Device) {
    assert!(Allocation::new(device, MemoryKind::Host, 8).is_err());
    for len in [1 << 50, usize::MAX] {
        assert!(Allocation::new(device, device_kind(device), len).is_err());
    }
    Allocation::new(device, device_kind(device), 8).expect("the device after a refusal");
}

fn dropped_allocations_give_their_memory_back(device: &Device) {
    const LEN: usize = 16 << 20;
    for kind in kinds(device) {
        let before = device.free_memory();
        let ids: Vec<_> =
            (0..8).map(|_| Allocation::new(device, kind, LEN).unwrap().attributes().id()).collect();
        assert!(ids.windows(2).all(|pair| pair[0].is_none() || pair[0] != pair[1]), "{ids:?}");
        if let Some((before, after)) = before.zip(device.free_memory()) {
            assert!(after + 4 * LEN > before, "{kind}: {before} bytes were free, now {after}");
        }
    }
}
