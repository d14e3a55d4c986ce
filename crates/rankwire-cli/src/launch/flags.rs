//! The launcher's flags, as clap reads them for one program of a job.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use super::policy::{self, MapBy, RankBy, Target, count};
use super::redirection::Pattern;

/// A year: more than any job gets, and far from overflowing a clock.
const MOST_SECONDS: f64 = 31_536_000.0;

/// Clap would take a `Vec` for a repeated flag.
type CpuList = Vec<usize>;

/// How agents are started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Starter {
    Ssh,
    Rsh,
    /// One srun for all hosts
    Slurm,
    /// Run every host's ranks on this one
    Fork,
    /// These are accepted, and use ssh.
    #[value(hide = true, aliases = ["pbs", "sge", "pbsdsh", "ll"])]
    Lsf,
}

/// Start the ranks of a job
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Long flags may be written with one dash, as in -np 4. \
    A lone `:` starts the flags of another program in the same job, \
    unless `--` comes before the program's name. \
    Most other flags of Hydra and of Open MPI's mpirun are understood too."
)]
pub struct Flags {
    /// Number of ranks that run this program [default: one for each slot of its hosts]
    #[arg(short = 'n', long = "np", alias = "n", value_name = "N", value_parser = count)]
    #[arg(allow_hyphen_values = true)]
    pub(super) ranks: Option<usize>,
    /// Hosts to run on, each with its number of slots [default: the batch job's, or this host]
    #[arg(short = 'H', long, aliases = ["hosts", "hostlist"], value_name = "HOST[:SLOTS],...")]
    pub(super) host: Vec<String>,
    /// A file of hosts, one on each line, as `HOST:SLOTS` or `HOST slots=SLOTS`
    #[arg(short = 'f', long, aliases = ["machinefile", "machine"], value_name = "FILE")]
    #[arg(conflicts_with = "host")]
    pub(super) hostfile: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub(super) default_hostfile: Option<PathBuf>,
    /// Ranks on each host in turn, whatever its slots
    #[arg(short = 'N', long, aliases = ["perhost", "npernode"], value_name = "N")]
    #[arg(value_parser = count)]
    pub(super) ppn: Option<usize>,
    /// Run no rank on this host
    #[arg(long, aliases = ["no-local", "skip-launch-node"])]
    pub(super) nolocal: bool,
    /// Refuse more ranks than there are slots
    #[arg(long, alias = "no-oversubscribe")]
    pub(super) nooversubscribe: bool,
    /// The number of slots that programs are told of, in MPI_UNIVERSE_SIZE
    #[arg(long, value_name = "N", value_parser = universe_size)]
    pub(super) usize: Option<usize>,
    /// Working directory of this program
    #[arg(long, alias = "wd", value_name = "DIR", allow_hyphen_values = true)]
    pub(super) wdir: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub(super) global_wdir: Option<PathBuf>,
    /// Look for this program here before the PATH
    #[arg(long, value_name = "DIRS")]
    pub(super) path: Option<OsString>,
    /// Set a variable for this program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub(super) env: Vec<OsString>,
    /// Set a variable for every program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    pub(super) genv: Vec<OsString>,
    /// Set a variable for every program, or pass ours on to other hosts
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub(super) export: Vec<OsString>,
    /// Pass the whole environment on to other hosts [default as mpiexec, and in a batch job]
    #[arg(long, alias = "envall")]
    pub(super) genvall: bool,
    /// Pass only RANKWIRE_*, FI_* and the variables that other flags name
    #[arg(long, alias = "envnone")]
    pub(super) genvnone: bool,
    /// The same, and these
    #[arg(long, alias = "envlist", value_name = "NAME,...", value_delimiter = ',')]
    pub(super) genvlist: Vec<OsString>,
    /// Run programs that were built for MPICH or Intel MPI on rankwire
    #[arg(long)]
    pub(super) replace_mpi: bool,
    /// Let the other ranks go on when one dies
    #[arg(long)]
    pub(super) keep_going: bool,
    #[arg(long, hide = true, ignore_case = true, value_parser = ["ulfm", "mpi", "yes", "no"])]
    pub(super) with_ft: Option<String>,
    /// Let each rank see only one of its host's GPUs, and bind it near that one
    #[arg(long)]
    pub(super) gpu_per_rank: bool,
    /// The same with N GPUs for each rank
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) gpus_per_proc: Option<usize>,
    /// What each rank is bound to: auto, none, gpu, hwthread, core, l3cache, numa, socket, with
    /// `:N` for several, or user:0+1,2+3 [default: auto]
    #[arg(long, value_name = "POLICY", value_parser = policy::bind_to)]
    pub(super) bind_to: Option<Target>,
    /// What takes turns at getting a rank: slot, node, core, numa, socket, or ppr:N:socket and the
    /// like; `:PE=N` gives each rank N cores
    #[arg(long, value_name = "POLICY", value_parser = policy::map_by)]
    pub(super) map_by: Option<MapBy>,
    /// How those ranks are numbered: slot, node or fill
    #[arg(long, value_name = "POLICY", value_parser = policy::rank_by)]
    pub(super) rank_by: Option<RankBy>,
    /// Cores for each rank
    #[arg(long, aliases = ["cpus-per-proc", "depth", "d"], value_name = "N", value_parser = count)]
    pub(super) cpus_per_rank: Option<usize>,
    /// Use only these cores, counted from 0 among the launcher's
    #[arg(long, alias = "cpu-list", value_name = "LIST", value_parser = policy::cpu_list)]
    pub(super) cpu_set: Option<CpuList>,
    /// Count each hardware thread as a core
    #[arg(long)]
    pub(super) use_hwthread_cpus: bool,
    /// A file with each rank's host and cores, as `rank 0=HOST slot=0-3`
    #[arg(long, alias = "rf", value_name = "FILE")]
    pub(super) rankfile: Option<PathBuf>,
    /// Print each rank's host, CPUs and GPUs
    #[arg(long)]
    pub(super) report_bindings: bool,
    /// Report what the ranks wait for and end the job, if it runs this long
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    pub(super) timeout: Option<Duration>,
    /// Write a timeline of all ranks' messages, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,
    /// How to start agents on other hosts [default: slurm in its allocations, else ssh]
    #[arg(long, alias = "bootstrap", value_name = "KIND")]
    pub(super) launcher: Option<Starter>,
    /// Start agents with `PROGRAM HOST COMMAND`
    #[arg(long, alias = "bootstrap-exec", value_name = "PROGRAM")]
    pub(super) launcher_exec: Option<OsString>,
    #[arg(long, alias = "bootstrap-exec-args", hide = true, allow_hyphen_values = true)]
    pub(super) launcher_args: Option<String>,
    /// The most agents that the launcher, or an agent, starts [default: 64]
    #[arg(long, alias = "branch-count", value_name = "N", value_parser = count)]
    pub(super) fan_out: Option<usize>,
    /// Time after which a silent host counts as lost [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    pub(super) link_timeout: Option<Duration>,
    /// Start each line of output with its rank
    #[arg(short = 'l', long, aliases = ["prepend-rank", "tag-output"])]
    pub(super) label: bool,
    /// Start each line of output with this, in which %r is the rank and %h its host
    #[arg(long, value_name = "PATTERN", value_parser = Pattern::parse)]
    pub(super) prepend_pattern: Option<Pattern>,
    /// Write the ranks' stdout to files with such names
    #[arg(long, alias = "outfile", value_name = "PATTERN", value_parser = Pattern::parse)]
    pub(super) outfile_pattern: Option<Pattern>,
    /// Write the ranks' stderr to files with such names
    #[arg(long, alias = "errfile", value_name = "PATTERN", value_parser = Pattern::parse)]
    pub(super) errfile_pattern: Option<Pattern>,
    #[arg(long, hide = true, value_delimiter = ',')]
    pub(super) output: Vec<String>,
    /// The rank that reads our stdin
    #[arg(long, value_name = "RANK", value_parser = ["0", "none"])]
    pub(super) stdin: Option<String>,
    /// Time that ranks get to end by themselves before they are killed [default: 2; 0.5 on failure]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_hyphen_values = true)]
    pub(super) grace: Option<Duration>,
    /// Read the programs and their flags from a file, one on each line
    #[arg(long, alias = "app", value_name = "FILE", conflicts_with = "command")]
    pub(super) configfile: Option<PathBuf>,
    /// The program and its own arguments
    #[arg(required_unless_present = "configfile", trailing_var_arg = true, value_name = "PROGRAM")]
    pub(super) command: Vec<OsString>,
}

/// Hydra's two words give 0, which leaves the hosts' slots.
fn universe_size(text: &str) -> Result<usize, String> {
    let is_word = ["system", "infinite"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_word { Ok(0) } else { count(text) }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MOST_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to a year's")
}

pub fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = seconds(text).ok().filter(|time| !time.is_zero());
    time.ok_or("give a number of seconds above 0, and up to a year's")
}
