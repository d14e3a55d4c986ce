//! The MPI 5 standard ABI over rankwire: `libmpi_abi.so.1`.
//!
//! `abi/functions.txt` lists each function under the module that implements it. The build script
//! exports its forms, which all call the one Rust function of that name in lower case.

// The standard decides how many arguments a function has.
#![allow(clippy::too_many_arguments)]

mod allocation;
mod args;
mod attributes;
mod boundary;
mod collective;
mod comm;
mod conversion;
mod datatype;
mod environment;
mod error;
mod file;
mod foreign;
mod fortran_abi;
mod handlers;
mod handover;
mod info;
mod integers;
mod memory;
mod op;
mod p2p;
mod partition_count;
mod registry;
mod request;
mod session;
mod status;
mod tools;
mod window;

pub use self::handover::{MpiComm, MpiError, from_c, init, to_c};

/// The standard's constants, without their prefix. Some are of use only to C.
#[allow(dead_code)]
mod abi {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

// Calls without arguments are generated like the rest.
#[allow(clippy::redundant_closure, non_snake_case)]
mod exports {
    use crate::args::{Handle, Integers, Ptr};
    use crate::handlers::NO_COMM;
    use crate::request::Form;
    use crate::status::Status;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

const _: () = assert!(size_of::<usize>() == 8, "handles and MPI_Aint are taken to have 64 bits");
