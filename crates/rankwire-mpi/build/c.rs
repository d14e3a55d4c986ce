//! Writes `mpi.h`.

use crate::table::{Abi, Constant, Function, HANDLES, Parameter, prefixed};

/// It declares each function once for each of the `prefixes`.
pub fn header(abi: Abi, functions: &[Function], prefixes: &[&str]) -> String {
    let handles = HANDLES.map(|kind| match abi {
        Abi::Mpich if kind != "File" => format!("typedef int {};\n", prefixed(kind)),
        _ => format!("typedef struct MPI_ABI_{kind} *{};\n", prefixed(kind)),
    });
    let public = "    int MPI_SOURCE, MPI_TAG, MPI_ERROR;\n";
    let status = match abi {
        Abi::Standard => format!("{public}    int MPI_internal[5];\n"),
        Abi::Mpich => format!("    int MPI_internal[2];\n{public}"),
    };
    let prototypes = functions.iter().flat_map(|it| prefixes.iter().map(|p| prototype(abi, it, p)));
    include_str!("../abi/mpi.h.in")
        .replace("@STATUS@", &status)
        .replace("@HANDLES@", &handles.concat())
        .replace("@CONSTANTS@", &abi.constants().iter().map(define).collect::<String>())
        .replace("@FUNCTIONS@", &prototypes.collect::<String>())
}

fn define(Constant { c_type, name, value, .. }: &Constant) -> String {
    let name = prefixed(name);
    match *c_type {
        // Build systems read the version with the preprocessor, or as text.
        "int" if !value.starts_with('-') => format!("#define {name} {value}\n"),
        "int" => format!("#define {name} ({value})\n"),
        _ => format!("#define {name} (({c_type}){value})\n"),
    }
}

pub fn c_type(base: &str) -> String {
    if base.starts_with(char::is_uppercase) { prefixed(base) } else { base.to_owned() }
}

pub fn declaration(parameter: &Parameter, c_type: &str) -> String {
    let qualifier = if parameter.is_const { "const " } else { "" };
    format!("{qualifier}{c_type} {}", parameter.declarator).trim_end().to_owned()
}

pub fn parameter_list(list: Vec<String>) -> String {
    if list.is_empty() { "void".to_owned() } else { list.join(", ") }
}

fn prototype(abi: Abi, function: &Function, prefix: &str) -> String {
    let is_narrow = function.is_narrow && abi == Abi::Standard && matches!(prefix, "" | "P");
    let c_type = |base| c_type(if is_narrow && base == "Count" { "int" } else { base });
    let all = function.parameters.iter().chain(&function.trailing);
    let list = parameter_list(all.map(|it| declaration(it, &c_type(it.base))).collect());
    format!("{} {prefix}{}({list});\n", c_type(function.returns), function.name)
}
