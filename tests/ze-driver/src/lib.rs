//! A Level Zero driver without hardware, for tests.
