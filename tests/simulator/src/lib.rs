//! Runs many rankwire-core engines in one thread from a seed.
