//! Runs tests of rankwire on launched ranks. This crate is internal to the tests.
//!
//! A test program lists its [`Case`]s and hands them to [`main`]. For each case the program runs
//! itself again under `rankwire run`, so the list must be the same in every process, and making it
//! must not start a GPU. A launch is dear, above all with CUDA: put many checks in one case, and
//! use [`expect!`] so that one failure does not hide the next.
//!
//! ```no_run
//! use rankwire::Communicator;
//! use rankwire_suite::{BACKENDS, Case, Gpu, Setup};
//!
//! fn bytes_arrive(world: &Communicator, gpu: &Gpu) {
//!     for kind in gpu.kinds() {
//!         let buffer = gpu.buffer(kind, 100);
//!         if world.rank() == 0 {
//!             buffer.fill(.., 7);
//!             world.send(&buffer.part(..), 1, 0).unwrap();
//!         } else {
//!             world.recv(&mut buffer.part(..), 0, 0).unwrap();
//!             buffer.expect(.., 7, kind);
//!         }
//!     }
//! }
//!
//! let cases = BACKENDS.map(|it| Case::on_gpu(it, "bytes_arrive", 2, bytes_arrive).over(Setup::Tcp));
//! rankwire_suite::main(cases);
//! ```
//!
//! | variable | meaning |
//! |---|---|
//! | `TEST_RANKWIRE` | the `rankwire` program; by default the one in cargo's target folder |
//! | `TEST_LIBFABRIC2` | the folder of libfabric 2.x |
//! | `TEST_LIBFABRIC_CUDA` | the folder of a libfabric built with CUDA, as by `ci/machines/libfabric-cuda` |
//! | `TEST_UNDER` | a command, such as `valgrind -q`, under which every rank runs |
//! | `TEST_SLOWDOWN` | a factor for every case's time limit, as under an emulator |
//! | `TEST_SOAK` | if set, the staging test runs 1,000 rounds in place of 20 |

mod buffer;
mod case;
mod crash;
mod failures;
mod gpu;
mod launch;
mod pattern;
mod runner;
mod setup;
mod turns;

pub use buffer::{Kind, TestBuffer};
pub use case::Case;
pub use failures::fail;
pub use gpu::{BACKENDS, Gpu, test_driver};
pub use launch::{Outcome, launcher};
pub use pattern::pattern;
pub use runner::main;
pub use setup::Setup;
