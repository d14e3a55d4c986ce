//! New communicators, groups and grids.

/// Hands out the ids that keep communicators' messages apart.
#[derive(Default)]
pub(crate) struct ContextIds;
