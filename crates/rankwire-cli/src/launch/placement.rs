//! Deals a job's ranks out to hosts.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::hostfile::Entry;
use super::job::{Host, MOST_RANKS};
use super::policy::Binding;
use super::topology::{Cpus, Level};

/// Departures from filling each host's slots in turn. Each holds for the later programs too.
#[derive(Clone, Copy, Default)]
pub struct Dealing {
    /// Hosts get one rank at a time.
    pub by_host: bool,
    /// Each entry of the list gets one rank.
    pub by_line: bool,
    pub not_here: bool,
    /// No host gets more ranks than it has slots.
    pub within_slots: bool,
    /// Without a list of hosts, this one has a slot for each core.
    pub fills_cores: bool,
}

/// What one program of the job asks for.
pub struct Request<'a> {
    /// Without a number, it fills the slots of its hosts.
    pub ranks: Option<usize>,
    /// Without hosts, it goes on where the program before it stopped.
    pub hosts: Option<Vec<Entry>>,
    /// So many ranks for each host, or for each socket or the like, whatever the slots.
    pub per_group: Option<(usize, Level)>,
    pub dealing: Dealing,
    pub binding: &'a Binding,
}

/// A job's list of hosts, and how many ranks have had a turn in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Slots {
    pub list: Option<Vec<Entry>>,
    pub taken: usize,
}

impl Slots {
    pub fn count(&self) -> usize {
        self.list.iter().flatten().map(|entry| entry.slots).sum()
    }
}

/// The places given out so far.
pub struct Placement {
    pub hosts: Vec<Host>,
    /// For each rank, the index of its host.
    pub of_rank: Vec<usize>,
    /// The first is this machine's proper name.
    own_names: Vec<String>,
    /// Each host's index, by its name in lower case and its port.
    indices: HashMap<(String, Option<u16>), usize>,
    loads: Vec<usize>,
    pub slots: Slots,
    per_group: Option<(usize, Level)>,
    dealing: Dealing,
    /// The entry whose turn it is, and how many ranks it has had in this turn.
    turn: (usize, usize),
}

/// The names by which a user may mean this machine.
pub fn own_names() -> Vec<String> {
    let full = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let short = full.split('.').next().unwrap_or_default().to_owned();
    let fixed = ["localhost", "127.0.0.1", "::1"].map(str::to_owned);
    [full, short].into_iter().chain(fixed).chain(std::env::var("SLURMD_NODENAME")).collect()
}

fn identity(entry: &Entry) -> (String, Option<u16>) {
    (entry.name.to_ascii_lowercase(), entry.port)
}

/// One entry for each host, with the slots of all that name it.
fn merged(entries: Vec<Entry>) -> Vec<Entry> {
    let (mut hosts, mut places) = (Vec::<Entry>::new(), HashMap::new());
    for entry in entries {
        let place = *places.entry(identity(&entry)).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(host) => host.slots += entry.slots,
            None => hosts.push(entry),
        }
    }
    hosts
}

/// Entries of one slot, in which the hosts take turns, until there are `count` or none has a slot left.
fn interleaved(mut hosts: Vec<Entry>, count: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    for round in 1.. {
        hosts.retain(|host| host.slots >= round);
        if hosts.is_empty() || entries.len() >= count {
            break;
        }
        entries.extend(hosts.iter().map(|host| Entry { slots: 1, ..host.clone() }));
    }
    entries
}

impl Placement {
    /// It goes on after the slots that are taken.
    pub fn new(own_names: Vec<String>, slots: Slots) -> Placement {
        let mut turn = (0, slots.taken % slots.count().max(1));
        for entry in slots.list.iter().flatten() {
            let Some(left) = turn.1.checked_sub(entry.slots) else { break };
            turn = (turn.0 + 1, left);
        }
        Placement {
            hosts: Vec::new(),
            of_rank: Vec::new(),
            own_names,
            indices: HashMap::new(),
            loads: Vec::new(),
            slots,
            per_group: None,
            dealing: Dealing::default(),
            turn,
        }
    }

    /// Places the next program, and says how many ranks it has. Entries take turns, each filling
    /// its slots, and the first follows the last.
    pub fn add(&mut self, request: Request) -> Result<usize, String> {
        if request.hosts.is_some() || request.per_group.is_some() {
            self.turn = (0, 0);
        }
        if request.hosts.is_some() {
            self.slots = Slots { list: request.hosts, taken: 0 };
        }
        self.per_group = request.per_group.or(self.per_group);
        self.dealing.by_host |= request.dealing.by_host;
        self.dealing.by_line |= request.dealing.by_line;
        self.dealing.not_here |= request.dealing.not_here;
        self.dealing.within_slots |= request.dealing.within_slots;
        self.dealing.fills_cores |= request.dealing.fills_cores;
        let mut entries = self.entries(request.ranks, request.binding)?;
        let ranks = request.ranks.unwrap_or_else(|| entries.iter().map(|entry| entry.slots).sum());
        let size = self.of_rank.len() + ranks;
        if size > MOST_RANKS {
            return Err(format!("a job has at most {MOST_RANKS} ranks, not {size}"));
        }
        self.slots.taken += ranks;
        if self.dealing.by_host {
            entries = interleaved(entries, size);
        }
        let mut refusals = 0;
        while self.of_rank.len() < size {
            let (index, taken) = self.turn;
            let entry = &entries[index % entries.len()];
            if taken < entry.slots && self.seat(entry) {
                (self.turn.1, refusals) = (taken + 1, 0);
                continue;
            }
            (self.turn, refusals) = ((index % entries.len() + 1, 0), refusals + 1);
            if refusals > entries.len() {
                let limit = if self.dealing.within_slots { "slots" } else { "max_slots" };
                return Err(format!(
                    "the hosts' {limit} allow {} ranks, not {size}",
                    self.of_rank.len()
                ));
            }
        }
        Ok(ranks)
    }

    /// The list in force, with one spelling for this host, and the slots that the flags leave.
    fn entries(&self, ranks: Option<usize>, binding: &Binding) -> Result<Vec<Entry>, String> {
        let Dealing { by_host, by_line, not_here, within_slots, fills_cores } = self.dealing;
        let count = |level| Cpus::allowed().groups(level).len().max(1);
        let ranks_that_fit = || (count(binding.unit()) / binding.width.unwrap_or(1)).max(1);
        let own_slots = || if fills_cores || within_slots { ranks_that_fit() } else { 1 };
        let here = || vec![Entry::new(&self.own_names[0], own_slots())];
        let mut entries = self.slots.list.clone().unwrap_or_else(here);
        for entry in &mut entries {
            if self.own_names.iter().any(|own| own.eq_ignore_ascii_case(&entry.name))
                && is_plain(entry)
            {
                (entry.name, entry.port) = (self.own_names[0].clone(), None);
            }
            entry.slots = if by_line { 1 } else { entry.slots };
        }
        // Only then is this host taken to be like the others.
        let is_among_them = entries.iter().any(|entry| self.is_local(entry));
        entries.retain(|entry| !(not_here && self.is_local(entry)));
        if entries.iter().all(|entry| entry.slots == 0) {
            return Err("the job is to leave this host out, but has no other host".into());
        }
        let limits_width = binding.width.is_some() && is_among_them && !by_line;
        if by_host || within_slots || limits_width || self.per_group.is_some() {
            entries = merged(entries);
        }
        let each = match self.per_group {
            None => None,
            Some((each, Level::Host)) => Some(each),
            Some((each, level)) if is_among_them => Some(each * count(level)),
            Some((each, _)) => {
                let unknown =
                    "the launcher is on none of the hosts, and cannot count their parts; add -n";
                Some(ranks.ok_or(unknown)?.div_ceil(entries.len()).next_multiple_of(each))
            }
        };
        let room = if limits_width { ranks_that_fit() } else { usize::MAX };
        for entry in &mut entries {
            entry.most = if within_slots { Some(entry.slots) } else { entry.most };
            entry.slots = each.unwrap_or(entry.slots.min(room));
        }
        Ok(entries)
    }

    fn is_local(&self, entry: &Entry) -> bool {
        entry.name == self.own_names[0] && entry.port.is_none()
    }

    /// Gives the next rank to `entry`'s host, unless that is full.
    fn seat(&mut self, entry: &Entry) -> bool {
        let host = *self.indices.entry(identity(entry)).or_insert(self.hosts.len());
        if host == self.hosts.len() {
            self.hosts.push(Host {
                name: entry.name.clone(),
                port: entry.port,
                is_local: self.is_local(entry),
            });
            self.loads.push(0);
        }
        let has_room = entry.most.is_none_or(|most| self.loads[host] < most);
        if has_room {
            self.loads[host] += 1;
            self.of_rank.push(host);
        }
        has_room
    }
}

/// With a port of its own, `localhost` leads somewhere else, such as into a container.
fn is_plain(entry: &Entry) -> bool {
    entry.port.is_none() || !["localhost", "127.0.0.1", "::1"].contains(&&*entry.name)
}

#[cfg(test)]
mod tests {
    use super::super::hostfile::parse_list;
    use super::*;

    /// Each program is (ranks, hosts, ranks per host), with 0 and "" for what is not given.
    fn place(programs: &[(usize, &str, usize)]) -> Result<String, String> {
        let mut placement = Placement::new(vec!["m".into(), "localhost".into()], Slots::default());
        for &(ranks, hosts, per_host) in programs {
            let [ranks, per_host] = [ranks, per_host].map(|count| (count > 0).then_some(count));
            let (hosts, per_group) = (parse_list(hosts).ok(), per_host.map(|it| (it, Level::Host)));
            let (dealing, binding) = (Dealing::default(), &Binding::default());
            placement.add(Request { ranks, hosts, per_group, dealing, binding })?;
        }
        Ok(placement.of_rank.iter().map(|&host| &*placement.hosts[host].name).collect())
    }

    #[test]
    fn hosts_fill_their_slots_in_turn() {
        assert_eq!(place(&[(0, "", 0)]).unwrap(), "m");
        assert_eq!(place(&[(0, "a:2,b,A", 0)]).unwrap(), "aaba");
        assert_eq!(place(&[(7, "a:2,LocalHost", 0)]).unwrap(), "aamaama");
        assert_eq!(place(&[(0, "a:4,b,a", 2)]).unwrap(), "aabb");
    }

    #[test]
    fn a_program_without_hosts_goes_on_where_the_last_stopped() {
        assert_eq!(place(&[(1, "a:2,b:2", 0), (2, "", 0), (2, "c", 0)]).unwrap(), "aabcc");
    }

    #[test]
    fn max_slots_is_never_passed() {
        assert_eq!(place(&[(5, "a max_slots=1,b", 0)]).unwrap(), "abbbb");
        let error = place(&[(4, "a slots=1 max_slots=2,b max_slots=1", 0)]).unwrap_err();
        assert!(error.contains("allow 3 ranks, not 4"), "{error}");
    }
}
