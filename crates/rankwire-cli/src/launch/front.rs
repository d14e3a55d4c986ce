//! The process that the user started: it stands for the job towards the shell.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{WaitOptions, waitpid};

use super::family::{self, Family};
use super::inbox::Inbox;
use super::signals::{self, Received};
use super::sys::{self, Inheritance};
use super::{cannot_start, say};

/// Runs `keep` in a second process, the keeper, and returns its exit code. `role` names the two in
/// messages. Our stdin is copied to `feed`, if there is one.
pub fn run(
    role: &str,
    feed: Option<PipeWriter>,
    keep: impl AsyncFnOnce(Inheritance, Inbox) -> io::Result<u8>,
) -> io::Result<u8> {
    family::check_proc()?;
    let inheritance = Inheritance::take_over(signals::taken());
    let pending = sys::signal_descriptor(signals::taken())?;
    // Children inherited through `exec` are not ours to end, and could not be told from orphans.
    let family = if family::has_children() { None } else { Some(Family::adopt()?) };
    // The keeper reads signals from this pipe, and takes its end for our death.
    let (from_front, to_keeper) = io::pipe()?;
    let Some(keeper) = sys::fork()? else {
        drop((to_keeper, pending, feed));
        let kept = catch_unwind(AssertUnwindSafe(|| be_keeper(keep, inheritance, from_front)));
        sys::exit_now(kept.unwrap_or(Ok(101)).unwrap_or_else(|error| cannot_start(&error)));
    };
    drop((from_front, keep));
    if let Some(feed) = feed {
        std::thread::spawn(|| copy_stdin(feed));
    }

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
    // A keeper that ended in good order leaves nothing; one that was killed leaves the job to us.
    if let Some(mut family) = family {
        family.end_all();
    }
    if let Some(signal) = status.terminating_signal() {
        say(&format!("the {role}'s keeper process was killed by {}", signals::describe(signal)));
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

fn be_keeper(
    keep: impl AsyncFnOnce(Inheritance, Inbox) -> io::Result<u8>,
    inheritance: Inheritance,
    from_front: PipeReader,
) -> io::Result<u8> {
    // Its own name keeps `killall -9 rankwire` from taking both halves of the launcher.
    rustix::thread::set_name(c"rw-keeper")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let code = runtime.block_on(async { keep(inheritance, Inbox::new(from_front)?).await });
    // A thread may be stuck writing to a reader that never reads.
    runtime.shutdown_background();
    code
}

/// The keeper has left the terminal's session, and would take keys meant for the shell.
fn copy_stdin(mut feed: PipeWriter) {
    let mut block = vec![0; 64 * 1024];
    loop {
        match io::stdin().read(&mut block) {
            Ok(len @ 1..) if feed.write_all(&block[..len]).is_ok() => {}
            // With SIGTTIN blocked, a job in the background gets EIO.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EIO | libc::EAGAIN)) => {
                std::thread::sleep(Duration::from_millis(100));
            }
            _ => return,
        }
    }
}
