//! Makes the header, the exported symbols and the docs' table from the tables in `abi/`.

mod c;
mod rust;
mod table;

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (constants, functions) = (table::constants(), table::functions());
    std::fs::write(out.join("mpi.h"), c::header(&constants, &functions))?;
    std::fs::write(out.join("constants.rs"), rust::constants(&constants))?;
    std::fs::write(out.join("exports.rs"), functions.iter().map(rust::export).collect::<String>())?;
    std::fs::write(out.join("functions.md"), docs_table(&functions))
}

fn docs_table(functions: &[table::Function]) -> String {
    let mut text = String::from("| part | functions |\n|---|---|\n");
    for part in functions.chunk_by(|a, b| a.module == b.module) {
        let names = part.iter().filter(|it| !it.name.ends_with("_c") && !it.name.ends_with("_x"));
        let names: Vec<_> = names.map(|it| it.name.trim_start_matches("MPI_")).collect();
        text += &format!("| {} | {} |\n", part[0].module.replace("::", ": "), names.join(", "));
    }
    text
}
