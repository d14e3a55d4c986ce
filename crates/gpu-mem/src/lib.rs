//! GPU allocations, copies and IPC for rankwire (internal).
