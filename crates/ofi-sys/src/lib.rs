//! libfabric's types and constants, and its few exported functions, loaded at run time.
//!
//! This crate is internal to rankwire and promises no stable interface.
//!
//! The types come from the 1.17 headers (see `generate.sh`) and suit every later library, under
//! two rules. Ask for no more than [`LATEST_API_VERSION`], since the version fixes the size of
//! the structs that the caller allocates. Never allocate or copy a [`fi_info`] or its parts, since later libraries append
//! fields: get them from [`Library::dupinfo`].
//!
//! Everything but the functions of [`Library`] is called through the objects' `ops` tables.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;
mod environment;
mod library;
mod signals;

pub use bindings::*;
pub use environment::with_defaults;
pub use library::{Library, LoadError, SONAME};
pub use signals::keeping_signal_handlers;

/// The API version that these definitions match.
pub const API_VERSION: u32 = (FI_MAJOR_VERSION << 16) | FI_MINOR_VERSION;
/// The last version under which those structs have these sizes. Below it, the first two
/// generations of EFA do no RDMA and take no GPU memory.
pub const LATEST_API_VERSION: u32 = (1 << 16) | 18;

/// Any source, in a receive.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
/// An address that could not be inserted or is not known.
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
/// A registration key that is not known yet.
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use super::*;

    #[test]
    fn structs_have_the_sizes_of_libfabric_1_17() {
        assert_eq!(size_of::<fi_info>(), 120);
        assert_eq!(size_of::<fi_domain_attr>(), 192);
        assert_eq!(size_of::<fi_mr_attr>(), 80);
        assert_eq!(size_of::<fi_cq_err_entry>(), 80);
        assert_eq!(size_of::<fi_context2>(), 64);
    }
}
