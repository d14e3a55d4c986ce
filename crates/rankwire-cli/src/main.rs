//! The rankwire program.

mod launch;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Message passing for GPU and host buffers.
#[derive(Parser)]
#[command(name = "rankwire", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the ranks of a job on this node
    Run(launch::Flags),
}

fn main() -> ExitCode {
    let words: Vec<OsString> = std::env::args_os().collect();
    // The launcher reads its own words: mpiexec's `-np` and `:` are outside clap's grammar.
    let name = words.first().and_then(|path| Path::new(path).file_name()?.to_str());
    if let Some(name @ ("mpiexec" | "mpirun")) = name {
        return launch::main(name, &words[1..]);
    }
    if words.get(1).is_some_and(|word| word == "run") {
        return launch::main("rankwire run", &words[2..]);
    }
    match Arguments::parse_from(&words).command {
        Command::Run(_) => unreachable!("`run` is dispatched before parsing"),
    }
}
