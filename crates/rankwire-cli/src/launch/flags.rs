//! Turns a command line in mpiexec's style into a [`Job`].

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser};

use super::binding::Binding;

/// Far above any node's core count, and far below what would bring a node down.
const MOST_RANKS: usize = 4096;

const DEFAULT_GRACE: Duration = Duration::from_secs(2);

/// Other launchers' flags that place ranks on nodes.
const MULTI_NODE_FLAGS: &str = "H N f host hosts hostfile machinefile ppn perhost npernode pernode \
                                nolocal launcher launcher-exec bootstrap rmk rankfile";

/// Start the ranks of a job on this node
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Long flags may be written with one dash, as in -np 4. \
    A lone `:` starts the flags of another program in the same job, \
    unless `--` comes before the program's name."
)]
pub struct Flags {
    /// Number of ranks that run this program [default: 1]
    #[arg(short = 'n', long = "np", alias = "n", value_name = "N", value_parser = rank_count)]
    #[arg(allow_hyphen_values = true)]
    ranks: Option<usize>,
    /// Working directory of this program
    #[arg(long, alias = "wd", value_name = "DIR", allow_hyphen_values = true)]
    wdir: Option<PathBuf>,
    /// Set a variable for this program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    env: Vec<OsString>,
    /// Set a variable for every program (also NAME=VALUE)
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    genv: Vec<OsString>,
    /// Set a variable for every program; ranks inherit the rest of the environment anyway
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    export: Vec<OsString>,
    /// Start each line of output with its rank
    #[arg(short = 'l', long, aliases = ["prepend-rank", "tag-output"])]
    label: bool,
    /// Which CPUs each rank may use [default: auto]
    #[arg(long, value_name = "POLICY")]
    bind_to: Option<Binding>,
    /// Time that ranks get to end by themselves before they are killed [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_hyphen_values = true)]
    grace: Option<Duration>,
    /// What other launchers need to be told, and this one always does
    #[arg(long, aliases = ["allow-run-as-root", "genvall", "envall"], hide = true)]
    #[arg(action = ArgAction::Count)]
    oversubscribe: u8,
    /// The program and its own arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// What to run, checked.
#[derive(Debug)]
pub struct Job {
    pub programs: Vec<Program>,
    pub variables: Vec<(OsString, OsString)>,
    pub label: bool,
    pub binding: Binding,
    pub grace: Duration,
}

/// One part of a job, between colons.
#[derive(Debug)]
pub struct Program {
    pub ranks: usize,
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub directory: Option<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
}

impl Job {
    pub fn size(&self) -> usize {
        self.programs.iter().map(|program| program.ranks).sum()
    }

    /// For each rank in order, the index of its program.
    pub fn program_indices(&self) -> impl Iterator<Item = usize> {
        let programs = self.programs.iter().enumerate();
        programs.flat_map(|(index, program)| std::iter::repeat_n(index, program.ranks))
    }

    fn add(&mut self, mut flags: Flags) -> Result<(), String> {
        self.label |= flags.label;
        self.binding = flags.bind_to.unwrap_or(self.binding);
        self.grace = flags.grace.unwrap_or(self.grace);
        self.variables.extend(variables(&flags.genv)?);
        for assignment in flags.export.iter().filter_map(|word| split_assignment(word)) {
            self.variables.extend(variables(&assignment)?);
        }
        let directory = flags.wdir.map(|path| {
            // The trailing dot makes the kernel check that it is a directory, and may be entered.
            std::fs::metadata(path.join("."))
                .and_then(|_| path.canonicalize())
                .map_err(|error| format!("cannot enter -wdir {}: {error}", path.display()))
        });
        self.programs.push(Program {
            ranks: flags.ranks.unwrap_or(1),
            name: flags.command.remove(0),
            arguments: flags.command,
            directory: directory.transpose()?,
            variables: variables(&flags.env)?,
        });
        if self.size() > MOST_RANKS {
            return Err(format!("a job has at most {MOST_RANKS} ranks, not {}", self.size()));
        }
        Ok(())
    }
}

/// Reads the words that follow `name`. A request for help also comes back as an error.
pub fn parse(name: &str, mut words: &[OsString]) -> Result<Job, clap::Error> {
    let usage = format!("{name} [OPTIONS] PROGRAM [ARGS]... [: [OPTIONS] PROGRAM [ARGS]...]...");
    let mut grammar = Flags::command().name("rankwire").bin_name(name).override_usage(usage);
    grammar = grammar.no_binary_name(true).args_override_self(true);
    grammar.build();
    let mut job = Job {
        programs: Vec::new(),
        variables: Vec::new(),
        label: false,
        binding: Binding::Auto,
        grace: DEFAULT_GRACE,
    };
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
        job.add(flags).map_err(|message| grammar.error(ErrorKind::InvalidValue, message))?;
        match next {
            Some(next) => words = next,
            None => return Ok(job),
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
        if MULTI_NODE_FLAGS.split(' ').any(|multi_node| multi_node == name) {
            return Err(format!(
                "{flag} places ranks on nodes, but this launcher runs on one node only; drop the \
                 flag, or start the same program with MPICH's mpiexec or `srun --mpi=pmi2`"
            ));
        }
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
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to 86400")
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
            ("-hosts x,y a", "one node only"),
            ("--hostfile=x a", "one node only"),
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
