//! Memory of CUDA's virtual-memory API, which travels between processes as file descriptors.
//!
//! A buffer may lie in several mappings, as a large tensor does in PyTorch's expandable segments.
//! Their descriptors then wait in a socket, so that an export is still one descriptor.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use gpu_attr::Attributes;
use rankwire_core::Fault;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::api::{Access, Api, POSIX_DESCRIPTOR, Properties};
use super::context::Context;
use super::imported::nonzero;
use super::memory::{Origin, Owned};

/// Linux passes no more descriptors in one message.
const MOST_MAPPINGS: usize = 253;

/// The descriptor of what is mapped, and its length.
type Backing = (OwnedFd, usize);

/// Allocates at least `len` bytes, which peers can map if the device allows. The context is current.
pub(super) fn allocate(context: &Arc<Context>, len: usize, doing: &str) -> Result<Owned, Fault> {
    const TAKES_DESCRIPTORS: u32 = 103;
    let handle_types = if context.supports(TAKES_DESCRIPTORS, 1) { POSIX_DESCRIPTOR } else { 0 };
    let (api, properties) = (context.api, Properties::resident(context.device, handle_types));
    let mut granularity = 0;
    // SAFETY: the output is ours.
    unsafe { api.virtual_granularity(&mut granularity, &properties, 0) }.check(doing)?;
    let len = len.next_multiple_of(granularity.max(1));
    map(context, &[len], doing, |_, handle| {
        // SAFETY: as above.
        unsafe { api.virtual_create(handle, len, &properties, 0) }.check(doing)
    })
}

/// The descriptor for some mapped memory, and whether it is a socket that holds several. The
/// memory's owner must have created it for that.
pub(super) fn export(api: &Api, memory: &Attributes) -> Result<(OwnedFd, bool), Fault> {
    let (mut backings, mut address) = (Vec::new(), memory.base());
    while address < memory.base() + memory.size() {
        let mapping = gpu_attr::query(std::ptr::with_exposed_provenance(address), 1);
        let mapping = mapping.ok().filter(|it| it.base() == address);
        let len = mapping.ok_or_else(|| Fault::Gpu("the memory has been unmapped".into()))?.size();
        if backings.len() == MOST_MAPPINGS {
            return Err(Fault::Gpu(format!("it lies in more than {MOST_MAPPINGS} mappings")));
        }
        backings.push((export_mapping(api, address)?, len));
        address += len;
    }
    match <[Backing; 1]>::try_from(backings) {
        Ok([(only, _)]) => Ok((only, false)),
        Err(backings) => Ok((bundle(&backings).map_err(not_passed)?, true)),
    }
}

fn export_mapping(api: &Api, address: usize) -> Result<OwnedFd, Fault> {
    let (mut handle, mut fd) = (0, -1);
    // SAFETY: the outputs are ours, and the driver checks the address. A new descriptor is ours.
    let fd = unsafe {
        api.virtual_retain(&mut handle, address).check("find what is mapped")?;
        let exported = api.virtual_export(&mut fd, handle, POSIX_DESCRIPTOR, 0);
        let _ = api.virtual_release(handle);
        exported.check("export virtual memory")?;
        OwnedFd::from_raw_fd(fd)
    };
    let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
    Ok(fd)
}

/// Maps the `len` bytes that a peer has exported. The context is current.
pub(super) fn import(
    context: &Arc<Context>,
    (fd, is_socket): (BorrowedFd<'_>, bool),
    len: usize,
) -> Result<Owned, Fault> {
    let backings =
        if is_socket { unbundle(fd).map_err(not_passed)? } else { vec![(nonzero(fd)?, len)] };
    let (lens, doing): (Vec<_>, _) =
        (backings.iter().map(|it| it.1).collect(), "map a peer's virtual memory");
    if lens.iter().sum::<usize>() != len {
        return Err(not_passed(Errno::MFILE));
    }
    map(context, &lens, doing, |index, handle| {
        let fd = nonzero(backings[index].0.as_fd())?;
        // SAFETY: the descriptor is open, and the output is ours.
        unsafe { context.api.virtual_import(handle, fd.as_raw_fd() as usize, POSIX_DESCRIPTOR) }
            .check(doing)
    })
}

/// Maps memory of these lengths, one after another. `open` makes a new handle for each.
fn map(
    context: &Arc<Context>,
    lens: &[usize],
    doing: &str,
    open: impl Fn(usize, &mut u64) -> Result<(), Fault>,
) -> Result<Owned, Fault> {
    let (api, len, mut address) = (context.api, lens.iter().sum(), 0);
    // SAFETY: the output is ours.
    unsafe { api.virtual_reserve(&mut address, len, 0, 0, 0) }.check(doing)?;
    let mut mapped = Vec::new();
    let outcome = lens.iter().enumerate().try_fold(address, |start, (index, &len)| {
        let mut handle = 0;
        open(index, &mut handle)?;
        // SAFETY: the range and the handle are ours. The mapping alone then keeps the memory.
        unsafe {
            let status = api.virtual_map(start, len, 0, handle, 0);
            let _ = api.virtual_release(handle);
            status.check(doing)?;
        }
        mapped.push(len);
        Ok::<_, Fault>(start + len)
    });
    let origin = Origin::Reservation { len, mapped };
    let memory = Owned { context: context.clone(), address, origin };
    outcome?;
    // SAFETY: the range is ours and mapped, and the list has one entry.
    unsafe { api.virtual_set_access(address, len, &Access::read_write(context.device), 1) }
        .check(doing)?;
    Ok(memory)
}

fn not_passed(errno: Errno) -> Fault {
    Fault::Gpu(format!("cannot pass the descriptors of virtual memory: {errno}; raise `ulimit -n`"))
}

/// A socket from which [`unbundle`] can take these once.
fn bundle(backings: &[Backing]) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (writer, reader) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    let (fds, lens): (Vec<_>, Vec<_>) =
        backings.iter().map(|(fd, len)| (fd.as_fd(), len.to_ne_bytes())).unzip();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_MAPPINGS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(&writer, &[IoSlice::new(lens.as_flattened())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(reader)
}

fn unbundle(socket: BorrowedFd<'_>) -> Result<Vec<Backing>, Errno> {
    let mut lens = [[0; size_of::<usize>()]; MOST_MAPPINGS];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_MAPPINGS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let text = &mut [IoSliceMut::new(lens.as_flattened_mut())];
    net::recvmsg(socket, text, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let fds = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    Ok(fds.flatten().zip(lens.map(usize::from_ne_bytes)).collect())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_socket_gives_back_its_descriptors_in_order_with_their_lengths() {
        let holding = |byte: u8| {
            let (reader, mut writer) = std::io::pipe().unwrap();
            writer.write_all(&[byte]).unwrap();
            (OwnedFd::from(reader), usize::from(byte) << 21)
        };
        let socket = bundle(&[3, 1, 2].map(holding)).unwrap();
        let read = |(fd, len): Backing| {
            let mut byte = [0];
            std::fs::File::from(fd).read_exact(&mut byte).unwrap();
            (byte[0], len >> 21)
        };
        let found: Vec<_> = unbundle(socket.as_fd()).unwrap().into_iter().map(read).collect();
        assert_eq!(found, [(3, 3), (1, 1), (2, 2)]);
    }
}
