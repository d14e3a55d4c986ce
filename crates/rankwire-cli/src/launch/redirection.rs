//! Labels for the ranks' output, and files that take it in place of the launcher's streams.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};

use super::job::Job;

/// Text in which `%r` stands for a rank, `%h` for its host, `%p` for that host's number, `%g` for 0
/// and `%%` for the sign.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pattern(String);

impl Pattern {
    pub fn parse(text: &str) -> Result<Pattern, String> {
        let pattern = Pattern(text.to_owned());
        match pattern.expand(0, 0, "") {
            Some(_) => Ok(pattern),
            None => Err("after % write r for the rank, h for its host, or % for the sign".into()),
        }
    }

    /// `literal`, whose signs stand for themselves, and then `pattern`.
    pub fn after(literal: &str, pattern: &str) -> Pattern {
        Pattern(literal.replace('%', "%%") + pattern)
    }

    pub fn for_rank(&self, job: &Job, rank: usize) -> String {
        self.expand(rank, job.placement[rank], &job.host_of(rank).name).unwrap_or_default()
    }

    fn expand(&self, rank: usize, host: usize, name: &str) -> Option<String> {
        let (mut text, mut signs) = (String::new(), self.0.chars());
        while let Some(sign) = signs.next() {
            match (sign == '%').then(|| signs.next()) {
                None | Some(Some('%')) => text.push(sign),
                Some(Some('r')) => text += &rank.to_string(),
                Some(Some('h')) => text += name,
                Some(Some('p')) => text += &host.to_string(),
                Some(Some('g')) => text.push('0'),
                Some(_) => return None,
            }
        }
        Some(text)
    }

    /// The text, if it is the same for all ranks.
    fn constant(&self) -> Option<String> {
        self.expand(0, 0, "a").filter(|text| Some(text) == self.expand(1, 1, "b").as_ref())
    }
}

/// Where the ranks' streams go, if not to the launcher's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Redirection {
    pub stdout: Option<Pattern>,
    pub stderr: Option<Pattern>,
    pub merges_stderr: bool,
    pub closes_stdin: bool,
}

impl Redirection {
    /// A file for all ranks becomes the launcher's own stream, so that their lines stay whole.
    pub fn apply_to_launcher(&self) -> io::Result<()> {
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|it| it.as_ref()?.constant());
        let mut files = Files::default();
        stdout.map_or(Ok(()), |path| Ok::<_, io::Error>(dup2_stdout(files.open(path.into())?)?))?;
        stderr.map_or(Ok(()), |path| Ok::<_, io::Error>(dup2_stderr(files.open(path.into())?)?))?;
        if self.merges_stderr {
            dup2_stderr(io::stdout())?;
        }
        if self.closes_stdin {
            dup2_stdin(File::open("/dev/null")?)?;
        }
        Ok(())
    }
}

/// The files that this process has emptied for the job's output.
#[derive(Default)]
pub struct Files(HashSet<PathBuf>);

impl Files {
    /// Gives a rank those of its streams that go to files of its own, or of its host.
    pub fn connect(&mut self, job: &Job, rank: usize, command: &mut Command) -> io::Result<()> {
        let Redirection { stdout, stderr, merges_stderr, .. } = &job.redirection;
        let mut open = |pattern: &Option<Pattern>| {
            let own = pattern.as_ref().filter(|pattern| pattern.constant().is_none());
            own.map(|it| self.open(Path::new(&job.directory).join(it.for_rank(job, rank))))
                .transpose()
        };
        if let Some(file) = open(stdout)? {
            command.stdout(file);
        }
        if let Some(file) = open(if *merges_stderr { stdout } else { stderr })? {
            command.stderr(file);
        }
        Ok(())
    }

    fn open(&mut self, path: PathBuf) -> io::Result<File> {
        let mut open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            if self.0.insert(path.clone()) {
                File::create(&path)?;
            }
            File::options().append(true).open(&path)
        };
        open().map_err(|error| {
            io::Error::other(format!("cannot write to {}: {error}", path.display()))
        })
    }
}
