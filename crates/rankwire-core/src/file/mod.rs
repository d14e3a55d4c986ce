//! Plans file access: which bytes a view picks, and which rank writes or reads them for whom.
//!
//! An *access* is a [`Layout`](crate::Layout) whose origin is the start of the file. A collective
//! call is two-phase I/O. The file is cut into aligned *domains* of one size, which belong to a few
//! ranks, the *aggregators*, in turn. In each *round* every aggregator serves one domain.

mod coverage;
mod rounds;
mod view;

pub use self::coverage::covered;
pub use self::rounds::{
    Aggregation, Outline, Piece, Round, choose_aggregators, is_worth_gathering,
};
pub use self::view::View;
