//! Asks models of the driver, since holes and reused addresses are rare on a real one.

use super::*;

const STEP: usize = 2 << 20;
const BASE: usize = 64 * STEP;

/// Two reservations of four steps touch each other. The third step of the first is unmapped.
fn answer(name: u32, address: usize) -> u64 {
    let step = address.wrapping_sub(BASE) / STEP;
    let value = match name {
        _ if step >= 8 => 0,
        MEMORY_TYPE => 2,
        MAPPED => usize::from(step != 2),
        BUFFER_ID => 10 + step,
        RANGE_START_ADDR => BASE + step / 4 * 4 * STEP,
        RANGE_SIZE => 4 * STEP,
        MAPPING_BASE_ADDR => BASE + step * STEP,
        MAPPING_SIZE => STEP,
        _ => 0,
    };
    value as u64
}

unsafe extern "C" fn one(out: *mut c_void, name: u32, address: u64) -> u32 {
    let value = answer(name, address as usize);
    // SAFETY: the caller gives room for the attribute.
    unsafe {
        match name {
            MEMORY_TYPE | IS_MANAGED | MAPPED | DEVICE_ORDINAL => *out.cast() = value as u32,
            _ => *out.cast() = value,
        }
    }
    SUCCESS
}

unsafe extern "C" fn many(count: u32, names: *const u32, out: *mut *mut c_void, at: u64) -> u32 {
    for index in 0..count as usize {
        // SAFETY: both arrays have `count` items.
        unsafe { one(*out.add(index), *names.add(index), at) };
    }
    SUCCESS
}

extern "C" fn refuse_one(_: *mut c_void, _: u32, _: u64) -> u32 {
    INVALID_VALUE
}

extern "C" fn fail<const CODE: u32>(_: u32, _: *const u32, _: *mut *mut c_void, _: u64) -> u32 {
    CODE
}

fn model(get_attributes: GetAttributes, get_attribute: GetAttribute) -> Driver {
    Driver { get_attributes, get_attribute, is_known_to_have_started: false.into() }
}

#[test]
fn a_range_crosses_mappings_but_neither_holes_nor_reservations() {
    for get_attribute in [one as GetAttribute, refuse_one] {
        let driver = model(many, get_attribute);
        let available = |start, len| match driver.query(start, len) {
            Err(Error::OutOfBounds { available, .. }) => available,
            other => panic!("{other:?}"),
        };
        let both = driver.query(BASE + 1, 2 * STEP - 1).unwrap().unwrap();
        assert_eq!((both.base(), both.size()), (BASE, 2 * STEP));
        let ids = [BASE, BASE + STEP].map(|start| driver.query(start, 1).unwrap().unwrap().id());
        assert_eq!(both.id(), ids[0].zip(ids[1]).map(|(first, last)| id_of_run(first, last)));
        assert_eq!(available(BASE + 1, 2 * STEP), 2 * STEP - 1);
        assert_eq!(available(BASE, usize::MAX), 2 * STEP);
        assert_eq!(available(BASE + 2 * STEP, 1), 0);
        assert_eq!(available(BASE + 3 * STEP, STEP + 1), STEP);
    }
}

#[test]
fn a_range_inside_one_mapping_has_that_mappings_id() {
    let driver = model(many, one);
    let found = driver.query(BASE + STEP + 5, 9).unwrap().unwrap();
    assert_eq!((found.base(), found.size(), found.id()), (BASE + STEP, STEP, Some(11)));
}

#[test]
fn a_driver_that_is_not_initialised_means_host_but_a_failed_one_is_an_error() {
    let query = |get_attributes| model(get_attributes, one).query(BASE, 1);
    assert_eq!(query(fail::<3>), Ok(None));
    assert!(matches!(query(fail::<700>), Err(Error::Driver { code: 700, .. })));
}

thread_local! {
    /// The id and size of the allocation at `BASE`, and the attributes asked for so far.
    static ALLOCATION: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    static ASKED: Cell<u32> = const { Cell::new(0) };
}

unsafe extern "C" fn plain(count: u32, names: *const u32, out: *mut *mut c_void, _: u64) -> u32 {
    let (id, size) = ALLOCATION.get();
    ASKED.set(ASKED.get() + count);
    for index in (0..count as usize).filter(|_| id != 0) {
        // SAFETY: both arrays have `count` items, and each output has room for its attribute.
        unsafe {
            let out = *out.add(index);
            match *names.add(index) {
                MEMORY_TYPE => *out.cast() = 2_u32,
                CONTEXT => *out.cast() = 1_usize,
                BUFFER_ID => *out.cast() = id,
                RANGE_START_ADDR => *out.cast() = BASE,
                RANGE_SIZE => *out.cast() = size,
                _ => {}
            }
        }
    }
    SUCCESS
}

#[test]
fn a_known_allocation_costs_one_attribute_and_is_never_mistaken_for_its_successor() {
    let driver = model(plain, refuse_one);
    let found = |len| driver.query(BASE + 8, len).map(|it| it.map(|it| (it.id(), it.size())));
    ALLOCATION.set((1, 100));
    assert_eq!((found(8), ASKED.take()), (Ok(Some((Some(1), 100))), 9));
    assert_eq!((found(92), ASKED.take()), (Ok(Some((Some(1), 100))), 1));
    assert!(matches!(found(93), Err(Error::OutOfBounds { available: 92, .. })));
    ALLOCATION.set((2, 50));
    assert!(matches!(found(92), Err(Error::OutOfBounds { available: 42, .. })));
    assert_eq!(found(8), Ok(Some((Some(2), 50))));
    ALLOCATION.set((0, 0));
    assert_eq!(found(8), Ok(None));
}

#[test]
fn a_driver_is_asked_whether_it_has_started_only_until_it_has() {
    let mut driver = model(fail::<NOT_INITIALIZED>, one);
    assert!(!driver.has_started());
    driver.get_attributes = plain;
    let asks = [(); 2].map(|()| (driver.has_started(), ASKED.take()));
    assert_eq!(asks, [(true, 1), (true, 0)]);
}
