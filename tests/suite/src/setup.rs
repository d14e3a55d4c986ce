//! The transports that a case can run over.

use std::env;
use std::ffi::OsString;

use ofi_test_provider::Provider;
use rankwire::Backend;

/// What carries a case's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// Default settings, with all ranks on one node.
    SharedMemory,
    /// The `tcp` provider of the system's libfabric.
    Tcp,
    /// The `tcp` provider of the libfabric in `TEST_LIBFABRIC2`.
    Tcp2,
    /// The `shm` provider of the system's libfabric.
    FabricShm,
    /// The strict provider. It knows no CUDA memory.
    Strict,
    /// The strict provider, offering no HMEM.
    StrictWithoutHmem,
    /// The strict provider, refusing to register managed memory.
    StrictRefusing,
    /// The `shm` provider of the libfabric in `TEST_LIBFABRIC_CUDA`. It takes CUDA memory.
    FabricShmHmem,
    /// The lower and the upper half of the ranks are nodes, with `tcp` between them.
    TwoNodes,
}

impl Setup {
    /// Its part of a trial's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared_memory",
            Self::Tcp => "tcp",
            Self::Tcp2 => "tcp2",
            Self::FabricShm => "fabric_shm",
            Self::Strict => "strict",
            Self::StrictWithoutHmem => "strict_without_hmem",
            Self::StrictRefusing => "strict_refusing",
            Self::FabricShmHmem => "fabric_shm_hmem",
            Self::TwoNodes => "two_nodes",
        }
    }

    /// The set-up whose provider takes a backend's memory.
    pub fn with_hmem(backend: Backend) -> Self {
        if backend == Backend::Cuda { Self::FabricShmHmem } else { Self::Strict }
    }

    /// The variables of every rank, or `None` if this machine lacks the library.
    pub(crate) fn variables(self) -> Option<Vec<(&'static str, OsString)>> {
        let folder = |variable| env::var_os(variable).filter(|folder| !folder.is_empty());
        let provider = |name: &str| ("FI_PROVIDER", name.into());
        let mut variables = match self {
            Self::SharedMemory => return Some(Vec::new()),
            Self::TwoNodes => return Some(vec![provider("tcp")]),
            Self::Tcp => vec![provider("tcp")],
            Self::Tcp2 => {
                let library = folder("TEST_LIBFABRIC2")?;
                vec![provider("tcp"), ("RANKWIRE_LIBFABRIC", library)]
            }
            Self::FabricShm => vec![provider("shm")],
            Self::Strict => Provider::new().environment(),
            Self::StrictWithoutHmem => Provider::new().without_hmem().environment(),
            Self::StrictRefusing => {
                Provider::new().refuse(&[ofi_test_provider::Kind::UsmShared]).environment()
            }
            Self::FabricShmHmem => {
                let library = folder("TEST_LIBFABRIC_CUDA")?;
                // That libfabric loads the CUDA runtime beside it by name.
                let folders = [Some(library.clone()), folder("LD_LIBRARY_PATH")];
                let path = folders.into_iter().flatten().collect::<Vec<_>>().join(":".as_ref());
                vec![provider("shm"), ("RANKWIRE_LIBFABRIC", library), ("LD_LIBRARY_PATH", path)]
            }
        };
        variables.push(("RANKWIRE_TRANSPORT", "ofi".into()));
        Some(variables)
    }
}
