//! Gives each rank of a host one of its GPUs, without loading a driver.

use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

/// A variable that limits which GPUs a process sees, and how to count the GPUs if it is not set.
type Mask = (&'static str, fn() -> usize);

const MASKS: [Mask; 2] =
    [("CUDA_VISIBLE_DEVICES", count_nvidia), ("ZE_AFFINITY_MASK", count_intel)];

/// For each kind of GPU on this host, its variable and the values to deal out.
#[derive(Default)]
pub struct Gpus(Vec<(&'static str, Vec<String>)>);

impl Gpus {
    /// The GPUs that ranks with these `variables` would see. It is an error if there is none.
    pub fn find(variables: &[(OsString, OsString)]) -> io::Result<Gpus> {
        let visible = |(name, count): Mask| {
            let given = variables.iter().rfind(|(key, _)| key == name).map(|(_, set)| set.clone());
            let devices: Vec<String> = match given.or_else(|| std::env::var_os(name)) {
                Some(list) => (list.to_string_lossy().split(',').map(str::trim))
                    // CUDA stops at an entry that names no device.
                    .take_while(|device| !device.is_empty() && !device.starts_with('-'))
                    .map(str::to_owned)
                    .collect(),
                None => (0..count()).map(|index| index.to_string()).collect(),
            };
            (!devices.is_empty()).then_some((name, devices))
        };
        let kinds: Vec<_> = MASKS.into_iter().filter_map(visible).collect();
        if kinds.is_empty() {
            return Err(io::Error::other(
                "--gpu-per-rank found no GPU; drop the flag, or list the devices in \
                 CUDA_VISIBLE_DEVICES or ZE_AFFINITY_MASK",
            ));
        }
        Ok(Gpus(kinds))
    }

    /// The variables for one rank. Ranks share GPUs in rotation if they outnumber them.
    pub fn variables(&self, local_rank: usize) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(move |(name, devices)| (*name, &*devices[local_rank % devices.len()]))
    }
}

/// The entries of `directory` that are called `stem` and a number, and that pass `test`.
fn count_numbered(directory: &str, stem: &str, test: impl Fn(&Path) -> bool) -> usize {
    let is_numbered =
        |name: &str| name.strip_prefix(stem).is_some_and(|n| n.parse::<u32>().is_ok());
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_name().to_str().is_some_and(is_numbered) && test(&it.path()))
        .count()
}

fn count_nvidia() -> usize {
    count_numbered("/dev", "nvidia", |_| true)
}

fn count_intel() -> usize {
    count_numbered("/sys/class/drm", "renderD", |node| {
        fs::read_to_string(node.join("device/vendor")).is_ok_and(|id| id.trim() == "0x8086")
    })
}
