//! What the kernel says of this process and machine.

use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

fn bytes_in(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|it: char| !it.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

pub fn resident() -> usize {
    bytes_in("/proc/self/status", "VmRSS")
}

pub fn peak_resident() -> usize {
    bytes_in("/proc/self/status", "VmHWM")
}

pub fn has_memory(bytes: usize) -> bool {
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    bytes
        < bytes_in("/proc/meminfo", "MemAvailable").min(limit.trim().parse().unwrap_or(usize::MAX))
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// Whether a command works here. A rank does not ask, since its runner has.
pub fn can_run(command: &[&str]) -> bool {
    std::env::var_os("RANKWIRE_RANK").is_some() || {
        let mut probe = Command::new(command[0]);
        probe.args(&command[1..]).stdout(Stdio::null()).stderr(Stdio::null());
        probe.status().is_ok_and(|status| status.success())
    }
}
