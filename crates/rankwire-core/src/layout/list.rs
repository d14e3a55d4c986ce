//! The parts of a layout that no stride describes. There may be millions, so each is kept small.

use std::ops::Range;
use std::sync::Arc;

use super::{Form, Layout, LayoutError};

/// At least two parts, in packed order.
#[derive(Debug, Default)]
pub(super) struct List {
    /// Each part's shift, and where its packed bytes end.
    places: Vec<(isize, usize)>,
    /// It ends with the last part that is more than a block.
    forms: Vec<Option<Arc<Form>>>,
}

impl List {
    fn push(&mut self, part: Layout) {
        if part.form.is_some() {
            self.forms.resize(self.places.len(), None);
            self.forms.push(part.form);
        }
        self.places.push((part.shift, self.start_of(self.places.len()) + part.len));
    }

    #[inline]
    fn start_of(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.places[before].1)
    }

    /// The shift, packed bytes and form of each part, from the one that holds a packed byte.
    #[inline]
    pub fn starting_at(
        &self,
        packed: usize,
    ) -> impl Iterator<Item = (isize, Range<usize>, Option<&Arc<Form>>)> {
        let first = self.places.partition_point(|&(_, end)| end <= packed);
        let mut start = self.start_of(first);
        self.places[first..].iter().zip(first..).map(move |(&(shift, end), index)| {
            let form = self.forms.get(index).and_then(Option::as_ref);
            (shift, std::mem::replace(&mut start, end)..end, form)
        })
    }

    pub fn parts(&self) -> impl Iterator<Item = Layout> {
        self.starting_at(0).map(|(shift, packed, form)| Layout {
            shift,
            len: packed.len(),
            form: form.cloned(),
        })
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// The parts that are more than a block.
    pub fn forms(&self) -> impl Iterator<Item = &Form> {
        self.forms.iter().flatten().map(|form| &**form)
    }
}

/// Takes parts one at a time, and makes a repeat of each series that is alike and evenly spaced.
#[derive(Default)]
pub(super) struct Builder {
    list: List,
    /// The first part of the series that is still growing, their number and their stride.
    series: Option<(Layout, usize, isize)>,
}

impl Builder {
    pub fn push(&mut self, part: Layout) -> Result<(), LayoutError> {
        let Some((mut first, mut count, stride)) = self.series.take() else {
            self.series = Some((part, 1, 0));
            return Ok(());
        };
        let is_alike = first.is_like(&part);
        if is_alike && part.shift == first.shift + count as isize * stride {
            self.series = Some((first, count + 1, stride));
            return Ok(());
        }
        // Any two like parts are evenly spaced, and a repeat would only make their list larger.
        if count == 2 {
            self.list.push(first.clone());
            (first.shift, count) = (first.shift + stride, 1);
        }
        self.series = Some(if is_alike && count == 1 {
            let stride = part.shift - first.shift;
            (first, 2, stride)
        } else {
            self.list.push(first.repeated(count, stride)?);
            (part, 1, 0)
        });
        Ok(())
    }

    pub fn finish(self) -> Result<Layout, LayoutError> {
        let Self { mut list, series } = self;
        match series {
            None => return Ok(Layout::EMPTY),
            Some((first, count, stride)) if list.len() == 0 => {
                return first.repeated(count, stride);
            }
            Some((first, 2, stride)) => {
                [0, stride].into_iter().for_each(|by| list.push(first.moved(by)))
            }
            Some((first, count, stride)) => list.push(first.repeated(count, stride)?),
        }
        let (shift, len) = (list.places[0].0, list.start_of(list.len()));
        list.places.iter_mut().for_each(|place| place.0 -= shift);
        list.places.shrink_to_fit();
        let hull = |a: Range<isize>, b: Range<isize>| a.start.min(b.start)..a.end.max(b.end);
        let form = Form {
            touched: list.parts().map(|part| part.touched()).fold(0..0, hull),
            depth: list.forms().map(|form| form.depth).fold(0, usize::max) + 1,
            blocks: list.len() + list.forms().map(|form| form.blocks - 1).sum::<usize>(),
            runs: list.len() + list.forms().map(|form| form.runs - 1).sum::<usize>(),
            overlaps_itself: Default::default(),
            kind: super::Kind::List(list),
        };
        Layout::formed(shift, len, form)
    }
}
