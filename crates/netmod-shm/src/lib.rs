//! The one-node transport of rankwire (internal).
