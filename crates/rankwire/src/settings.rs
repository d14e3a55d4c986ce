//! The one table of `RANKWIRE_` variables, from which parsing, `rankwire info` and the docs come.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::progress::MOST_WORKERS;
use crate::{Error, ErrorKind, Result};

/// Whether GPU buffers go to a libfabric provider that takes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Hmem {
    #[default]
    Auto,
    Off,
    /// As `Auto`, with a warning if the provider does not.
    On,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TransportChoice {
    #[default]
    Auto,
    Ofi,
    Shm,
}

/// The values of all settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub hmem: Hmem,
    pub transport: TransportChoice,
    pub node: String,
    pub log: Option<Targets>,
    pub stats: bool,
    pub shares_current_pools: bool,
    /// The launcher writes a trace.
    pub trace: bool,
    pub staging_chunk: usize,
    pub staging_chunks: usize,
    pub unexpected_bytes: usize,
    /// `None` leaves it to the number of cores.
    pub workers: Option<usize>,
    pub accept_timeout: Duration,
    /// The folder in which ports are published.
    pub names: Option<PathBuf>,
    pub ofi: netmod_ofi::Config,
    pub shm: netmod_shm::Config,
    /// A warning for each variable that looks like ours and is not.
    pub unknown: Vec<String>,
}

/// What a value should have been.
type Expected = String;

pub(crate) struct Setting {
    pub name: &'static str,
    /// As a user would type it. Empty for none.
    pub default: &'static str,
    pub help: &'static str,
    apply: fn(&mut Settings, &str) -> Result<(), Expected>,
}

/// Stores a parsed value.
fn set<T>(field: &mut T, value: Result<T, Expected>) -> Result<(), Expected> {
    value.map(|value| *field = value)
}

pub(crate) const TABLE: &[Setting] = &[
    Setting {
        name: "RANKWIRE_TRANSPORT",
        default: "auto",
        help: "`auto`: shared memory within a node, libfabric between nodes. `ofi` or `shm`: \
               only that one.",
        apply: |it, text| set(&mut it.transport, transport(text)),
    },
    Setting {
        name: "RANKWIRE_HMEM",
        default: "auto",
        help: "`auto`: hand large GPU buffers to a libfabric provider that takes them. `0`: always \
               stage them. `1`: as `auto`, with one warning if the provider does not.",
        apply: |it, text| set(&mut it.hmem, hmem(text)),
    },
    Setting {
        name: "RANKWIRE_LOG",
        default: "",
        help: "A `tracing` filter for a log on stderr, such as `info` or `netmod_ofi=debug`.",
        apply: |it, text| {
            let filter = text.parse().map_err(|_| "a filter such as info or netmod_ofi=debug");
            set(&mut it.log, filter.map(Some).map_err(Into::into))
        },
    },
    Setting {
        name: "RANKWIRE_STATS",
        default: "0",
        help: "Print messages and bytes per route on stderr when the rank finalizes.",
        apply: |it, text| set(&mut it.stats, switch(text)),
    },
    Setting {
        name: "RANKWIRE_NODE",
        default: "",
        help: "Ranks of one machine count as one node only if this is the same on both.",
        apply: |it, text| set(&mut it.node, Ok(text.to_owned())),
    },
    Setting {
        name: "RANKWIRE_STAGING_CHUNK",
        default: "1MiB",
        help: "The size of a pinned staging chunk.",
        apply: |it, text| set(&mut it.staging_chunk, size(text, 4 << 10..=1 << 30)),
    },
    Setting {
        name: "RANKWIRE_STAGING_CHUNKS",
        default: "8",
        help: "Staging chunks for sending, and as many for receiving.",
        apply: |it, text| set(&mut it.staging_chunks, count(text, 1..=1024)),
    },
    Setting {
        name: "RANKWIRE_UNEXPECTED_BYTES",
        default: "96MiB",
        help: "The most memory in which a rank keeps messages whose receives are not yet posted. \
               Its senders share it as they need. The job uses the lowest value of any rank.",
        apply: |it, text| set(&mut it.unexpected_bytes, size(text, 64 << 10..=8 << 30)),
    },
    Setting {
        name: "RANKWIRE_WORKERS",
        default: "auto",
        help: "The most engines, each with its own lock, that a rank's threads spread over. `auto`: \
               one, and one more for each core if it has several. The job uses the lowest of any rank.",
        apply: |it, text| set(&mut it.workers, count_or_auto(text, MOST_WORKERS)),
    },
    Setting {
        name: "RANKWIRE_LIBFABRIC",
        default: "",
        help: "The libfabric file, or its folder, if the loader should not look for it.",
        apply: |it, text| set(&mut it.ofi.library, Ok(Some(PathBuf::from(text)))),
    },
    Setting {
        name: "RANKWIRE_NICS",
        default: "",
        help: "The NICs or TCP interfaces that a node's ranks share out, such as `mlx5_0,mlx5_3`. \
               By default, all the fastest NICs of the best provider.",
        apply: |it, text| set(&mut it.ofi.nics, names(text)),
    },
    Setting {
        name: "RANKWIRE_NICS_PER_RANK",
        default: "auto",
        help: "How many NICs a rank spreads its large messages over. `auto`: the nearest, and up to \
               three more that are as near and would otherwise be idle.",
        apply: |it, text| {
            set(&mut it.ofi.nics_per_rank, count_or_auto(text, netmod_ofi::MOST_RAILS))
        },
    },
    Setting {
        name: "RANKWIRE_REGISTRATION_CACHE_BYTES",
        default: "2GiB",
        help: "The most GPU memory that stays registered with libfabric while unused.",
        apply: |it, text| set(&mut it.ofi.cache_bytes, size(text, 0..=1 << 50)),
    },
    Setting {
        name: "RANKWIRE_CONNECT_TIMEOUT",
        default: "20",
        help: "Seconds for which a peer's address may stay unreachable.",
        apply: |it, text| {
            let seconds = count(text, 1..=86_400).map(|it| Duration::from_secs(it as u64));
            set(&mut it.ofi.connect_timeout, seconds)
        },
    },
    Setting {
        name: "RANKWIRE_ACCEPT_TIMEOUT",
        default: "180",
        help: "Seconds for which `MPI_Comm_connect` waits to be accepted, and `MPI_Comm_spawn` for \
               ranks that have begun `MPI_Init` to connect.",
        apply: |it, text| {
            let seconds = count(text, 1..=1 << 30).map(|it| Duration::from_secs(it as u64));
            set(&mut it.accept_timeout, seconds)
        },
    },
    Setting {
        name: "RANKWIRE_NAMES",
        default: "",
        help: "A folder in which `MPI_Publish_name` keeps names, so that jobs that were started \
               separately share them.",
        apply: |it, text| {
            set(&mut it.names, std::path::absolute(text).map(Some).map_err(|_| "a folder".into()))
        },
    },
    Setting {
        name: "RANKWIRE_CROSS_PROCESS_COPY",
        default: "1",
        help: "Copy large host messages straight between the processes of a node.",
        apply: |it, text| set(&mut it.shm.cross_process_copy, switch(text)),
    },
    Setting {
        name: "RANKWIRE_IPC",
        default: "1",
        help: "Copy straight between the GPU buffers of a node's ranks.",
        apply: |it, text| set(&mut it.shm.ipc, switch(text)),
    },
    Setting {
        name: "RANKWIRE_SHARE_CURRENT_POOL",
        default: "0",
        help: "At start-up, give each CUDA device a current pool that peers can map, so that memory \
               from `cudaMallocAsync` goes by IPC. CUDA never shrinks such a pool.",
        apply: |it, text| set(&mut it.shares_current_pools, switch(text)),
    },
    Setting {
        name: "RANKWIRE_IPC_CACHE_ENTRIES",
        default: "256",
        help: "The most GPU allocations of peers that stay mapped while unused.",
        apply: |it, text| set(&mut it.shm.ipc_cache_entries, count(text, 1..=1 << 20)),
    },
    Setting {
        name: "RANKWIRE_IPC_CACHE_BYTES",
        default: "4GiB",
        help: "The most bytes of them. The latest stays even if it alone is larger.",
        apply: |it, text| set(&mut it.shm.ipc_cache_bytes, size(text, 0..=1 << 50)),
    },
];

/// Variables that the launcher sets for ranks to read.
const FROM_LAUNCHER: &[&str] =
    &["RANKWIRE_RANK", "RANKWIRE_SIZE", "RANKWIRE_LOCAL_RANK", "RANKWIRE_TRACE"];

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::parse(crate::tools::with_overrides(std::env::vars_os()))
    }

    pub fn parse(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for setting in TABLE {
            settings.apply(setting, setting.default)?;
        }
        for (name, value) in variables {
            let name = name.to_string_lossy();
            if let Some(setting) = TABLE.iter().find(|setting| setting.name == name) {
                settings.apply(setting, value.to_string_lossy().trim())?;
            } else if name == "RANKWIRE_TRACE" {
                settings.trace = value == "1";
            } else if name.to_ascii_uppercase().starts_with("RANKWIRE_")
                && !FROM_LAUNCHER.contains(&&*name)
            {
                settings.unknown.push(unknown(&name));
            }
        }
        settings.ofi.hmem = settings.hmem != Hmem::Off;
        Ok(settings)
    }

    /// An empty value counts as none.
    fn apply(&mut self, setting: &Setting, value: &str) -> Result<()> {
        if value.is_empty() {
            return Ok(());
        }
        (setting.apply)(self, value).map_err(|expected| {
            let Setting { name, help, .. } = setting;
            let text = format!("{name} is {value:?}, but must be {expected}. {help}");
            Error::new(ErrorKind::Setting, text)
        })
    }
}

fn unknown(name: &str) -> String {
    let typed = name.to_ascii_uppercase();
    let names = TABLE.iter().map(|setting| setting.name).chain(FROM_LAUNCHER.iter().copied());
    let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, &typed));
    format!("{name} is not a setting and has no effect; did you mean {}?", nearest.unwrap_or(""))
}

fn switch(text: &str) -> Result<bool, Expected> {
    match &*text.to_ascii_lowercase() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("1 or 0 (or on/off, yes/no, true/false)".into()),
    }
}

fn hmem(text: &str) -> Result<Hmem, Expected> {
    match switch(text) {
        Ok(true) => Ok(Hmem::On),
        Ok(false) => Ok(Hmem::Off),
        Err(_) if text.eq_ignore_ascii_case("auto") => Ok(Hmem::Auto),
        Err(expected) => Err(format!("auto, {expected}")),
    }
}

fn transport(text: &str) -> Result<TransportChoice, Expected> {
    match &*text.to_ascii_lowercase() {
        "auto" => Ok(TransportChoice::Auto),
        "ofi" => Ok(TransportChoice::Ofi),
        "shm" => Ok(TransportChoice::Shm),
        _ => Err("auto, ofi or shm".into()),
    }
}

fn count(text: &str, range: RangeInclusive<usize>) -> Result<usize, Expected> {
    let count = text.parse().ok().filter(|count| range.contains(count));
    count.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

fn count_or_auto(text: &str, most: usize) -> Result<Option<usize>, Expected> {
    let given = (!text.eq_ignore_ascii_case("auto")).then(|| count(text, 1..=most));
    given.transpose().map_err(|expected| format!("auto or {expected}"))
}

fn names(text: &str) -> Result<Vec<String>, Expected> {
    let parts = text.split(|it: char| it == ',' || it == ';' || it.is_whitespace());
    let names: Vec<_> = parts.filter(|name| !name.is_empty()).map(Into::into).collect();
    if names.is_empty() { Err("names with commas between them".into()) } else { Ok(names) }
}

fn size(text: &str, range: RangeInclusive<usize>) -> Result<usize, Expected> {
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    size.map(|size| size as usize).filter(|size| range.contains(size)).ok_or_else(|| {
        format!("a size such as 256KiB, from {} to {} bytes", range.start(), range.end())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, value: &str) -> Result<Settings> {
        Settings::parse([(name.into(), value.into())])
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["0", "off", "No", " FALSE\r"] {
            assert_eq!(parse("RANKWIRE_HMEM", text).unwrap().hmem, Hmem::Off);
        }
        for text in ["", "Auto"] {
            assert_eq!(parse("RANKWIRE_HMEM", text).unwrap().hmem, Hmem::Auto);
        }
        for text in ["a,b", " a, b,\r", "a b", "a;b"] {
            assert_eq!(parse("RANKWIRE_NICS", text).unwrap().ofi.nics, ["a", "b"]);
        }
        for text in ["262144", "256k", "256 KiB", "0.25M"] {
            assert_eq!(parse("RANKWIRE_STAGING_CHUNK", text).unwrap().staging_chunk, 256 << 10);
        }
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_takes() {
        let error = parse("RANKWIRE_TRANSPORT", "tcp").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setting);
        assert!(error.to_string().starts_with("RANKWIRE_TRANSPORT is \"tcp\", but must be auto,"));
        for text in ["0", "-1", "many", "99999999999999999999"] {
            assert!(parse("RANKWIRE_STAGING_CHUNKS", text).is_err(), "{text}");
            assert!(parse("RANKWIRE_STAGING_CHUNK", text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_unknown_name_gets_the_nearest() {
        for name in ["RANKWIRE_HMME", "rankwire_hmem"] {
            assert!(parse(name, "1").unwrap().unknown[0].ends_with("mean RANKWIRE_HMEM?"));
        }
        assert!(parse("RANKWIRE_RANK", "1").unwrap().unknown.is_empty());
    }
}
