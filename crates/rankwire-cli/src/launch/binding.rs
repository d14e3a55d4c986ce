//! Shares out the CPUs that the launcher was given among the ranks.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// Which CPUs each rank may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Binding {
    /// An equal share of the cores each, if the ranks fit
    #[default]
    Auto,
    /// One core each, in rotation
    Core,
    /// Leave placement to the kernel
    None,
}

/// A CPU set for each rank, or nothing if ranks are to stay unbound.
pub fn plan(binding: Binding, ranks: usize) -> Vec<CpuSet> {
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    share(binding, ranks, &allowed_cores()).into_iter().map(to_set).collect()
}

/// Our CPUs grouped by core, with each package's cores next to each other.
fn allowed_cores() -> Vec<Vec<usize>> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let first_number = |file: &str| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
            let text = std::fs::read_to_string(path).ok()?;
            text.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core = first_number("thread_siblings_list").unwrap_or(cpu);
        cores.entry((first_number("physical_package_id"), core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

fn share(binding: Binding, ranks: usize, cores: &[Vec<usize>]) -> Vec<Vec<usize>> {
    match binding {
        _ if ranks == 0 => Vec::new(),
        Binding::None => Vec::new(),
        Binding::Core => cores.iter().cycle().take(ranks).cloned().collect(),
        Binding::Auto if ranks <= cores.len() => {
            let each = cores.len() / ranks;
            // Spare cores fall between the shares, which spreads the ranks evenly over packages.
            (0..ranks).map(|rank| cores[rank * cores.len() / ranks..][..each].concat()).collect()
        }
        Binding::Auto => {
            let threads: Vec<_> = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
            if ranks <= threads.len() { share(binding, ranks, &threads) } else { Vec::new() }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_four_cores(binding: Binding, ranks: usize) -> Vec<Vec<usize>> {
        share(binding, ranks, &[vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]])
    }

    #[test]
    fn auto_gives_equal_shares_of_whole_cores() {
        assert_eq!(on_four_cores(Binding::Auto, 1), [[0, 4, 1, 5, 2, 6, 3, 7]]);
        assert_eq!(on_four_cores(Binding::Auto, 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(on_four_cores(Binding::Auto, 3), [[0, 4], [1, 5], [2, 6]]);
    }

    #[test]
    fn auto_falls_back_to_hardware_threads_and_then_to_no_binding() {
        assert_eq!(on_four_cores(Binding::Auto, 5), [[0], [4], [5], [2], [3]]);
        assert!(on_four_cores(Binding::Auto, 9).is_empty());
    }

    #[test]
    fn core_goes_round_when_ranks_outnumber_cores() {
        assert_eq!(on_four_cores(Binding::Core, 5), [[0, 4], [1, 5], [2, 6], [3, 7], [0, 4]]);
    }
}
