//! What another process needs to import a pool or to map one of its buffers.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use gpu_mem::{HANDLE_LEN, Handle, PoolExport};

use super::HandleType;
use crate::{Device, Error, Result};

pub(super) const POOL: [u8; 6] = *b"rwpl1p";
pub(super) const BUFFER: [u8; 6] = *b"rwpl1b";

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    pub what: [u8; 6],
    pub backend: u8,
    /// Its place in [`HandleType::ALL`].
    pub handle_type: u8,
    pub pool: u64,
    pub gpu: [u8; 16],
    /// A buffer's bytes within its allocation.
    pub start: u64,
    pub end: u64,
    pub driver: [u8; HANDLE_LEN],
}

/// An exported pool or buffer: plain bytes, and perhaps a file descriptor.
///
/// Send the bytes as a message, and the descriptor by the system's means, such as a Unix socket.
#[derive(Debug)]
pub struct ExportHandle {
    pub(super) card: Card,
    fd: Option<OwnedFd>,
}

impl ExportHandle {
    fn card(what: [u8; 6], pool: u64, device: &Device) -> Card {
        let (backend, gpu) = (device.backend() as u8, device.0.uuid().0);
        Card { what, backend, pool, gpu, ..Card::zeroed() }
    }

    pub(super) fn of_pool(
        pool: u64,
        device: &Device,
        handle_type: HandleType,
        export: Option<PoolExport>,
    ) -> Self {
        let mut card = Card { handle_type: handle_type as u8, ..Self::card(POOL, pool, device) };
        let Some(PoolExport { fabric, fd }) = export else { return Self { card, fd: None } };
        card.driver[..fabric.len()].copy_from_slice(&fabric);
        Self { card, fd }
    }

    pub(super) fn of_buffer(
        pool: u64,
        device: &Device,
        Handle(driver): Handle,
        bytes: Range<usize>,
        fd: Option<OwnedFd>,
    ) -> Self {
        let (start, end) = (bytes.start as u64, bytes.end as u64);
        Self { card: Card { start, end, driver, ..Self::card(BUFFER, pool, device) }, fd }
    }

    /// Puts a handle together again in the process that its parts were sent to.
    pub fn from_parts(bytes: &[u8], fd: Option<OwnedFd>) -> Result<Self> {
        let is_sound = |card: &Card| {
            [POOL, BUFFER].contains(&card.what)
                && usize::from(card.handle_type) < HandleType::ALL.len()
                && card.start <= card.end
        };
        let card = bytemuck::try_pod_read_unaligned(bytes).ok().filter(is_sound);
        card.map(|card| Self { card, fd }).ok_or_else(|| {
            let len = bytes.len();
            Error::invalid(format!(
                "these {len} bytes are no export handle; pass all of `as_bytes`"
            ))
        })
    }

    /// The part that travels as bytes.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.card)
    }

    /// The part that travels as a descriptor, if there is one.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }
}
