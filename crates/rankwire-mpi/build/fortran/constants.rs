//! Writes Fortran's constants, and the handle types of `mpi_f08`.

use crate::table::{Abi, Constant, HANDLES, prefixed};

fn number(value: &str) -> i64 {
    value
        .strip_prefix("0x")
        .map_or_else(|| value.parse(), |hex| i64::from_str_radix(hex, 16))
        .expect("a number")
}

/// The lines are valid in fixed and in free form, except those for `mpi_f08`.
pub fn parameters(abi: Abi, is_f08: bool) -> String {
    let mut all = abi.constants();
    for (name, same) in [
        ("LONG_LONG_INT", "LONG_LONG"),
        ("C_COMPLEX", "C_FLOAT_COMPLEX"),
        ("STATUS_SIZE", "F_STATUS_SIZE"),
        ("SOURCE", "F_SOURCE"),
        ("TAG", "F_TAG"),
        ("ERROR", "F_ERROR"),
    ] {
        all.extend(all.iter().find(|it| it.name == same).map(|it| Constant { name, ..*it }));
    }
    for (name, value) in
        [("INTEGER_KIND", "4"), ("ADDRESS_KIND", "8"), ("OFFSET_KIND", "8"), ("COUNT_KIND", "8")]
    {
        all.push(Constant { c_type: "int", set: "", name, value });
    }
    let mut text = String::new();
    for Constant { c_type, set, name, value } in all {
        let is_handle = HANDLES.iter().any(|kind| prefixed(kind) == c_type);
        if !(is_handle || matches!(c_type, "int" | "MPI_Offset"))
            || name.starts_with("T_")
            || name.starts_with("F_")
        {
            continue;
        }
        let value = match name {
            // Indices count from 1, and strings have no terminator.
            "SOURCE" | "TAG" | "ERROR" => number(value) + 1,
            _ if name.starts_with("MAX_") => number(value) - 1,
            // MPICH tells by a predefined key which language asks.
            _ if set == "key" && name != "KEYVAL_INVALID" => number(value) + 1,
            _ => number(value),
        };
        let name = prefixed(name);
        text += &match c_type {
            _ if is_handle && is_f08 => {
                format!("type({c_type}), parameter :: {name} = {c_type}({value})\n")
            }
            "MPI_Offset" => {
                format!("      integer(kind=8) {name}\n      parameter ({name}={value})\n")
            }
            _ => format!("      integer {name}\n      parameter ({name}={value})\n"),
        };
    }
    text
}

/// Each comparison's operator, its procedure's name, and the types of its operands. The names are
/// those that programs built with MPICH's module call.
fn comparisons(kind: &str) -> Vec<(&'static str, String, [String; 2])> {
    let (name, mut all) = (prefixed(kind), Vec::new());
    let [handle, integer] = [&*format!("type({name})"), "integer"].map(str::to_owned);
    for (operator, word) in [("==", "eq"), ("/=", "neq")] {
        all.push((operator, format!("{name}_{word}"), [handle.clone(), handle.clone()]));
        all.push((operator, format!("{name}_f08_{word}_f"), [handle.clone(), integer.clone()]));
        all.push((operator, format!("{name}_f_{word}_f08"), [integer.clone(), handle.clone()]));
    }
    all
}

pub fn handle_types() -> String {
    let mut text = String::new();
    for kind in HANDLES {
        text += &format!(
            "type, bind(C) :: {}\n  integer(c_int) :: MPI_VAL\nend type\n",
            prefixed(kind)
        );
        for (operator, name, _) in comparisons(kind) {
            text += &format!(
                "interface operator({operator})\n  module procedure {name}\nend interface\nprivate :: {name}\n"
            );
        }
    }
    text
}

pub fn handle_operators() -> String {
    let all = HANDLES.into_iter().flat_map(comparisons).map(|(operator, name, [left, right])| {
        let [x, y] = [&left, &right].map(|it| if it == "integer" { "" } else { "%MPI_VAL" });
        format!(
            "elemental logical function {name}(x, y)\n  {left}, intent(in) :: x\n  {right}, intent(in) :: y\n  {name} = x{x} {operator} y{y}\nend function\n"
        )
    });
    all.collect()
}
