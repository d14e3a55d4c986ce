//! MPI-like messages between processes, from and into host, CUDA, HIP and Level Zero memory.
//!
//! Send any [`Buffer`] as it is. The library asks what the memory is, takes the fastest safe route,
//! and says in the [`Status`] which it took and why.
//!
//! ```
//! let world = rankwire::init()?;
//! let (next, mut heard) = ((world.rank() + 1) % world.size(), [0.0_f32; 4]);
//! let status = world.sendrecv(&[1.5_f32; 4], next, 7, &mut heard, rankwire::Source::Any, 7)?;
//! println!("{heard:?} came by {}: {}", status.route(), status.reason());
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! Start the program with `rankwire run -n 4 PROGRAM`, or run its ranks as threads with [`local`].
//!
//! | form | calls | buffer |
//! |---|---|---|
//! | blocking | [`send`](Communicator::send), [`recv`](Communicator::recv) | borrowed for the call |
//! | [`Request`], also a future | [`isend`](Communicator::isend), [`irecv`](Communicator::irecv) | owned, and given back |
//! | scoped | [`scope`](Communicator::scope) | borrowed for the scope |
//!
//! | a name that | is a call that |
//! |---|---|
//! | ends in `_vec` | takes a slice of any [`Datatype`], and returns what arrived in a new `Vec` |
//! | ends in `_value` | does the same for any `serde` value |
//! | has `i` in front | starts at once, and gives a [`Request`] or an [`Operation`] to wait for or await |
//! | ends in `_async` | receives or probes when it is awaited, and loses no message if it is dropped |
//!
//! | feature | adds |
//! |---|---|
//! | `cudarc-0_19` (default) | the slices, views and streams of `cudarc` 0.19 |
//! | `default-cuda-version` (default) | a CUDA version for `cudarc`; turn it off to pick your own |
//! | `ndarray-0_17` | the arrays and views of `ndarray` 0.17 |
//! | `serde` (default) | the calls that end in `_value` |

#![expect(
    private_bounds,
    reason = "a private supertrait seals a trait; a public one's methods can be called through a bound"
)]

#[doc(hidden)]
pub mod binding;
mod buffer;
pub mod coherent;
pub mod collective;
mod communicator;
mod device;
mod error;
pub mod file;
mod hang;
#[doc(hidden)]
pub mod info;
mod job;
pub mod kernel;
pub mod layout;
mod p2p;
pub mod partitioned;
mod peer_memory;
pub mod pool;
mod progress;
mod request;
mod settings;
mod status;
pub mod stream;
#[doc(hidden)]
pub mod tools;
pub mod topology;
pub mod window;

pub use gpu_attr::{Backend, MemoryKind};
pub use rankwire_core::Route;
pub use rankwire_derive::Datatype;

#[doc(hidden)]
pub use crate::buffer::read_array as __read_array;
pub use crate::buffer::{
    BorrowedBuffer, Buffer, BufferMut, Datatype, GpuBuffer, GpuView, GpuViewMut, RawBuffer,
    SharedBuffer,
};
pub use crate::communicator::Communicator;
pub use crate::device::Device;
pub use crate::error::{Error, ErrorKind, Failed, Result};
pub use crate::job::{init, local};
pub use crate::p2p::{Incoming, Message, Persistent, Probed, Scope, ScopedRequest};
pub use crate::request::{
    Completion, Operation, Pending, Request, test_all, test_any, wait_all, wait_any,
};
pub use crate::status::{Source, Status, Tag};
pub use crate::stream::Stream;
