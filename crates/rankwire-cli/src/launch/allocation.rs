//! Finds the hosts that a batch system has given to the job that the launcher runs in.

use std::path::Path;

use super::hostfile::{self, Entry, check_name};
use super::slurm;

/// The allocation's hosts and their slots. `None` outside an allocation.
pub fn hosts(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Vec<Entry>>, String> {
    let set = |name| Some((name, lookup(name).filter(|value| !value.is_empty())?));
    let (variable, entries) = if let Some(entries) = slurm::allocation(&lookup)? {
        return Ok(Some(entries));
    } else if let Some((name, path)) = set("PBS_NODEFILE") {
        // A host has one line for each slot.
        (name, hostfile::read(Path::new(&path)))
    } else if let Some((name, list)) = set("LSB_MCPU_HOSTS") {
        (name, list.split_whitespace().collect::<Vec<_>>().chunks(2).map(host_and_slots).collect())
    } else if let Some((name, path)) = set("PE_HOSTFILE") {
        // The queue and the processors follow.
        let line =
            |line: &str| host_and_slots(&line.split_whitespace().take(2).collect::<Vec<_>>());
        (name, hostfile::read_lines(Path::new(&path), "host file", line))
    } else {
        return Ok(None);
    };
    let explain = |why| {
        format!("cannot use {variable} from the batch system: {why}; name the hosts with --host")
    };
    entries.and_then(|entries| hostfile::some(entries, "it")).map(Some).map_err(explain)
}

fn host_and_slots(words: &[&str]) -> Result<Entry, String> {
    let [name, slots] = words else { return Err("a host has no number of slots".into()) };
    check_name(name)?;
    Ok(Entry::new(name, hostfile::count(slots)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variable: &str, text: &str) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let value = if variable.ends_with("FILE") { file.path().to_str().unwrap() } else { text };
        let entries = hosts(|name| (name == variable).then(|| value.to_owned()))?.unwrap();
        Ok(entries.iter().map(|entry| entry.name.repeat(entry.slots)).collect())
    }

    #[test]
    fn pbs_lsf_and_grid_engine_give_hosts_and_slots() {
        assert_eq!(read("PBS_NODEFILE", "a\na\nb\n").unwrap(), "aab");
        assert_eq!(read("LSB_MCPU_HOSTS", "a 2 b 1 ").unwrap(), "aab");
        assert_eq!(
            read("PE_HOSTFILE", "a 2 all.q@a UNDEFINED\r\n\nb 1 all.q@b 0,1:0,2\n").unwrap(),
            "aab"
        );
    }

    #[test]
    fn an_allocation_that_makes_no_sense_names_its_variable() {
        for (variable, text, words) in [
            ("PBS_NODEFILE", "", "names no host"),
            ("LSB_MCPU_HOSTS", "a 2 b", "no number of slots"),
            ("LSB_MCPU_HOSTS", "-a 2", "not a host's name"),
            ("PE_HOSTFILE", "a 1 q\nb two q\n", "line 2"),
        ] {
            let error = read(variable, text).unwrap_err();
            assert!(error.contains(variable) && error.contains(words), "{error}");
        }
    }
}
