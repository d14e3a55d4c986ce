//! The launcher: starts a job's ranks and sees them to their end.
//!
//! It is two processes, so that either can clean up when the other is killed. The *front* is the one
//! that the user started: it passes signals on, and waits. Its child, the *keeper*, leaves the
//! front's session, starts the ranks, serves PMI, merges their output and adopts their orphans.
//! On every other host an *agent*, again two processes, does that host's part on the keeper's orders.
//! In a large job agents start further agents, and form a tree.

mod agent;
mod allocation;
mod assembly;
mod binding;
mod branches;
mod casualties;
mod conclusion;
#[cfg(test)]
#[path = "../../../rankwire-pmi/tests/mutation/damage.rs"]
mod damage;
mod digest;
mod environment;
mod family;
mod flags;
mod foreign;
mod front;
mod gpus;
mod hostfile;
mod hosts;
mod inbox;
mod inquest;
mod interrupts;
mod job;
mod keeper;
mod lines;
mod link;
#[cfg(test)]
mod made_up_host;
mod node;
mod notices;
mod offspring;
mod origin;
mod output;
mod placement;
mod policy;
mod rankfile;
mod redirection;
mod registry;
mod remote;
mod replacement;
mod signals;
mod slurm;
mod spawn;
mod spelling;
mod step;
mod sys;
mod topology;
mod trace;
mod verdict;
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

pub use flags::Flags;

/// Runs the job that `words` describe, such as `-n 2 -- PROGRAM ARGS`, and returns its exit code.
/// `name` is the command as usage messages should show it.
///
/// It forks and takes over the process's signals, so call it before starting any thread or GPU
/// driver, and exit when it returns.
pub fn main(name: &str, words: &[OsString]) -> ExitCode {
    if words == [agent::FLAG] || words == [agent::LISTENING_FLAG] {
        return ExitCode::from(
            agent::run(words != [agent::FLAG]).unwrap_or_else(|error| cannot_start(&error)),
        );
    }
    if words == [rankwire_pmi::spawn::FLAG] {
        let ended = origin::Origin::accept().and_then(|accepted| match accepted {
            Some((origin, job)) => run(&job, Some(origin)),
            None => Ok(1),
        });
        return ExitCode::from(ended.unwrap_or_else(|error| cannot_start(&error)));
    }
    let job = match assembly::parse(name, words, |name| std::env::var(name).ok()) {
        Ok(job) => job,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(usage.exit_code() as u8);
        }
    };
    ExitCode::from(run(&job, None).unwrap_or_else(|error| cannot_start(&error)))
}

fn run(job: &job::Job, origin: Option<origin::Origin>) -> io::Result<u8> {
    if !job.ignored.is_empty() {
        say(&format!("ignored what only tunes another MPI: {}", job.ignored.join(", ")));
    }
    job.redirection.apply_to_launcher()?;
    let (stdin, feed) = (!job.host_of(0).is_local).then(io::pipe).transpose()?.unzip();
    front::run("launcher", feed, async move |inheritance, inbox| {
        keeper::run(job, inheritance, inbox, stdin, origin).await
    })
}

fn cannot_start(error: &io::Error) -> u8 {
    say(&format!("cannot run the job: {error}"));
    1
}

/// Writes one line to stderr. Unlike `eprintln!`, it does not panic if nobody is reading.
fn say(message: &str) {
    let _ = io::stderr().write_all(format!("rankwire: {message}\n").as_bytes());
}
