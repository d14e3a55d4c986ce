//! Programs that show rankwire at work.
