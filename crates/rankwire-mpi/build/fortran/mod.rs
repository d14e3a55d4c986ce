//! Writes the generated parts of Fortran's bindings.
//!
//! The procedures are in C, and call the C functions. The modules hold only their interfaces.

pub mod constants;
pub mod entries;
pub mod interfaces;

use crate::table::{Function, Parameter};
use crate::wrapper::{can_wrap, gives_code};

/// Fortran has no tools interface, and nothing that converts to or from C.
fn exists(function: &&Function) -> bool {
    let family = function.family;
    let is_for_c = function.module == "conversion"
        || family.starts_with("Status_c2")
        || family.ends_with("2c");
    can_wrap(function) && !(is_for_c || family.starts_with("T_"))
}

fn parameters(function: &Function) -> impl Iterator<Item = &Parameter> + Clone {
    function.all().filter(|it| !is_command_line(function, it))
}

fn is_command_line(function: &Function, parameter: &Parameter) -> bool {
    function.has("argc") && matches!(parameter.name(), "argc" | "argv")
}

fn has_ierror(function: &Function) -> bool {
    gives_code(function) && function.family != "Pcontrol"
}

/// MPI-1's attributes are default integers, and the later ones are as wide as an address.
fn has_narrow_attributes(function: &Function) -> bool {
    matches!(function.family, "Attr_get" | "Attr_put" | "Keyval_create")
}
