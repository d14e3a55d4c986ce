//! One descriptor for all that a rank waits for: its doorbell, its socket and the ends of processes.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, Resource};
use rustix::time::ClockId;

const DOORBELL: u64 = 1 << 32;
const COURIER: u64 = 2 << 32;

/// A clock that ticks every few milliseconds and costs a few nanoseconds.
#[inline]
pub fn coarse_now() -> Duration {
    let now = rustix::time::clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// What was ready.
#[derive(Default)]
pub struct Ready {
    pub doorbell: bool,
    pub descriptor_socket: bool,
}

pub struct Watch {
    epoll: OwnedFd,
    /// Live processes. Those without a pidfd, as on old kernels, are asked after in turn.
    processes: Vec<(i32, Option<OwnedFd>)>,
    next_to_ask: usize,
    /// Processes that have ended.
    pub ended: Vec<i32>,
}

impl Watch {
    pub fn new(doorbell: BorrowedFd, descriptor_socket: BorrowedFd) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (source, key) in [(doorbell, DOORBELL), (descriptor_socket, COURIER)] {
            epoll::add(&epoll, source, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
        }
        Ok(Self { epoll, processes: Vec::new(), next_to_ask: 0, ended: Vec::new() })
    }

    pub fn descriptor(&self) -> i32 {
        self.epoll.as_raw_fd()
    }

    pub fn add_process(&mut self, pid: i32) -> Result<()> {
        if self.processes.iter().any(|&(known, _)| known == pid) {
            return Ok(());
        }
        // Most descriptors are left to the application.
        let limit = rustix::process::getrlimit(Resource::Nofile).current;
        if limit.is_some_and(|limit| self.processes.len() as u64 >= limit / 4) {
            self.processes.push((pid, None));
            return Ok(());
        }
        let id = Pid::from_raw(pid).ok_or(Errno::INVAL)?;
        match rustix::process::pidfd_open(id, PidfdFlags::empty()) {
            Ok(pidfd) => {
                let key = epoll::EventData::new_u64(pid as u64);
                epoll::add(&self.epoll, &pidfd, key, epoll::EventFlags::IN)?;
                self.processes.push((pid, Some(pidfd)));
            }
            Err(Errno::SRCH) => self.ended.push(pid),
            Err(_) => self.processes.push((pid, None)),
        }
        Ok(())
    }

    /// Looks without waiting, and notes the processes that have ended.
    pub fn look(&mut self) -> Ready {
        let mut ready = Ready::default();
        let mut space = [const { MaybeUninit::uninit() }; 64];
        let at_once = Timespec::default();
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&at_once)) else {
            return ready;
        };
        for event in events {
            match event.data.u64() {
                DOORBELL => ready.doorbell = true,
                COURIER => ready.descriptor_socket = true,
                pid => self.note_end(pid as i32),
            }
        }
        ready
    }

    /// Asks after the next few processes that have no pidfd.
    pub fn ask_after_unwatched(&mut self) {
        for _ in 0..self.processes.len().min(8) {
            self.next_to_ask = (self.next_to_ask + 1) % self.processes.len();
            if let (pid, None) = self.processes[self.next_to_ask]
                && has_ended(pid)
            {
                self.note_end(pid);
            }
        }
    }

    fn note_end(&mut self, pid: i32) {
        let Some(index) = self.processes.iter().position(|&(known, _)| known == pid) else {
            return;
        };
        // Closing is not enough: a forked child may hold a copy of the pidfd.
        if let (_, Some(pidfd)) = self.processes.swap_remove(index) {
            let _ = epoll::delete(&self.epoll, pidfd);
        }
        self.ended.push(pid);
    }
}

fn has_ended(pid: i32) -> bool {
    match std::fs::read_to_string(format!("/proc/{pid}/stat")) {
        Ok(status) => {
            let mut fields = status.rsplit(") ").next().unwrap_or_default().split(' ');
            // The state is the main thread's, which other threads may outlive.
            let (state, threads) = (fields.next(), fields.nth(16));
            matches!((state, threads), (Some("Z" | "X"), Some("0" | "1")))
        }
        Err(_) => {
            Pid::from_raw(pid).map(rustix::process::test_kill_process) == Some(Err(Errno::SRCH))
        }
    }
}
