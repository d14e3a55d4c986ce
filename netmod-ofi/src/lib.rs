//! The libfabric transport of rankwire (internal).
