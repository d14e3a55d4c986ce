//! Tests of layouts on launched ranks.

fn main() -> std::process::ExitCode {
    rankwire_suite::main(Vec::new())
}
