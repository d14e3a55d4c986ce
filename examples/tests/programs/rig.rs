//! Starts programs in a scratch folder, with a time limit.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

const TIME_LIMIT: &str = "100";

static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = || Path::new(env!("CARGO_BIN_EXE_heat")).with_file_name("");
    env::var_os("TEST_EXAMPLES").map_or_else(built, PathBuf::from)
});

/// Cargo builds only this package's programs for its tests, so the launcher may be missing.
static LAUNCHER: LazyLock<PathBuf> = LazyLock::new(|| {
    let path =
        env::var_os("TEST_RANKWIRE").map_or_else(|| EXAMPLES.join("rankwire"), PathBuf::from);
    assert!(path.exists(), "no {path:?}; run `cargo build -p rankwire-cli`, or set TEST_RANKWIRE");
    path
});

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().display().to_string()).collect();
        names.sort();
        names
    }

    /// A shell script, with the programs on its `PATH` and the launcher as `$RANKWIRE`.
    pub fn shell(&self, script: &str) -> Job {
        let mut path = EXAMPLES.clone().into_os_string();
        path.extend([":".into(), env::var_os("PATH").unwrap_or_default()]);
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", TIME_LIMIT, "sh", "-ec", script]).stdin(Stdio::null());
        command.current_dir(self.0.path()).env("PATH", path).env("FI_TCP_IFACE", "lo");
        command.env("RANKWIRE", &*LAUNCHER);
        Job(command, script.to_owned())
    }

    pub fn launch(&self, ranks: usize, words: &str) -> Job {
        // Jobs run side by side, and would all be bound to the same cores.
        self.shell(&format!("exec \"$RANKWIRE\" run --bind-to none -n {ranks} {words}"))
    }
}

pub struct Job(Command, String);

impl Job {
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Over `shm`, or over `ofi` with libfabric's tcp provider.
    pub fn over(self, transport: &str) -> Self {
        self.env("RANKWIRE_TRANSPORT", transport).env("FI_PROVIDER", "tcp")
    }

    /// Gives what it printed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        self.ends_with(0)
    }

    #[track_caller]
    pub fn fails_saying(self, words: &str) {
        let printed = self.ends_with(1);
        assert!(printed.contains(words), "expected {words:?} in:\n{printed}");
    }

    #[track_caller]
    fn ends_with(mut self, code: i32) -> String {
        let Output { status, stdout, stderr } = self.0.output().unwrap();
        let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        let transport = self.0.get_envs().find(|(name, _)| *name == "RANKWIRE_TRANSPORT");
        assert_eq!(
            status.code(),
            Some(code),
            "`{}` with {transport:?} printed:\n{printed}",
            self.1
        );
        printed
    }
}

/// The word after `label: `.
#[track_caller]
pub fn value<'a>(printed: &'a str, label: &str) -> &'a str {
    let rest = printed.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(": "));
    let word = rest.and_then(|rest| rest.split_whitespace().next());
    word.unwrap_or_else(|| panic!("no {label:?} in:\n{printed}"))
}
