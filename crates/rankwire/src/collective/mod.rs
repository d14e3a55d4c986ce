//! Operations that all ranks of a communicator call. They are methods of
//! [`Communicator`](crate::Communicator).
//!
//! ```
//! use rankwire::collective::{InPlace, Op};
//!
//! let world = rankwire::init()?;
//! let (mut total, mut peaks) = (0.0, vec![world.rank(); 4]);
//! world.allreduce(&1.5, &mut total, Op::Sum)?;
//! world.allreduce(InPlace, &mut peaks, Op::Max)?;
//! assert_eq!((total, peaks[0]), (1.5 * world.size() as f64, world.size() - 1));
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! - Every rank starts a communicator's collectives in the same order. Threads that start them at
//!   the same time each use a communicator of their own. A [`PersistentCollective`] keeps that order
//!   only when it is made.
//! - Each rank may use any kind of memory, for its input and its output alike.
//! - A buffer with gaps, such as a [`LaidOut`](crate::layout::LaidOut), stands for its message.
//! - Counts and ranges are in elements. The blocks of an output must not overlap, and what lies
//!   between them is left alone.
//! - In a reduction, [`InPlace`] as the input means that the output holds it.
//! - On an [inter-communicator](crate::Communicator::connect_groups), each group gets the other's
//!   data. A root passes [`IS_ROOT`], the rest of its group [`NOT_THE_ROOT`], and the other group the
//!   root's rank. There is no scan and no [`InPlace`].
//! - The forms that end in `_vec` and `_value` exchange lengths first, and return what arrived. They
//!   copy their data, work on the host, and take no inter-communicator.
//! - A request cannot be cancelled. If it is dropped, it still does its part for the other ranks.
//! - Where a rank sees that the ranks disagree, its call fails with
//!   [`ErrorKind::Mismatch`](crate::ErrorKind::Mismatch), as do those of the ranks that wait for it.
//!   The output is then undefined, and the communicator stays usable.

mod arithmetic;
mod calls;
mod census;
mod channel;
mod combine;
mod dissent;
mod in_place;
mod interpreter;
mod launch;
mod messages;
pub(crate) mod neighbours;
mod node;
mod persistent;
mod recorded;
mod reducer;
mod run;
mod scratch;
mod sized;
mod task;
pub(crate) mod untyped;
#[cfg(feature = "serde")]
mod values;
mod vectors;
mod workshop;

pub(crate) use self::arithmetic::Kernel as HostKernel;
pub(crate) use self::channel::Channel;
pub(crate) use self::in_place::{Kernel, Operator};
pub use self::launch::{InPlace, Input, Output};
pub use self::neighbours::NeighbourExchange;
pub(crate) use self::persistent::MessageSpace;
pub use self::persistent::PersistentCollective;
pub(crate) use self::reducer::Combiner;
pub use self::reducer::{Number, Op, Reducer};
pub(crate) use self::task::{Arguments, Task};
pub use self::task::{IS_ROOT, NOT_THE_ROOT};
pub(crate) use self::workshop::Workshop;
