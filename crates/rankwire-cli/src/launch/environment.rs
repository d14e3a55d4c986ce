//! The variables that ranks get, and those that travel to other hosts.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use super::job::{Job, Program};
use super::placement::Slots;
use super::step;

/// The settings of the library and of libfabric, which must agree on all hosts.
const FORWARDED: [&str; 2] = ["RANKWIRE_", "FI_"];

/// What describes this host or this login, and would mislead on another.
const NEVER_FORWARDED: [&str; 7] = [
    "HOSTNAME",
    "DISPLAY",
    "SSH_",
    "XDG_RUNTIME_DIR",
    "SLURMD_",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

/// Our names for a rank's place, and those of Hydra, Open MPI, MVAPICH and PALS, which wrapper
/// scripts and frameworks read to pick a GPU.
const RANK: &str = "RANKWIRE_RANK PMI_RANK OMPI_COMM_WORLD_RANK MV2_COMM_WORLD_RANK";
const SIZE: &str = "RANKWIRE_SIZE PMI_SIZE OMPI_COMM_WORLD_SIZE MV2_COMM_WORLD_SIZE";
const LOCAL_RANK: &str = "RANKWIRE_LOCAL_RANK MPI_LOCALRANKID OMPI_COMM_WORLD_LOCAL_RANK \
    OMPI_COMM_WORLD_NODE_RANK MV2_COMM_WORLD_LOCAL_RANK PMI_LOCAL_RANK PALS_LOCAL_RANKID";
const LOCAL_SIZE: &str = "MPI_LOCALNRANKS OMPI_COMM_WORLD_LOCAL_SIZE MV2_COMM_WORLD_LOCAL_SIZE \
    PMI_LOCAL_SIZE PALS_LOCAL_SIZE";

/// A rank's place in its job.
pub struct Place {
    pub rank: usize,
    pub local_rank: usize,
    pub local_size: usize,
}

pub fn starts_with_any(name: &OsStr, stems: &[&str]) -> bool {
    stems.iter().any(|stem| name.as_bytes().starts_with(stem.as_bytes()))
}

/// The job with what another host cannot inherit: our directory and settings.
pub fn exported(job: &Job) -> io::Result<Job> {
    let is_forwarded = |name: &OsStr| match job.uses_srun {
        true => starts_with_any(name, &step::FOR_RANKS_ONLY),
        false if job.forward_everything => !starts_with_any(name, &NEVER_FORWARDED),
        false => starts_with_any(name, &FORWARDED),
    };
    let inherited = std::env::vars_os().filter(|(name, _)| is_forwarded(name));
    let variables = inherited.chain(job.variables.iter().cloned()).collect();
    let mut job = Job {
        variables,
        directory: std::env::current_dir()?.into(),
        slots: Slots::default(),
        ..job.clone()
    };
    for program in &mut job.programs {
        program.directory.get_or_insert_with(|| job.directory.clone());
    }
    Ok(job)
}

/// The value that every rank of `job` on this host gets, unless its program sets another.
pub fn value_for_all(job: &Job, name: &str) -> Option<OsString> {
    let given = job.variables.iter().rfind(|(key, _)| key == name);
    given.map(|(_, value)| value.clone()).or_else(|| std::env::var_os(name))
}

/// The value that `command` will run with.
pub fn value_in(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(key, _)| *key == name) {
        Some((_, value)) => value.map(OsStr::to_owned),
        None => std::env::var_os(name),
    }
}

pub fn set(command: &mut Command, job: &Job, program: &Program, place: Place) {
    let Place { rank, local_rank, local_size } = place;
    // Left by an outer launcher, these would send MPI libraries there.
    command.env_remove("PMI_PORT").env_remove("PMI_ID").env_remove("PMI_SPAWNED");
    // A rank is killed when another fails, and these runtimes would lose what they had buffered.
    for name in ["PYTHONUNBUFFERED", "GFORTRAN_UNBUFFERED_PRECONNECTED"] {
        command.env(name, std::env::var_os(name).unwrap_or("1".into()));
    }
    command.envs(job.variables.iter().chain(&program.variables).cloned());
    let places =
        [(RANK, rank), (SIZE, job.size()), (LOCAL_RANK, local_rank), (LOCAL_SIZE, local_size)];
    for (names, number) in places {
        command.envs(names.split_whitespace().map(|name| (name, number.to_string())));
    }
    // Inherited from a batch script or an agent, these would be the same for all ranks of a host.
    for (name, number) in [("SLURM_PROCID", rank), ("SLURM_LOCALID", local_rank)] {
        if value_in(command, name).is_some() {
            command.env(name, number.to_string());
        }
    }
}
