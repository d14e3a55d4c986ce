//! Reads lists of hosts, from `--host` and from host files, as MPICH and Open MPI spell them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A host file is refused past this size, so that a wrong path such as /dev/zero ends quickly.
const SIZE_LIMIT: u64 = 16 << 20;

const SPELLINGS: &str = "write `HOST`, `HOST:4` or `HOST slots=4`";

/// One entry of a list of hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// How many ranks it takes in each round.
    pub slots: usize,
    /// How many it takes in all.
    pub most: Option<usize>,
    /// Where its sshd listens.
    pub port: Option<u16>,
}

impl Entry {
    pub fn new(name: &str, slots: usize) -> Entry {
        Entry { name: name.to_owned(), slots, most: None, port: None }
    }
}

/// Reads the value of `--host`, such as `a:2,b`.
pub fn parse_list(list: &str) -> Result<Vec<Entry>, String> {
    let named = |item| parse_entry(item).map_err(|why| format!("--host {}: {why}", quote(item)));
    let items = list.split(',').filter(|item| !item.trim().is_empty());
    some(items.map(named).collect::<Result<_, _>>()?, "--host")
}

/// Reads a host file.
pub fn read(path: &Path) -> Result<Vec<Entry>, String> {
    some(read_lines(path, "host file", parse_entry)?, &path.display().to_string())
}

/// Gives `parse` each line of a `kind` of file, without comments and blank lines.
pub fn read_lines<T>(
    path: &Path,
    kind: &str,
    parse: impl FnMut(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    parse_lines(&read_bytes(path, kind)?, &path.display().to_string(), without_comment, parse)
}

/// The same for lines in which a `#` may be quoted, so that `parse` must find the comments.
pub fn read_lines_with_comments<T>(
    path: &Path,
    kind: &str,
    parse: impl FnMut(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    parse_lines(&read_bytes(path, kind)?, &path.display().to_string(), str::trim, parse)
}

fn read_bytes(path: &Path, kind: &str) -> Result<Vec<u8>, String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the {kind} {name}: {error}"))?;
    if bytes.len() as u64 > SIZE_LIMIT {
        return Err(format!("the {kind} {name} is longer than {} MiB", SIZE_LIMIT >> 20));
    }
    Ok(bytes)
}

fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim()
}

fn parse_lines<T>(
    bytes: &[u8],
    file: &str,
    content_of: fn(&str) -> &str,
    mut parse: impl FnMut(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    // Follows a byte order mark, UTF-16's too. Comments may be in any encoding.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut items = Vec::new();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let content = content_of(line);
        if !content.is_empty() {
            let named = |why| format!("{file}, line {}: {}: {why}", index + 1, quote(content));
            items.push(parse(content).map_err(named)?);
        }
    }
    Ok(items)
}

pub fn some(entries: Vec<Entry>, source: &str) -> Result<Vec<Entry>, String> {
    if entries.is_empty() { Err(format!("{source} names no host")) } else { Ok(entries) }
}

fn quote(text: &str) -> String {
    format!("`{}`", text.chars().take(80).flat_map(char::escape_debug).collect::<String>())
}

fn parse_entry(text: &str) -> Result<Entry, String> {
    let tighten = |text: &str, sign| text.split(sign).map(str::trim).collect::<Vec<_>>().join(sign);
    let text = tighten(&tighten(text, "="), ":");
    let mut words = text.split_whitespace();
    let (name, slots) = split_slots(words.next().unwrap_or_default());
    let (mut name, mut slots, mut most) = (name.to_owned(), slots.map(count).transpose()?, None);
    let mut port = None;
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or(("", word));
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" if slots.is_some() => {
                return Err("the number of slots is given twice".into());
            }
            "slots" | "cpu" | "count" => slots = Some(count(value)?),
            "max_slots" | "slots_max" => most = Some(count(value)?),
            "user" | "username" => name = format!("{value}@{name}"),
            "port" => {
                let number = value.parse().ok().filter(|&number| number > 0);
                port = Some(number.ok_or_else(|| format!("{} is not a port", quote(value)))?);
            }
            // Open MPI 1 took these for hints.
            "sockets" | "boards" | "cores" | "sockets_per_board" | "cores_per_socket" => {}
            "ifhn" => return Err("ifhn is not supported; set FI_TCP_IFACE instead".into()),
            "binding" => return Err("binding is not supported; use --bind-to instead".into()),
            _ => return Err(format!("{} is not understood; {SPELLINGS}", quote(word))),
        }
    }
    check_name(&name)?;
    let slots = slots.or(most).unwrap_or(1);
    if most.is_some_and(|most| most < slots) {
        return Err("max_slots is less than slots".into());
    }
    Ok(Entry { name, slots, most, port })
}

/// An IPv6 address has colons of its own, and needs brackets to be followed by a number.
fn split_slots(word: &str) -> (&str, Option<&str>) {
    let (name, slots) = match word.rsplit_once(':') {
        Some((name, slots)) if !name.contains(':') || name.ends_with(']') => (name, Some(slots)),
        _ => (word, None),
    };
    (name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name), slots)
}

pub fn count(text: &str) -> Result<usize, String> {
    let number = text.parse::<u32>().ok().filter(|&number| number > 0);
    let refusal = || format!("{} is not a number of slots, from 1 up", quote(text));
    number.map(|number| number as usize).ok_or_else(refusal)
}

/// Refuses what no host is called, and above all what ssh would take for a flag.
pub fn check_name(name: &str) -> Result<(), String> {
    let host = name.rsplit('@').next().unwrap_or_default();
    let address = host.split('%').next().unwrap_or_default();
    let plain = |part: &str| !part.is_empty() && !part.starts_with('-');
    let fits = name.split('@').all(plain)
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:%".contains(c))
        && (!name.contains(':') || address.parse::<std::net::Ipv6Addr>().is_ok());
    if fits { Ok(()) } else { Err(format!("{} is not a host's name; {SPELLINGS}", quote(name))) }
}

#[cfg(test)]
mod tests {
    use super::super::damage::damaged;
    use super::*;

    fn parse_file(bytes: &[u8], file: &str) -> Result<Vec<Entry>, String> {
        some(parse_lines(bytes, file, without_comment, parse_entry)?, file)
    }

    fn slots(bytes: &[u8]) -> Result<String, String> {
        let spell = |entry: &Entry| format!("{}/{}", entry.name, entry.slots);
        Ok(parse_file(bytes, "hosts")?.iter().map(spell).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn both_spellings_are_read_however_the_file_was_saved() {
        let wide = "\u{feff}a:2\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        for bytes in [
            &b"a:2\nb"[..],
            b"a slots=2\nb slots=1 max-slots=4\n",
            b"\xef\xbb\xbfa:2\r\n\r\n \t\r\nb\r\n",
            b"# caf\xe9\r  a : 2 # fast\rb:1\r",
            b"a\tSlots = 2\nb\xc2\xa0\n",
            b"a max_slots=2\nb cpu=1",
            &wide.collect::<Vec<_>>(),
        ] {
            assert_eq!(slots(bytes).unwrap(), "a/2 b/1", "{}", bytes.escape_ascii());
        }
        let read = slots(b"me@a\nb:3 user=me\nfe80::1\n[::2]:4\n[::3]\n10.0.0.1:2").unwrap();
        assert_eq!(read, "me@a/1 me@b/3 fe80::1/1 ::2/4 ::3/1 10.0.0.1/2");
    }

    #[test]
    fn a_wrong_line_is_named() {
        for (line, words) in [
            ("b:x", "`x` is not a number"),
            ("b:0", "from 1 up"),
            ("b:", "not a number"),
            ("b:2:3", "not a host's name"),
            ("b 4", "`4` is not understood"),
            ("b slot=4", "HOST slots=4"),
            ("b:2 slots=2", "twice"),
            ("b slots=4 max_slots=2", "less than"),
            ("b port=70000", "not a port"),
            ("b ifhn=b-ib", "FI_TCP_IFACE"),
            ("b,c", "not a host's name"),
            ("-v", "not a host's name"),
            ("slots=2", "not a host's name"),
        ] {
            let error = slots(format!("a\r\n\r\n{line}\r\n").as_bytes()).unwrap_err();
            assert!(error.starts_with(&format!("hosts, line 3: `{line}`: ")), "{error}");
            assert!(error.contains(words), "{error}");
        }
        assert_eq!(slots(b"# none\n").unwrap_err(), "hosts names no host");
        assert!(read(Path::new("/dev/zero")).unwrap_err().contains("longer than 16 MiB"));
    }

    #[test]
    fn a_damaged_file_gives_usable_hosts_or_names_the_line() {
        let honest = b"a:2 user=me\r\n# note\n[::2]:4\nb.example slots=2 max_slots=4\n";
        for (seed, bytes) in damaged(honest, 5000) {
            let usable = |entry: &Entry| entry.slots > 0 && !entry.name.starts_with(['-', ' ']);
            match parse_file(&bytes, "hosts") {
                Ok(entries) => assert!(entries.iter().all(usable), "seed {seed}"),
                Err(error) => assert!(error.starts_with("hosts, line "), "seed {seed}: {error}"),
            }
        }
    }
}
