//! Builds the environment in which libfabric loads the provider.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Kind, NAME, settings};

const LIBRARY: &str = "libofi_test_provider.so";

/// The provider's settings, as variables for a process that has not yet called libfabric.
///
/// ```no_run
/// use ofi_test_provider::{Kind, Provider};
/// let provider = Provider::new().refuse(&[Kind::UsmShared]).seed(7);
/// std::process::Command::new("rank").envs(provider.environment()).status()?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Provider {
    variables: Vec<(&'static str, OsString)>,
}

impl Provider {
    /// A provider that has HMEM and refuses nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Does not offer `FI_HMEM`.
    pub fn without_hmem(self) -> Self {
        self.with(settings::HMEM, "0")
    }

    /// Refuses to register these kinds of memory, with `FI_EFAULT`.
    pub fn refuse(self, kinds: &[Kind]) -> Self {
        let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
        self.with(settings::REFUSE, names.join(","))
    }

    /// Refuses, with `FI_ENOMEM`, more live registrations than this in a domain.
    pub fn max_regions(self, count: usize) -> Self {
        self.with(settings::MAX_REGIONS, count.to_string())
    }

    /// As [`Self::max_regions`], but limits only registrations of Level Zero memory.
    pub fn max_device_regions(self, count: usize) -> Self {
        self.with(settings::MAX_DEVICE_REGIONS, count.to_string())
    }

    /// Refuses, with `FI_EFAULT`, to have more bytes of Level Zero memory registered than this.
    pub fn max_device_bytes(self, bytes: usize) -> Self {
        self.with(settings::MAX_DEVICE_BYTES, bytes.to_string())
    }

    /// Lists a domain for each NIC, such as `a,b:down,c:slow,d:locked`.
    pub fn nics(self, list: &str) -> Self {
        self.with(settings::NICS, list)
    }

    /// Offers HMEM only from API 1.18 on, and demands `FI_MR_LOCAL` only if the user offers it.
    pub fn like_efa(self) -> Self {
        self.with(settings::LIKE_EFA, "1")
    }

    /// Loses the first `count` messages to each peer. An inject gets no error for that.
    pub fn loses(self, count: u64) -> Self {
        self.with(settings::LOSES, count.to_string())
    }

    /// Sets the depth of the send queue. The receive queue is four times as deep.
    pub fn queue(self, depth: usize) -> Self {
        self.with(settings::QUEUE, depth.to_string())
    }

    /// Seeds the order of completions.
    pub fn seed(self, seed: u64) -> Self {
        self.with(settings::SEED, seed.to_string())
    }

    /// Keeps counters in an existing folder, for [`Counters::read`](crate::Counters::read).
    pub fn report_to(self, folder: &Path) -> Self {
        self.with(settings::REPORT, folder)
    }

    /// The variables that load the provider, choose it and set it up.
    ///
    /// They do not load the Level Zero test driver, but turn on its `global-pointers` switch.
    /// Keep that on: without it the provider takes all memory for host memory.
    ///
    /// # Panics
    /// If the shared library is not beside the running program. Cargo puts it there for every
    /// crate that depends on this one.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let loading = [
            ("FI_PROVIDER_PATH", folder().into()),
            ("FI_PROVIDER", NAME.into()),
            ("TEST_GPU", "global-pointers".into()),
        ];
        loading.into_iter().chain(self.variables.iter().cloned()).collect()
    }

    fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }
}

/// A folder that has the library under a name ending in `fi.so`, which Cargo cannot give it.
fn folder() -> PathBuf {
    let program = std::env::current_exe().expect("the running program has a path");
    let home = (program.ancestors().skip(1).take(2))
        .flat_map(|folder| [folder.join("deps"), folder.to_owned()])
        .find(|folder| folder.join(LIBRARY).exists())
        .unwrap_or_else(|| panic!("{LIBRARY} is not beside {}", program.display()));
    let folder = home.join("strict-provider");
    let link = folder.join("libstrict-fi.so");
    let linked = std::fs::create_dir_all(&folder)
        .and_then(|()| std::os::unix::fs::symlink(Path::new("..").join(LIBRARY), &link));
    match linked {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            panic!("cannot make {}: {error}", link.display())
        }
        _ => folder,
    }
}
