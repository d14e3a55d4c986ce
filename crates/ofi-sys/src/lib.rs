//! Run-time loaded libfabric bindings for rankwire (internal).
