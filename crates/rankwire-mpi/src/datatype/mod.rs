//! Datatypes: which bytes of a buffer a message is made of.
//!
//! A program may nest them to any depth, so nothing here recurses.

pub mod array;
pub mod construct;
mod contents;
pub mod external;
pub mod fortran;
pub mod pack;
pub mod predefined;
pub mod query;
pub mod rescale;
pub mod shape;
mod walk;

use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::sync::{Arc, Mutex, OnceLock};

pub use self::contents::Contents;
use crate::abi::*;
use crate::args::Handle;
use crate::attributes::Attributes;
use crate::error::{Result, fail};
use crate::registry::{Recent, Shared, SharedRegistry};

pub type Type = Shared<Datatype>;

pub static TYPES: SharedRegistry<Datatype> =
    SharedRegistry::new("datatype", ERR_TYPE, DATATYPE_NULL);

#[inline(always)]
pub fn get(handle: Handle) -> Result<Type> {
    predefined::get(handle).map_or_else(|| derived(handle), |it| Ok(Shared::Predefined(it)))
}

#[inline(never)]
fn derived(handle: Handle) -> Result<Type> {
    thread_local!(static RECENT: Recent<Datatype> = const { Recent::new() });
    TYPES.get_through(&RECENT, handle)
}

/// `count` runs, `stride` bytes apart from `offset` on, each of `len` items one extent apart.
#[derive(Clone, Copy)]
pub struct Part<T = Type> {
    pub offset: i64,
    pub count: i64,
    pub stride: i64,
    pub len: i64,
    pub item: T,
}

impl Part {
    pub fn run(offset: i64, len: i64, item: &Type) -> Self {
        Self { offset, count: 1, stride: 0, len, item: item.clone() }
    }
}

impl Part<&Datatype> {
    fn is_empty(&self) -> bool {
        self.count == 0 || self.len == 0 || self.item.size == 0
    }

    /// The least and the greatest offset of an item.
    fn reach(&self) -> Option<(i64, i64)> {
        let across = (self.count - 1).checked_mul(self.stride)?;
        let along = (self.len - 1).checked_mul(self.item.extent)?;
        let end = |pick: fn(i64, i64) -> i64| {
            self.offset.checked_add(pick(across, 0))?.checked_add(pick(along, 0))
        };
        Some((end(i64::min)?, end(i64::max)?))
    }

    fn is_dense(&self) -> bool {
        self.item.is_dense_for(self.len)
            && (self.count == 1 || self.stride == self.len * self.item.size)
    }
}

#[derive(Default)]
pub struct Datatype {
    /// In message order. A basic type has none, and those of a list are read from its contents.
    parts: Vec<Part>,
    pub size: i64,
    /// Its size in `external32`.
    pub external_size: i64,
    /// How many basic elements it holds.
    pub elements: i64,
    pub lb: i64,
    pub extent: i64,
    pub true_lb: i64,
    pub true_extent: i64,
    alignment: i64,
    /// Bounds that were set by hand hold in every type that is made from this one.
    has_set_bounds: bool,
    /// Whether its bytes lie in order, without gaps.
    is_dense: bool,
    /// The predefined type that it consists of, if there is just one.
    pub made_of: Option<Handle>,
    /// Its handle, if it is predefined.
    pub handle: Option<Handle>,
    pub contents: Contents,
    shape: OnceLock<Option<shape::Shape>>,
    pub is_committed: AtomicBool,
    pub name: Mutex<Vec<u8>>,
    pub attributes: Attributes,
    /// How many handles the program holds, less one. `MPI_Type_get_contents` gives it more.
    further_handles: AtomicIsize,
}

impl Drop for Datatype {
    fn drop(&mut self) {
        fn take_items(from: &mut Datatype, to: &mut Vec<Type>) {
            to.extend(from.parts.drain(..).map(|part| part.item));
            to.append(&mut from.contents.types);
        }
        let mut items = Vec::new();
        take_items(self, &mut items);
        while let Some(item) = items.pop() {
            if let Shared::Made(item) = item
                && let Some(mut unused) = Arc::into_inner(item)
            {
                take_items(&mut unused, &mut items);
            }
        }
    }
}

pub fn too_large() -> crate::error::Error {
    fail!(ERR_COUNT, "the size or extent does not fit in 63 bits")
}

impl Datatype {
    pub fn of(parts: Vec<Part>) -> Result<Self> {
        let mut new = Self::default();
        new.parts = parts;
        new.measured().ok_or_else(too_large)
    }

    /// An indexed or struct type.
    fn listed(contents: Contents) -> Result<Self> {
        contents.check_blocks()?;
        let mut new = Self::default();
        new.contents = contents;
        new.measured().ok_or_else(too_large)
    }

    #[inline]
    fn part(&self, index: usize) -> Option<Part<&Self>> {
        let Some(&Part { offset, count, stride, len, ref item }) = self.parts.get(index) else {
            return self.contents.block(index);
        };
        Some(Part { offset, count, stride, len, item })
    }

    fn all_parts(&self) -> impl Iterator<Item = Part<&Self>> {
        (0..).map_while(|index| self.part(index))
    }

    /// Those that have bytes.
    fn parts(&self) -> impl Iterator<Item = Part<&Self>> {
        self.all_parts().filter(|part| !part.is_empty())
    }

    fn measured(mut self) -> Option<Self> {
        let first = self.part(0).and_then(|part| part.item.made_of);
        self.made_of = first.filter(|_| self.all_parts().all(|part| part.item.made_of == first));
        let has_items = |part: &Part<&Self>| part.count > 0 && part.len > 0;
        let has_set_bounds = self.all_parts().filter(has_items).any(|it| it.item.has_set_bounds);
        let (mut size, mut external_size, mut elements) = (0_i64, 0, 0);
        let (mut alignment, mut is_dense, mut bounds, mut true_bounds) = (1, true, None, None);
        for part in self.all_parts().filter(has_items) {
            let (item, items, (low, high)) =
                (part.item, part.count.checked_mul(part.len)?, part.reach()?);
            let widen = |bounds: Option<(i64, i64)>, lb: i64, extent: i64| {
                let (lb, ub) = (low.checked_add(lb)?, high.checked_add(lb)?.checked_add(extent)?);
                Some(bounds.map_or((lb, ub), |(low, high)| (low.min(lb), high.max(ub))))
            };
            size = size.checked_add(items.checked_mul(item.size)?)?;
            external_size += items * item.external_size;
            elements += items * item.elements;
            alignment = alignment.max(item.alignment);
            if item.has_set_bounds || (!has_set_bounds && item.size > 0) {
                bounds = Some(widen(bounds, item.lb, item.extent)?);
            }
            if item.size > 0 {
                let start = part.offset.checked_add(item.true_lb)?;
                is_dense &= part.is_dense() && true_bounds.is_none_or(|(_, end)| end == start);
                true_bounds = Some(widen(true_bounds, item.true_lb, item.true_extent)?);
            }
        }
        let ((lb, ub), (true_lb, true_ub)) =
            (bounds.unwrap_or_default(), true_bounds.unwrap_or_default());
        (self.lb, self.extent) = (lb, ub.checked_sub(lb)?);
        (self.true_lb, self.true_extent) = (true_lb, true_ub.checked_sub(true_lb)?);
        (self.size, self.external_size, self.elements) = (size, external_size, elements);
        (self.alignment, self.is_dense, self.has_set_bounds) =
            (alignment, is_dense, has_set_bounds);
        Some(self)
    }

    /// Rounds the extent up, as a C compiler does for a struct.
    pub fn padded(mut self) -> Self {
        if !self.has_set_bounds {
            self.extent = self.extent.saturating_add((-self.extent).rem_euclid(self.alignment));
        }
        self
    }

    pub fn resized(mut self, lb: i64, extent: i64) -> Self {
        (self.lb, self.extent, self.has_set_bounds) = (lb, extent, true);
        self
    }

    /// Whether `count` items are one run of bytes.
    #[inline]
    pub fn is_dense_for(&self, count: i64) -> bool {
        self.is_dense && (self.extent == self.size || count <= 1) || count == 0 || self.size == 0
    }
}
