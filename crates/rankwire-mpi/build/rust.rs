//! Writes the Rust constants, and the exported symbols that call the implementations.

use crate::mpich::has_own_entry;
use crate::table::{Constant, Form, Function, HANDLES, Parameter, prefixed};

pub fn constants(constants: &[Constant]) -> String {
    let (mut text, mut names) = (String::new(), String::new());
    for Constant { c_type, name, value, .. } in constants {
        let rust_type = match *c_type {
            "int" => "i32",
            "MPI_Offset" => "i64",
            _ => "usize",
        };
        let prefix = if name.starts_with('2') { "TWO_" } else { "" };
        text += &format!(
            "pub const {prefix}{}: {rust_type} = {value};\n",
            name.trim_start_matches('2')
        );
        if *c_type == "MPI_Datatype"
            || name.trim_start_matches("X_").starts_with("ERR_")
            || *name == "SUCCESS"
        {
            names += &format!("({value}, {:?}),", prefixed(name));
        }
    }
    text += &format!("pub const HANDLE_KINDS: [&str; {}] = {HANDLES:?};\n", HANDLES.len());
    text + &format!(
        "/// Error classes and datatypes, whose values differ.\npub const NAMES: &[(usize, &str)] = &[{names}];\n"
    )
}

fn scalar(base: &str) -> &'static str {
    match base {
        "int" | "Fint" | "T_cb_safety" | "T_source_order" => "i32",
        "double" => "f64",
        "Aint" | "Count" | "Offset" => "i64",
        "Status" | "F08_status" => "Status",
        _ if HANDLES.contains(&base) || base.starts_with("T_") => "Handle",
        _ => "u8",
    }
}

/// A parameter's type at the boundary, and the argument that the implementation gets for it.
fn crossing(parameter: &Parameter, name: &str) -> (String, String) {
    let element = scalar(parameter.base);
    match (parameter.is_pointer(), parameter.varies) {
        (true, true) => (format!("Ptr<{element}>"), format!("Integers::from({name})")),
        (true, false) => (format!("Ptr<{element}>"), name.to_owned()),
        (false, true) if element == "i32" => (element.to_owned(), format!("i64::from({name})")),
        (false, _) => (element.to_owned(), name.to_owned()),
    }
}

fn kind(base: &str) -> usize {
    HANDLES.iter().position(|it| *it == base).expect("only handles are converted")
}

pub fn export(function: &Function) -> String {
    let Function { module, family, name, .. } = function;
    let (mut declared, mut passed, mut comm) = (Vec::new(), Vec::new(), None);
    // Further arguments of a variadic call are the caller's to clean up, and are never read.
    let all = function.all();
    for (index, parameter) in all.enumerate() {
        let local = format!("_p{index}");
        let (rust_type, argument) = crossing(parameter, &local);
        declared.push(format!("{local}: {rust_type}"));
        passed.push(argument);
        if matches!(parameter.base, "Comm" | "Win" | "File" | "Session") && rust_type == "Handle" {
            comm.get_or_insert(local);
        }
    }
    if function.form != Form::Only {
        let last = passed.split_off(function.parameters.len()).pop();
        let last = last.unwrap_or_else(|| "Ptr::NULL".to_owned());
        passed.push(match function.form {
            Form::Immediate => format!("Form::Immediate({last})"),
            Form::Persistent => format!("Form::Persistent({last})"),
            _ => format!("Form::Blocking({last})"),
        });
    }
    passed.extend(function.width.map(|is_large| is_large.to_string()));

    let (passed, comm) = (passed.join(", "), comm.unwrap_or_else(|| "NO_COMM".to_owned()));
    let call =
        format!("crate::{module}::{}({passed})", family.trim_start_matches("X_").to_lowercase());
    let body = match *module {
        "conversion" if scalar(function.returns) == "i32" => {
            format!(
                "crate::integers::rankwire_to_int({}, {passed})",
                kind(function.parameters[0].base)
            )
        }
        "conversion" => {
            format!("crate::integers::rankwire_from_int({}, {passed})", kind(function.returns))
        }
        _ if function.returns != "int" || family.starts_with("X_Query") => call.clone(),
        _ => format!("crate::boundary::enter({name:?}, {comm}, || {call})"),
    };
    // A tool that replaces the MPI_ name calls the PMPI_ one, so neither may call the other.
    // MPICH's ABI has both names for itself, and calls the third.
    let signature = format!("({}) -> {}", declared.join(", "), scalar(function.returns));
    let arguments = (0..declared.len()).map(|index| format!("_p{index},")).collect::<String>();
    let symbols = ["", "P", "rankwire_"].map(|p| {
        format!("#[unsafe(no_mangle)]\nextern \"C\" fn {p}{name}{signature} {{ do_{name}({arguments}) }}\n")
    });
    let for_mpich = match (function.form, declared.len().saturating_sub(1)) {
        _ if !has_own_entry(function) => None,
        (Form::Immediate, last) => {
            Some(format!("crate::integers::with_mpich_request(_p{last}.cast(), |_p{last}| {call})"))
        }
        _ => Some(call),
    };
    let for_mpich = for_mpich.map(|call| {
        let body = format!("crate::boundary::enter({name:?}, {comm}, || {call})");
        format!("#[unsafe(no_mangle)]\nextern \"C\" fn rankwire_mpich_{name}{signature} {{ crate::integers::mpich_code({body}) }}\n")
    });
    format!("#[inline(never)]\nextern \"C\" fn do_{name}{signature} {{ {body} }}\n")
        + &symbols.concat()
        + &for_mpich.unwrap_or_default()
}
