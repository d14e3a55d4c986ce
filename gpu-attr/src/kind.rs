//! What the rest of the library needs to know of a backend, and of a kind of memory.

use std::fmt;

use crate::{Backend, MemoryKind};

/// Where the bytes of a kind of memory lie, from the most host-like to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    /// Host memory that no driver knows.
    Pageable,
    /// Ordinary host pages that a driver has pinned.
    Pinned,
    /// Host pages that a driver owns, and that others may fail to register.
    UsmHost,
    /// Pages that the driver moves between host and GPU.
    Managed,
    /// A GPU's memory, which the CPU may not touch.
    Device,
}

/// What a backend's module says of it.
#[derive(Debug)]
pub struct Description {
    /// Its name in a sentence.
    pub name: &'static str,
    /// Its name in MPI's `mpi_memory_alloc_kinds`.
    pub mpi_name: &'static str,
    /// Its number in libfabric's `enum fi_hmem_iface`.
    pub hmem_interface: u32,
    /// Its ordinary device memory.
    pub device_memory: MemoryKind,
    /// Its memory that moves between host and GPU.
    pub managed_memory: MemoryKind,
    /// The host memory that it allocates.
    pub host_memory: MemoryKind,
}

/// Makes [`Backend`] and [`MemoryKind`] from one list. Each backend's module has a `DESCRIPTION`,
/// a `discover` that says whether it must be asked about pointers, and a `query` that asks it.
macro_rules! backends {
    ($(
        $(#[$about:meta])*
        $backend:ident in $module:ident {
            $($(#[$about_kind:meta])* $kind:ident = ($name:literal, $placement:ident),)*
        }
    )*) => {
        use crate::{Attributes, Description, Error, Placement};

        /// A GPU programming interface.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Backend {
            $($(#[$about])* $backend,)*
        }

        impl Backend {
            /// Every backend. Later releases may add more.
            pub const ALL: &'static [Self] = &[$(Self::$backend),*];

            #[doc(hidden)]
            #[inline]
            pub const fn description(self) -> &'static Description {
                match self {
                    $(Self::$backend => &crate::$module::DESCRIPTION,)*
                }
            }

            /// Whether its library is in the process, or may yet be loaded.
            pub(crate) fn is_possible(self) -> bool {
                match self {
                    $(Self::$backend => crate::$module::is_possible(),)*
                }
            }
        }

        /// The first answer from the backends that `is_present` picks.
        #[inline(always)]
        pub(crate) fn ask_in_turn(
            is_present: impl Fn(Backend) -> bool,
            start: usize,
            len: usize,
        ) -> Result<Attributes, Error> {
            $(if is_present(Backend::$backend)
                && let Some(attributes) = crate::$module::query(start, len)?
            {
                return Ok(attributes);
            })*
            Ok(Attributes::HOST)
        }

        /// How a range of memory was allocated.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum MemoryKind {
            /// Memory that no GPU driver knows.
            Host,
            $($($(#[$about_kind])* $kind,)*)*
        }

        impl MemoryKind {
            /// Every kind. Later releases may add more.
            pub const ALL: &'static [Self] = &[Self::Host, $($(Self::$kind,)*)*];

            /// The backend that owns such memory; `None` for plain host memory.
            #[inline]
            pub const fn backend(self) -> Option<Backend> {
                match self {
                    Self::Host => None,
                    $($(Self::$kind)|* => Some(Backend::$backend),)*
                }
            }

            #[doc(hidden)]
            #[inline]
            pub const fn placement(self) -> Placement {
                match self {
                    Self::Host => Placement::Pageable,
                    $($(Self::$kind => Placement::$placement,)*)*
                }
            }

            pub(crate) const fn name(self) -> &'static str {
                match self {
                    Self::Host => "host",
                    $($(Self::$kind => $name,)*)*
                }
            }
        }
    };
}

pub(crate) use backends;

impl MemoryKind {
    /// Whether such memory must be kept from a transport that knows only host memory.
    ///
    /// This is not "can the CPU read it?": managed, USM host and USM shared memory count as
    /// device, because their driver owns the pages and a network card may fail to register them.
    #[inline]
    pub const fn is_device(self) -> bool {
        !matches!(self.placement(), Placement::Pageable | Placement::Pinned)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.description().name)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_backend_describes_itself_by_its_own_kinds() {
        for &backend in Backend::ALL {
            let &Description { device_memory, managed_memory, host_memory, .. } =
                backend.description();
            let kinds = [device_memory, managed_memory, host_memory];
            assert_eq!(kinds.map(MemoryKind::backend), [Some(backend); 3]);
            assert_eq!(device_memory.placement(), Placement::Device);
            assert_eq!(managed_memory.placement(), Placement::Managed);
            assert!(host_memory.placement() < Placement::Managed);
        }
    }
}
