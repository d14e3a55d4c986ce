//! Finds the hosts of the Slurm allocation that the launcher runs in.

use super::hostfile::{Entry, check_name};

/// More than any cluster has.
const MOST_NODES: usize = 200_000;

/// The allocation's hosts, each with its tasks as slots. `None` outside an allocation.
pub fn allocation(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Vec<Entry>>, String> {
    let Some(list) = lookup("SLURM_JOB_NODELIST") else { return Ok(None) };
    let refusal = |name, value: &str| {
        format!("cannot read {name}={value:?} from Slurm; name the hosts with --host")
    };
    let names = node_names(&list).ok_or_else(|| refusal("SLURM_JOB_NODELIST", &list))?;
    let slots = match lookup("SLURM_TASKS_PER_NODE") {
        None => vec![1; names.len()],
        Some(tasks) => task_counts(&tasks, names.len())
            .ok_or_else(|| refusal("SLURM_TASKS_PER_NODE", &tasks))?,
    };
    let entry = |(name, slots): (String, _)| Entry::new(&name, slots);
    Ok(Some(names.into_iter().zip(slots).map(entry).collect()))
}

/// Expands a list such as `login,rack[1-2]n[08-10,15]`.
fn node_names(list: &str) -> Option<Vec<String>> {
    let mut in_brackets = false;
    let ends_pattern = |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    let mut all = Vec::new();
    for mut pattern in list.split(ends_pattern) {
        let mut names = vec![String::new()];
        while let Some((before, rest)) = pattern.split_once('[') {
            let (ranges, after) = rest.split_once(']')?;
            let numbers = numbers(ranges)?;
            if all.len() + names.len() * numbers.len() > MOST_NODES {
                return None;
            }
            let extend = |name| numbers.iter().map(move |number| format!("{name}{before}{number}"));
            (names, pattern) = (names.iter().flat_map(extend).collect(), after);
        }
        all.extend(names.into_iter().map(|name| name + pattern));
    }
    all.iter().all(|name| check_name(name).is_ok()).then_some(all)
}

/// Expands `08-10,15`, keeping leading zeros.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), first.parse::<u32>().ok()?, last.parse().ok()?);
        if width > 20 || numbers.len() + u32::checked_sub(last, first)? as usize > MOST_NODES {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// Expands `2(x3),1`, which must cover exactly `nodes`.
fn task_counts(list: &str, nodes: usize) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        let (count, repeats) = match item.split_once("(x") {
            Some((count, repeats)) => (count, repeats.strip_suffix(')')?.parse().ok()?),
            None => (item, 1),
        };
        let count = count.parse::<u32>().ok().filter(|_| repeats <= nodes - counts.len())?;
        counts.extend(std::iter::repeat_n(count as usize, repeats));
    }
    (counts.len() == nodes && counts.iter().any(|&count| count > 0)).then_some(counts)
}

#[cfg(test)]
mod tests {
    use super::super::damage::damaged;
    use super::*;

    fn read(nodes: &str, tasks: &str) -> Result<String, String> {
        let lookup = |name: &str| Some(if name.ends_with("LIST") { nodes } else { tasks }.into());
        let spell = |entry: Entry| format!("{}/{} ", entry.name, entry.slots);
        Ok(allocation(lookup)?.unwrap().into_iter().map(spell).collect())
    }

    #[test]
    fn ranges_and_repeats_are_expanded() {
        assert_eq!(read("a,n[09-10,3]", "2(x3),1").unwrap(), "a/2 n09/2 n10/2 n3/1 ");
        assert_eq!(read("r[1-2]n[1-2]x", "8(x4)").unwrap(), "r1n1x/8 r1n2x/8 r2n1x/8 r2n2x/8 ");
    }

    #[test]
    fn lists_that_do_not_add_up_are_refused() {
        for nodes in ["", "n[1", "n[2-1]", "n[0-4000000000]", "n[1-999][1-999]"] {
            assert!(read(nodes, "1").unwrap_err().contains("SLURM_JOB_NODELIST"), "{nodes}");
        }
        for tasks in ["1", "1(x3)", "0(x2)", "1(x99999999999)"] {
            assert!(read("a,b", tasks).unwrap_err().contains("SLURM_TASKS_PER_NODE"), "{tasks}");
        }
    }

    #[test]
    fn damaged_lists_give_hosts_or_name_the_variable() {
        for (seed, bytes) in damaged(b"a,r[1-2]n[09-10,3] 2(x6),1", 3000) {
            let text = String::from_utf8_lossy(&bytes);
            let (nodes, tasks) = text.split_once(' ').unwrap_or((&text, "1"));
            let fits = read(nodes, tasks).map_or_else(|e| e.contains("SLURM_"), |ok| ok.len() > 2);
            assert!(fits, "seed {seed}");
        }
    }
}
