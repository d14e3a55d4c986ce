//! Reads the values of `--bind-to`, `--map-by` and `--rank-by`, as Hydra and Open MPI spell them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::job::MOST_RANKS;
use super::topology::{Level, parse_list};

/// What each rank is bound to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// An equal share of the cores, if the ranks fit.
    #[default]
    Auto,
    None,
    /// The same, on the NUMA node of its GPU.
    Gpu,
    /// This many groups of one level, in rotation.
    Groups(Level, usize),
    /// The kernel's numbers of the CPUs of each local rank, in rotation.
    Listed(Vec<Vec<usize>>),
    /// The cores of each rank of the job, from a rank file.
    Ranked(Vec<Cores>),
}

/// Cores by their place among those of the host, or of some of its sockets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cores {
    pub sockets: Option<Vec<usize>>,
    /// `None` for all.
    pub cores: Option<Vec<usize>>,
}

/// The parts of a host that take turns at getting a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spread {
    pub level: Level,
    /// How many groups of that level make one part.
    pub groups: usize,
    /// How many ranks a part gets in its turn.
    pub ranks: usize,
}

/// How the ranks of a host share its CPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Binding {
    pub target: Target,
    pub spread: Option<Spread>,
    /// The ranks of each part of the spread are consecutive.
    pub in_blocks: bool,
    /// The cores that each rank gets, whatever the target.
    pub width: Option<usize>,
    /// A hardware thread counts as a core.
    pub counts_threads: bool,
    /// The only cores to use, by their place among the launcher's.
    pub within: Option<Vec<usize>>,
    pub is_reported: bool,
}

impl Binding {
    /// What counts as a core.
    pub fn unit(&self) -> Level {
        if self.counts_threads { Level::Thread } else { Level::Core }
    }
}

/// The value of `--map-by`.
#[derive(Clone, Debug, Default)]
pub struct MapBy {
    /// Hosts get one rank at a time.
    pub by_host: bool,
    /// Each line of the host file stands for one rank.
    pub by_line: bool,
    pub by_gpu: bool,
    pub spread: Option<Spread>,
    /// So many ranks for each group of a level.
    pub per_group: Option<(usize, Level)>,
    pub width: Option<usize>,
    pub counts_threads: bool,
    pub within: Option<Vec<usize>>,
    pub not_here: bool,
    pub within_slots: bool,
    pub rank_file: Option<PathBuf>,
}

/// The value of `--rank-by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankBy {
    Host,
    Blocks,
    Turns,
}

const LEVELS: &str = "hwthread, core, l2cache, l3cache, numa, socket";

fn level(name: &str) -> Option<Level> {
    Some(match name {
        "hwthread" | "hwthreads" | "thread" | "threads" => Level::Thread,
        "core" | "cores" | "l1cache" | "l1dcache" | "l1icache" | "l1ucache" => Level::Core,
        "l2cache" | "l2dcache" | "l2icache" | "l2ucache" => Level::L2Cache,
        "l3cache" | "l3dcache" | "l3icache" | "l3ucache" => Level::L3Cache,
        "numa" => Level::Numa,
        "socket" | "sockets" | "package" => Level::Socket,
        "machine" | "board" | "node" => Level::Host,
        _ => return None,
    })
}

pub fn count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MOST_RANKS).contains(count));
    count.ok_or_else(|| format!("give a whole number from 1 to {MOST_RANKS}"))
}

pub fn cpu_list(text: &str) -> Result<Vec<usize>, String> {
    parse_list(text).ok_or_else(|| format!("`{text}` is not a list such as 0-3,8"))
}

pub fn bind_to(text: &str) -> Result<Target, String> {
    let text = text.to_ascii_lowercase();
    let (name, rest) = text.split_once(':').unwrap_or((&text, ""));
    let target = match name {
        "user" => {
            let lists = rest.split(',').map(|cpus| cpu_list(&cpus.replace('+', ",")));
            return lists.collect::<Result<_, _>>().map(Target::Listed);
        }
        "list" => {
            return rest.split(':').map(cpu_list).collect::<Result<_, _>>().map(Target::Listed);
        }
        "auto" | "depth" => Target::Auto,
        "none" => Target::None,
        "gpu" => Target::Gpu,
        "rr" | "cpu-list" => Target::Groups(Level::Core, 1),
        _ => {
            let refusal = || format!("give auto, none, gpu, {LEVELS} or user:0+1,2+3");
            Target::Groups(level(name).ok_or_else(refusal)?, 1)
        }
    };
    let qualify = |target, word| match (target, word) {
        (target, "" | "overload-allowed" | "overload" | "if-supported" | "ordered") => Ok(target),
        (Target::Groups(level, _), _) if word.parse::<i64>().is_ok() => {
            Ok(Target::Groups(level, count(word)?))
        }
        _ => Err(format!(
            "`{word}` cannot follow {name}; --report-bindings shows what it does alone"
        )),
    };
    rest.split([':', ',']).try_fold(target, qualify)
}

pub fn map_by(text: &str) -> Result<MapBy, String> {
    let mut map = MapBy::default();
    // A comma may stand for a colon, except in a list of CPUs or a path.
    let split = |word: &str| {
        let lowered = word.to_ascii_lowercase();
        let holds_commas = lowered.starts_with("pe-list=") || lowered.starts_with("file=");
        word.split(|sign| sign == ',' && !holds_commas).map(str::to_owned).collect::<Vec<_>>()
    };
    let mut words = text.split(':').flat_map(split);
    let mut wants_file = false;
    while let Some(word) = words.next() {
        let (key, value) = word.split_once('=').unwrap_or((&word, ""));
        let key = key.to_ascii_lowercase();
        match (key.as_str(), &mut map.spread) {
            ("" | "slot" | "none" | "oversubscribe" | "corecpus" | "inherit" | "noinherit", _) => {}
            ("ordered", _) if map.within.is_some() => map.width = map.width.or(Some(1)),
            ("node", _) => map.by_host = true,
            ("seq", _) => map.by_line = true,
            ("gpu", _) => map.by_gpu = true,
            ("rankfile", _) => wants_file = true,
            ("file", _) if wants_file => map.rank_file = Some(value.into()),
            ("ppr", _) => {
                let ranks = count(&words.next().unwrap_or_default())?;
                let name = words.next().unwrap_or_default().to_ascii_lowercase();
                let level = level(&name).ok_or("write ppr:N:node, ppr:N:socket or the like")?;
                map.per_group = Some((ranks, level));
                map.spread = (level != Level::Host).then_some(Spread { level, groups: 1, ranks });
            }
            ("pe", _) => map.width = Some(count(value)?),
            ("pe-list", _) => map.within = Some(cpu_list(value)?),
            ("hwtcpus", _) => map.counts_threads = true,
            ("nolocal", _) => map.not_here = true,
            ("nooversubscribe", _) => map.within_slots = true,
            ("span", _) => map.by_host = true,
            (_, Some(spread)) if key.parse::<i64>().is_ok() => spread.groups = count(&key)?,
            (name, spread) => {
                let refusal = || {
                    format!(
                        "`{word}` is none of slot, node, seq, gpu, {LEVELS}, ppr:N:LEVEL and PE=N"
                    )
                };
                *spread =
                    Some(Spread { level: level(name).ok_or_else(refusal)?, groups: 1, ranks: 1 });
            }
        }
    }
    if wants_file && map.rank_file.is_none() {
        return Err("write rankfile:file=PATH".into());
    }
    Ok(map)
}

pub fn rank_by(text: &str) -> Result<RankBy, String> {
    match &*text.to_ascii_lowercase() {
        "node" => Ok(RankBy::Host),
        "slot" | "fill" | "core" | "hwthread" => Ok(RankBy::Blocks),
        "span" => Err("use --map-by node, or --rankfile for any order".into()),
        name if name.ends_with(":fill") => Ok(RankBy::Blocks),
        name => {
            level(name).map(|_| RankBy::Turns).ok_or(format!("give slot, node, fill, {LEVELS}"))
        }
    }
}
