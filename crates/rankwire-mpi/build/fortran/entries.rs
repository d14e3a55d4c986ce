//! Writes the procedures that Fortran calls, which `bindings/fortran.c` includes.
//!
//! A handle of `mpi_f08` is laid out as an integer, so one procedure serves all three bindings.
//! Only those with a buffer have a second, which takes gfortran's array descriptors.

use super::{exists, has_ierror, has_narrow_attributes, is_command_line, parameters};
use crate::c::{c_type, parameter_list};
use crate::table::{Function, Parameter};
use crate::wrapper::{Wrapper, attribute_key, gives_code};

fn pointee(function: &Function, parameter: &Parameter) -> String {
    match (parameter.base, parameter.name()) {
        (_, "attribute_val" | "extra_state") if has_narrow_attributes(function) => "int".to_owned(),
        (_, "attribute_val" | "extra_state") => "MPI_Aint".to_owned(),
        _ if parameter.is_handle() => "MPI_Fint".to_owned(),
        _ if parameter.is_callback() => "void".to_owned(),
        (base, _) => c_type(base),
    }
}

/// The declarations and the names of a procedure's arguments. The lengths of strings come last.
fn signature(function: &Function, buffer: &str) -> (String, Vec<String>) {
    let declared = parameters(function).map(|it| {
        let pointee = if it.is_buffer() { buffer.to_owned() } else { pointee(function, it) };
        (format!("{pointee} *"), it.name().to_owned())
    });
    let ierror = has_ierror(function).then(|| ("MPI_Fint *".to_owned(), "ierror".to_owned()));
    let strings = parameters(function).filter(|it| it.base == "char");
    let lengths = strings.map(|it| ("int ".to_owned(), format!("{}_size", it.name())));
    let all: Vec<_> = declared.chain(ierror).chain(lengths).collect();
    let list = all.iter().map(|(c_type, name)| format!("{c_type}{name}")).collect();
    (parameter_list(list), all.into_iter().map(|(_, name)| name).collect())
}

fn pass_string(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter) {
    let name = parameter.name();
    let given = format!("{name}, {name}_size");
    wrapper.before += &match parameter.declarator {
        "*argv[]" => format!("    OWNED char **argv_c = arguments_in({given});\n"),
        "**argv[]" => format!("    OWNED char ***argv_c = argument_lists_in({given}, count_c);\n"),
        "*commands[]" => format!("    OWNED char **{name}_c = strings_in({given}, count_c, 1);\n"),
        _ if parameter.is_const => {
            // Leading blanks belong only to names and to error strings.
            let keeps =
                function.family.ends_with("_set_name") || function.family == "Add_error_string";
            format!("    OWNED char *{name}_c = string_in({given}, {});\n", i32::from(!keeps))
        }
        _ => {
            wrapper.after += &format!("    string_out({given}, {name}_c);\n");
            format!("    OWNED char *{name}_c = string_room({name}_size);\n")
        }
    };
    wrapper.arguments.push(format!("{name}_c"));
}

/// The set of constants, told by their addresses, that may stand in for an argument.
fn special_addresses(function: &Function, parameter: &Parameter) -> Option<&'static str> {
    match parameter.name() {
        _ if parameter.is_buffer() && function.family.contains("attach") => Some("attached"),
        _ if parameter.is_buffer() => Some("buffer"),
        _ if parameter.base == "Status" => Some("status"),
        "errcodes" => Some("errcodes"),
        name => name.ends_with("weights").then_some("weights"),
    }
}

fn pass(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter, is_f08: bool) {
    let (name, base) = (parameter.name(), parameter.base);
    match name {
        _ if is_command_line(function, parameter) => wrapper.arguments.push("0".to_owned()),
        _ if base == "char" => pass_string(wrapper, function, parameter),
        _ if parameter.is_handle() && parameter.is_pointer() => {
            wrapper.copy(function, parameter, base)
        }
        _ if parameter.is_handle() => {
            wrapper.value(name, &c_type(base), &format!("{base}_in(*{name})"))
        }
        _ if parameter.is_callback() => {
            wrapper.value(name, "void *", &format!("callback_in(adapt_{base}, {name})"))
        }
        _ if special_addresses(function, parameter).is_some() => {
            let set = special_addresses(function, parameter).unwrap_or_default();
            wrapper.value(name, "void *", &format!("{set}_in({name})"));
        }
        "attribute_val" => match attribute_key(function) {
            Some(key) => {
                wrapper.before += "    void *found;\n";
                wrapper.arguments.push("&found".to_owned());
                wrapper.after += &format!(
                    "    if (outcome == MPI_SUCCESS && *flag) *{name} = attribute_out({key}_c, found);\n"
                );
            }
            None => wrapper.arguments.push(format!("attribute_in(*{name})")),
        },
        "extra_state" if function.family != "Grequest_start" => {
            wrapper.arguments.push(format!("(void *)(MPI_Aint)*{name}"))
        }
        // Only `mpi_f08` has a place for the address.
        "buffer_addr" if !is_f08 => wrapper.arguments.push("&(void *){NULL}".to_owned()),
        // C counts the terminator in these.
        "buflen" | "pset_len" => {
            wrapper.before += &format!("    int {name}_c = *{name} + (*{name} > 0);\n");
            wrapper.arguments.push(format!("&{name}_c"));
            let is_found = if function.has("flag") { " && *flag" } else { "" };
            wrapper.after +=
                &format!("    if (outcome == MPI_SUCCESS{is_found}) *{name} = {name}_c - 1;\n");
        }
        _ if parameter.is_pointer() => {
            wrapper.arguments.push(format!("(void *){name}"));
            match name {
                "indx" if !parameter.is_array() => {
                    wrapper.after += "    if (*indx >= 0) ++*indx;\n"
                }
                "indices" => wrapper.after += "    count_from_one(indices, *outcount, outcome);\n",
                "buffer_addr" => {
                    wrapper.after += "    if (outcome == MPI_SUCCESS) buffer_out(buffer_addr);\n"
                }
                _ => {}
            }
        }
        _ if name.ends_with("keyval") => wrapper.value(name, "int", &format!("key_in(*{name})")),
        _ => wrapper.value(name, &c_type(base), &format!("*{name}")),
    }
}

fn procedure(function: &Function, symbol: &str, is_f08: bool) -> String {
    let mut wrapper = Wrapper::default();
    function.all().for_each(|parameter| pass(&mut wrapper, function, parameter, is_f08));
    let (returns, end) = match gives_code(function) {
        true if has_ierror(function) => ("void".to_owned(), "if (ierror) *ierror = outcome"),
        true => ("void".to_owned(), "(void)outcome"),
        false => (c_type(function.returns), "return outcome"),
    };
    let (list, body) = (signature(function, "void").0, wrapper.body(function, ""));
    format!("{returns} {symbol}({list}) {{\n{body}    {end};\n}}\n")
}

/// The count and the datatype that describe a buffer, and nothing else.
fn description<'a>(function: &'a Function, buffer: &Parameter) -> Option<[&'a Parameter; 2]> {
    let mut rest = function.all().skip_while(|it| it.name() != buffer.name()).skip(1);
    let (count, datatype) = (rest.next()?, rest.next()?);
    let is_shared = function.module.starts_with("collective") && function.family != "Bcast"
        || function.has("op") && !function.has("win");
    let is_pair =
        matches!(count.base, "int" | "Count") && !count.is_pointer() && datatype.base == "Datatype";
    (is_pair && !is_shared).then_some([count, datatype])
}

/// The procedure that takes descriptors, and calls the one that takes addresses.
fn with_sections(function: &Function, symbol: &str, inner: &str) -> String {
    let (family, mut body) = (function.family, String::new());
    let (list, mut arguments) = signature(function, "struct descriptor");
    let mut replace = |name: &str, new: String| {
        arguments.iter_mut().filter(|it| *it == name).for_each(|it| it.clone_from(&new));
    };
    // A collective's request can keep a packed copy.
    let is_staged = function.has("request") && function.module.starts_with("collective");
    let mut after = String::new();
    if is_staged {
        body += "    MPI_Fint code;\n    if (!ierror) ierror = &code;\n";
    }
    let is_used_later = function.has("request") && !is_staged
        || function.has("win")
        || ["_begin", "attach", "_enqueue"].iter().any(|it| family.contains(it));
    let needs_only_address =
        matches!(family, "Get_address" | "Free_mem" | "Win_detach") || family.ends_with("_end");
    let comm = if function.has("comm") { "Comm_in(*comm)" } else { "MPI_COMM_SELF" };
    for buffer in function.all().filter(|it| it.is_buffer()) {
        let name = buffer.name();
        if needs_only_address {
            replace(name, format!("{name}->base"));
            continue;
        }
        replace(name, format!("{name}_s.address"));
        body += &format!("    SECTION({name});\n");
        if let Some([count, datatype]) = description(function, buffer) {
            let (c_type, count, datatype) = (c_type(count.base), count.name(), datatype.name());
            body += &format!("    DESCRIBE({name}, {c_type}, {count}, {datatype});\n");
        }
        let (is_used_later, is_written) = (i32::from(is_used_later), i32::from(!buffer.is_const));
        body += &format!(
            "    if (!make_dense(&{name}_s, {is_used_later}, {is_written})) return refuse_section({comm}, ierror);\n"
        );
        if is_staged {
            after += &format!("    leave_to_request(&{name}_s, request, ierror);\n");
        }
    }
    format!("void {symbol}({list}) {{\n{body}    {inner}({});\n{after}}}\n", arguments.join(", "))
}

pub fn all(functions: &[Function]) -> String {
    let mut text = String::new();
    for function in functions.iter().filter(exists) {
        let name = function.name.to_lowercase();
        // MPICH's module has a prefix of its own for the profiling names.
        let mpich = format!("p{}", name.replacen('_', "r_", 1));
        let (mut symbol, mut aliases) = (format!("p{name}_"), vec![format!("{name}_")]);
        let mut define = |definition: String, symbol: &str, aliases: &mut Vec<String>| {
            text += &definition;
            text.extend(aliases.drain(..).map(|alias| format!("ALIAS({alias}, {symbol});\n")));
        };
        if function.has("baseptr") {
            aliases.extend([format!("{name}_cptr_"), format!("p{name}_cptr_")]);
        }
        define(procedure(function, &symbol, false), &symbol, &mut aliases);
        aliases.extend([format!("{name}_f08_"), format!("{mpich}_f08_")]);
        if function.has("buffer_addr") {
            symbol = format!("p{name}_f08_");
            define(procedure(function, &symbol, true), &symbol, &mut aliases);
        } else {
            aliases.push(format!("p{name}_f08_"));
            define(String::new(), &symbol, &mut aliases);
        }
        if function.all().any(Parameter::is_buffer) {
            let outer = format!("p{name}_f08ts_");
            aliases.extend([format!("{name}_f08ts_"), format!("{mpich}_f08ts_")]);
            define(with_sections(function, &outer, &symbol), &outer, &mut aliases);
        }
    }
    text
}
