//! Datatypes: which bytes of a buffer a message is made of.

pub mod array;
pub mod construct;
pub mod external;
pub mod pack;
pub mod predefined;
pub mod query;
pub mod shape;

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, OnceLock};

use crate::abi::*;
use crate::args::Handle;
use crate::attributes::Attributes;
use crate::error::{Result, fail};
use crate::registry::{Recent, Registry, Shared};

pub type Type = Shared<Datatype>;

pub static TYPES: Registry<Type> = Registry::new("datatype", ERR_TYPE, DATATYPE_NULL);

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
#[derive(Clone)]
pub struct Part {
    pub offset: i64,
    pub count: i64,
    pub stride: i64,
    pub len: i64,
    pub item: Type,
}

impl Part {
    pub fn run(offset: i64, len: i64, item: &Type) -> Self {
        Self { offset, count: 1, stride: 0, len, item: item.clone() }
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

/// The arguments that made a datatype, as `MPI_Type_get_contents` gives them back.
#[derive(Default)]
pub struct Contents {
    pub combiner: i32,
    pub integers: Vec<i32>,
    pub addresses: Vec<i64>,
    pub counts: Vec<i64>,
    pub types: Vec<Type>,
}

#[derive(Default)]
pub struct Datatype {
    /// In message order. A basic type has none.
    pub parts: Vec<Part>,
    pub size: i64,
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
}

pub fn too_large() -> crate::error::Error {
    fail!(ERR_COUNT, "the size or extent does not fit in 63 bits")
}

impl Datatype {
    pub fn of(parts: Vec<Part>) -> Result<Self> {
        Self::measure(parts).ok_or_else(too_large)
    }

    fn measure(mut parts: Vec<Part>) -> Option<Self> {
        let first = parts.first().and_then(|part| part.item.made_of);
        let made_of = first.filter(|_| parts.iter().all(|part| part.item.made_of == first));
        parts.retain(|part| part.count > 0 && part.len > 0);
        let has_set_bounds = parts.iter().any(|part| part.item.has_set_bounds);
        let mut new =
            Self { alignment: 1, is_dense: true, has_set_bounds, made_of, ..Self::default() };
        let (mut bounds, mut true_bounds) = (None, None);
        for part in &parts {
            let (item, items, (low, high)) =
                (&part.item, part.count.checked_mul(part.len)?, part.reach()?);
            let widen = |bounds: Option<(i64, i64)>, lb: i64, extent: i64| {
                let (lb, ub) = (low.checked_add(lb)?, high.checked_add(lb)?.checked_add(extent)?);
                Some(bounds.map_or((lb, ub), |(low, high)| (low.min(lb), high.max(ub))))
            };
            new.size = new.size.checked_add(items.checked_mul(item.size)?)?;
            new.elements += items * item.elements;
            new.alignment = new.alignment.max(item.alignment);
            if item.has_set_bounds || (!has_set_bounds && item.size > 0) {
                bounds = Some(widen(bounds, item.lb, item.extent)?);
            }
            if item.size > 0 {
                let start = part.offset.checked_add(item.true_lb)?;
                new.is_dense &= part.is_dense() && true_bounds.is_none_or(|(_, end)| end == start);
                true_bounds = Some(widen(true_bounds, item.true_lb, item.true_extent)?);
            }
        }
        let ((lb, ub), (true_lb, true_ub)) =
            (bounds.unwrap_or_default(), true_bounds.unwrap_or_default());
        let (extent, true_extent) = (ub.checked_sub(lb)?, true_ub.checked_sub(true_lb)?);
        parts.retain(|part| part.item.size > 0);
        Some(Self { parts, lb, extent, true_lb, true_extent, ..new })
    }

    /// Rounds the extent up, as a C compiler does for a struct.
    pub fn padded(mut self) -> Self {
        if !self.has_set_bounds {
            self.extent = self.extent.saturating_add((-self.extent).rem_euclid(self.alignment));
        }
        self
    }

    pub fn resized(self, lb: i64, extent: i64) -> Self {
        Self { lb, extent, has_set_bounds: true, ..self }
    }

    /// Whether `count` items are one run of bytes.
    #[inline]
    pub fn is_dense_for(&self, count: i64) -> bool {
        self.is_dense && (self.extent == self.size || count <= 1) || count == 0 || self.size == 0
    }

    /// Visits the offset and length of each run of `count` items at `origin`, in message order.
    pub fn runs<E>(
        &self,
        origin: i64,
        count: i64,
        visit: &mut impl FnMut(i64, i64) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        if self.is_dense_for(count) {
            return visit(origin.wrapping_add(self.true_lb), count * self.size);
        }
        for start in (0..count).map(|index| origin.wrapping_add(index.wrapping_mul(self.extent))) {
            for Part { offset, count, stride, len, item } in &self.parts {
                (0..*count).try_for_each(|run| {
                    item.runs(start.wrapping_add(offset + run * stride), *len, visit)
                })?;
            }
        }
        Ok(())
    }

    /// The elements and the bytes in the longest run of whole elements that measures at most
    /// `amount`, from the start of an array of this type.
    pub fn prefix(&self, mut amount: i64, measure: fn(&Self) -> i64) -> (i64, i64) {
        let Some(whole) = amount.checked_div(measure(self)) else { return (0, 0) };
        let (mut elements, mut bytes) =
            (whole.saturating_mul(self.elements), whole.saturating_mul(self.size));
        amount %= measure(self);
        for Part { count, len, item, .. } in &self.parts {
            let share = amount.min(count * len * measure(item));
            let (more_elements, more_bytes) = item.prefix(share, measure);
            (elements, bytes) =
                (elements.saturating_add(more_elements), bytes.saturating_add(more_bytes));
            amount -= share;
        }
        (elements, bytes)
    }
}
