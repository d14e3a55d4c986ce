//! Strided, indexed and struct data.
