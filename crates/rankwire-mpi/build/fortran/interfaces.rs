//! Writes the interfaces of the modules `mpi` and `mpi_f08`, for the preprocessor.

use super::{exists, has_ierror, has_narrow_attributes, parameters};
use crate::table::{Function, Parameter, prefixed};
use crate::wrapper::gives_code;

/// The standard's name for an argument, which a caller may use as a keyword.
fn keyword(function: &Function, parameter: &Parameter) -> String {
    let (family, name) = (function.family, parameter.name());
    let lists = [
        "requests",
        "statuses",
        "indices",
        "blocklengths",
        "displacements",
        "types",
        "sizes",
        "subsizes",
        "starts",
        "gsizes",
        "distribs",
        "dargs",
        "psizes",
        "integers",
        "addresses",
        "large_counts",
        "datatypes",
        "errcodes",
        "partitions",
    ];
    match name {
        "indx" => "index".to_owned(),
        _ if parameter.is_array() && (lists.contains(&name) || family == "Comm_spawn_multiple") => {
            format!("array_of_{name}")
        }
        _ => name.to_owned(),
    }
}

fn integer(base: &str) -> &'static str {
    match base {
        "Aint" | "Count" | "Offset" => "integer(kind=8)",
        "double" => "double precision",
        _ => "integer",
    }
}

fn declaration(function: &Function, parameter: &Parameter, is_f08: bool) -> String {
    let (name, base, keyword) = (parameter.name(), parameter.base, keyword(function, parameter));
    let logicals = [
        "flag",
        "periods",
        "reorder",
        "remain_dims",
        "commute",
        "weighted",
        "high",
        "is_set",
        "is_supported",
    ];
    let mut shape = if parameter.is_array() { "(*)" } else { "" };
    let declared = match base {
        _ if parameter.is_callback() => return format!("external :: {keyword}\n"),
        _ if parameter.is_buffer() && is_f08 => {
            return format!("#define BUFFER {keyword}\n#include \"f08_buffer.inc\"\n");
        }
        "void" if is_f08 && matches!(name, "baseptr" | "buffer_addr") => "type(c_ptr)".to_owned(),
        "void" if !matches!(name, "attribute_val" | "extra_state") => {
            return format!("#define BUFFER {keyword}\n#include \"any_buffer.inc\"\n");
        }
        "void" => integer(if has_narrow_attributes(function) { "int" } else { "Aint" }).to_owned(),
        "char" => {
            shape = match parameter.declarator {
                "**argv[]" => "(count, *)",
                declarator if declarator.starts_with('*') => shape,
                _ => "",
            };
            "character(len=*)".to_owned()
        }
        "F08_status" => "type(MPI_Status)".to_owned(),
        "Status" if is_f08 => "type(MPI_Status)".to_owned(),
        "Status" | "Fint" => {
            shape = "(*)";
            "integer".to_owned()
        }
        _ if parameter.is_handle() && is_f08 => format!("type({})", prefixed(base)),
        // The flag of an agreement is a set of bits.
        "int" if logicals.contains(&name) && !function.family.ends_with("agree") => {
            "logical".to_owned()
        }
        _ => integer(base).to_owned(),
    };
    if name == "ranges" {
        shape = "(3, *)";
    }
    let is_input = parameter.is_const || !parameter.is_pointer();
    format!("{declared}{} :: {keyword}{shape}\n", if is_input { ", intent(in)" } else { "" })
}

fn interface(function: &Function, specific: &str, is_f08: bool) -> String {
    let mut names: Vec<_> = parameters(function).map(|it| keyword(function, it)).collect();
    let mut body: String =
        parameters(function).map(|it| declaration(function, it, is_f08)).collect();
    if has_ierror(function) {
        names.push("ierror".to_owned());
        body += if is_f08 { "integer, optional :: ierror\n" } else { "integer :: ierror\n" };
    }
    let kind = if gives_code(function) { "subroutine" } else { "function" };
    let result = if gives_code(function) { "" } else { integer(function.returns) };
    format!("{result} {kind} {specific}( &\n{})\nimport\n{body}end {kind}\n", names.join(", &\n"))
}

/// The generic name that a function comes under in `mpi_f08`. A large-count form has none if its
/// arguments are of the same kinds as those of the ordinary form.
fn generic<'a>(function: &'a Function, functions: &[Function]) -> Option<&'a str> {
    let Some(ordinary) = function.name.strip_suffix("_c") else { return Some(&function.name) };
    if function.all().any(Parameter::is_callback) {
        return Some(&function.name);
    }
    let kinds = |it: &Function| it.all().map(|it| integer(it.base)).collect::<Vec<_>>();
    functions
        .iter()
        .any(|it| it.name == ordinary && kinds(it) != kinds(function))
        .then_some(ordinary)
}

pub fn all(functions: &[Function], is_f08: bool) -> String {
    let mut text = String::new();
    for function in functions.iter().filter(exists) {
        for prefix in ["", "P"] {
            let name = format!("{prefix}{}", function.name);
            if !is_f08 && !name.ends_with("_c") {
                text += &format!("interface\n{}end interface\n", interface(function, &name, false));
            } else if let Some(generic) = generic(function, functions).filter(|_| is_f08) {
                let has_buffer = function.all().any(Parameter::is_buffer);
                let specific = if has_buffer {
                    format!("WITH_BUFFER({name}_f08, {name}_f08ts)")
                } else {
                    format!("{name}_f08")
                };
                text += &format!(
                    "interface {prefix}{generic}\n{}end interface\n",
                    interface(function, &specific, true)
                );
            }
        }
    }
    text
}
