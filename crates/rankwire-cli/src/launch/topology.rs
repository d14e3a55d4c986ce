//! The CPUs that the launcher may use, and how sysfs says that they are grouped.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// A kind of group of CPUs, from the largest to the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    Host,
    Socket,
    Numa,
    L3Cache,
    L2Cache,
    Core,
    Thread,
}

/// A hardware thread: for each [`Level`], the number of its group. The last is the kernel's for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cpu([usize; 7]);

impl Cpu {
    fn group(self, level: Level) -> usize {
        self.0[level as usize]
    }
}

/// Some CPUs of a host, with those that share more next to each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(Vec<Cpu>);

/// Reads a list such as `0-3,8`, with numbers that a CPU can have.
pub fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < 1 << 16 && numbers.len() < 1 << 16).then_some(())?;
        numbers.extend(first..=last);
    }
    Some(numbers)
}

/// Reads such a list from a file.
pub fn read_list(path: &Path) -> Option<Vec<usize>> {
    parse_list(&fs::read_to_string(path).ok()?)
}

/// The number that follows `stem` in the name of each entry of `directory` that has one, in order.
pub fn numbered(directory: &Path, stem: &str) -> Vec<usize> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(stem)?.parse().ok();
    let mut numbers: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

impl Cpus {
    /// Those that this process may run on.
    pub fn allowed() -> Cpus {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        Cpus::read(Path::new("/"), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)))
    }

    /// The CPUs with these numbers, as the file system at `root` describes them.
    pub fn read(root: &Path, numbers: impl Iterator<Item = usize>) -> Cpus {
        let system = root.join("sys/devices/system");
        let mut nodes = HashMap::new();
        for node in numbered(&system.join("node"), "node") {
            let cpus = read_list(&system.join(format!("node/node{node}/cpulist")));
            nodes.extend(cpus.into_iter().flatten().map(|cpu| (cpu, node)));
        }
        let describe = |cpu: usize| {
            let first =
                |file: &str| Some(read_list(&system.join(format!("cpu/cpu{cpu}/{file}")))?[0]);
            let core = first("topology/thread_siblings_list").unwrap_or(cpu);
            let socket = first("topology/physical_package_id").unwrap_or(0);
            // The first two entries are the level-1 caches, for data and for instructions.
            let l2 = first("cache/index2/shared_cpu_list").unwrap_or(core);
            let l3 = first("cache/index3/shared_cpu_list").unwrap_or(socket);
            Cpu([0, socket, nodes.get(&cpu).copied().unwrap_or(0), l3, l2, core, cpu])
        };
        let mut cpus: Vec<_> = numbers.map(describe).collect();
        cpus.sort_unstable();
        Cpus(cpus)
    }

    /// The kernel's numbers for them.
    pub fn numbers(&self) -> Vec<usize> {
        self.0.iter().map(|cpu| cpu.group(Level::Thread)).collect()
    }

    /// Those of them that have one of these numbers.
    pub fn among(&self, numbers: &[usize]) -> Cpus {
        Cpus(
            self.0
                .iter()
                .filter(|cpu| numbers.contains(&cpu.group(Level::Thread)))
                .copied()
                .collect(),
        )
    }

    /// Their groups of one level, in order.
    pub fn groups(&self, level: Level) -> Vec<Cpus> {
        let (mut groups, mut places) = (Vec::<Cpus>::new(), BTreeMap::new());
        for &cpu in &self.0 {
            let place = *places.entry(cpu.group(level)).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Cpus::default);
            groups[place].0.push(cpu);
        }
        groups
    }

    /// Whether one of them is among `others` too.
    pub fn overlaps(&self, others: &Cpus) -> bool {
        self.0.iter().any(|cpu| others.0.binary_search(cpu).is_ok())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> FromIterator<&'a Cpus> for Cpus {
    fn from_iter<Groups: IntoIterator<Item = &'a Cpus>>(groups: Groups) -> Cpus {
        let mut cpus: Vec<_> = groups.into_iter().flat_map(|group| group.0.clone()).collect();
        cpus.sort_unstable();
        cpus.dedup();
        Cpus(cpus)
    }
}

/// Such as "0-3,8".
pub fn spell_list(mut numbers: Vec<usize>) -> String {
    numbers.sort_unstable();
    let spell = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(spell).collect::<Vec<_>>().join(",")
}
