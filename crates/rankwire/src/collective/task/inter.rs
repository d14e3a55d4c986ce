//! Checks the arguments of a collective between the groups of an inter-communicator.

use std::ops::Range;

use rankwire_core::collective::{self as core, Blocks, Collective, Share};

use super::{Arguments, Combiner, Side, away_from_root};
use crate::buffer::Loan;
use crate::communicator::Inter;
use crate::{Error, Result};

/// What the root of an inter-communicator's collective passes as `root`: MPI's `MPI_ROOT`.
pub const IS_ROOT: usize = usize::MAX - 3;

/// What the other ranks of that root's group pass: MPI's `MPI_PROC_NULL`. Their buffers are ignored.
pub const NOT_THE_ROOT: usize = usize::MAX - 2;

type Ranges<'a> = Option<&'a [Range<usize>]>;

impl Arguments<'_> {
    #[cold]
    pub(super) fn broadcast_between(mut self, inter: &Inter, root: usize) -> Result<()> {
        self.join_groups([false, root != NOT_THE_ROOT])?;
        let (root, len) = (self.root_among_all(inter, root)?, self.output_len());
        self.describe(Collective::Broadcast { root, len })
    }

    #[cold]
    pub(super) fn gather_between(
        mut self,
        inter: &Inter,
        ranges: Ranges<'_>,
        root: usize,
    ) -> Result<()> {
        self.join_groups([root < IS_ROOT, root == IS_ROOT])?;
        self.task.call.has_room = self.context.allows_spare_room();
        let (own, blocks) = match root {
            IS_ROOT => (0, self.blocks(Side::Output, self.output_len(), ranges)?),
            _ => away_from_root(Some(&self.task.input), ranges)?,
        };
        let root = self.root_among_all(inter, root)?;
        self.describe(Collective::Gather { root, own, blocks })
    }

    #[cold]
    pub(super) fn scatter_between(
        mut self,
        inter: &Inter,
        ranges: Ranges<'_>,
        root: usize,
    ) -> Result<()> {
        self.join_groups([root == IS_ROOT, root < IS_ROOT])?;
        self.task.call.has_room = self.context.allows_spare_room();
        let (own, blocks) = match root {
            IS_ROOT => (0, self.blocks(Side::Input, self.input_len(), ranges)?),
            _ => away_from_root(Some(&self.task.output), ranges)?,
        };
        let root = self.root_among_all(inter, root)?;
        self.describe(Collective::Scatter { root, own, blocks })
    }

    #[cold]
    pub(super) fn allgather_between(mut self, ranges: Ranges<'_>) -> Result<()> {
        self.join_groups([true; 2])?;
        let (own, blocks) =
            (self.input_len(), self.blocks(Side::Output, self.output_len(), ranges)?);
        self.describe(Collective::Allgather { own, blocks })
    }

    #[cold]
    pub(super) fn alltoall_between(mut self, ranges: Option<[&[Range<usize>]; 2]>) -> Result<()> {
        self.join_groups([true; 2])?;
        self.task.call.has_room = self.context.allows_spare_room();
        let sent: Blocks = self.blocks(Side::Input, self.input_len(), ranges.map(|it| it[0]))?;
        let received = self.blocks(Side::Output, self.output_len(), ranges.map(|it| it[1]))?;
        self.describe(Collective::Alltoall { sent, received })
    }

    #[cold]
    pub(super) fn reduce_between(
        mut self,
        inter: &Inter,
        share: Share,
        combiner: Combiner,
    ) -> Result<()> {
        match share {
            Share::Root(root) => {
                self.join_groups([root < IS_ROOT, root == IS_ROOT])?;
                let share = Share::Root(self.root_among_all(inter, root)?);
                self.reduction(share, combiner)
            }
            Share::All => {
                self.join_groups([true; 2])?;
                self.same("the input", self.input_len(), "the output", self.output_len())?;
                self.reduction(share, combiner)
            }
            _ => Err(Error::invalid("an inter-communicator has no scans; merge its groups first")),
        }
    }

    /// Makes it a call between the groups, which uses the input and the output or else ignores them.
    pub(super) fn join_groups(&mut self, [uses_input, uses_output]: [bool; 2]) -> Result<()> {
        if uses_input && !self.has_input || uses_output && !self.has_output {
            return Err(Error::invalid(
                "an inter-communicator takes no `InPlace`; pass two buffers",
            ));
        }
        if !uses_input {
            (self.task.input, self.has_input) = (Loan::nothing(), false);
        }
        if !uses_output {
            self.task.output = Loan::nothing();
        }
        (self.task.call.is_between_groups, self.task.call.in_place) = (true, false);
        Ok(())
    }

    fn root_among_all(&self, inter: &Inter, root: usize) -> Result<usize> {
        match root {
            IS_ROOT => Ok(inter.both.rank),
            NOT_THE_ROOT => Ok(core::NOT_THE_ROOT),
            _ => {
                self.context.members.in_job(root)?;
                Ok(if inter.is_first { inter.local.len() + root } else { root })
            }
        }
    }
}
