//! Deals a job's ranks out to hosts.

use std::collections::HashSet;

use super::hostfile::Entry;
use super::job::{Host, MOST_RANKS};

/// What one program of the job asks for.
pub struct Request {
    /// Without a number, it fills the slots of its hosts.
    pub ranks: Option<usize>,
    /// Without hosts, it goes on where the program before it stopped.
    pub hosts: Option<Vec<Entry>>,
    pub per_host: Option<usize>,
}

/// The places given out so far.
pub struct Placement {
    pub hosts: Vec<Host>,
    /// For each rank, the index of its host.
    pub of_rank: Vec<usize>,
    /// The first is this machine's proper name.
    own_names: Vec<String>,
    loads: Vec<usize>,
    list: Option<Vec<Entry>>,
    per_host: Option<usize>,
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

impl Placement {
    pub fn new(own_names: Vec<String>) -> Placement {
        let (hosts, of_rank, loads) = (Vec::new(), Vec::new(), Vec::new());
        Placement { hosts, of_rank, own_names, loads, list: None, per_host: None, turn: (0, 0) }
    }

    /// Places the next program, and says how many ranks it has. Entries take turns, each filling
    /// its slots, and the first follows the last.
    pub fn add(&mut self, request: Request) -> Result<usize, String> {
        if request.hosts.is_some() || request.per_host.is_some() {
            self.turn = (0, 0);
        }
        self.list = request.hosts.or(self.list.take());
        self.per_host = request.per_host.or(self.per_host);
        let entries = self.entries();
        let ranks = request.ranks.unwrap_or_else(|| entries.iter().map(|entry| entry.slots).sum());
        let size = self.of_rank.len() + ranks;
        if size > MOST_RANKS {
            return Err(format!("a job has at most {MOST_RANKS} ranks, not {size}"));
        }
        let mut refusals = 0;
        while self.of_rank.len() < size {
            let (index, taken) = self.turn;
            let entry = &entries[index];
            if taken < entry.slots && self.seat(entry) {
                (self.turn.1, refusals) = (taken + 1, 0);
                continue;
            }
            (self.turn, refusals) = (((index + 1) % entries.len(), 0), refusals + 1);
            if refusals > entries.len() {
                let room = self.of_rank.len();
                return Err(format!("the hosts' max_slots allow {room} ranks, not {size}"));
            }
        }
        Ok(ranks)
    }

    /// The list in force, with one spelling for each host, and `-ppn` applied.
    fn entries(&self) -> Vec<Entry> {
        let here = || vec![Entry { name: self.own_names[0].clone(), slots: 1, most: None }];
        let mut entries = self.list.clone().unwrap_or_else(here);
        let mut seen = HashSet::new();
        entries.retain_mut(|entry| {
            if self.own_names.iter().any(|own| own.eq_ignore_ascii_case(&entry.name)) {
                entry.name.clone_from(&self.own_names[0]);
            }
            let is_first = seen.insert(entry.name.to_ascii_lowercase());
            entry.slots = self.per_host.unwrap_or(entry.slots);
            is_first || self.per_host.is_none()
        });
        entries
    }

    /// Gives the next rank to `entry`'s host, unless that is full.
    fn seat(&mut self, entry: &Entry) -> bool {
        let known = self.hosts.iter().position(|host| host.name.eq_ignore_ascii_case(&entry.name));
        let host = known.unwrap_or_else(|| {
            let is_local = entry.name == self.own_names[0];
            self.hosts.push(Host { name: entry.name.clone(), is_local });
            self.loads.push(0);
            self.hosts.len() - 1
        });
        let has_room = entry.most.is_none_or(|most| self.loads[host] < most);
        if has_room {
            self.loads[host] += 1;
            self.of_rank.push(host);
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::super::hostfile::parse_list;
    use super::*;

    /// Each program is (ranks, hosts, ranks per host), with 0 and "" for what is not given.
    fn place(programs: &[(usize, &str, usize)]) -> Result<String, String> {
        let mut placement = Placement::new(vec!["m".into(), "localhost".into()]);
        for &(ranks, hosts, per_host) in programs {
            let [ranks, per_host] = [ranks, per_host].map(|count| (count > 0).then_some(count));
            placement.add(Request { ranks, hosts: parse_list(hosts).ok(), per_host })?;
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
