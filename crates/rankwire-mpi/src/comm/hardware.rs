//! Splits by hardware. A rank belongs to a part of its node if it is bound within that part.

use rankwire::Communicator;
use rankwire::collective::{InPlace, Op};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{get, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::info::{self, INFOS, check_hints};

const RESOURCE_KEY: &str = "mpi_hw_resource_type";
const NODE: &str = "mpi_shared_memory";

/// The parts of a node by their names in hwloc, from the largest.
const PARTS: [&str; 8] =
    ["Machine", "Package", "NUMANode", "L3Cache", "L2Cache", "L1Cache", "Core", "PU"];

/// The number, on its node, of the part that a CPU is in. `folder` is the CPU's in sysfs.
fn instance(part: &str, cpu: usize, folder: &str) -> Option<usize> {
    let first_number = |file: &str| {
        let text = std::fs::read_to_string(format!("{folder}/{file}")).ok()?;
        text.split(|it: char| !it.is_ascii_digit()).next()?.parse::<usize>().ok()
    };
    let cache = |level| {
        let index =
            (0..8).find(|it| first_number(&format!("cache/index{it}/level")) == Some(level))?;
        first_number(&format!("cache/index{index}/shared_cpu_list"))
    };
    match part {
        "Machine" => Some(0),
        "Package" => first_number("topology/physical_package_id"),
        "NUMANode" => std::fs::read_dir(folder)
            .ok()?
            .flatten()
            .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()),
        "L3Cache" => cache(3),
        "L2Cache" => cache(2),
        "L1Cache" => cache(1),
        "Core" => first_number("topology/thread_siblings_list"),
        _ => Some(cpu),
    }
}

/// The one instance of a part that this rank may run in, if there is one.
fn own_instance(part: &str) -> Option<usize> {
    let allowed = sched_getaffinity(None).ok()?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let mut all = cpus.map(|cpu| instance(part, cpu, &format!("/sys/devices/system/cpu/cpu{cpu}")));
    all.next()?.filter(|&first| all.all(|other| other == Some(first)))
}

/// Takes the spellings of the standard, MPICH and Open MPI.
fn part_named(name: &str) -> Option<&'static str> {
    let name = name.trim().to_ascii_lowercase();
    let name = match name.strip_prefix("hwloc://").unwrap_or(&name) {
        NODE | "node" | "host" => "machine",
        "socket" | "processor" => "package",
        "numa" => "numanode",
        "hwthread" | "cpu" => "pu",
        other => other,
    };
    PARTS.into_iter().find(|part| part.eq_ignore_ascii_case(name))
}

fn hint(info: Handle, key: &str) -> Option<String> {
    String::from_utf8(info::hint(info, key).ok()??).ok()
}

/// The largest part that divides the ranks, and this rank's share of them.
fn split_unguided(ranks: &Communicator, key: i64) -> Result<Option<(Communicator, &'static str)>> {
    let node = ranks.split_by_node()?;
    for part in PARTS {
        let made = node.split_some(own_instance(part), key)?;
        let mut divides = u8::from(made.as_ref().is_some_and(|it| it.size() < ranks.size()));
        node.allreduce(InPlace, &mut divides, Op::Max)?;
        if divides != 0 {
            return Ok(made.map(|made| (made, part)));
        }
    }
    Ok(None)
}

pub fn comm_split_type(
    comm: Handle,
    kind: i32,
    key: i32,
    info: Handle,
    new: Ptr<Handle>,
) -> Result {
    let (comm, key) = (check_hints(info).and(get(comm))?, i64::from(key));
    let is_known = matches!(kind, UNDEFINED | COMM_TYPE_SHARED..=COMM_TYPE_RESOURCE_GUIDED);
    ensure!(is_known, ERR_ARG, "{kind} is no MPI_COMM_TYPE_ value");
    new.check()?;
    let (ranks, is_guided) =
        (&comm.ranks, matches!(kind, COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED));
    let names_set =
        |name| kind == COMM_TYPE_RESOURCE_GUIDED && info::has_hint(info, "mpi_pset_name", name);
    let set =
        [("mpi://WORLD", 0), ("mpi://SELF", ranks.rank())].into_iter().find(|it| names_set(it.0));
    let part = match kind {
        COMM_TYPE_SHARED => Some(PARTS[0]),
        _ => hint(info, RESOURCE_KEY).filter(|_| is_guided).and_then(|name| part_named(&name)),
    };
    // Ranks that pass MPI_UNDEFINED must make the same collectives as the others.
    let mut needs_all =
        u8::from(ranks.is_inter() || set.is_some() || kind == COMM_TYPE_HW_UNGUIDED);
    if !ranks.is_inter() {
        ranks.allreduce(InPlace, &mut needs_all, Op::Max)?;
    }
    if needs_all == 0 {
        let made = ranks.split_by_node()?.split_some(part.and_then(own_instance), key)?;
        return publish(made.map(|ranks| comm.child(ranks)), new);
    }
    let color = match set {
        Some((_, color)) => Some(color),
        None if kind == COMM_TYPE_HW_UNGUIDED => Some(0),
        None => part
            .and_then(own_instance)
            .map(|instance| ranks.node_among_jobs() as usize ^ instance << 32),
    };
    let mut made = ranks.split_some(color, key)?;
    if let Some(ranks) = made.take_if(|it| kind == COMM_TYPE_HW_UNGUIDED && !it.is_inter())
        && let Some((ranks, part)) = split_unguided(&ranks, key)?
    {
        made = Some(ranks);
        // A null or predefined info object cannot be told.
        let _ = INFOS.with(info, |info| {
            info.retain(|entry| entry.0 != RESOURCE_KEY.as_bytes());
            info.push((RESOURCE_KEY.into(), format!("hwloc://{part}").into()));
        });
    }
    publish(made.map(|ranks| comm.child(ranks)), new)
}

pub fn get_hw_resource_info(new: Ptr<Handle>) -> Result {
    let entry =
        |part| (format!("hwloc://{part}").into(), own_instance(part).is_some().to_string().into());
    INFOS.publish(PARTS.map(entry).into(), new)
}
