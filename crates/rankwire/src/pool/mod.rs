//! Stream-ordered memory pools that peers can share.
