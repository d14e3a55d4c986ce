//! Reads the tables of constants and functions.

/// The kinds of handle, by their C names without the prefix.
pub const HANDLES: [&str; 12] = [
    "Comm",
    "Datatype",
    "Errhandler",
    "File",
    "Group",
    "Info",
    "Message",
    "Op",
    "Request",
    "Session",
    "Win",
    "X_Stream",
];

/// A name in the tables, as C spells it. Extensions begin with `X_`.
pub fn prefixed(name: &str) -> String {
    format!("MPI{}{name}", if name.starts_with("X_") { "" } else { "_" })
}

/// Each line of a table, with the heading that it stands under.
fn rows(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let mut heading = "";
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(
        move |line| {
            let Some(new) = line.strip_prefix('[') else { return Some((heading, line)) };
            heading = new.trim_end_matches(']');
            None
        },
    )
}

#[derive(Clone, Copy)]
pub struct Constant {
    pub c_type: &'static str,
    /// What its heading says after the type.
    pub set: &'static str,
    pub name: &'static str,
    pub value: &'static str,
}

pub fn constants() -> Vec<Constant> {
    constants_in(include_str!("../abi/constants.txt"))
}

/// The constants whose values MPICH's ABI has of its own.
pub fn mpich_constants() -> Vec<Constant> {
    constants_in(include_str!("../abi/mpich.txt"))
}

pub fn absent_functions() -> impl Iterator<Item = &'static str> {
    rows(include_str!("../abi/mpich-absent.txt")).flat_map(|(_, line)| line.split(' '))
}

/// The ABIs that are generated.
#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    Standard,
    Mpich,
}

impl Abi {
    pub fn constants(self) -> Vec<Constant> {
        let own = if self == Self::Mpich { mpich_constants() } else { Vec::new() };
        let chosen = |it: Constant| *own.iter().find(|own| own.name == it.name).unwrap_or(&it);
        constants().into_iter().map(chosen).collect()
    }
}

fn constants_in(table: &'static str) -> Vec<Constant> {
    let mut all = Vec::new();
    for (heading, line) in rows(table) {
        let (c_type, set) = heading.split_once(": ").unwrap_or((heading, ""));
        let pairs = line.split(' ').map(|pair| pair.split_once('=').expect("NAME=VALUE"));
        all.extend(pairs.map(|(name, value)| Constant { c_type, set, name, value }));
    }
    all
}

#[derive(Clone)]
pub struct Parameter {
    pub is_const: bool,
    /// The type under any pointers and brackets.
    pub base: &'static str,
    /// The name, with its stars and brackets.
    pub declarator: &'static str,
    /// Whether the large-count form has another type here.
    pub varies: bool,
}

impl Parameter {
    fn parse(text: &'static str, is_large: bool) -> Self {
        let bare = text.trim_start_matches("const ");
        let (types, declarator) = bare.split_once(' ').unwrap_or((bare, ""));
        let (small, large) = types.split_once('|').unwrap_or((types, types));
        let base = if is_large { large } else { small };
        Self { is_const: bare != text, base, declarator, varies: small != large }
    }

    pub fn name(&self) -> &'static str {
        self.declarator.trim_start_matches('*').split('[').next().unwrap_or_default()
    }

    pub fn is_pointer(&self) -> bool {
        self.declarator.contains(['*', '['])
    }

    pub fn is_array(&self) -> bool {
        self.declarator.contains('[')
            || ["statuses", "weights"].iter().any(|it| self.name().ends_with(it))
    }

    pub fn is_handle(&self) -> bool {
        HANDLES.contains(&self.base)
    }

    pub fn is_callback(&self) -> bool {
        self.base.contains("_function")
    }

    /// Whether it is a choice buffer, and not a `void *` that stands for some other pointer.
    pub fn is_buffer(&self) -> bool {
        let others =
            ["attribute_val", "extra_state", "baseptr", "buffer_addr", "user_data", "obj_handle"];
        self.base == "void" && !others.contains(&self.name())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The function has no other forms.
    Only,
    Blocking,
    Immediate,
    Persistent,
}

pub struct Function {
    pub module: &'static str,
    /// The name in the table, which all forms share.
    pub family: &'static str,
    pub name: String,
    pub returns: &'static str,
    /// The parameters that all forms share.
    pub parameters: Vec<Parameter>,
    /// The info object, request or status of this form.
    pub trailing: Vec<Parameter>,
    pub form: Form,
    /// Whether this is the large-count form, if the implementation asks.
    pub width: Option<bool>,
    /// Whether programs for the standard ABI see an `int` where it takes a count.
    pub is_narrow: bool,
}

impl Function {
    /// Every named parameter of this form.
    pub fn all(&self) -> impl Iterator<Item = &Parameter> + Clone {
        self.parameters.iter().chain(&self.trailing).filter(|it| it.base != "...")
    }

    pub fn has(&self, name: &str) -> bool {
        self.all().any(|it| it.name() == name)
    }
}

pub fn functions() -> Vec<Function> {
    rows(include_str!("../abi/functions.txt"))
        .flat_map(|(module, row)| family(module, row))
        .collect()
}

fn family(module: &'static str, row: &'static str) -> Vec<Function> {
    let (head, rest) = row.split_once('(').expect("a parameter list");
    let (list, marks) = rest.split_once(')').expect("a closing parenthesis");
    let (returns, family) = head.split_once(' ').unwrap_or(("int", head));
    let mut shared: Vec<_> = list.split(", ").filter(|text| !text.is_empty()).collect();

    let mut forms = vec![(family.to_owned(), Form::Only, vec![])];
    if marks.contains("+immediate") {
        let status = shared.pop_if(|last| last.starts_with("Status "));
        forms[0] = (family.to_owned(), Form::Blocking, status.into_iter().collect());
        let (prefix, bare) = family.split_at(if family.starts_with("X_") { 2 } else { 0 });
        let name = format!("{prefix}I{}", bare.to_lowercase());
        forms.push((name, Form::Immediate, vec!["Request *request"]));
    }
    for (mark, trailing) in [
        ("+persistent", vec!["Request *request"]),
        ("+hinted", vec!["Info info", "Request *request"]),
    ] {
        if marks.contains(mark) {
            forms.push((format!("{family}_init"), Form::Persistent, trailing));
        }
    }

    let suffixes = [("", true), ("_c", list.contains('|')), ("_x", marks.contains("+x"))];
    let mut all = Vec::new();
    for (name, form, trailing) in forms {
        for (suffix, _) in suffixes.iter().filter(|(_, exists)| *exists) {
            let is_large = !suffix.is_empty();
            let parse = |texts: &[&'static str]| {
                texts.iter().map(|text| Parameter::parse(text, is_large)).collect()
            };
            all.push(Function {
                module,
                family,
                name: prefixed(&format!("{name}{suffix}")),
                returns,
                parameters: parse(&shared),
                trailing: parse(&trailing),
                form,
                width: marks.contains("+width").then_some(is_large),
                is_narrow: marks.contains("+narrow") && !is_large,
            });
        }
    }
    all
}
