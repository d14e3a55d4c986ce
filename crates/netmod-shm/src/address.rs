//! What a rank tells the others so that they can find it.

use std::hash::Hasher;

use rankwire_core::Fault;
use rustix::net::SocketAddrUnix;

use crate::os_fault;

/// Changes with the layout of the segment, so that unlike builds never share one.
const FORMAT: [u8; 4] = *b"shm1";

/// A rank's place and name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// Equal for ranks that can reach each other.
    pub node: u64,
    /// Random; names the rank's sockets.
    pub name: u64,
    pub pid: i32,
    pub parent: i32,
}

impl Address {
    pub fn new() -> Result<Self, Fault> {
        let mut name = [0; 8];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| os_fault("draw a random name", error))?;
        Ok(Self {
            node: node_identity(),
            name: u64::from_le_bytes(name),
            pid: rustix::process::getpid().as_raw_pid(),
            parent: rustix::process::Pid::as_raw(rustix::process::getppid()),
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let (node, name) = (self.node.to_le_bytes(), self.name.to_le_bytes());
        [&FORMAT[..], &node, &name, &self.pid.to_le_bytes(), &self.parent.to_le_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (node, rest) = bytes.strip_prefix(&FORMAT)?.split_first_chunk()?;
        let (name, rest) = rest.split_first_chunk()?;
        let (pid, parent) = rest.split_first_chunk()?;
        Some(Self {
            node: u64::from_le_bytes(*node),
            name: u64::from_le_bytes(*name),
            pid: Some(i32::from_le_bytes(*pid)).filter(|&pid| pid > 0)?,
            parent: i32::from_le_bytes(parent.try_into().ok()?),
        })
    }

    /// The abstract name of one of the rank's sockets, which vanishes with the socket.
    pub fn socket(&self, purpose: &str) -> SocketAddrUnix {
        let name = format!("rankwire-{:016x}-{purpose}", self.name);
        SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")
    }
}

/// Digests the kernel's boot, the user, and the namespaces that give meaning to abstract sockets,
/// process ids and user ids.
fn node_identity() -> u64 {
    let mut digest = rustc_hash::FxHasher::default();
    match std::fs::read("/proc/sys/kernel/random/boot_id") {
        Ok(boot) => digest.write(&boot),
        Err(_) => digest.write(rustix::system::uname().nodename().to_bytes()),
    }
    let inode = |path: &str| rustix::fs::stat(path).map_or(0, |status| status.st_ino);
    // A sandbox that only mimics namespaces gives each view of one a number of its own.
    if inode("/proc/self/ns/pid") == inode("/proc/thread-self/ns/pid") {
        digest.write_u64(inode("/proc/thread-self/ns/pid"));
        digest.write_u64(inode("/proc/thread-self/ns/net"));
    }
    digest.write(&std::fs::read("/proc/self/uid_map").unwrap_or_default());
    digest.write_u32(rustix::process::geteuid().as_raw());
    digest.finish()
}
