//! Messages that leave in partitions, each as soon as some thread has it ready.
//!
//! A [`PartitionedSend`] and a [`PartitionedRecv`] match once, in the order in which they were made
//! for their communicator, peer and tag. They never match an ordinary send or receive. Each then
//! runs any number of times. The two ends may cut the message differently.
//!
//! ```
//! # rankwire::local(2, |world| -> rankwire::Result<()> {
//! let mut data = [0_u32; 8];
//! if world.rank() == 0 {
//!     let mut send = world.partitioned_send::<u32>(4, 2, 1, 0)?;
//!     let parts = data.chunks_mut(2).enumerate();
//!     send.run(|round| {
//!         std::thread::scope(|threads| {
//!             for (index, part) in parts {
//!                 threads.spawn(move || {
//!                     part.fill(index as u32);
//!                     round.ready(index, part).unwrap();
//!                 });
//!             }
//!         })
//!     })?;
//! } else {
//!     let mut receive = world.partitioned_recv(2, 0, 0)?;
//!     receive.run(&mut data, |round| assert_eq!(round.read(1).unwrap(), [2, 2, 3, 3]))?;
//! }
//! # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
//! ```

// The sender's handshake says how it cuts the message, and gives an id of its own. Each partition
// is then an ordinary message under that id, with its index as the tag. The receiver posts a
// receive for each of the sender's partitions. Whichever end finds the communicator revoked in a
// round revokes that id, at both ends.

mod receive;
mod send;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use self::receive::{Arrivals, PartitionedRecv};
pub use self::send::{Departures, PartitionedSend};
use crate::{Error, ErrorKind, Request, Result, Status};

/// Each of a sender's partitions takes a pending request at both ends.
const MAX_PARTITIONS: usize = 1 << 20;

fn check_count(partitions: usize) -> Result<()> {
    if partitions <= MAX_PARTITIONS {
        return Ok(());
    }
    let text = format!("{partitions} partitions pass the limit of {MAX_PARTITIONS}; join some");
    Err(Error::new(ErrorKind::Limit, text))
}

fn check_index(index: usize, partitions: usize) -> Result<()> {
    if index < partitions {
        return Ok(());
    }
    Err(Error::invalid(format!("there is no partition {index} among {partitions}")))
}

/// What a handshake repeats of its address.
fn label(id: u32, tag: u32) -> u64 {
    u64::from(id) << 32 | u64::from(tag)
}

/// Runs `body`, and neither returns nor unwinds before the round has ended, so that what it borrows
/// stays. The round is cancelled after a panic, or always if it `needs_body`.
fn scoped<R>(
    mut round: Request<()>,
    needs_body: bool,
    body: impl FnOnce() -> R,
) -> Result<(R, Status)> {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    if needs_body || outcome.is_err() {
        crate::progress::abort_on_panic(|| round.try_cancel());
    }
    let ended = round.wait();
    Ok((outcome.unwrap_or_else(|panic| resume_unwind(panic)), ended?.1))
}
