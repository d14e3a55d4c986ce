//! The process that the user started: it stands for the job towards the shell.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{WaitOptions, waitpid};

use super::family::{self, Family};
use super::flags::Job;
use super::signals::{self, Received};
use super::sys::{self, Inheritance};
use super::{cannot_start, keeper, say};

/// Runs `job` and returns its exit code.
pub fn run(job: &Job) -> io::Result<u8> {
    family::check_proc()?;
    let inheritance = Inheritance::take_over(signals::taken());
    let pending = sys::signal_descriptor(signals::taken())?;
    // Children inherited through `exec` are not ours to end, and could not be told from orphans.
    let family = if family::has_children() { None } else { Some(Family::adopt()?) };
    // The keeper reads signals from this pipe, and takes its end for our death.
    let (from_front, to_keeper) = io::pipe()?;
    let Some(keeper) = sys::fork()? else {
        drop((to_keeper, pending));
        let kept = catch_unwind(AssertUnwindSafe(|| keeper::run(job, inheritance, from_front)));
        sys::exit_now(kept.unwrap_or(Ok(101)).unwrap_or_else(|error| cannot_start(&error)));
    };
    drop(from_front);

    let mut pressed_interrupt = false;
    let status = loop {
        if let Some((_, status)) = waitpid(Some(keeper), WaitOptions::NOHANG)? {
            break status;
        }
        retry_on_intr(|| poll(&mut [PollFd::new(&pending, PollFlags::IN)], None))?;
        while let Some(received) = Received::next(pending.as_fd()) {
            pressed_interrupt |= received.from_terminal && received.signal == libc::SIGINT;
            pass_on(received, &to_keeper);
        }
    };
    if let Some(family) = family {
        clean_up(family);
    }
    if let Some(signal) = status.terminating_signal() {
        say(&format!("the launcher's keeper process was killed by {}", signals::describe(signal)));
        return Ok(signals::exit_code(signal));
    }
    let code = status.exit_status().unwrap_or(1) as u8;
    if pressed_interrupt && code == signals::exit_code(libc::SIGINT) {
        // A shell leaves its loop or script on Ctrl-C only if the command died of the signal.
        sys::suffer(libc::SIGINT);
    }
    Ok(code)
}

fn pass_on(received: Received, mut to_keeper: &PipeWriter) {
    // A keeper that cannot be written to has ended, which the caller is about to see.
    let mut send = |received: Received| drop(to_keeper.write_all(&[received.to_byte()]));
    if received.signal != libc::SIGCHLD {
        send(received);
    }
    if signals::STOPPING.contains(&received.signal) {
        sys::suffer(received.signal);
        // The kernel does not stop an orphaned process group, and then no SIGCONT would ever come.
        if !received.from_terminal {
            send(Received { signal: libc::SIGCONT, from_terminal: false });
        }
    }
}

/// A keeper that ended in good order leaves nothing; one that was killed leaves the job to us.
fn clean_up(mut family: Family) {
    let deadline = Instant::now() + Duration::from_secs(2);
    while family::has_children() && Instant::now() < deadline {
        family.signal_all(&[libc::SIGKILL]);
        std::thread::sleep(Duration::from_millis(5));
        while family.reap().is_some() {}
    }
    family.remove_shared_memory();
}
