//! Tests of rankwire on launched ranks.
