//! What the C wrappers for MPICH's ABI and for Fortran share. Both have integers for handles.

use crate::c::c_type;
use crate::table::{Function, HANDLES, Parameter};

/// A list for the preprocessor of each kind of handle, with its number and its C type.
pub fn handle_kinds() -> String {
    let kinds = HANDLES.iter().enumerate();
    let kinds = kinds.map(|(number, kind)| format!(" X({kind}, {number}, {})", c_type(kind)));
    format!("#define EACH_HANDLE_KIND(X){}\n", kinds.collect::<String>())
}

/// The statements around a call, and its arguments.
#[derive(Default)]
pub struct Wrapper {
    /// These convert single values, on which the lengths of arrays may depend.
    pub first: String,
    pub before: String,
    pub arguments: Vec<String>,
    pub after: String,
}

impl Wrapper {
    /// Passes `NAME_c`, which is made from a single value.
    pub fn value(&mut self, name: &str, c_type: &str, value: &str) {
        self.first += &format!("    {c_type} {name}_c = {value};\n");
        self.arguments.push(format!("{name}_c"));
    }

    /// Passes a copy of what a parameter points to, converted by `SET_in` and back by `SET_out`.
    pub fn copy(&mut self, function: &Function, parameter: &Parameter, set: &str) {
        let (name, c_type) = (parameter.name(), c_type(parameter.base));
        let (len, is_input) = (length(function, parameter), is_input(function, parameter));
        let initial =
            if is_input { format!("{set}_in({name}[i])") } else { format!("UNSET({c_type})") };
        self.before += &format!("    COPY_IN({c_type}, {name}, {name}, {len}, {initial});\n");
        if !parameter.is_const {
            self.after += &format!("    COPY_OUT({c_type}, {name}, {set}_out);\n");
        }
        self.arguments.push(format!("{name}_c"));
    }

    /// The statements, which leave the function's result in `outcome`.
    pub fn body(&self, function: &Function, prefix: &str) -> String {
        let Self { first, before, arguments, after } = self;
        let (returns, name) = (c_type(function.returns), &function.name);
        // The wrappers' count is wide, where the standard header's may not be.
        let suffix = if function.is_narrow { "_c" } else { "" };
        let call = format!("{returns} outcome = {prefix}{name}{suffix}({});", arguments.join(", "));
        format!("{first}{before}    {call}\n{after}")
    }
}

/// Whether the call reads what a pointer points to.
fn is_input(function: &Function, parameter: &Parameter) -> bool {
    let family = function.family;
    let ends = ["_free", "_free_keyval", "_commit", "_close", "_disconnect", "_finalize"];
    parameter.is_const
        || ends.iter().any(|end| family.ends_with(end))
        || match parameter.base {
            "Request" => ["Wait", "Test", "Start", "Cancel"]
                .iter()
                .any(|it| family.trim_start_matches("X_").starts_with(it)),
            "Message" => family == "Mrecv",
            _ => false,
        }
}

/// A C expression for how many elements a pointer has, in terms of the converted single values.
pub fn length(function: &Function, parameter: &Parameter) -> String {
    if !parameter.is_array() {
        return "1".to_owned();
    }
    let candidates: &[&str] = match (function.family, parameter.name()) {
        ("Alltoallw", "sendtypes") => {
            return "sendbuf_c == MPI_IN_PLACE ? 0 : peers(comm_c)".into();
        }
        ("Alltoallw", _) => return "peers(comm_c)".into(),
        ("Neighbor_alltoallw", name) => {
            return format!("neighbors(comm_c, {})", i32::from(name == "sendtypes"));
        }
        ("T_event_get_info", _) => return "num_elements ? *num_elements : 0".into(),
        (_, "sources") => &["indegree", "maxindegree"],
        (_, "destinations") => &["outdegree", "maxoutdegree"],
        _ => &["count", "incount", "max_datatypes", "ndims", "n"],
    };
    let found = candidates.iter().find(|name| function.has(name));
    format!(
        "{}_c",
        found.unwrap_or_else(|| panic!(
            "{}: no rule gives the length of {}",
            function.name,
            parameter.name()
        ))
    )
}

/// A wrapper converts handles as the call returns, so it cannot serve one that gives a handle later.
pub fn can_wrap(function: &Function) -> bool {
    function.family != "X_Comm_ishrink"
}

/// Whether the result is an error code.
pub fn gives_code(function: &Function) -> bool {
    function.returns == "int"
        && function.module != "conversion"
        && !function.family.starts_with("X_Query")
}

/// Whether it gives an attribute's value, and if so the argument that is the key.
pub fn attribute_key(function: &Function) -> Option<&'static str> {
    let gets = function.has("attribute_val") && function.has("flag");
    gets.then(|| function.parameters[1].name())
}
