//! GPU allocations, copies and IPC for rankwire, the same on CUDA, HIP and Level Zero.
//!
//! This crate is internal to rankwire and makes no promise of stability.
//!
//! Any thread may call, and finds its current context or device unchanged afterwards. No driver is
//! loaded and no context made until a [`Device`] is opened or GPU memory is copied.

mod allocation;
mod backend;
mod copies;
mod cuda;
mod device;
mod direct;
mod exit;
mod free_permit;
mod hip;
mod ipc;
mod level_zero;
mod pages;
mod reduction;
mod stream;
mod strided;

pub use allocation::{Allocation, copy_now};
pub use copies::{Copies, Counts};
pub use cuda::direct::{CopyList, DirectStream, adopt_cuda_stream};
pub use cuda::pool::{DriverPool, HandleKind, PoolExport, PoolMemory, share_current_pool};
pub use cuda::turns::{TURN, Turns};
pub use cuda::{Fence, load_kernels_in_current_context};
pub use device::{Device, DeviceInfo, Uuid};
pub use direct::{Direct, Word};
pub use exit::ExitHold;
pub use free_permit::FreePermit;
pub use ipc::{Export, HANDLE_LEN, Handle, Mapping, Refusal, export};
pub use reduction::{Element, Operation};
pub use stream::{Flag, Relay, Stream, trim_relays};
pub use strided::{Rect, Strided};
