//! Keeps the names that ranks publish in a memory file, which the launchers of spawned jobs share.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rankwire_pmi::frame::{self, Frames};
use rankwire_pmi::{NameRequest, Names};
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};

/// One launcher's handle on the names.
pub struct Registry(File);

impl Registry {
    /// Opens the one at `shared`, or makes a new one.
    pub fn open(shared: Option<&Path>) -> io::Result<Registry> {
        Ok(Registry(match shared {
            Some(path) => File::options().read(true).write(true).open(path)?,
            None => memfd_create("rankwire-names", MemfdFlags::CLOEXEC)?.into(),
        }))
    }

    /// Where this user's other processes find it, for as long as this one lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// Carries out a request, and returns the line to send to the rank.
    pub fn serve(&mut self, request: NameRequest) -> io::Result<Vec<u8>> {
        flock(&self.0, FlockOperation::LockExclusive)?;
        let reply = self.serve_locked(request);
        flock(&self.0, FlockOperation::Unlock)?;
        reply
    }

    fn serve_locked(&mut self, request: NameRequest) -> io::Result<Vec<u8>> {
        let (mut bytes, mut frames) = (Vec::new(), Frames::default());
        self.0.rewind()?;
        self.0.read_to_end(&mut bytes)?;
        frames.push(&bytes);
        let mut names: Names = frames.take().map_err(io::Error::other)?.unwrap_or_default();
        let reply = names.serve(request);
        self.0.write_all_at(&frame::encode(&names), 0)?;
        Ok(reply)
    }
}
