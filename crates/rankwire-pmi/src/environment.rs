//! Finds the launcher, if there is one, in what the process inherited.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{SocketType, sockopt};

use crate::Error;

/// How the launcher asks to be reached.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Invitation {
    Socket { descriptor: RawFd, rank: usize, size: usize },
    Pmix,
}

/// A launcher that gives a rank no PMI-1 socket.
struct Foreign {
    name: &'static str,
    /// The variable that gives it away, and the one that holds its job's size.
    mark: &'static str,
    size: &'static str,
    /// PMIx variables that come with its mark are its own, not those of a launcher that started it.
    may_offer_pmix: bool,
    cure: &'static str,
}

const USE_OURS: &str = "start the job with `rankwire run -n N` or MPICH's mpiexec";

const SRUN: Foreign = Foreign {
    name: "srun",
    mark: "SLURM_STEP_NUM_TASKS",
    size: "SLURM_STEP_NUM_TASKS",
    may_offer_pmix: true,
    cure: "use `srun --mpi=pmi2` or `srun --mpi=pmix`",
};

/// The first mark found decides, so launchers come before the schedulers that they run under.
const FOREIGN_LAUNCHERS: [Foreign; 7] = [
    Foreign {
        name: "a launcher in port mode",
        mark: "PMI_PORT",
        size: "PMI_SIZE",
        may_offer_pmix: false,
        cure: "drop mpiexec's -pmi-port flag",
    },
    Foreign {
        name: "torchrun",
        mark: "TORCHELASTIC_RUN_ID",
        size: "WORLD_SIZE",
        may_offer_pmix: false,
        cure: USE_OURS,
    },
    Foreign {
        name: "Open MPI's launcher",
        mark: "OMPI_COMM_WORLD_SIZE",
        size: "OMPI_COMM_WORLD_SIZE",
        may_offer_pmix: true,
        cure: USE_OURS,
    },
    Foreign {
        name: "the PALS launcher",
        mark: "PALS_RANKID",
        size: "PMI_SIZE",
        may_offer_pmix: true,
        cure: "give its mpiexec the flag --pmi=pmix",
    },
    Foreign {
        name: "another kind of PMI launcher",
        mark: "PMI_RANK",
        size: "PMI_SIZE",
        may_offer_pmix: true,
        cure: USE_OURS,
    },
    SRUN,
    Foreign {
        name: "a PMIx launcher",
        mark: "PMIX_RANK",
        size: "PMIX_SIZE",
        may_offer_pmix: true,
        cure: "keep all of the launcher's PMIX_ variables",
    },
];

/// Finds the launcher of a process that has no PMI-1 socket.
fn foreign_invitation(
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<Option<Invitation>, Error> {
    // A rank of ours has other launchers' variables too, and drops PMI's to run a child alone.
    if lookup("RANKWIRE_RANK").is_some() && lookup("PMI_RANK").is_none() {
        return Ok(None);
    }
    let namespace = lookup("PMIX_NAMESPACE").filter(|_| lookup("PMIX_RANK").is_some());
    let is_innermost = |launcher: &&Foreign| match launcher.mark {
        // Slurm's cray_shasta plug-in sets both.
        "PALS_RANKID" | "PMI_RANK" if lookup(SRUN.mark).is_some() => {
            lookup("PMI_SIZE").is_some_and(|size| Some(size) != lookup(SRUN.size))
        }
        mark if mark == SRUN.mark => namespace.as_ref().is_none_or(|it| it.starts_with("slurm.")),
        _ => true,
    };
    let mut marked = FOREIGN_LAUNCHERS.iter().filter(|launcher| lookup(launcher.mark).is_some());
    match marked.find(is_innermost) {
        Some(launcher) if lookup(launcher.size).as_deref() == Some("1") => Ok(None),
        Some(launcher) if launcher.may_offer_pmix && namespace.is_some() => {
            Ok(Some(Invitation::Pmix))
        }
        Some(&Foreign { name, mark, cure, .. }) => {
            Err(Error::ForeignLauncher { launcher: name, variable: mark, cure })
        }
        None => Ok(None),
    }
}

/// Reads the launcher's variables through `lookup`. `None` means that the process is alone.
pub(crate) fn invitation(
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<Option<Invitation>, Error> {
    if lookup("PMI_FD").is_none() {
        return foreign_invitation(lookup);
    }
    let number = |name, range: std::ops::Range<i32>, expected| {
        let text = lookup(name);
        let value = text.as_ref().and_then(|text| text.parse().ok());
        value.filter(|value| range.contains(value)).ok_or_else(|| Error::BadVariable {
            name,
            found: text.map_or("not set".into(), |text| format!("{text:?}")),
            expected,
        })
    };
    let descriptor = number("PMI_FD", 0..i32::MAX, "a descriptor number")?;
    let size = number("PMI_SIZE", 1..i32::MAX, "a positive number")?;
    let rank = number("PMI_RANK", 0..size, "a number below PMI_SIZE")?;
    Ok(Some(Invitation::Socket { descriptor, rank: rank as usize, size: size as usize }))
}

/// Takes ownership of the launcher's socket, once per process, and keeps it from child processes.
pub(crate) fn claim_socket(descriptor: RawFd) -> Result<UnixStream, Error> {
    static CLAIMED: Mutex<bool> = Mutex::new(false);
    let mut claimed = CLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
    if *claimed {
        return Err(Error::AlreadyJoined);
    }
    // SAFETY: the number is not negative, and is only inspected until it proves to be the inherited
    // socket; if it is closed, the calls fail with EBADF.
    let candidate = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if !is_inherited_socket(candidate) {
        return Err(Error::SocketNotInherited(descriptor));
    }
    fcntl_setfd(candidate, FdFlags::CLOEXEC).map_err(std::io::Error::from)?;
    *claimed = true;
    // SAFETY: the launcher left this socket open for us alone, and `CLAIMED` admits one owner.
    Ok(unsafe { UnixStream::from_raw_fd(descriptor) })
}

/// In a rank's child the number may have been reused, even for a socket. One that came through
/// `exec` cannot be close-on-exec, and has another process at its far end.
fn is_inherited_socket(candidate: BorrowedFd) -> bool {
    let own_pid = std::process::id();
    fcntl_getfd(candidate).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
        && sockopt::socket_type(candidate) == Ok(SocketType::STREAM)
        && sockopt::socket_domain(candidate) == Ok(rustix::net::AddressFamily::UNIX)
        && rustix::net::getpeername(candidate).is_ok()
        && peer_pid(candidate) != Some(own_pid)
}

/// Zero for a launcher outside our pid namespace, which rustix's credential type cannot hold.
fn peer_pid(socket: BorrowedFd) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` is writable for the `len` bytes that the call is told about.
    let status = unsafe {
        let peer = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &mut len)
    };
    (status == 0).then_some(peer.pid as u32)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn read(variables: &str) -> Result<Option<Invitation>, String> {
        invitation(|name| crate::line::field(variables, name).map(str::to_owned))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_process_that_is_really_alone_has_no_launcher() {
        for variables in [
            "",
            "SLURM_PROCID=0 SLURM_NTASKS=8",
            "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
            "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
            "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0",
            "RANKWIRE_RANK=2 OMPI_COMM_WORLD_SIZE=4",
        ] {
            assert_eq!(read(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn a_socket_wins_over_the_marks_of_an_outer_launcher() {
        let found = read("SLURM_STEP_NUM_TASKS=2 PMI_FD=5 PMI_RANK=2 PMI_SIZE=3");
        assert_eq!(found, Ok(Some(Invitation::Socket { descriptor: 5, rank: 2, size: 3 })));
    }

    #[test]
    fn pmix_is_used_under_every_launcher_that_offers_it() {
        for variables in [
            "PMIX_NAMESPACE=slurm.pmix.7.0 SLURM_STEP_NUM_TASKS=4",
            "PMIX_NAMESPACE=prterun-a-1@1 OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1",
            "PMIX_NAMESPACE=prterun-a-1@1 SLURM_STEP_NUM_TASKS=1",
            "PMIX_NAMESPACE=4f2a PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=4",
        ] {
            let found = read(&format!("PMIX_RANK=0 {variables}"));
            assert_eq!(found, Ok(Some(Invitation::Pmix)), "{variables}");
        }
    }

    #[test]
    fn foreign_launchers_and_bad_variables_are_named() {
        for (variables, words) in [
            ("OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1", "Open MPI"),
            ("SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0", "--mpi=pmi2"),
            ("SLURM_STEP_NUM_TASKS=4 PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=4", "--mpi=pmi2"),
            ("SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=4", "PMI_RANK is set"),
            ("PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=4", "--pmi=pmix"),
            ("TORCHELASTIC_RUN_ID=a WORLD_SIZE=4 PMIX_RANK=0 PMIX_NAMESPACE=n", "torchrun"),
            ("PMIX_RANK=0", "PMIx"),
            ("PMI_PORT=node:1", "-pmi-port"),
            ("PMI_RANK=0 PMI_SIZE=2", "PMI_RANK is set"),
            ("PMI_FD=-1 PMI_RANK=0 PMI_SIZE=2", "PMI_FD is \"-1\""),
            ("PMI_FD=5 PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is \"2\""),
            ("PMI_FD=5 PMI_RANK=0", "PMI_SIZE is not set"),
        ] {
            let error = read(variables).unwrap_err();
            assert!(error.contains(words), "{variables}: {error}");
        }
    }

    #[test]
    fn a_socket_that_the_process_made_itself_is_not_the_launchers() {
        let (own, _other) = UnixStream::pair().unwrap();
        assert!(!is_inherited_socket(own.as_fd()));
        fcntl_setfd(&own, FdFlags::empty()).unwrap();
        assert!(!is_inherited_socket(own.as_fd()));
    }
}
