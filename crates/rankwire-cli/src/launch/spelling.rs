//! Respells a command line in mpiexec's style, with other launchers' flags, as clap expects it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::foreign::{self, Meaning};
use super::hostfile;

/// The flags before a program's name.
pub struct Respelled<'a> {
    pub flags: Vec<OsString>,
    /// Those that have no effect, as typed.
    pub ignored: Vec<String>,
    /// The words after the flags.
    pub rest: &'a [OsString],
}

pub fn respell<'a>(
    grammar: &clap::Command,
    words: &'a [OsString],
) -> Result<Respelled<'a>, String> {
    let mut done = Respelled { flags: Vec::new(), ignored: Vec::new(), rest: words };
    while let [word, rest @ ..] = done.rest
        && word.as_bytes().starts_with(b"-")
        && word != "--"
    {
        done.rest = rest;
        let (flag, attached) = match split_assignment(word) {
            Some([flag, value]) => (flag, Some(value)),
            None => (word.clone(), None),
        };
        let flag = flag.to_string_lossy();
        let name = flag.trim_start_matches('-');
        if let Some((spelling, argument)) = find_flag(grammar, name) {
            let wanted = argument.get_num_args().map_or(0, |range| range.min_values());
            let values = done.take_values(&flag, attached, wanted)?;
            done.flags.extend([spelling.into()].into_iter().chain(values));
        } else if let Some((wanted, meaning)) = foreign::flag(name) {
            let values = done.take_values(&flag, attached, wanted)?;
            done.translate(&flag, meaning, &values, wanted)?;
        } else if name.strip_prefix('n').is_some_and(|count| count.parse::<u64>().is_ok()) {
            done.flags.push(word.clone());
        } else {
            return Err(format!("unknown flag {flag}; a program's own flags go after its name"));
        }
    }
    Ok(done)
}

impl Respelled<'_> {
    /// Up to `wanted` values. Where two are wanted, `NAME=VALUE` is both.
    fn take_values(
        &mut self,
        flag: &str,
        attached: Option<OsString>,
        wanted: usize,
    ) -> Result<Vec<OsString>, String> {
        let mut values = Vec::from_iter(attached);
        if values.len() > wanted {
            return Err(format!("{flag} takes no value"));
        }
        loop {
            if let (2, [first]) = (wanted, &values[..])
                && let Some(pair) = split_assignment(first)
            {
                values = pair.into();
            }
            let Some((value, rest)) = self.rest.split_first().filter(|_| values.len() < wanted)
            else {
                return Ok(values);
            };
            values.push(value.clone());
            self.rest = rest;
        }
    }

    fn translate(
        &mut self,
        flag: &str,
        meaning: Meaning,
        values: &[OsString],
        wanted: usize,
    ) -> Result<(), String> {
        let text: Vec<_> = values.iter().map(|value| value.to_string_lossy()).collect();
        match meaning {
            Meaning::Refused(instead) => return Err(format!("{flag} is not supported; {instead}")),
            _ if values.len() < wanted => return Err(format!("a value is required for {flag}")),
            Meaning::Given => {}
            Meaning::Ignored => {
                self.ignored.push(format!("{flag} {}", text.join(" ")).trim_end().into())
            }
            Meaning::Parameter => {
                return self.translate(
                    flag,
                    foreign::parameter(&text[0], &text[1]),
                    values,
                    wanted,
                );
            }
            Meaning::Means(ours) => {
                let fill = |word: &str| match (word.split_once("{}"), values.last()) {
                    (Some((before, after)), Some(value)) => {
                        [before.as_ref(), value.as_os_str(), after.as_ref()].join(OsStr::new(""))
                    }
                    _ => word.into(),
                };
                self.flags.extend(ours.split(' ').map(fill));
            }
        }
        Ok(())
    }
}

/// The words of a file that has one program's part of a command line on each line, with `:` between.
pub fn read_programs(path: &Path) -> Result<Vec<OsString>, String> {
    let split = |line: &str| shlex::split(line).ok_or("a quotation has no end".to_owned());
    let lines = hostfile::read_lines_with_comments(path, "file of programs", split)?;
    let words = lines.join(&":".to_owned());
    let parts = words.split(|word| word == ":").filter(|part| !part.is_empty());
    let words = parts.collect::<Vec<_>>().join(&":".to_owned());
    if words.is_empty() {
        return Err(format!("{} names no program", path.display()));
    }
    Ok(words.into_iter().map(OsString::from).collect())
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

pub fn split_assignment(word: &OsStr) -> Option<[OsString; 2]> {
    let bytes = word.as_bytes();
    let sign = bytes.iter().position(|&byte| byte == b'=')?;
    Some([&bytes[..sign], &bytes[sign + 1..]].map(|part| OsStr::from_bytes(part).to_owned()))
}
