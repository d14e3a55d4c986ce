//! Buffers that know where their newest copy is.
