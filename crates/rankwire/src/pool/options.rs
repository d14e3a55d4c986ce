//! What a pool is made with.

use std::fmt;

use gpu_attr::Backend;
use gpu_mem::{DriverPool, HandleKind};

use crate::{Device, Error, ErrorKind, Result};

/// How a pool is handed to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HandleType {
    /// It is not.
    None,
    /// By a file descriptor, within a node. Messages from such a pool take the IPC route.
    PosixFd,
    /// By a CUDA fabric handle, which is plain bytes.
    Fabric,
}

impl HandleType {
    pub(super) const ALL: [Self; 3] = [Self::None, Self::PosixFd, Self::Fabric];

    /// The types that a device's pools can have.
    pub fn supported(device: &Device) -> Vec<Self> {
        Self::ALL.into_iter().filter(|it| it.is_supported(Some(device))).collect()
    }

    fn is_supported(self, device: Option<&Device>) -> bool {
        match device {
            None => self == Self::None,
            Some(gpu) if gpu.backend() == Backend::Cuda => {
                DriverPool::supports(&gpu.0, self.kind())
            }
            Some(_) => self != Self::Fabric,
        }
    }

    pub(super) fn kind(self) -> HandleKind {
        match self {
            Self::None => HandleKind::None,
            Self::PosixFd => HandleKind::Descriptor,
            Self::Fabric => HandleKind::Fabric,
        }
    }
}

impl fmt::Display for HandleType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::PosixFd => "POSIX descriptor",
            Self::Fabric => "fabric",
        })
    }
}

/// The settings of a new [`Pool`](super::Pool).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    pub(super) initial_size: usize,
    release_threshold: Option<usize>,
    handle_type: Option<HandleType>,
}

impl Options {
    /// A pool that starts empty, never shrinks, and is shared by descriptor where it can be.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reserves this many bytes at once. The pool keeps them, and grows beyond them as needed.
    pub fn initial_size(self, bytes: usize) -> Self {
        Self { initial_size: bytes, ..self }
    }

    /// Gives unused memory back while the pool holds more than this many bytes.
    ///
    /// CUDA does so at the next synchronisation, and never for a pool that can be exported.
    pub fn release_threshold(self, bytes: usize) -> Self {
        Self { release_threshold: Some(bytes), ..self }
    }

    /// Insists on a handle type.
    pub fn handle_type(self, handle_type: HandleType) -> Self {
        Self { handle_type: Some(handle_type), ..self }
    }

    pub(super) fn kept(&self) -> usize {
        self.release_threshold.unwrap_or(usize::MAX).max(self.initial_size)
    }

    /// The handle type to use on a device, or on the host.
    pub(super) fn handle_type_on(&self, device: Option<&Device>) -> Result<HandleType> {
        let shareable = || Some(HandleType::PosixFd).filter(|it| it.is_supported(device));
        let wanted = self.handle_type.or_else(shareable).unwrap_or(HandleType::None);
        if wanted.is_supported(device) {
            return Ok(wanted);
        }
        let place = device.map_or("host memory".into(), |device| format!("{device:?}"));
        let supported = HandleType::ALL.into_iter().filter(|it| it.is_supported(device));
        let text = match supported.map(|it| it.to_string()).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => format!("{place} has no pools; use `Device::alloc`"),
            list => {
                format!("a pool of {place} cannot have handle type {wanted}; it can have: {list}")
            }
        };
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}
