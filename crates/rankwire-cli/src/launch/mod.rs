//! The launcher: starts a job's ranks on this node and sees them to their end.
//!
//! It is two processes, so that either can clean up when the other is killed. The *front* is the one
//! that the user started: it passes signals on, and waits. Its child, the *keeper*, leaves the
//! front's session, starts the ranks, serves PMI, merges their output and adopts their orphans.

mod binding;
mod family;
mod flags;
mod front;
mod inbox;
mod keeper;
mod lines;
mod output;
mod signals;
mod spawn;
mod sys;
mod verdict;
mod watch;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

pub use flags::Flags;

/// Runs the job that `words` describe, such as `-n 2 -- PROGRAM ARGS`, and returns its exit code.
/// `name` is the command as usage messages should show it.
///
/// It forks and takes over the process's signals, so call it before starting any thread or GPU
/// driver, and exit when it returns.
pub fn main(name: &str, words: &[OsString]) -> ExitCode {
    let job = match flags::parse(name, words) {
        Ok(job) => job,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(usage.exit_code() as u8);
        }
    };
    ExitCode::from(front::run(&job).unwrap_or_else(|error| cannot_start(&error)))
}

fn cannot_start(error: &std::io::Error) -> u8 {
    say(&format!("cannot run the job: {error}"));
    1
}

/// Writes one line to stderr. Unlike `eprintln!`, it does not panic if nobody is reading.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("rankwire: {message}\n").as_bytes());
}
