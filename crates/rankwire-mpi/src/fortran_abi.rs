//! What the library knows of Fortran's types, which a Fortran binding may ask and may state.
//!
//! The datatypes have the sizes that compilers give them by default, and `.TRUE.` is 1. So a
//! binding that states the same is accepted, and any other is told that the library differs.

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::info::{self, INFOS};

const FACTS: [(&str, &str); 23] = [
    ("mpi_logical_size", "4"),
    ("mpi_integer_size", "4"),
    ("mpi_real_size", "4"),
    ("mpi_double_precision_size", "8"),
    ("mpi_logical1_supported", "true"),
    ("mpi_logical2_supported", "true"),
    ("mpi_logical4_supported", "true"),
    ("mpi_logical8_supported", "true"),
    ("mpi_logical16_supported", "true"),
    ("mpi_integer1_supported", "true"),
    ("mpi_integer2_supported", "true"),
    ("mpi_integer4_supported", "true"),
    ("mpi_integer8_supported", "true"),
    ("mpi_integer16_supported", "true"),
    ("mpi_real2_supported", "true"),
    ("mpi_real4_supported", "true"),
    ("mpi_real8_supported", "true"),
    ("mpi_real16_supported", "true"),
    ("mpi_complex4_supported", "true"),
    ("mpi_complex8_supported", "true"),
    ("mpi_complex16_supported", "true"),
    ("mpi_complex32_supported", "true"),
    ("mpi_double_complex_supported", "true"),
];

pub fn abi_get_fortran_info(new: Ptr<Handle>) -> Result {
    INFOS.publish(FACTS.map(|(key, value)| (key.into(), value.into())).into(), new)
}

/// Only sizes matter: a compiler that lacks one of the types never names it.
pub fn abi_set_fortran_info(stated: Handle) -> Result {
    info::get(stated)?;
    for (key, ours) in FACTS.into_iter().filter(|(key, _)| key.ends_with("_size")) {
        let agrees = info::hint(stated, key)?.is_none_or(|it| it.trim_ascii() == ours.as_bytes());
        ensure!(agrees, ERR_ABI, "{key} is {ours} here; compile with the default kinds");
    }
    Ok(())
}

/// The bytes of `.TRUE.` and `.FALSE.`, if there is a `LOGICAL` of that size.
fn booleans(size: i32) -> Result<[Vec<u8>; 2]> {
    ensure!(matches!(size, 1 | 2 | 4 | 8 | 16), ERR_ARG, "no LOGICAL has {size} bytes");
    Ok([1_u128, 0].map(|value| value.to_le_bytes()[..size as usize].to_vec()))
}

pub fn abi_get_fortran_booleans(size: i32, yes: Ptr<u8>, no: Ptr<u8>, is_set: Ptr<i32>) -> Result {
    let [truth, falsehood] = booleans(size)?;
    yes.fill(truth).and(no.fill(falsehood)).and(is_set.set(1))
}

pub fn abi_set_fortran_booleans(size: i32, yes: Ptr<u8>, no: Ptr<u8>) -> Result {
    let agrees = booleans(size)? == [yes.to_vec(size)?, no.to_vec(size)?];
    ensure!(agrees, ERR_ABI, ".TRUE. is 1 and .FALSE. is 0 here; have the compiler use those");
    Ok(())
}
