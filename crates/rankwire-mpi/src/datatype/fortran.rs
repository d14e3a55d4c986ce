//! The datatypes for Fortran's `selected_real_kind` and `selected_int_kind`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{Contents, Datatype, Part, TYPES, get};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::registry::lock;

/// The decimal precision and exponent range of each kind, with its real and its complex type.
const REALS: &[(i32, i32, [Handle; 2])] = &[
    (6, 37, [REAL4, COMPLEX8]),
    (15, 307, [REAL8, COMPLEX16]),
    #[cfg(target_arch = "x86_64")]
    (18, 4931, [LONG_DOUBLE, C_LONG_DOUBLE_COMPLEX]),
    (33, 4931, [REAL16, COMPLEX32]),
];

const INTEGERS: [(i32, Handle); 5] =
    [(2, INTEGER1), (4, INTEGER2), (9, INTEGER4), (18, INTEGER8), (38, INTEGER16)];

/// Such a type counts as predefined, so the same arguments give the same handle, which is never freed.
fn publish(combiner: i32, integers: Vec<i32>, basic: Handle, new: Ptr<Handle>) -> Result {
    static MADE: Mutex<BTreeMap<(i32, Vec<i32>), Handle>> = Mutex::new(BTreeMap::new());
    let mut datatype = Datatype::of(vec![Part::run(0, 1, &get(basic)?)])?;
    datatype.contents = Contents { combiner, integers: integers.clone(), ..Contents::default() };
    datatype.is_committed = true.into();
    new.set(
        *lock(&MADE)
            .entry((combiner, integers))
            .or_insert_with(|| TYPES.insert(Arc::new(datatype))),
    )
}

fn real_and_complex(precision: i32, range: i32) -> Result<[Handle; 2]> {
    ensure!(
        precision != UNDEFINED || range != UNDEFINED,
        ERR_ARG,
        "give a precision, a range, or both"
    );
    let kind = REALS.iter().find(|kind| precision <= kind.0 && range <= kind.1);
    Ok(kind
        .ok_or_else(|| fail!(ERR_ARG, "no real has {precision} digits and a range of {range}"))?
        .2)
}

pub fn type_create_f90_real(precision: i32, range: i32, new: Ptr<Handle>) -> Result {
    publish(COMBINER_F90_REAL, vec![precision, range], real_and_complex(precision, range)?[0], new)
}

pub fn type_create_f90_complex(precision: i32, range: i32, new: Ptr<Handle>) -> Result {
    publish(
        COMBINER_F90_COMPLEX,
        vec![precision, range],
        real_and_complex(precision, range)?[1],
        new,
    )
}

pub fn type_create_f90_integer(range: i32, new: Ptr<Handle>) -> Result {
    let kind = INTEGERS.iter().find(|kind| range <= kind.0);
    let (_, basic) = kind.ok_or_else(|| fail!(ERR_ARG, "no integer has {range} digits"))?;
    publish(COMBINER_F90_INTEGER, vec![range], *basic, new)
}
