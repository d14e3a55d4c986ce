//! Writes and reads records, and tells loom which cache lines that touches, so that it finds races.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use loom::cell::UnsafeCell;

const LINE: usize = 64;

#[derive(Default)]
struct Lines {
    by_number: HashMap<usize, Rc<UnsafeCell<()>>>,
    /// Made before any thread starts, like the atomics.
    unused: Vec<Rc<UnsafeCell<()>>>,
}

thread_local!(static LINES: RefCell<Lines> = RefCell::default());

pub fn start_run() {
    let unused = (0..16).map(|_| Rc::new(UnsafeCell::new(()))).collect();
    LINES.set(Lines { by_number: HashMap::new(), unused });
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = Rc<UnsafeCell<()>>> + use<> {
    let range = bytes.as_ptr_range();
    (range.start.addr() / LINE..range.end.addr().div_ceil(LINE)).map(|number| {
        LINES.with_borrow_mut(|Lines { by_number, unused }| {
            Rc::clone(by_number.entry(number).or_insert_with(|| unused.pop().unwrap()))
        })
    })
}

/// A payload in which every byte is this one.
pub struct Buffer(pub u8);

#[derive(Default)]
pub struct Stores {
    _nothing: (),
}

impl Stores {
    pub fn streams(&self, _len: usize) -> bool {
        false
    }

    pub fn gauge(&mut self, _len: usize, _fetch: impl FnOnce() -> bool) {}

    pub fn copy(&self, from: &[u8], to: &mut [u8]) {
        lines(to).for_each(|line| line.with_mut(|_| ()));
        to.copy_from_slice(from);
    }

    pub fn pack(&mut self, from: &Buffer, _offset: usize, to: &mut [u8]) {
        self.copy(&vec![from.0; to.len()], to);
    }
}

/// The byte that a record is made of, and its length.
pub fn read(record: &[u8]) -> (u8, usize) {
    lines(record).for_each(|line| line.with(|_| ()));
    assert!(record.iter().all(|&byte| byte == record[0]), "a torn record: {record:?}");
    (record[0], record.len())
}
