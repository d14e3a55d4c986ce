//! Turns a command line in mpiexec's style into a [`Job`].

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser};

use super::binding::Binding;
use super::job::{Job, MOST_RANKS, Program};
use super::placement::{self, Placement, Request};
use super::{hostfile, slurm};

/// A year: more than any job gets, and far from overflowing a clock.
const MOST_SECONDS: f64 = 31_536_000.0;

/// Start the ranks of a job
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Long flags may be written with one dash, as in -np 4. \
    A lone `:` starts the flags of another program in the same job, \
    unless `--` comes before the program's name."
)]
pub struct Flags {
    /// Number of ranks that run this program [default: one for each slot of its hosts]
    #[arg(short = 'n', long = "np", alias = "n", value_name = "N", value_parser = rank_count)]
    #[arg(allow_hyphen_values = true)]
    ranks: Option<usize>,
    /// Hosts to run on, each with its number of slots [default: Slurm's allocation, or this host]
    #[arg(short = 'H', long, alias = "hosts", value_name = "HOST[:SLOTS],...")]
    host: Vec<String>,
    /// A file of hosts, one on each line, as `HOST:SLOTS` or `HOST slots=SLOTS`
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE", conflicts_with = "host")]
    hostfile: Option<PathBuf>,
    /// Ranks on each host in turn, whatever its slots
    #[arg(short = 'N', long, aliases = ["perhost", "npernode"], value_name = "N")]
    #[arg(value_parser = rank_count)]
    ppn: Option<usize>,
    /// Working directory of this program
    #[arg(long, alias = "wd", value_name = "DIR", allow_hyphen_values = true)]
    wdir: Option<PathBuf>,
    /// Set a variable for this program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    env: Vec<OsString>,
    /// Set a variable for every program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    genv: Vec<OsString>,
    /// Set a variable for every program, or pass ours on to other hosts
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    export: Vec<OsString>,
    /// Pass the whole environment on to other hosts, not only RANKWIRE_* and FI_*
    #[arg(long, alias = "envall")]
    genvall: bool,
    /// Let each rank see only one of its host's GPUs
    #[arg(long)]
    gpu_per_rank: bool,
    /// Report what the ranks wait for and end the job, if it runs this long
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    timeout: Option<Duration>,
    /// Write a timeline of all ranks' messages, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Start agents with `PROGRAM HOST COMMAND` [default: ssh]
    #[arg(long, alias = "bootstrap-exec", value_name = "PROGRAM")]
    launcher_exec: Option<OsString>,
    /// Time after which a silent host counts as lost [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    link_timeout: Option<Duration>,
    /// Start each line of output with its rank
    #[arg(short = 'l', long, aliases = ["prepend-rank", "tag-output"])]
    label: bool,
    /// Which CPUs each rank may use [default: auto]
    #[arg(long, value_name = "POLICY")]
    bind_to: Option<Binding>,
    /// Time that ranks get to end by themselves before they are killed [default: 2; 0.5 on failure]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_hyphen_values = true)]
    grace: Option<Duration>,
    /// What other launchers need to be told, and this one always does
    #[arg(long, alias = "allow-run-as-root", hide = true)]
    #[arg(action = ArgAction::Count)]
    oversubscribe: u8,
    /// The program and its own arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Adds one part of the command line to `job`.
fn add(job: &mut Job, placement: &mut Placement, mut flags: Flags) -> Result<(), String> {
    job.label |= flags.label;
    job.gpu_per_rank |= flags.gpu_per_rank;
    job.forward_everything |= flags.genvall;
    job.binding = flags.bind_to.unwrap_or(job.binding);
    job.grace = flags.grace.or(job.grace);
    job.timeout = flags.timeout.or(job.timeout);
    job.link_timeout = flags.link_timeout.or(job.link_timeout);
    job.remote_shell = flags.launcher_exec.or(job.remote_shell.take());
    if flags.trace.is_some() {
        job.trace = flags.trace;
        job.variables.push(("RANKWIRE_TRACE".into(), "1".into()));
    }
    job.variables.extend(variables(&flags.genv)?);
    for word in flags.export {
        let ours = || Some([word.clone(), std::env::var_os(&word)?]);
        if let Some(assignment) = split_assignment(&word).or_else(ours) {
            job.variables.extend(variables(&assignment)?);
        }
    }
    let hosts = match &flags.hostfile {
        Some(path) => Some(hostfile::read(path)?),
        None if !flags.host.is_empty() => Some(hostfile::parse_list(&flags.host.join(","))?),
        None if job.programs.is_empty() => slurm::allocation(|name| std::env::var(name).ok())?,
        None => None,
    };
    let ranks = placement.add(Request { ranks: flags.ranks, hosts, per_host: flags.ppn })?;
    let mut places = placement.of_rank.iter().rev().take(ranks);
    let runs_here = places.any(|&host| placement.hosts[host].is_local);
    let directory = flags.wdir.map(|path| {
        // The trailing dot makes the kernel check that it is a directory, and may be entered.
        let found = match runs_here {
            true => std::fs::metadata(path.join(".")).and_then(|_| path.canonicalize()),
            false => std::path::absolute(&path),
        };
        found.map_err(|error| format!("cannot enter -wdir {}: {error}", path.display()))
    });
    job.programs.push(Program {
        ranks,
        name: flags.command.remove(0),
        arguments: flags.command,
        directory: directory.transpose()?.map(PathBuf::into_os_string),
        variables: variables(&flags.env)?,
    });
    Ok(())
}

/// Reads the words that follow `name`. A request for help also comes back as an error.
pub fn parse(name: &str, mut words: &[OsString]) -> Result<Job, clap::Error> {
    let usage = format!("{name} [OPTIONS] PROGRAM [ARGS]... [: [OPTIONS] PROGRAM [ARGS]...]...");
    let mut grammar = Flags::command().name("rankwire").bin_name(name).override_usage(usage);
    grammar = grammar.no_binary_name(true).args_override_self(true);
    grammar.build();
    let (mut job, mut placement) = (Job::default(), Placement::new(placement::own_names()));
    loop {
        let (mut part, rest) = respell_flags(&grammar, words)
            .map_err(|message| grammar.error(ErrorKind::UnknownArgument, message))?;
        let (command, next) = match rest {
            [first, command @ ..] if first == "--" => (command, None),
            _ => match rest.iter().position(|word| word == ":") {
                Some(colon) => (&rest[..colon], Some(&rest[colon + 1..])),
                None => (rest, None),
            },
        };
        if !command.is_empty() {
            part.push("--".into());
            part.extend_from_slice(command);
        }
        let flags = Flags::from_arg_matches(&grammar.try_get_matches_from_mut(part)?)?;
        add(&mut job, &mut placement, flags)
            .map_err(|message| grammar.error(ErrorKind::InvalidValue, message))?;
        match next {
            Some(next) => words = next,
            None => return Ok(Job { hosts: placement.hosts, placement: placement.of_rank, ..job }),
        }
    }
}

/// Spells the leading flags as clap expects them, and returns the words after them too.
fn respell_flags<'a>(
    grammar: &clap::Command,
    mut words: &'a [OsString],
) -> Result<(Vec<OsString>, &'a [OsString]), String> {
    let mut respelled = Vec::new();
    while let [word, rest @ ..] = words
        && word.as_bytes().starts_with(b"-")
        && word != "--"
    {
        words = rest;
        let (flag, mut values) = match split_assignment(word) {
            Some([flag, value]) => (flag, vec![value]),
            None => (word.clone(), Vec::new()),
        };
        let flag = flag.to_string_lossy();
        let name = flag.trim_start_matches('-');
        let Some((spelling, argument)) = find_flag(grammar, name) else {
            if name.strip_prefix('n').is_some_and(|count| count.parse::<u64>().is_ok()) {
                respelled.push(word.clone());
                continue;
            }
            return Err(format!("unknown flag {flag}; a program's own flags go after its name"));
        };
        let wanted = argument.get_num_args().map_or(0, |range| range.min_values());
        if values.len() > wanted {
            return Err(format!("{flag} takes no value"));
        }
        loop {
            if let (2, [first]) = (wanted, &values[..])
                && let Some(pair) = split_assignment(first)
            {
                values = pair.into();
            }
            let Some((value, rest)) = words.split_first().filter(|_| values.len() < wanted) else {
                break;
            };
            values.push(value.clone());
            words = rest;
        }
        respelled.push(spelling.into());
        respelled.append(&mut values);
    }
    Ok((respelled, words))
}

fn find_flag<'a>(grammar: &'a clap::Command, name: &str) -> Option<(String, &'a clap::Arg)> {
    grammar.get_arguments().find_map(|argument| {
        let aliases = argument.get_all_aliases().unwrap_or_default();
        if argument.get_long() == Some(name) || aliases.contains(&name) {
            return Some((format!("--{name}"), argument));
        }
        (argument.get_short()?.to_string() == name).then(|| (format!("-{name}"), argument))
    })
}

fn split_assignment(word: &OsStr) -> Option<[OsString; 2]> {
    let bytes = word.as_bytes();
    let sign = bytes.iter().position(|&byte| byte == b'=')?;
    Some([&bytes[..sign], &bytes[sign + 1..]].map(|part| OsStr::from_bytes(part).to_owned()))
}

fn variables(names_and_values: &[OsString]) -> Result<Vec<(OsString, OsString)>, String> {
    let checked = |pair: &[OsString]| match pair[0].is_empty() {
        true => Err("an environment variable needs a name".to_owned()),
        false => Ok((pair[0].clone(), pair[1].clone())),
    };
    names_and_values.chunks_exact(2).map(checked).collect()
}

fn rank_count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MOST_RANKS).contains(count));
    count.ok_or_else(|| format!("give a whole number of ranks from 1 to {MOST_RANKS}"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MOST_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to a year's")
}

fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = seconds(text).ok().filter(|time| !time.is_zero());
    time.ok_or("give a number of seconds above 0, and up to a year's")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Job, String> {
        let words: Vec<_> = line.split_whitespace().map(OsString::from).collect();
        parse("mpiexec", &words).map_err(|error| error.to_string())
    }

    #[test]
    fn every_spelling_of_the_rank_count_is_understood() {
        for flag in ["-n 3", "-np 3", "--np 3", "--n 3", "-n3", "-n=3", "--np=3", "-n 1 -n 3"] {
            assert_eq!(read(&format!("{flag} --oversubscribe a")).unwrap().size(), 3, "{flag}");
        }
    }

    #[test]
    fn words_after_the_program_are_its_own() {
        let job = read("a -n 5 -- --help -host x").unwrap();
        assert_eq!(job.programs[0].arguments, ["-n", "5", "--", "--help", "-host", "x"]);
        assert_eq!(read("-- tr : x").unwrap().programs[0].arguments, [":", "x"]);
    }

    #[test]
    fn a_colon_starts_another_program_with_its_own_flags() {
        let job = read("-genv A=1=2 -env B -1 -n 2 a x : -x C=: -env D : -l b").unwrap();
        assert_eq!(job.program_indices().collect::<Vec<_>>(), [0, 0, 1]);
        assert_eq!(job.variables, [("A".into(), "1=2".into()), ("C".into(), ":".into())]);
        assert_eq!(job.programs[0].variables, [("B".into(), "-1".into())]);
        assert_eq!(job.programs[1].variables, [("D".into(), ":".into())]);
        assert!(job.label);
    }

    #[test]
    fn bad_command_lines_are_refused_with_the_reason() {
        for (line, words) in [
            ("", "PROGRAM"),
            ("a :", "required"),
            ("-n", "value is required"),
            ("-n 0 a", "from 1 to 4096"),
            ("-n -1 a", "from 1 to 4096"),
            ("-n 99999999999999999999 a", "from 1 to 4096"),
            ("-n 4096 a : b", "at most 4096"),
            ("-hosts x,y:z a", "`z` is not a number of slots"),
            ("-H x -f y a", "cannot be used with"),
            ("-timeout 0 a", "above 0"),
            ("--hostfile=/no/x a", "cannot read the host file /no/x"),
            ("-frobnicate a", "unknown flag -frobnicate"),
            ("-l=1 a", "takes no value"),
            ("-bind-to socket a", "auto, core, none"),
            ("-grace nan a", "seconds from 0"),
            ("-x =1 a", "needs a name"),
            ("-wdir /dev/null a", "cannot enter"),
        ] {
            let error = read(line).unwrap_err();
            assert!(error.contains(words), "{line}: {error}");
        }
    }
}
