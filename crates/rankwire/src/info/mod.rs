//! What this machine offers, for the `rankwire` program.
