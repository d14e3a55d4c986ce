//! Makes the header, the exported symbols and the docs' table from the tables in `abi/`, and the
//! generated parts of what `bindings/Makefile` builds: MPICH's ABI and Fortran.

mod c;
mod fortran;
mod mpich;
mod rust;
mod table;
mod wrapper;

use std::path::PathBuf;

use table::Abi;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let functions = table::functions();
    let mut files = vec![
        ("mpi.h".to_owned(), c::header(Abi::Standard, &functions, &["", "P"])),
        ("constants.rs".to_owned(), rust::constants(&table::constants())),
        ("exports.rs".to_owned(), functions.iter().map(rust::export).collect()),
        ("functions.md".to_owned(), docs_table(&functions)),
    ];
    let mut binding = |name: &str, text| files.push((format!("bindings/{name}"), text));
    binding("rankwire_mpi.h", c::header(Abi::Standard, &functions, &["rankwire_"]));
    binding("handle_kinds.h", wrapper::handle_kinds());
    binding("mpich_values.h", mpich::values());
    binding("mpich_functions.h", mpich::functions(&functions));
    binding("fortran_functions.h", fortran::entries::all(&functions));
    binding("mpi_interfaces.inc", fortran::interfaces::all(&functions, false));
    binding("f08_interfaces.inc", fortran::interfaces::all(&functions, true));
    binding("f08_handles.inc", fortran::constants::handle_types());
    binding("f08_operators.inc", fortran::constants::handle_operators());
    for (folder, abi) in [("standard", Abi::Standard), ("mpich", Abi::Mpich)] {
        std::fs::create_dir_all(out.join("bindings").join(folder))?;
        binding(&format!("{folder}/mpi.h"), c::header(abi, &functions, &["", "P"]));
        binding(&format!("{folder}/constants.inc"), fortran::constants::parameters(abi, false));
        binding(&format!("{folder}/f08_constants.inc"), fortran::constants::parameters(abi, true));
    }
    files.iter().try_for_each(|(name, text)| std::fs::write(out.join(name), text))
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
