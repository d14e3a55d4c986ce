//! The rankwire program.

mod bench;
mod info;
mod launch;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Message passing for GPU and host buffers.
#[derive(Parser)]
#[command(name = "rankwire", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the ranks of a job
    Run(Box<launch::Flags>),
    /// Show the GPUs and providers found, every setting, and the route of each kind of message
    Info(info::Flags),
    /// Measure latency, bandwidth and message rate between two ranks
    Bench(bench::Flags),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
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
        Command::Info(flags) => info::main(&flags),
        Command::Bench(flags) => bench::main(&flags, &words),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rankwire", &mut script);
            std::io::stdout().write_all(&script).map_or_else(|it| fail(&it), |()| ExitCode::SUCCESS)
        }
    }
}

fn fail(error: &dyn std::fmt::Display) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "rankwire: {error}");
    ExitCode::FAILURE
}
