//! Run-time loaded Level Zero bindings for rankwire (internal).
