//! Runs a shell command line in a scratch directory and a session of its own, under a time limit.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A command line that is running. In it, `$RW` is the program, `$RANK` the test rank and
/// `$CI` the folder of scripts.
pub struct Running {
    child: Child,
    directory: TempDir,
}

/// What a command line did.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `script` to its end, and checks that it left no process.
#[track_caller]
pub fn run(script: &str) -> Ended {
    start(script).finish()
}

pub fn start(script: &str) -> Running {
    start_on(script, None)
}

/// With a `terminal`, that is the session's controlling terminal and all three streams.
pub fn start_on(script: &str, terminal: Option<File>) -> Running {
    let directory = tempfile::tempdir().unwrap();
    let file = |name| File::create(directory.path().join(name)).unwrap();
    let mut command = Command::new("bash");
    command.args(["-c", script]).current_dir(&directory);
    command.env("RW", env!("CARGO_BIN_EXE_rankwire")).env("RANK", std::env::current_exe().unwrap());
    command.env("CI", concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci"));
    // Inside an allocation, jobs would otherwise go to its hosts.
    for name in
        ["SLURM_JOB_NODELIST", "SLURM_JOB_ID", "PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE"]
    {
        command.env_remove(name);
    }
    command.env("SCRATCH", directory.path()).env("LC_ALL", "C");
    command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
    if let Some(terminal) = &terminal {
        let stream = || terminal.try_clone().unwrap();
        command.stdin(stream()).stdout(stream()).stderr(stream());
    }
    let detach = move || {
        rustix::process::setsid()?;
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
            // SAFETY: the default disposition runs no code. The tests' runner may have changed it.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(terminal.as_ref().map_or(Ok(()), rustix::process::ioctl_tiocsctty)?)
    };
    // SAFETY: the closure makes only async-signal-safe system calls.
    let child = unsafe { command.pre_exec(detach) }.spawn().unwrap();
    Running { child, directory }
}

/// Whether `condition` came to hold within the time limit.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(30);
    while Instant::now() < deadline {
        if condition() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    false
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    #[track_caller]
    pub fn await_output(&self, text: &str, count: usize) {
        let seen = eventually(|| self.read("stdout").matches(text).count() >= count);
        assert!(seen, "no {text:?} in {:?}; stderr: {}", self.read("stdout"), self.read("stderr"));
    }

    /// The living processes that this command line started, known by their environment.
    pub fn processes(&self) -> Vec<Pid> {
        let mark = format!("SCRATCH={}", self.directory.path().display());
        let is_ours = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            environment.split(|&byte| byte == 0).any(|item| item == mark.as_bytes()).then_some(pid)
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(is_ours).collect()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        let ended = eventually(|| self.child.try_wait().unwrap().is_some());
        assert!(ended, "it hangs; stderr: {}", self.read("stderr"));
        let code = self.child.wait().unwrap().code();
        // A launcher that was killed cleans up afterwards; any other, before it exits.
        if code.is_none() {
            eventually(|| self.processes().is_empty());
        }
        assert_eq!(self.processes(), [], "processes were left");
        Ended { code, stdout: self.read("stdout"), stderr: self.read("stderr") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for pid in self.processes() {
            let _ = kill_process(pid, Signal::KILL);
        }
        let _ = self.child.wait();
    }
}

impl Ended {
    /// Checks the exit code, and that stderr holds `words`, or is empty if they are.
    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> Ended {
        assert_eq!(self.code, Some(code), "stderr: {}", self.stderr);
        let fits =
            if words.is_empty() { self.stderr.is_empty() } else { self.stderr.contains(words) };
        assert!(fits, "expected {words:?} on stderr, found {:?}", self.stderr);
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
