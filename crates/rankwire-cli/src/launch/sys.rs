//! The system calls that have no safe wrapper. All of the launcher's `unsafe` is here.

use std::io;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use rustix::thread::CpuSet;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

fn check(status: libc::c_int) -> io::Result<libc::c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

/// Forks, and returns the child's id in the parent. It refuses if other threads are running.
pub fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("the launcher must start before any other thread"));
    }
    // SAFETY: this is the only thread, so the child inherits no lock or half-made change.
    check(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Ends a forked process without running the exit handlers that belong to its parent.
pub fn exit_now(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

fn signal_set(signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and `sigaddset` checks the numbers that it is given.
    unsafe {
        let mut set = zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn change_mask(how: libc::c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut previous = signal_set([]);
    // SAFETY: both sets are valid for the call.
    unsafe { libc::sigprocmask(how, set, &mut previous) };
    previous
}

/// Whether the process ignores `signal`, as under `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn set_ignored(signal: i32, ignored: bool) {
    // SAFETY: neither disposition runs any code of ours.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Sends `signal` to one process. One that has already gone needs no signal.
pub fn kill(pid: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory, and a `Pid` is positive, so it never names a group.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

/// Lets a blocked `signal` have its usual effect on this process: stop it, or end it.
pub fn suffer(signal: i32) {
    kill(rustix::process::getpid(), signal);
    let previous = change_mask(libc::SIG_UNBLOCK, &signal_set([signal]));
    change_mask(libc::SIG_SETMASK, &previous);
}

/// A non-blocking signalfd for `signals`, which must be blocked.
pub fn signal_descriptor(signals: impl IntoIterator<Item = i32>) -> io::Result<OwnedFd> {
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the set outlives the call, and the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(check(libc::signalfd(-1, &signal_set(signals), flags))?)) }
}

/// Registers `descriptor` with the runtime, for reading only.
pub fn readable(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    register(descriptor, Interest::READABLE)
}

pub fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and the launcher never replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// The next pending signal's number and `si_code`.
pub fn next_signal(descriptor: BorrowedFd) -> Option<(i32, i32)> {
    // SAFETY: the record is plain integers, and is writable for the length given.
    unsafe {
        let mut info: libc::signalfd_siginfo = zeroed();
        let len = libc::read(descriptor.as_raw_fd(), (&raw mut info).cast(), size_of_val(&info));
        (len > 0).then_some((info.ssi_signo as i32, info.ssi_code))
    }
}

/// Reads from a socket that has `SO_PASSCRED`, without waiting. It says which process wrote, and
/// returns the descriptor that came with the bytes, if one did.
pub fn receive(
    socket: BorrowedFd,
    buffer: &mut [u8],
) -> io::Result<(usize, Option<Pid>, Option<OwnedFd>)> {
    /// The kernel writes the credentials first.
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        sender: libc::ucred,
        rights: libc::cmsghdr,
        descriptor: RawFd,
    }
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: all zeros is valid for both structs, and the message points only at live, writable
    // memory of the lengths that it states. A descriptor that came is new, and has no other owner.
    unsafe {
        let (mut control, mut message): (Control, libc::msghdr) = (zeroed(), zeroed());
        (message.msg_name, message.msg_iov, message.msg_iovlen) = (null_mut(), &raw mut data, 1);
        message.msg_control = (&raw mut control).cast();
        // Without the padding, in which a second descriptor would fit.
        message.msg_controllen = (offset_of!(Control, descriptor) + size_of::<RawFd>()) as _;
        let len = libc::recvmsg(
            socket.as_raw_fd(),
            &mut message,
            libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC,
        );
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        let known = control.header.cmsg_type == libc::SCM_CREDENTIALS;
        let has_rights = control.rights.cmsg_type == libc::SCM_RIGHTS;
        let descriptor = has_rights.then(|| OwnedFd::from_raw_fd(control.descriptor));
        Ok((len, Pid::from_raw(control.sender.pid).filter(|_| known), descriptor))
    }
}

/// The process settings that the launcher changes for itself, as they were before. Ranks get these.
#[derive(Clone, Copy)]
pub struct Inheritance {
    mask: libc::sigset_t,
    ignores_children: bool,
    open_files: Rlimit,
}

impl Inheritance {
    /// Blocks `signals`, makes children waitable, and allows as many descriptors as it may.
    pub fn take_over(signals: impl IntoIterator<Item = i32>) -> Inheritance {
        let mask = change_mask(libc::SIG_BLOCK, &signal_set(signals));
        let ignores_children = is_ignored(libc::SIGCHLD);
        set_ignored(libc::SIGCHLD, false);
        let open_files = rustix::process::getrlimit(Resource::Nofile);
        let raised = Rlimit { current: open_files.maximum, ..open_files };
        // If this is refused, a job that needs more is told so before it starts.
        let _ = rustix::process::setrlimit(Resource::Nofile, raised);
        Inheritance { mask, ignores_children, open_files }
    }
}

/// What a rank or a remote shell does between `fork` and `exec`.
pub struct ChildSetup {
    pub inheritance: Inheritance,
    pub cpus: Option<CpuSet>,
    /// A rank's socket, and the number it finds that under; the keeper holds a placeholder there.
    pub socket: Option<(OwnedFd, RawFd)>,
}

impl ChildSetup {
    /// Call this on the keeper's main thread: the child is killed when the spawning thread ends.
    pub fn attach(self, command: &mut Command) {
        let keeper = rustix::process::getpid();
        let prepare = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() != Some(keeper) {
                exit_now(1);
            }
            if let Some((socket, number)) = &self.socket {
                // SAFETY: only the placeholder is replaced, and only in the child's table.
                check(unsafe { libc::dup2(socket.as_raw_fd(), *number) })?;
            }
            if let Some(cpus) = &self.cpus {
                // A sandbox may forbid this, and an unbound rank is still correct.
                let _ = rustix::thread::sched_setaffinity(None, cpus);
            }
            let _ = rustix::process::setrlimit(Resource::Nofile, self.inheritance.open_files);
            set_ignored(libc::SIGCHLD, self.inheritance.ignores_children);
            change_mask(libc::SIG_SETMASK, &self.inheritance.mask);
            Ok(())
        };
        // SAFETY: the closure makes only async-signal-safe system calls, and does not allocate.
        unsafe { command.pre_exec(prepare) };
    }
}
