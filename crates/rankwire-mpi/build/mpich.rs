//! Writes the generated part of MPICH's ABI, which `bindings/mpich.c` includes.
//!
//! Each function translates its arguments and calls the standard ABI's. An integer's name says
//! which set of constants it is from.

use crate::c::{c_type, declaration, parameter_list};
use crate::table::{self, Form, Function, HANDLES, Parameter, prefixed};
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

fn pass_status(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter) {
    let (name, len) = (parameter.name(), length(function, parameter));
    if function.family.ends_with("_enqueue") {
        wrapper.before += &format!("    if (IS_WANTED({name})) return refuse_late_status();\n");
    }
    wrapper.before += &format!("    ROOM_FOR(MPI_Status, {name}, IS_WANTED({name}), {len});\n");
    wrapper.before += &if parameter.is_const || function.module == "status" {
        format!("    if ({name}_c) *{name}_c = status_in({name});\n")
    } else if parameter.is_array() {
        format!("    unset_statuses({name}_c, {name}_length);\n")
    } else {
        format!("    if ({name}_c) unset_status({name}_c);\n")
    };
    if parameter.is_array() {
        wrapper.after += &format!("    statuses_out({name}, {name}_c, {name}_length);\n");
    } else if !parameter.is_const {
        wrapper.after += &format!("    if ({name}_c) status_out({name}, {name}_c);\n");
    }
    wrapper.arguments.push(format!("{name}_c"));
}

fn pass_requests(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter) {
    let (name, len) = (parameter.name(), length(function, parameter));
    wrapper.before += &format!("    ROOM_FOR(MPI_Request, {name}, {name}, {len});\n");
    wrapper.before += &format!("    Requests_in({name}_c, {name}, {name}_length);\n");
    if !parameter.is_const {
        wrapper.after += &format!("    Requests_out({name}, {name}_c, {name}_length);\n");
    }
    wrapper.arguments.push(format!("{name}_c"));
}

fn pass(wrapper: &mut Wrapper, function: &Function, parameter: &Parameter) {
    let (name, base) = (parameter.name(), parameter.base);
    let set = if parameter.is_handle() { Some(base) } else { set_of(function, parameter) };
    match set {
        Some("Request") if parameter.is_array() => pass_requests(wrapper, function, parameter),
        Some(set) if parameter.is_pointer() => wrapper.copy(function, parameter, set),
        Some(set) => wrapper.value(name, &c_type(base), &format!("{set}_in({name})")),
        None if base == "Status" => pass_status(wrapper, function, parameter),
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
    if function.name == "MPI_Type_create_struct" {
        let all = function.all().map(Parameter::name).collect::<Vec<_>>().join(", ");
        wrapper.first =
            format!("    if (has_bound_markers(count, types)) return bounded_struct({all});\n");
    }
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
    if function.has("errcodes") {
        let programs = if function.has("count") { "count_c, maxprocs" } else { "1, &maxprocs_c" };
        wrapper.after +=
            &format!("    spawn_codes_out(outcome, root_c, comm_c, {programs}, errcodes);\n");
    }
    let result = if gives_code(function) { "code_out(outcome)" } else { "outcome" };
    format!("{}    return {result};\n", wrapper.body(function, "rankwire_"))
}

/// Whether the library has an entry for it that gives MPICH's requests and error codes itself.
pub fn has_own_entry(function: &Function) -> bool {
    matches!(function.family, "Send" | "Recv" | "Sendrecv")
        && function.form != Form::Persistent
        && !function.name.ends_with("_c")
}

/// The body of such a function, which with the usual arguments has nothing to do afterwards, and so
/// jumps to that entry. It leaves any others to `general`.
fn quick_body(function: &Function, general: &str) -> String {
    let names = function.all().map(Parameter::name).collect::<Vec<_>>().join(", ");
    let require = |condition| format!("    if (!LIKELY({condition})) return {general}({names});\n");
    let (mut checks, mut types, mut wrapper) = (String::new(), Vec::new(), Wrapper::default());
    for parameter in function.all() {
        let (name, base) = (parameter.name(), parameter.base);
        let is_word = parameter.is_pointer() || parameter.is_handle();
        types.push(if is_word { "void *" } else { "int" });
        match base {
            "Comm" | "Datatype" => {
                checks += &format!("    void *{name}_c = (void *){base}_quick({name});\n");
                checks += &require(format!("{name}_c"));
                wrapper.arguments.push(format!("{name}_c"));
            }
            "Status" => {
                checks.insert_str(0, &require(format!("!IS_WANTED({name})")));
                wrapper.arguments.push("NULL".to_owned());
            }
            "Request" => wrapper.arguments.push(name.to_owned()),
            _ => pass(&mut wrapper, function, parameter),
        }
    }
    let (entry, types) = (format!("rankwire_mpich_{}", function.name), types.join(", "));
    let (values, arguments) = (wrapper.first, wrapper.arguments.join(", "));
    format!("    int {entry}({types});\n{checks}{values}    return {entry}({arguments});\n")
}

pub fn functions(functions: &[Function]) -> String {
    let mut text = String::new();
    for function in functions.iter().filter(|it| can_wrap(it)) {
        let all = function.parameters.iter().chain(&function.trailing);
        let list = parameter_list(all.map(|it| declaration(it, &mpich_type(it.base))).collect());
        let (returns, name) = (mpich_type(function.returns), &function.name);
        let mut body = body(function);
        if has_own_entry(function) {
            let general = format!("general_{name}");
            text += &format!("NOT_INLINE {returns} {general}({list}) {{\n{body}}}\n");
            body = quick_body(function, &general);
        }
        text += &format!("{returns} P{name}({list}) {{\n{body}}}\nALIAS({name}, P{name});\n");
    }
    let is_absent = |name: &&str| functions.iter().all(|it| it.name != *name);
    text.extend(
        table::absent_functions().filter(is_absent).map(|name| format!("ABSENT({name})\n")),
    );
    text
}
