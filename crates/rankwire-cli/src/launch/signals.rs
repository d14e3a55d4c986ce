//! Which signals the launcher takes, what they mean to it, and their names.

use std::os::fd::BorrowedFd;

use libc::{
    SIGABRT, SIGALRM, SIGBUS, SIGCHLD, SIGCONT, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGPIPE,
    SIGPROF, SIGPWR, SIGQUIT, SIGSEGV, SIGSYS, SIGTERM, SIGTRAP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG,
    SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH, SIGXCPU, SIGXFSZ,
};

use rustix::process::Pid;

use super::sys;

/// Signals that ask the job to end.
pub const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// Signals that ask the job to pause.
pub const STOPPING: [i32; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

/// Every signal that the launcher blocks, to read it from a descriptor.
pub fn taken() -> impl Iterator<Item = i32> {
    let others = [
        SIGABRT, SIGALRM, SIGCHLD, SIGCONT, SIGPROF, SIGPWR, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM,
        SIGWINCH, SIGXCPU, SIGXFSZ,
    ];
    ENDING.into_iter().chain(STOPPING).chain(others).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// A signal that the launcher received.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub signal: i32,
    /// The terminal sent it to the whole process group, so the ranks have it already.
    pub from_terminal: bool,
}

impl Received {
    /// The next signal pending on a signalfd.
    pub fn next(descriptor: BorrowedFd) -> Option<Received> {
        let (signal, code) = sys::next_signal(descriptor)?;
        let of_terminals =
            matches!(signal, SIGINT | SIGQUIT | SIGWINCH) || STOPPING.contains(&signal);
        Some(Received { signal, from_terminal: of_terminals && code == libc::SI_KERNEL })
    }

    /// The form in which the front passes it to the keeper.
    pub fn to_byte(self) -> u8 {
        self.signal as u8 | u8::from(self.from_terminal) << 7
    }

    pub fn from_byte(byte: u8) -> Received {
        Received { signal: (byte & 0x7f).into(), from_terminal: byte >> 7 == 1 }
    }
}

/// Whether the process has a handler for `signal`.
pub fn is_caught(pid: Pid, signal: i32) -> bool {
    let status = std::fs::read(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask.checked_shr((signal - 1) as u32).is_some_and(|bits| bits & 1 == 1))
}

/// The exit code that a shell reports for a process killed by `signal`.
pub fn exit_code(signal: i32) -> u8 {
    128 | signal as u8
}

/// Such as "signal 11 (SIGSEGV)".
pub fn describe(signal: i32) -> String {
    let name = match signal {
        SIGABRT => "ABRT",
        SIGALRM => "ALRM",
        SIGBUS => "BUS",
        SIGFPE => "FPE",
        SIGHUP => "HUP",
        SIGILL => "ILL",
        SIGINT => "INT",
        SIGKILL => "KILL",
        SIGPIPE => "PIPE",
        SIGQUIT => "QUIT",
        SIGSEGV => "SEGV",
        SIGSYS => "SYS",
        SIGTERM => "TERM",
        SIGTRAP => "TRAP",
        SIGUSR1 => "USR1",
        SIGUSR2 => "USR2",
        SIGXCPU => "XCPU",
        SIGXFSZ => "XFSZ",
        _ => return format!("signal {signal}"),
    };
    format!("signal {signal} (SIG{name})")
}
