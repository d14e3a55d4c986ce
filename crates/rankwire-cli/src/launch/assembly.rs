//! Turns a command line in mpiexec's style, and the batch system's variables, into a [`Job`].

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};

use super::flags::{Flags, Starter, positive_seconds};
use super::hostfile::{self, Entry};
use super::job::{Job, Program};
use super::placement::{self, Dealing, Placement, Request, Slots};
use super::policy::{MapBy, RankBy, Target};
use super::redirection::Pattern;
use super::spelling::{self, Respelled, split_assignment};
use super::topology::Level;
use super::{allocation, rankfile, slurm, spawn};

/// A job of which some programs have been read.
struct Assembly<Lookup> {
    job: Job,
    placement: Placement,
    lookup: Lookup,
    /// What the user has said about passing on the whole environment.
    forwards_all: Option<bool>,
    directory: Option<PathBuf>,
}

fn grammar(name: &str) -> clap::Command {
    let usage = format!("{name} [OPTIONS] PROGRAM [ARGS]... [: [OPTIONS] PROGRAM [ARGS]...]...");
    let mut grammar = Flags::command().name("rankwire").bin_name(name).override_usage(usage);
    grammar = grammar.no_binary_name(true).args_override_self(true);
    grammar.build();
    grammar
}

/// A spawned job, with its parent's `settings` and `slots`, from each program's words.
pub fn of_parts(
    settings: Job,
    slots: Slots,
    parts: impl Iterator<Item = Vec<OsString>>,
) -> Result<Job, String> {
    let mut grammar = grammar("mpiexec");
    let mut assembly = Assembly::new(settings, slots, |name: &str| std::env::var(name).ok());
    for part in parts {
        let flags =
            grammar.try_get_matches_from_mut(part).and_then(|it| Flags::from_arg_matches(&it));
        let cause = |error: clap::Error| error.to_string().lines().take(1).collect::<String>();
        assembly.add(flags.map_err(cause)?)?;
    }
    if assembly.job.programs.is_empty() {
        return Err("it has no program".into());
    }
    assembly.finish()
}

/// Reads the words that follow `name`, and variables through `lookup`. A request for help also
/// comes back as an error.
pub fn parse(
    name: &str,
    words: &[OsString],
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<Job, clap::Error> {
    let mut grammar = grammar(name);
    // Scripts that call these names were written for launchers that do both.
    let is_mpiexec = matches!(name, "mpiexec" | "mpirun");
    let job =
        Job { forward_everything: is_mpiexec, searches_directory: is_mpiexec, ..Job::default() };
    let mut assembly = Assembly::new(job, Slots::default(), lookup);
    let from_file = std::cell::OnceCell::new();
    let (mut words, mut earlier_flags) = (words, Vec::new());
    loop {
        let Respelled { flags: mut part, ignored, rest } = spelling::respell(&grammar, words)
            .map_err(|message| grammar.error(ErrorKind::UnknownArgument, message))?;
        assembly.job.ignored.extend(ignored);
        let (command, next) = match rest {
            [first, command @ ..] if first == "--" => (command, None),
            _ => match rest.iter().position(|word| word == ":") {
                Some(colon) => (&rest[..colon], Some(&rest[colon + 1..])),
                None => (rest, None),
            },
        };
        part.splice(..0, earlier_flags.drain(..));
        if !command.is_empty() {
            part.push("--".into());
            part.extend_from_slice(command);
        }
        let flags = Flags::from_arg_matches(&grammar.try_get_matches_from_mut(&part)?)?;
        let mut refuse = |message| grammar.error(ErrorKind::InvalidValue, message);
        if let Some(path) = &flags.configfile {
            if next.is_some() || from_file.get().is_some() {
                return Err(refuse("a file of programs must come last, and name no other".into()));
            }
            let read = spelling::read_programs(path).map_err(refuse)?;
            words = from_file.get_or_init(|| read);
            // The flags beside it count as the first program's.
            while let Some(place) = part.iter().position(|it| it == "--configfile" || it == "--app")
            {
                part.drain(place..part.len().min(place + 2));
            }
            earlier_flags = part;
            continue;
        }
        assembly.add(flags).map_err(&mut refuse)?;
        match next {
            Some(next) => words = next,
            None => return assembly.finish().map_err(refuse),
        }
    }
}

impl<Lookup: Fn(&str) -> Option<String>> Assembly<Lookup> {
    fn new(job: Job, slots: Slots, lookup: Lookup) -> Self {
        let placement = Placement::new(placement::own_names(), slots);
        Assembly { job, placement, lookup, forwards_all: None, directory: None }
    }

    /// Adds one part of the command line.
    fn add(&mut self, mut flags: Flags) -> Result<(), String> {
        let map = flags.map_by.take().unwrap_or_default();
        self.add_settings(&flags);
        self.add_variables(&flags)?;
        self.add_streams(&flags)?;
        self.add_binding(&flags, &map);
        let ranks = self.place(&flags, &map)?;
        let mut places = self.placement.of_rank.iter().rev().take(ranks);
        let runs_here = places.any(|&host| self.placement.hosts[host].is_local);
        self.directory = flags.global_wdir.or(self.directory.take());
        let directory = flags.wdir.or(self.directory.clone()).map(|path| {
            // The trailing dot makes the kernel check that it is a directory, and may be entered.
            let found = match runs_here {
                true => std::fs::metadata(path.join(".")).and_then(|_| path.canonicalize()),
                false => std::path::absolute(&path),
            };
            found.map_err(|error| format!("cannot enter -wdir {}: {error}", path.display()))
        });
        let name = flags.command.remove(0);
        let found =
            flags.path.and_then(|path| std::path::absolute(spawn::find_in(&path, &name)?).ok());
        self.job.programs.push(Program {
            ranks,
            name: found.map_or(name, PathBuf::into_os_string),
            arguments: flags.command,
            directory: directory.transpose()?.map(PathBuf::into_os_string),
            variables: variables(&flags.env)?,
        });
        Ok(())
    }

    fn add_settings(&mut self, flags: &Flags) {
        let job = &mut self.job;
        job.replace_mpi |= flags.replace_mpi;
        job.keep_going |= flags.keep_going;
        job.keep_going |=
            flags.with_ft.as_ref().is_some_and(|kind| !kind.eq_ignore_ascii_case("no"));
        job.grace = flags.grace.or(job.grace);
        job.timeout = flags.timeout.or(job.timeout);
        job.link_timeout = flags.link_timeout.or(job.link_timeout);
        job.fan_out = flags.fan_out.or(job.fan_out);
        job.remote_shell = flags.launcher_exec.clone().or(job.remote_shell.take());
        let shell_flags = flags.launcher_args.iter().flat_map(|flags| flags.split_whitespace());
        job.remote_shell_flags.extend(shell_flags.map(OsString::from));
        job.starter = flags.launcher.or(job.starter);
        job.universe_size = flags.usize.filter(|&size| size > 0).or(job.universe_size);
        if flags.trace.is_some() {
            job.trace.clone_from(&flags.trace);
            job.variables.push(("RANKWIRE_TRACE".into(), "1".into()));
        }
    }

    fn add_variables(&mut self, flags: &Flags) -> Result<(), String> {
        if flags.genvall || flags.genvnone || !flags.genvlist.is_empty() {
            self.forwards_all = Some(flags.genvall);
        }
        self.job.variables.extend(variables(&flags.genv)?);
        for word in flags.export.iter().chain(&flags.genvlist) {
            let ours = || Some([word.clone(), std::env::var_os(word)?]);
            if let Some(assignment) = split_assignment(word).or_else(ours) {
                self.job.variables.extend(variables(&assignment)?);
            } else if let Some(stem) = word.to_str().and_then(|word| word.strip_suffix('*')) {
                let matches =
                    |name: &OsString| name.to_str().is_some_and(|it| it.starts_with(stem));
                self.job.variables.extend(std::env::vars_os().filter(|(name, _)| matches(name)));
            }
        }
        Ok(())
    }

    fn add_streams(&mut self, flags: &Flags) -> Result<(), String> {
        let (streams, mut labels) = (&mut self.job.redirection, flags.label);
        streams.closes_stdin |= flags.stdin.as_deref() == Some("none");
        streams.stdout = flags.outfile_pattern.clone().or(streams.stdout.take());
        streams.stderr = flags.errfile_pattern.clone().or(streams.stderr.take());
        for word in &flags.output {
            let (key, value) = word.split_once('=').unwrap_or((word, ""));
            let value = value.strip_suffix(":nocopy").unwrap_or(value);
            let files = |names: [&str; 2]| names.map(|name| Some(Pattern::after(value, name)));
            match &*key.to_ascii_lowercase() {
                "tag" | "tag-detailed" | "tag-fullname" | "rank" => labels = true,
                "merge" | "merge-stderr-to-stdout" => streams.merges_stderr = true,
                "dir" | "directory" if !value.is_empty() => {
                    [streams.stdout, streams.stderr] =
                        files(["/1/rank.%r/stdout", "/1/rank.%r/stderr"]);
                }
                "file" if !value.is_empty() => {
                    [streams.stdout, streams.stderr] = files([".%r.out", ".%r.err"])
                }
                "timestamp" | "raw" => self.job.ignored.push(format!("--output {word}")),
                _ => {
                    return Err(format!(
                        "--output {word} is not supported; give tag, merge, dir=DIR or file=NAME"
                    ));
                }
            }
        }
        let by_rank = labels.then(|| Pattern::after("", "[%r] "));
        self.job.label = flags.prepend_pattern.clone().or(by_rank).or(self.job.label.take());
        Ok(())
    }

    fn add_binding(&mut self, flags: &Flags, map: &MapBy) {
        let (job, by_gpu) = (&mut self.job, map.by_gpu.then_some(Target::Gpu));
        job.gpus_per_rank =
            flags.gpus_per_proc.or(flags.gpu_per_rank.then_some(1)).or(job.gpus_per_rank);
        let binding = &mut job.binding;
        if let Some(target) = flags.bind_to.clone().or(by_gpu) {
            binding.target = target;
        }
        binding.spread = map.spread.or(binding.spread);
        binding.in_blocks |= flags.rank_by == Some(RankBy::Blocks);
        binding.width = flags.cpus_per_rank.or(map.width).or(binding.width);
        binding.counts_threads |= flags.use_hwthread_cpus || map.counts_threads;
        binding.within = flags.cpu_set.clone().or(map.within.clone()).or(binding.within.take());
        binding.is_reported |= flags.report_bindings;
    }

    /// Places the program's ranks, and says how many they are.
    fn place(&mut self, flags: &Flags, map: &MapBy) -> Result<usize, String> {
        let mut hosts = self.hosts(flags)?;
        if let Some(path) = flags.rankfile.as_ref().or(map.rank_file.as_ref()) {
            if !self.job.programs.is_empty() {
                return Err(
                    "a rank file is for the whole job; give it before the first program".into()
                );
            }
            let here = || vec![Entry::new("localhost", 1)];
            let (seats, cores) = rankfile::read(path, &hosts.unwrap_or_else(here))?;
            (hosts, self.job.binding.target) = (Some(seats), Target::Ranked(cores));
        }
        let binding = &self.job.binding;
        let dealing = Dealing {
            by_host: map.by_host || flags.rank_by == Some(RankBy::Host),
            by_line: map.by_line,
            not_here: map.not_here || flags.nolocal,
            within_slots: map.within_slots || flags.nooversubscribe,
            fills_cores: binding.counts_threads || binding.width.is_some() || map.spread.is_some(),
        };
        let per_group = flags.ppn.map(|ranks| (ranks, Level::Host)).or(map.per_group);
        self.placement.add(Request { ranks: flags.ranks, hosts, per_group, dealing, binding })
    }

    /// The hosts that the program names. The first gets those of the batch job if it names none.
    fn hosts(&mut self, flags: &Flags) -> Result<Option<Vec<Entry>>, String> {
        if let Some(path) = &flags.hostfile {
            return hostfile::read(path).map(Some);
        } else if !flags.host.is_empty() {
            return hostfile::parse_list(&flags.host.join(",")).map(Some);
        } else if !self.job.programs.is_empty() || self.placement.slots.taken > 0 {
            return Ok(None);
        }
        let hydras = (self.lookup)("HYDRA_HOST_FILE").filter(|path| !path.is_empty());
        if let Some(path) = flags.default_hostfile.as_deref().or(hydras.as_deref().map(Path::new)) {
            return hostfile::read(path).map(Some);
        }
        let allocated = allocation::hosts(&self.lookup)?;
        // A batch script sets up its environment for all of its hosts.
        self.job.forward_everything |= allocated.is_some();
        Ok(allocated)
    }

    fn finish(self) -> Result<Job, String> {
        let Assembly { job, placement, lookup, forwards_all, .. } = self;
        let mut job = Job {
            hosts: placement.hosts,
            placement: placement.of_rank,
            slots: placement.slots,
            ..job
        };
        job.forward_everything = forwards_all.unwrap_or(job.forward_everything);
        if let Target::Ranked(cores) = &job.binding.target
            && cores.len() < job.size()
        {
            return Err(format!("the rank file has {} ranks, not {}", cores.len(), job.size()));
        }
        // Both Hydra and Open MPI read it, and take a number below 1 for no limit.
        job.timeout = job.timeout.or_else(|| positive_seconds(&lookup("MPIEXEC_TIMEOUT")?).ok());
        let slots = || lookup("MPIEXEC_UNIVERSE_SIZE")?.trim().parse().ok().filter(|&it| it > 0);
        job.universe_size = job.universe_size.or_else(slots);
        match job.starter {
            Some(Starter::Fork) => {
                job.hosts.truncate(1);
                (job.hosts[0].is_local, job.placement) = (true, vec![0; job.size()]);
            }
            Some(Starter::Rsh) => _ = job.remote_shell.get_or_insert("rsh".into()),
            Some(Starter::Ssh | Starter::Lsf) => {}
            Some(Starter::Slurm) | None if job.remote_shell.is_none() && job.uses_other_hosts() => {
                job.uses_srun = rename_for_srun(&mut job, &lookup).is_some();
                if job.starter.is_some() && !job.uses_srun {
                    return Err(
                        "--launcher slurm needs srun, and hosts of the current allocation".into()
                    );
                }
            }
            Some(Starter::Slurm) | None => {}
        }
        Ok(job)
    }
}

/// Gives the hosts Slurm's names for them, if `srun` can start an agent on each. This host gets one
/// too, so that all ranks are in one job step.
fn rename_for_srun(job: &mut Job, lookup: impl Fn(&str) -> Option<String>) -> Option<()> {
    lookup("SLURM_JOB_ID").and(spawn::find_in(lookup("PATH")?.as_ref(), "srun".as_ref()))?;
    let nodes = slurm::allocation(&lookup).ok()??;
    let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let mut names: HashMap<_, _> =
        nodes.into_iter().map(|node| (short(&node.name), node.name)).collect();
    let own = lookup("SLURMD_NODENAME");
    let renamed = job.hosts.iter().map(|host| {
        names.remove(&short(own.as_ref().filter(|_| host.is_local).unwrap_or(&host.name)))
    });
    let renamed: Vec<_> = renamed.collect::<Option<_>>()?;
    job.hosts
        .iter_mut()
        .zip(renamed)
        .for_each(|(host, name)| (host.name, host.is_local) = (name, false));
    Some(())
}

fn variables(names_and_values: &[OsString]) -> Result<Vec<(OsString, OsString)>, String> {
    let checked = |pair: &[OsString]| match pair[0].is_empty() {
        true => Err("an environment variable needs a name".to_owned()),
        false => Ok((pair[0].clone(), pair[1].clone())),
    };
    names_and_values.chunks_exact(2).map(checked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Job, String> {
        let words: Vec<_> = line.split_whitespace().map(OsString::from).collect();
        parse("mpiexec", &words, |_| None).map_err(|error| error.to_string())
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
        assert!(job.label.is_some());
    }

    /// The first letter of each rank's host.
    fn hosts(job: &Job) -> String {
        (0..job.size()).map(|rank| &job.host_of(rank).name[..1]).collect()
    }

    #[test]
    fn other_launchers_flags_decide_where_ranks_run() {
        for (flags, expected) in [
            ("-H a:2,b:3 --map-by slot", "aabbb"),
            ("-H a:2,b:3 --map-by node", "ababb"),
            ("-H a,a,b,b -bynode -c 6", "ababab"),
            ("-H a:4,b:4 --map-by ppr:2:node", "aabb"),
            ("-H a:4,b:4 --map-by ppr:2:node:PE=2 --rank-by node", "abab"),
            ("-H a:9,b:9 --map-by ppr:1:socket -np 4", "aabb"),
            ("-H a:4,b:4 --pernode", "ab"),
            ("-H a:2,b:2,a --map-by seq", "aba"),
            ("-H localhost:2,b:2 --nolocal", "bb"),
            ("-hosts a:2,b:2 -rr -mca rmaps_base_mapping_policy slot", "aabb"),
        ] {
            assert_eq!(hosts(&read(&format!("{flags} x")).unwrap()), expected, "{flags}");
        }
    }

    #[test]
    fn what_only_tunes_another_library_is_noted_and_the_rest_is_honoured() {
        let line = "--allow-run-as-root -np 2 -bind-to none -map-by slot -mca pml ob1 --mca btl ^openib \
            -mca plm_rsh_args -p2222 --prefix /opt -iface ib0 --with-ft ulfm -v a";
        let job = read(line).unwrap();
        assert_eq!(job.ignored, ["-mca pml ob1", "--mca btl ^openib", "--prefix /opt", "-v"]);
        assert_eq!(job.remote_shell_flags, ["-p2222"]);
        assert_eq!(job.variables, [("FI_TCP_IFACE".into(), "ib0".into())]);
        assert!(job.keep_going && job.size() == 2);
    }

    #[test]
    fn a_file_of_programs_is_read_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text =
            "\u{feff}# two programs\r\n-n 2 a 'x y' \"#1\" :\r\n\r\n-np 1 -host far b # last\r\n";
        std::fs::write(&file, text).unwrap();
        for flag in ["-configfile", "--app"] {
            let job = read(&format!("{flag} {} -l", file.path().display())).unwrap();
            assert_eq!(job.program_indices().collect::<Vec<_>>(), [0, 0, 1]);
            assert_eq!(job.programs[0].arguments, ["x y", "#1"]);
            assert!(job.label.is_some() && job.programs[1].arguments.is_empty());
        }
    }

    #[test]
    fn a_hundred_thousand_ranks_are_placed_on_ten_thousand_hosts() {
        let lookup = |name: &str| match name {
            "SLURM_JOB_NODELIST" => Some("far[1-10000]".into()),
            "SLURM_TASKS_PER_NODE" => Some("10(x10000)".into()),
            _ => None,
        };
        let job = parse("mpiexec", &["a".into()], lookup).unwrap();
        assert_eq!((job.size(), &*job.host_of(99_999).name), (100_000, "far10000"));
    }

    #[test]
    fn bad_command_lines_are_refused_with_the_reason() {
        for (line, words) in [
            ("", "PROGRAM"),
            ("a :", "required"),
            ("-n", "value is required"),
            ("-n 0 a", "from 1 to 4194304"),
            ("-n -1 a", "from 1 to 4194304"),
            ("-n 99999999999999999999 a", "from 1 to 4194304"),
            ("-n 4194304 a : b", "at most 4194304"),
            ("-hosts x,y:z a", "`z` is not a number of slots"),
            ("-H x -f y a", "cannot be used with"),
            ("-timeout 0 a", "above 0"),
            ("--hostfile=/no/x a", "cannot read the host file /no/x"),
            ("-frobnicate a", "unknown flag -frobnicate"),
            ("-l=1 a", "takes no value"),
            ("-bind-to ib0 a", "numa, socket"),
            ("-bind-to core:0 a", "from 1 to"),
            ("--map-by dist:span a", "`dist` is none of"),
            ("--map-by ppr:2 a", "ppr:N:node"),
            ("--map-by ppr:2:socket -H far a", "add -n"),
            ("--nooversubscribe -H x:2,y -n 4 a", "allow 3 ranks, not 4"),
            ("--nolocal a", "no other host"),
            ("--xterm 0 a", "--xterm is not supported; start"),
            ("--mca btl", "value is required"),
            ("--stdin all a", "0, none"),
            ("--output xml a", "--output xml is not supported"),
            ("-prepend-pattern %z a", "after %"),
            ("-launcher slurm -H x a", "allocation"),
            ("-configfile /dev/null", "names no program"),
            ("-grace nan a", "seconds from 0"),
            ("-x =1 a", "needs a name"),
            ("-wdir /dev/null a", "cannot enter"),
        ] {
            let error = read(line).unwrap_err();
            assert!(error.contains(words), "{line}: {error}");
        }
    }
}
