//! Reads Open MPI's rank files, whose lines look like `rank 0=node1 slot=1:0-3`.

use std::collections::BTreeMap;
use std::path::Path;

use super::hostfile::{self, Entry};
use super::policy::{Cores, cpu_list};

const SPELLING: &str = "write `rank 0=HOST slot=0-3`, or `slot=SOCKET:CORES`";

/// Each rank's host and cores. `+n2` is the third of `hosts`.
pub fn read(path: &Path, hosts: &[Entry]) -> Result<(Vec<Entry>, Vec<Cores>), String> {
    let (mut names, mut ranks) = (Vec::new(), BTreeMap::new());
    names.extend(hosts.chunk_by(|a, b| a.name == b.name).map(|run| &run[0]));
    hostfile::read_lines(path, "rank file", |line| {
        let (rank, seat) = parse_line(&line.to_ascii_lowercase(), &names)?;
        ranks.insert(rank, seat).map_or(Ok(()), |_| Err(format!("rank {rank} is given twice")))
    })?;
    match (0..ranks.len().max(1)).find(|rank| !ranks.contains_key(rank)) {
        Some(rank) => Err(format!("{} has no line for rank {rank}", path.display())),
        None => Ok(ranks.into_values().unzip()),
    }
}

fn parse_line(line: &str, hosts: &[&Entry]) -> Result<(usize, (Entry, Cores)), String> {
    let spaced = line.replace('=', " = ");
    let words: Vec<_> = spaced.split_whitespace().collect();
    let ["rank", rank, "=", host, "slot" | "slots", "=", slot @ ..] = &words[..] else {
        return Err(SPELLING.into());
    };
    let entry = match host.strip_prefix("+n") {
        Some(index) => {
            let found = index.parse().ok().and_then(|index: usize| hosts.get(index));
            let refusal = || format!("{host} is not among the job's {} hosts", hosts.len());
            Entry { slots: 1, most: None, ..(*found.ok_or_else(refusal)?).clone() }
        }
        None => hostfile::check_name(host).map(|()| Entry::new(host, 1))?,
    };
    let list = |text: &str| (text != "*").then(|| cpu_list(text)).transpose();
    let slot = slot.concat();
    let cores = match slot.split_once(':') {
        Some((sockets, cores)) => Cores { sockets: Some(cpu_list(sockets)?), cores: list(cores)? },
        None => Cores { sockets: None, cores: list(&slot)? },
    };
    Ok((rank.parse().map_err(|_| SPELLING)?, (entry, cores)))
}
