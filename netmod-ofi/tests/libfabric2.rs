//! Runs the suite on the libfabric 2.x in the folder that `TEST_LIBFABRIC2` names.

mod suite;

fn main() -> std::process::ExitCode {
    let folder = std::env::var_os("TEST_LIBFABRIC2").filter(|folder| !folder.is_empty());
    let is_present = folder.is_some();
    suite::run(folder.map(Into::into), is_present)
}
