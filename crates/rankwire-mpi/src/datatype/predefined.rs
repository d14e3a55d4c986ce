//! The predefined datatypes.

use std::sync::OnceLock;

use super::{Datatype, Part, external};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, fail};
use crate::registry::Shared;

/// What the bytes of a basic type mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Signed,
    Unsigned,
    Real,
    Complex,
    LongDouble,
    LongDoubleComplex,
    Logical,
    Bytes,
}

const CHAR_CLASS: Class = if std::ffi::c_char::MIN == 0 { Class::Unsigned } else { Class::Signed };

const BASIC: &[(Class, i64, &[Handle])] = &[
    (CHAR_CLASS, 1, &[CHAR, CHARACTER]),
    (Class::Signed, 1, &[INTEGER1, SIGNED_CHAR, INT8_T]),
    (Class::Signed, 2, &[INTEGER2, SHORT, INT16_T]),
    (Class::Signed, 4, &[INTEGER4, INT, INT32_T, INTEGER, WCHAR]),
    (Class::Signed, 8, &[INTEGER8, LONG, LONG_LONG, INT64_T, AINT, COUNT, OFFSET]),
    (Class::Signed, 16, &[INTEGER16]),
    (Class::Unsigned, 1, &[UNSIGNED_CHAR, UINT8_T]),
    (Class::Unsigned, 2, &[UNSIGNED_SHORT, UINT16_T]),
    (Class::Unsigned, 4, &[UNSIGNED, UINT32_T]),
    (Class::Unsigned, 8, &[UNSIGNED_LONG, UNSIGNED_LONG_LONG, UINT64_T]),
    (Class::Real, 2, &[REAL2]),
    (Class::Real, 4, &[REAL4, FLOAT, REAL]),
    (Class::Real, 8, &[REAL8, DOUBLE, DOUBLE_PRECISION]),
    (Class::Real, 16, &[REAL16]),
    (Class::Complex, 4, &[COMPLEX4]),
    (Class::Complex, 8, &[COMPLEX8, C_FLOAT_COMPLEX, CXX_FLOAT_COMPLEX, COMPLEX]),
    (Class::Complex, 16, &[COMPLEX16, C_DOUBLE_COMPLEX, CXX_DOUBLE_COMPLEX, DOUBLE_COMPLEX]),
    (Class::Complex, 32, &[COMPLEX32]),
    (Class::LongDouble, 16, &[LONG_DOUBLE]),
    (Class::LongDoubleComplex, 32, &[C_LONG_DOUBLE_COMPLEX, CXX_LONG_DOUBLE_COMPLEX]),
    (Class::Logical, 1, &[LOGICAL1, C_BOOL, CXX_BOOL]),
    (Class::Logical, 2, &[LOGICAL2]),
    (Class::Logical, 4, &[LOGICAL4, LOGICAL]),
    (Class::Logical, 8, &[LOGICAL8]),
    (Class::Logical, 16, &[LOGICAL16]),
    (Class::Bytes, 1, &[BYTE, PACKED]),
];

/// Each pair type, with the types of its value and its index.
const PAIRS: [[Handle; 3]; 9] = [
    [FLOAT_INT, FLOAT, INT],
    [DOUBLE_INT, DOUBLE, INT],
    [LONG_INT, LONG, INT],
    [TWO_INT, INT, INT],
    [SHORT_INT, SHORT, INT],
    [LONG_DOUBLE_INT, LONG_DOUBLE, INT],
    [TWO_REAL, REAL, REAL],
    [TWO_DOUBLE_PRECISION, DOUBLE_PRECISION, DOUBLE_PRECISION],
    [TWO_INTEGER, INTEGER, INTEGER],
];

/// The class and size of a basic type.
#[inline(always)]
pub fn basic(handle: Handle) -> Option<(Class, i64)> {
    static BY_HANDLE: [Option<(Class, u8)>; 256] = {
        let (mut table, mut row) = ([None; 256], 0);
        while row < BASIC.len() {
            let (class, size, mut handles) = BASIC[row];
            while let [handle, rest @ ..] = handles {
                (table[*handle - DATATYPE_NULL], handles) = (Some((class, size as u8)), rest);
            }
            row += 1;
        }
        table
    };
    BY_HANDLE.get(handle.wrapping_sub(DATATYPE_NULL))?.map(|(class, size)| (class, size.into()))
}

/// The value's and the index's types.
pub fn pair(handle: Handle) -> Option<[Handle; 2]> {
    PAIRS.iter().find(|row| row[0] == handle).map(|row| [row[1], row[2]])
}

#[inline(always)]
pub fn get(handle: Handle) -> Option<&'static Datatype> {
    static ALL: [OnceLock<Option<Datatype>>; 256] = [const { OnceLock::new() }; 256];
    ALL.get(handle.wrapping_sub(DATATYPE_NULL))?.get_or_init(|| describe(handle)).as_ref()
}

fn describe(handle: Handle) -> Option<Datatype> {
    let mut new = if let Some((class, size)) = basic(handle) {
        let is_complex = matches!(class, Class::Complex | Class::LongDoubleComplex);
        let mut new = Datatype::default();
        (new.size, new.extent, new.true_extent) = (size, size, size);
        new.alignment = if is_complex { size / 2 } else { size };
        (new.elements, new.is_dense) = (1, true);
        new.external_size = external::basic_size(handle, size)?;
        new
    } else {
        let [value, index] = pair(handle)?;
        let (value, index) = (Shared::Predefined(get(value)?), Shared::Predefined(get(index)?));
        let parts =
            vec![Part::run(0, 1, &value), Part::run(value.size.max(index.alignment), 1, &index)];
        Datatype::of(parts).ok()?.padded()
    };
    // A type with two names gives the older.
    let name = match handle {
        LONG_LONG => "MPI_LONG_LONG_INT",
        C_FLOAT_COMPLEX => "MPI_C_COMPLEX",
        _ => NAMES.iter().find(|(value, _)| *value == handle)?.1,
    };
    (new.made_of, new.handle) = (Some(handle), Some(handle));
    (new.contents.combiner, new.is_committed) = (COMBINER_NAMED, true.into());
    new.name = name.as_bytes().to_vec().into();
    Some(new)
}

pub fn type_match_size(class: i32, size: i32, datatype: Ptr<Handle>) -> Result {
    let class = match class {
        TYPECLASS_INTEGER => Class::Signed,
        TYPECLASS_REAL => Class::Real,
        TYPECLASS_COMPLEX => Class::Complex,
        _ => return Err(fail!(ERR_ARG, "{class} is no MPI_TYPECLASS_ value")),
    };
    let row = BASIC.iter().rfind(|row| (row.0, row.1) == (class, size.into()));
    datatype.set(row.ok_or_else(|| fail!(ERR_ARG, "no type of that class has {size} bytes"))?.2[0])
}

pub fn type_get_value_index(value: Handle, index: Handle, pair: Ptr<Handle>) -> Result {
    super::get(value).and(super::get(index))?;
    pair.set(
        PAIRS.iter().find(|row| row[1..] == [value, index]).map_or(DATATYPE_NULL, |row| row[0]),
    )
}
