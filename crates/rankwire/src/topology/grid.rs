//! Communicators whose ranks lie on a Cartesian grid.

use std::ops::Deref;

use crate::communicator::Members;
use crate::{Communicator, Error, Result};

/// One direction of a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Axis {
    /// The number of ranks along it.
    pub len: usize,
    /// Whether its ends are neighbours.
    pub is_periodic: bool,
}

impl Axis {
    /// An axis with two ends.
    pub const fn bounded(len: usize) -> Self {
        Self { len, is_periodic: false }
    }

    /// An axis whose ends are neighbours.
    pub const fn periodic(len: usize) -> Self {
        Self { len, is_periodic: true }
    }

    /// The coordinate that a position stands for, unless it lies beyond an end.
    fn place(self, position: i128) -> Option<usize> {
        let len = self.len as i128;
        (self.is_periodic || (0..len).contains(&position))
            .then(|| position.rem_euclid(len) as usize)
    }
}

/// A communicator whose ranks lie on a grid. The last coordinate changes fastest.
///
/// ```
/// use rankwire::topology::{Axis, Grid};
///
/// let world = rankwire::init()?;
/// let lens = Grid::balanced(world.size(), 2)?;
/// let axes = [Axis::periodic(lens[0]), Axis::bounded(lens[1])];
/// let grid = world.grid(&axes)?.expect("the grid has room for every rank");
/// if let (Some(above), Some(below)) = grid.shift(0, 1)? {
///     grid.sendrecv(&[1.0; 8], below, 0, &mut [0.0; 8], above, 0)?;
/// }
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Grid {
    communicator: Communicator,
    axes: Vec<Axis>,
}

impl Communicator {
    /// Lays the first ranks out on a grid, in a new communicator. Those left over get `None`.
    ///
    /// It is a [collective](crate::collective).
    pub fn grid(&self, axes: &[Axis]) -> Result<Option<Grid>> {
        let id = self.agree_on_id("grid", axes)?;
        let size = axes.iter().fold(1_usize, |size, axis| size.saturating_mul(axis.len));
        if !(1..=self.size()).contains(&size) {
            let (lens, most): (Vec<_>, _) =
                (axes.iter().map(|axis| axis.len).collect(), self.size());
            return Err(Error::invalid(format!("a grid of {lens:?} must have 1 to {most} ranks")));
        }
        let joined = match size == self.size() {
            true => Some(self.twin(id)),
            false => {
                self.joined(id, Members::listed(self.context.members.iter().take(size).collect()))
            }
        };
        Ok(joined.map(|communicator| Grid { communicator, axes: axes.to_vec() }))
    }
}

impl Grid {
    /// The same grid on another communicator of as many ranks, such as a duplicate of this one.
    pub fn with_communicator(&self, communicator: Communicator) -> Result<Self> {
        let (size, given) = (self.size(), communicator.size());
        if size != given {
            return Err(Error::invalid(format!("a grid of {size} ranks cannot hold {given}")));
        }
        Ok(Self { communicator, axes: self.axes.clone() })
    }

    /// The lengths of `axes` axes that hold exactly `size` ranks: falling, and with the longest as
    /// short as it can be, then the next, and so on.
    pub fn balanced(size: usize, axes: usize) -> Result<Vec<usize>> {
        let is_sound = size > 0 && u32::try_from(size).is_ok() && axes <= usize::from(u16::MAX);
        let refusal = || Error::invalid(format!("no grid of {axes} axes has {size} ranks"));
        let small =
            (1..=size.isqrt()).take_while(|_| is_sound).filter(|&len| size.is_multiple_of(len));
        let mut divisors: Vec<usize> = small.flat_map(|len| [len, size / len]).collect();
        divisors.sort_unstable();
        divisors.dedup();
        is_sound.then(|| factors(size, axes, &divisors)).flatten().ok_or_else(refusal)
    }

    /// The grid's axes.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// Where a rank lies.
    pub fn coordinates(&self, rank: usize) -> Result<Vec<usize>> {
        self.context.members.in_job(rank)?;
        let along = |(index, axis): (usize, &Axis)| rank / self.stride(index) % axis.len;
        Ok(self.axes.iter().enumerate().map(along).collect())
    }

    /// The rank at these coordinates, which wrap round periodic axes. `None` beyond an end.
    pub fn rank_at(&self, coordinates: &[isize]) -> Result<Option<usize>> {
        self.one_for_each_axis(coordinates.len())?;
        let descend =
            |rank, (axis, &at): (&Axis, &isize)| Some(rank * axis.len + axis.place(at as i128)?);
        Ok(self.axes.iter().zip(coordinates).try_fold(0, descend))
    }

    /// The ranks to receive from and to send to, when data moves `distance` places along an axis.
    /// Each is `None` beyond an end.
    pub fn shift(&self, axis: usize, distance: isize) -> Result<(Option<usize>, Option<usize>)> {
        let Some(&along) = self.axes.get(axis) else {
            let text = format!("there is no axis {axis} in a grid of {}", self.axes.len());
            return Err(Error::invalid(text));
        };
        let stride = self.stride(axis);
        let own = self.rank() / stride % along.len;
        let rank_at = |at| Some(self.rank() - own * stride + along.place(at)? * stride);
        Ok((rank_at(own as i128 - distance as i128), rank_at(own as i128 + distance as i128)))
    }

    /// Cuts the grid into smaller ones that have only the axes to `keep`, such as its rows, and
    /// gives this rank's. It is a [collective](crate::collective).
    pub fn subgrid(&self, keep: &[bool]) -> Result<Self> {
        let id = self.agree_on_id("subgrid", keep)?;
        self.one_for_each_axis(keep.len())?;
        let dropped = (0..keep.len()).filter(|&axis| !keep[axis]);
        let dropped: Vec<_> =
            dropped.map(|axis| (self.stride(axis), self.axes[axis].len)).collect();
        let is_with_us = |rank: &usize| {
            dropped.iter().all(|(stride, len)| rank / stride % len == self.rank() / stride % len)
        };
        let in_job =
            (0..self.size()).filter(is_with_us).map(|rank| self.context.members.in_job(rank));
        let members = Members::listed(in_job.collect::<Result<_>>()?);
        let communicator = self.joined(id, members).expect("a rank lies in its own part");
        let axes = self.axes.iter().zip(keep).filter_map(|(&axis, &keep)| keep.then_some(axis));
        Ok(Self { communicator, axes: axes.collect() })
    }

    /// The difference in rank between neighbours along an axis.
    fn stride(&self, axis: usize) -> usize {
        self.axes[axis + 1..].iter().map(|axis| axis.len).product()
    }

    fn one_for_each_axis(&self, given: usize) -> Result<()> {
        match self.axes.len() {
            axes if axes == given => Ok(()),
            axes => Err(Error::invalid(format!("the grid has {axes} axes, not {given}"))),
        }
    }
}

impl Deref for Grid {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}

/// The first list, in dictionary order, of `count` falling `divisors` whose product is `size`.
fn factors(size: usize, count: usize, divisors: &[usize]) -> Option<Vec<usize>> {
    if size == 1 {
        return Some(vec![1; count]);
    }
    let can_lead =
        |len: usize| size.is_multiple_of(len) && len.saturating_pow(count as u32) >= size;
    divisors.iter().enumerate().filter(|&(_, &len)| can_lead(len)).find_map(|(index, &len)| {
        let mut lens = factors(size / len, count - 1, &divisors[..=index])?;
        lens.insert(0, len);
        Some(lens)
    })
}
