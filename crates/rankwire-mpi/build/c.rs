//! Writes `mpi.h`.

use crate::table::{Constant, Function, HANDLES, Parameter, prefixed};

pub fn header(constants: &[Constant], functions: &[Function]) -> String {
    let handles =
        HANDLES.map(|kind| format!("typedef struct MPI_ABI_{kind} *{};\n", prefixed(kind)));
    include_str!("../abi/mpi.h.in")
        .replace("@HANDLES@", &handles.concat())
        .replace("@CONSTANTS@", &constants.iter().map(define).collect::<String>())
        .replace("@FUNCTIONS@", &functions.iter().map(prototypes).collect::<String>())
}

fn define(Constant { c_type, name, value }: &Constant) -> String {
    let name = prefixed(name);
    match *c_type {
        // Build systems read the version with the preprocessor, or as text.
        "int" if !value.starts_with('-') => format!("#define {name} {value}\n"),
        "int" => format!("#define {name} ({value})\n"),
        _ => format!("#define {name} (({c_type}){value})\n"),
    }
}

fn c_type(base: &str) -> String {
    if base.starts_with(char::is_uppercase) { prefixed(base) } else { base.to_owned() }
}

fn declaration(parameter: &Parameter) -> String {
    let qualifier = if parameter.is_const { "const " } else { "" };
    format!("{qualifier}{} {}", c_type(parameter.base), parameter.declarator).trim_end().to_owned()
}

fn prototypes(function: &Function) -> String {
    let list: Vec<_> =
        function.parameters.iter().chain(&function.trailing).map(declaration).collect();
    let list = if list.is_empty() { "void".to_owned() } else { list.join(", ") };
    let (returns, name) = (c_type(function.returns), &function.name);
    format!("{returns} {name}({list});\n{returns} P{name}({list});\n")
}
