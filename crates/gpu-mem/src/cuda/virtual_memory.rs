//! Memory of CUDA's virtual-memory API, which travels between processes as a file descriptor.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rankwire_core::Fault;
use rustix::io::{FdFlags, fcntl_setfd};

use super::api::{Access, Api, POSIX_DESCRIPTOR, Properties};
use super::context::Context;
use super::imported::nonzero;
use super::memory::{Origin, Owned};

/// Allocates at least `len` bytes, which peers can map if the device allows. The context is current.
pub(super) fn allocate(context: &Arc<Context>, len: usize, doing: &str) -> Result<Owned, Fault> {
    const TAKES_DESCRIPTORS: u32 = 103;
    let handle_types = if context.supports(TAKES_DESCRIPTORS, 1) { POSIX_DESCRIPTOR } else { 0 };
    let (api, properties) = (context.api, Properties::resident(context.device, handle_types));
    let (mut granularity, mut backing) = (0, 0);
    // SAFETY: the outputs are ours, and so is the new handle.
    unsafe {
        api.virtual_granularity(&mut granularity, &properties, 0).check(doing)?;
        let len = len.next_multiple_of(granularity.max(1));
        api.virtual_create(&mut backing, len, &properties, 0).check(doing)?;
        map(context, backing, len, doing)
    }
}

/// The descriptor of what is mapped at `address`. Its owner must have created it for that.
pub(super) fn export(api: &Api, address: usize) -> Result<OwnedFd, Fault> {
    let (mut backing, mut fd) = (0, -1);
    // SAFETY: the outputs are ours, and the driver checks the address. A new descriptor is ours.
    let fd = unsafe {
        api.virtual_retain(&mut backing, address).check("find what is mapped")?;
        let exported = api.virtual_export(&mut fd, backing, POSIX_DESCRIPTOR, 0);
        let _ = api.virtual_release(backing);
        exported.check("export virtual memory")?;
        OwnedFd::from_raw_fd(fd)
    };
    let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
    Ok(fd)
}

/// Maps the `len` bytes that a peer has exported. The context is current.
pub(super) fn import(
    context: &Arc<Context>,
    fd: BorrowedFd<'_>,
    len: usize,
) -> Result<Owned, Fault> {
    let (fd, mut backing, doing) = (nonzero(fd)?, 0, "map a peer's virtual memory");
    // SAFETY: the descriptor is open, and the output is ours, as is the new handle.
    unsafe {
        let fd = fd.as_raw_fd() as usize;
        context.api.virtual_import(&mut backing, fd, POSIX_DESCRIPTOR).check(doing)?;
        map(context, backing, len, doing)
    }
}

/// # Safety
/// The caller gives up its handle `backing`.
unsafe fn map(
    context: &Arc<Context>,
    backing: u64,
    len: usize,
    doing: &str,
) -> Result<Owned, Fault> {
    let (api, mut address) = (context.api, 0);
    // SAFETY: the output is ours, and each step works on what the one before made.
    unsafe {
        let reserved = api.virtual_reserve(&mut address, len, 0, 0, 0).check(doing);
        let mapped =
            reserved.and_then(|()| api.virtual_map(address, len, 0, backing, 0).check(doing));
        // From here the mapping alone keeps the backing.
        let _ = api.virtual_release(backing);
        let origin = Origin::Reservation { len, mapped: mapped.is_ok() };
        let memory = Owned { context: context.clone(), address, origin };
        mapped?;
        api.virtual_set_access(address, len, &Access::read_write(context.device), 1)
            .check(doing)?;
        Ok(memory)
    }
}
