//! Runs the suite on the libfabric that the loader finds.

mod suite;

fn main() -> std::process::ExitCode {
    suite::run(None, ofi_sys::Library::load(None).is_ok())
}
