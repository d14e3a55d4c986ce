//! The launcher's descendants: finding, signalling and reaping them, and clearing what they leave.
//!
//! As a subreaper the launcher stays the ancestor of every process of the job, whatever group or
//! session that process moves to, and it signals nothing else.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{
    Pid, WaitId, WaitIdOptions, WaitOptions, WaitStatus, getpid, getuid, test_kill_process, wait,
    waitid,
};

use super::sys;

/// File times come from a coarser clock than ours.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// The processes of one job.
pub struct Family {
    founded: SystemTime,
    /// Every member that we have come across, living or dead.
    known: HashSet<Pid>,
    /// Remote shells and spawned jobs' launchers, which must outlive the ranks. They and their descendants are not members.
    spared: HashSet<Pid>,
}

impl Family {
    /// Makes this process inherit the orphans among its descendants.
    pub fn adopt() -> io::Result<Family> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let (known, spared) = (HashSet::new(), HashSet::new());
        Ok(Family { founded: SystemTime::now() - CLOCK_SLACK, known, spared })
    }

    /// Records a member that its own parent may reap without our seeing it.
    pub fn note(&mut self, pid: Pid) {
        self.known.insert(pid);
    }

    pub fn spare(&mut self, child: Pid) {
        self.spared.insert(child);
    }

    /// Makes a spared child a member again.
    pub fn readmit(&mut self, child: Pid) {
        self.spared.remove(&child);
    }

    /// Signals a spared child, unless it has been reaped and its number may be another's.
    pub fn signal_spared(&self, child: Pid, signal: i32) {
        if self.spared.contains(&child) {
            sys::kill(child, signal);
        }
    }

    /// Whether no member is running or waiting to be reaped.
    pub fn is_empty(&self) -> bool {
        match self.spared.is_empty() {
            true => !has_children(),
            false => !self.children_by_parent().contains_key(&getpid()),
        }
    }

    /// Kills and reaps every descendant, sparing none, and clears what they leave.
    pub fn end_all(&mut self) {
        self.spared.clear();
        let deadline = Instant::now() + Duration::from_secs(2);
        while has_children() && Instant::now() < deadline {
            self.signal_all(&[libc::SIGKILL]);
            std::thread::sleep(Duration::from_millis(5));
            while self.reap().is_some() {}
        }
        self.remove_shared_memory();
    }

    /// Collects one child that has ended.
    pub fn reap(&mut self) -> Option<(Pid, WaitStatus)> {
        let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
        self.spared.remove(&pid);
        self.note(pid);
        Some((pid, status))
    }

    fn children_by_parent(&self) -> HashMap<Pid, Vec<Pid>> {
        let mut children = HashMap::<Pid, Vec<Pid>>::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
                && !self.spared.contains(&pid)
                && let Some(parent) = parent_of(pid)
            {
                children.entry(parent).or_default().push(pid);
            }
        }
        children
    }

    /// Sends `signals` to every descendant, parents first, so that a script does not go on to its
    /// next command.
    pub fn signal_all(&mut self, signals: &[i32]) {
        let mut children = self.children_by_parent();
        let mut parents = vec![getpid()];
        let mut members = HashSet::from([getpid()]);
        while let Some(parent) = parents.pop() {
            for pid in children.remove(&parent).unwrap_or_default() {
                // Looked at again, in case it ended during the scan and its number was reused.
                if parent_of(pid).is_some_and(|parent| members.contains(&parent)) {
                    signals.iter().for_each(|&signal| sys::kill(pid, signal));
                    members.insert(pid);
                }
                parents.push(pid);
            }
        }
        self.known.extend(members);
    }

    /// Removes the regions that libfabric's shm provider made for members that are now dead.
    /// It names them `PID:UID:INDEX`, and cannot remove them itself when it is killed.
    pub fn remove_shared_memory(&self) {
        for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            let owner = entry.file_name().to_str().and_then(region_owner);
            let dead_member =
                |pid| self.known.contains(&pid) && test_kill_process(pid) == Err(Errno::SRCH);
            let made_by_job = |file: fs::Metadata| {
                file.uid() == getuid().as_raw()
                    && file.modified().is_ok_and(|time| time >= self.founded)
            };
            if owner.is_some_and(dead_member) && entry.metadata().is_ok_and(made_by_job) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Whether this process has any child, running or waiting to be reaped.
pub fn has_children() -> bool {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, look), Err(Errno::CHILD))
}

/// Another namespace's /proc would show other people's processes under our children's numbers.
pub fn check_proc() -> io::Result<()> {
    let shown = fs::read_link("/proc/self").ok().and_then(|link| parse_pid(link.to_str()?));
    if shown == Some(getpid()) {
        return Ok(());
    }
    Err(io::Error::other(
        "/proc does not show this pid namespace, so the job's processes could not be found; \
         mount it, for example with `unshare --mount-proc`",
    ))
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&number| number > 0)?)
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The command's name comes before, in brackets, and may hold any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    parse_pid(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?)
}

fn region_owner(name: &str) -> Option<Pid> {
    let numbers: Vec<_> = name.split(':').collect();
    let well_formed = numbers.len() == 3 && numbers.iter().all(|part| part.parse::<u32>().is_ok());
    parse_pid(numbers[0]).filter(|_| well_formed)
}
