//! Reads from sysfs where a machine's CPUs and PCI devices are.

use std::ffi::OsString;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// Where a device is. The default is for one that sysfs does not know, and is equally far from all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    numa_node: Option<usize>,
    /// Its host bridge, its root port, the ports of the switches below that, and itself.
    path: Vec<OsString>,
}

impl Place {
    /// Traffic between two root ports goes through the CPU, so a common host bridge counts nothing.
    pub fn bridges_shared_with(&self, other: &Self) -> usize {
        self.path.iter().zip(&other.path).take_while(|(a, b)| a == b).count().saturating_sub(1)
    }
}

struct NumaNode {
    number: usize,
    cpus: Vec<RangeInclusive<u32>>,
    /// To each node, in the order of their numbers.
    distances: Vec<u32>,
}

/// A machine's files, and this process's variables.
pub(crate) struct Machine {
    root: PathBuf,
    variables: Vec<(OsString, OsString)>,
    nodes: Vec<NumaNode>,
}

impl Machine {
    pub fn this() -> Self {
        Self::at("/".into(), std::env::vars_os().collect())
    }

    /// The machine whose `sys`, `proc` and `dev` are in `root`.
    pub fn at(root: PathBuf, variables: Vec<(OsString, OsString)>) -> Self {
        let mut machine = Self { root, variables, nodes: Vec::new() };
        let node = |(number, folder): (usize, PathBuf)| NumaNode {
            number,
            cpus: text(&folder.join("cpulist")).split(',').filter_map(range).collect(),
            distances: text(&folder.join("distance")).split(' ').flat_map(str::parse).collect(),
        };
        let folders = numbered(&machine.path("sys/devices/system/node"), "node");
        machine.nodes = folders.into_iter().map(node).collect();
        machine
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find(|(it, _)| it == name)?.1.to_str()
    }

    /// Finds a NIC by its PCI address, which not all providers give, or else by the kernel's name.
    pub fn nic(&self, name: &str, pci: Option<&str>) -> Place {
        let by_address = pci.map(|address| format!("sys/bus/pci/devices/{address}"));
        let by_name =
            ["infiniband", "cxi", "net"].map(|it| format!("sys/class/{it}/{name}/device"));
        let mut links = by_address.into_iter().chain(by_name);
        links.find_map(|link| place(&self.path(link))).unwrap_or_default()
    }

    /// A NIC whose link is up and that a provider faster than TCP could drive, with that provider.
    pub fn active_fabric(&self) -> Option<(String, &'static str)> {
        let name = |nic: &PathBuf| nic.file_name().unwrap_or_default().to_string_lossy().into();
        if let Some(nic) = entries(&self.path("sys/class/cxi")).first() {
            return Some((name(nic), "cxi"));
        }
        // Many Ethernet cards could do RoCE on networks that nobody has set up for it.
        let is_active = |port: &PathBuf| {
            text(&port.join("state")).ends_with("ACTIVE")
                && text(&port.join("link_layer")) != "Ethernet"
        };
        let nics = entries(&self.path("sys/class/infiniband"));
        let nic = nics.iter().find(|nic| entries(&nic.join("ports")).iter().any(is_active))?;
        let driver = fs::read_link(nic.join("device/driver")).unwrap_or_default();
        let provider = match driver.file_name().and_then(|it| it.to_str()) {
            Some("efa") => "efa",
            Some("hfi1") => "opx",
            _ => "verbs",
        };
        Some((name(nic), provider))
    }

    pub(super) fn distance(&self, from: &Place, to: &Place) -> u32 {
        self.nearest(from.numa_node.and_then(|node| self.index_of(node)).map(|it| it..=it), to)
    }

    /// Bindings are to neighbouring cores, so they cover the NUMA nodes between those of their ends.
    pub(super) fn distance_from_cpus(&self, cpus: [u32; 2], to: &Place) -> u32 {
        let [first, last] = cpus.map(|cpu| {
            self.nodes.iter().position(|node| node.cpus.iter().any(|range| range.contains(&cpu)))
        });
        self.nearest(first.zip(last).map(|(a, b)| a.min(b)..=a.max(b)), to)
    }

    fn nearest(&self, from: Option<RangeInclusive<usize>>, to: &Place) -> u32 {
        let to = to.numa_node.and_then(|node| self.index_of(node));
        let distances = from.into_iter().flatten().map(|node| self.nodes[node].distances.get(to?));
        distances.flatten().copied().min().unwrap_or(u32::MAX)
    }

    fn index_of(&self, number: usize) -> Option<usize> {
        self.nodes.iter().position(|node| node.number == number)
    }
}

/// The place of the device that a link in sysfs leads to.
pub(super) fn place(link: &Path) -> Option<Place> {
    let folder = link.canonicalize().ok()?;
    let is_host_bridge = |part: &&std::ffi::OsStr| {
        part.to_str().is_some_and(|part| part.starts_with("pci") && part.contains(':'))
    };
    let path = folder.iter().skip_while(|part| !is_host_bridge(part)).map(Into::into).collect();
    Some(Place { numa_node: text(&folder.join("numa_node")).parse().ok(), path })
}

/// A file's text, which is empty if it cannot be read.
pub(super) fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// What a folder holds, in the order of the names.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = all.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The entries that are called `stem` and a number, in the order of the numbers.
pub(super) fn numbered(folder: &Path, stem: &str) -> Vec<(usize, PathBuf)> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(stem)?.parse().ok();
    let mut found: Vec<_> =
        entries(folder).into_iter().filter_map(|path| Some((number(&path)?, path))).collect();
    found.sort();
    found
}

fn range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
