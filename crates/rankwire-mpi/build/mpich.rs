//! Writes the generated part of MPICH's ABI, which `bindings/mpich.c` includes.
//!
//! Each function translates its arguments and calls the standard ABI's. An integer's name says
//! which set of constants it is from.

use crate::c::{c_type, declaration, parameter_list};
use crate::table::{self, Function, HANDLES, Parameter, prefixed};
use crate::wrapper::{Wrapper, attribute_key, can_wrap, gives_code, length};

/// MPICH's constants, and for each set of them a list for the preprocessor.
pub fn values() -> String {
    let (all, mut text) = (table::mpich_constants(), String::new());
    for constant in &all {
        text += &format!("#define MPICH_{} ({})\n", constant.name, constant.value);
    }
    for set in all.chunk_by(|a, b| (a.c_type, a.set) == (b.c_type, b.set)) {
        let pairs = set.iter().map(|it| format!(" X(MPICH_{}, {})", it.name, prefixed(it.name)));
        let name = match HANDLES.iter().find(|kind| prefixed(kind) == set[0].c_type) {
            Some(kind) => kind,
            None if set[0].set.is_empty() => continue,
            None => set[0].set.trim_end_matches(" bits"),
        };
        text += &format!("#define EACH_{name}(X){}\n", pairs.collect::<String>());
    }
    text
}

/// The set of constants that an integer may be one of.
fn set_of(function: &Function, parameter: &Parameter) -> Option<&'static str> {
    let family = function.family;
    Some(match (parameter.base, parameter.name()) {
        ("T_cb_safety", _) => "safety",
        ("T_source_order", _) => "ordering",
        ("Offset", "disp") if family == "File_set_view" => "displacement",
        ("int", name) => match name {
            "source" | "dest" | "root" | "target_rank" | "rank_source" | "rank_dest" | "ranks1"
            | "ranks2" => "rank",
            "rank" if family.starts_with("Win_") => "rank",
            "sources" | "destinations" if family != "Dist_graph_create" => "rank",
            "tag" | "sendtag" | "recvtag" => "tag",
            "errorcode" | "errorclass" | "error" if family != "Abort" => "code",
            "required" | "provided" => "thread",
            "order" => "order",
            "distribs" => "distribution",
            "dargs" => "darg",
            "combiner" => "combiner",
            "typeclass" => "typeclass",
            "result" => "likeness",
            "status" => "topology",
            "split_type" => "split",
            "lock_type" => "lock",
            "assert" => "assertion",
            "amode" => "amode",
            "whence" => "whence",
            "verbosity" => "verbosity",
            "bind" => "binding",
            "scope" => "scope",
            "var_class" => "pvar_class",
            _ if name.ends_with("keyval") => "key",
            _ => return None,
        },
        _ => return None,
    })
}

fn mpich_type(base: &str) -> String {
    match base {
        "Status" | "F08_status" => "mpich_status".to_owned(),
        "File" => c_type(base),
        _ if HANDLES.contains(&base) => "int".to_owned(),
        _ => c_type(base),
    }
}

fn pass(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter) {
    let (name, base) = (parameter.name(), parameter.base);
    let set = if parameter.is_handle() { Some(base) } else { set_of(function, parameter) };
    match set {
        Some(set) if parameter.is_pointer() => wrapper.copy(function, parameter, set),
        Some(set) => wrapper.value(name, &c_type(base), &format!("{set}_in({name})")),
        None if base == "Status" => {
            let is_input = parameter.is_const || function.module == "status";
            let initial =
                if is_input { format!("status_in({name} + i)") } else { "UNSET_STATUS".to_owned() };
            let (len, given) = (length(function, parameter), format!("IS_WANTED({name})"));
            if function.family.ends_with("_enqueue") {
                wrapper.before += &format!("    if ({given}) return refuse_late_status();\n");
            }
            wrapper.before +=
                &format!("    COPY_IN(MPI_Status, {name}, {given}, {len}, {initial});\n");
            if !parameter.is_const {
                wrapper.after +=
                    &format!("    FOR_EACH({name}) status_out({name} + i, {name}_c + i);\n");
            }
            wrapper.arguments.push(format!("{name}_c"));
        }
        None if parameter.is_callback() => {
            wrapper.value(name, "void *", &format!("adapted(adapt_{base}, {name})"));
        }
        None if parameter.is_buffer() => {
            wrapper.value(name, "void *", &format!("buffer_in({name})"))
        }
        None if parameter.is_pointer() => wrapper.arguments.push(name.to_owned()),
        None => wrapper.value(name, &c_type(base), name),
    }
}

fn body(function: &Function) -> String {
    let (family, first) = (function.family, function.parameters.first());
    match (function.module, first) {
        ("conversion", Some(first)) => {
            let name = first.name();
            return match (first.base, function.returns) {
                ("File", _) => format!("    return file_to_int({name});\n"),
                (_, "File") => format!("    return file_from_int({name});\n"),
                _ => format!("    return {name};\n"),
            };
        }
        // A status is the same five integers in C and in both of Fortran's forms.
        (_, Some(from)) if family.starts_with("Status_") && family.contains('2') => {
            return format!(
                "    return copy_status({}, {});\n",
                from.name(),
                function.parameters[1].name()
            );
        }
        _ => {}
    }
    let mut wrapper = Wrapper::default();
    function.all().for_each(|parameter| pass(&mut wrapper, function, parameter));
    let on_success = match attribute_key(function) {
        Some(key) => format!("if (*flag) attribute_out({key}_c, attribute_val)"),
        None if function.has("buffer_addr") => "buffer_out(buffer_addr)".to_owned(),
        None if family.starts_with("Type_get_contents") => {
            "contents_out(datatype_c, integers)".to_owned()
        }
        None if family == "Status_get_error" => "*error = status->error".to_owned(),
        // The standard says so of a library that is not called through its ABI.
        None if family == "Abi_get_version" => "*abi_major = *abi_minor = -1".to_owned(),
        None => String::new(),
    };
    if !on_success.is_empty() {
        wrapper.after += &format!("    if (outcome == MPI_SUCCESS) {{ {on_success}; }}\n");
    }
    let result = if gives_code(function) { "code_out(outcome)" } else { "outcome" };
    format!("{}    return {result};\n", wrapper.body(function, "rankwire_"))
}

pub fn functions(functions: &[Function]) -> String {
    let mut text = String::new();
    for function in functions.iter().filter(|it| can_wrap(it)) {
        let all = function.parameters.iter().chain(&function.trailing);
        let list = parameter_list(all.map(|it| declaration(it, &mpich_type(it.base))).collect());
        let (returns, name, body) = (mpich_type(function.returns), &function.name, body(function));
        text += &format!("{returns} P{name}({list}) {{\n{body}}}\nALIAS({name}, P{name});\n");
    }
    let is_absent = |name: &&str| functions.iter().all(|it| it.name != *name);
    text.extend(
        table::absent_functions().filter(is_absent).map(|name| format!("ABSENT({name})\n")),
    );
    text
}
