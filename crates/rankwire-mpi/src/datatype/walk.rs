//! Goes through the items of a datatype in message order.

use smallvec::{SmallVec, smallvec};

use super::Datatype;

/// How far a walk has come in an array of one type.
struct Level<'a> {
    datatype: &'a Datatype,
    /// That of the current item.
    origin: i64,
    items_left: i64,
    part: usize,
    run: i64,
}

impl<'a> Level<'a> {
    fn new(datatype: &'a Datatype, origin: i64, count: i64) -> Self {
        Self { datatype, origin, items_left: count, part: 0, run: 0 }
    }

    /// The type, origin and count of the next run of items inside this array.
    #[inline]
    fn next(&mut self) -> Option<(&'a Datatype, i64, i64)> {
        while self.items_left > 0 {
            match self.datatype.part(self.part) {
                Some(part) if !part.is_empty() => {
                    let start = self.origin.wrapping_add(part.offset + self.run * part.stride);
                    self.run += 1;
                    if self.run == part.count {
                        (self.part, self.run) = (self.part + 1, 0);
                    }
                    return Some((part.item, start, part.len));
                }
                Some(_) => self.part += 1,
                None => {
                    self.origin = self.origin.wrapping_add(self.datatype.extent);
                    (self.items_left, self.part) = (self.items_left - 1, 0);
                }
            }
        }
        None
    }
}

impl Datatype {
    /// Takes `count` items at `origin` apart until `is_whole` accepts a type and count, and visits
    /// each such type with its origin and count.
    pub(super) fn walk<E>(
        &self,
        origin: i64,
        count: i64,
        is_whole: impl Fn(&Self, i64) -> bool,
        mut visit: impl FnMut(&Self, i64, i64) -> Result<(), E>,
    ) -> Result<(), E> {
        if is_whole(self, count) {
            return visit(self, origin, count);
        }
        let mut levels: SmallVec<[_; 4]> = smallvec![Level::new(self, origin, count)];
        while let Some(level) = levels.last_mut() {
            match level.next() {
                Some((item, origin, count)) if is_whole(item, count) => visit(item, origin, count)?,
                Some((item, origin, count)) => levels.push(Level::new(item, origin, count)),
                None => _ = levels.pop(),
            }
        }
        Ok(())
    }

    /// Visits the offset and length of each run of `count` items at `origin`, in message order.
    pub fn runs<E>(
        &self,
        origin: i64,
        count: i64,
        visit: &mut impl FnMut(i64, i64) -> Result<(), E>,
    ) -> Result<(), E> {
        self.walk(origin, count, Self::is_dense_for, |item, origin, count| {
            visit(origin.wrapping_add(item.true_lb), count * item.size)
        })
    }

    /// The elements and the bytes in the longest run of whole elements that measures at most
    /// `amount`, from the start of an array of this type.
    pub fn prefix(&self, mut amount: i64, measure: fn(&Self) -> i64) -> (i64, i64) {
        let (mut elements, mut bytes) = (0_i64, 0_i64);
        // Takes up to `most` items, and says whether the amount ends inside the next of them.
        let mut take = |item: &Self, most: i64| {
            let whole = amount.checked_div(measure(item)).map_or(0, |fitting| fitting.min(most));
            elements = elements.saturating_add(whole.saturating_mul(item.elements));
            bytes = bytes.saturating_add(whole.saturating_mul(item.size));
            amount -= whole * measure(item);
            whole < most
        };
        take(self, i64::MAX);
        let mut cut = self;
        while let Some(part) = cut.parts().find(|part| take(part.item, part.count * part.len)) {
            cut = part.item;
        }
        (elements, bytes)
    }
}
