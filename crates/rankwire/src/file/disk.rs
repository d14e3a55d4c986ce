//! One rank's descriptor of a file, and the system calls on it.

use std::fs;
use std::io::{self, ErrorKind::Interrupted};
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

use super::raw::{Direction, Mode};
use crate::{Error, Result};

const EXT4: u32 = 0xef53;
/// With it: XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS.
const LOCAL: [u32; 7] =
    [EXT4, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010];

/// On ext4, a write of this length is a fifth faster if its blocks are allocated in one call first.
const LONG_WRITE: usize = 1 << 20;

pub(super) struct Disk {
    pub path: PathBuf,
    pub mode: Mode,
    /// The descriptor may allow it even if the mode does not.
    pub is_readable: bool,
    /// The type of the file system, if it is a regular file that may be written.
    file_system: Option<u32>,
    /// `None` once it is closed.
    file: RwLock<Option<fs::File>>,
    is_dirty: AtomicBool,
    /// A new file is lost in a crash until its folder has been synced too.
    is_new: AtomicBool,
    /// Linux reports a failed write-back once and drops the data, so no later sync may succeed.
    sync_failure: OnceLock<Error>,
    /// A range lock belongs to the descriptor, and does not keep this rank's threads apart.
    turn: Mutex<()>,
}

impl Disk {
    pub fn open(path: &Path, mode: Mode) -> Result<Self> {
        let mut flags = match (mode.reads, mode.writes) {
            (_, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (true, true) => OFlags::RDWR,
        };
        flags.set(OFlags::CREATE, mode.creates);
        flags.set(OFlags::EXCL, mode.creates && mode.must_be_new);
        flags.set(OFlags::TRUNC, mode.truncates);
        let open_with = |flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, 0o666.into());
        let mut is_readable = true;
        let mut open = || {
            // Sieving reads a file that the program only writes, if its permissions allow.
            let for_sieving =
                (!mode.reads).then(|| open_with(flags & !OFlags::RWMODE | OFlags::RDWR));
            let file = fs::File::from(match for_sieving {
                None => open_with(flags),
                Some(Err(Errno::ACCESS | Errno::PERM)) => {
                    open_with(flags).inspect(|_| is_readable = false)
                }
                Some(opened) => opened,
            }?);
            let kind = file.metadata()?.file_type();
            if kind.is_dir() {
                return Err(Errno::ISDIR.into());
            }
            let file_system = (mode.writes && kind.is_file()).then(|| rustix::fs::fstatfs(&file));
            let file_system = file_system.and_then(|it| Some(it.ok()?.f_type as u32));
            // The program may change its folder before the file is synced or deleted.
            Ok((file, file_system, std::path::absolute(path)?))
        };
        let (file, file_system, path) =
            open().map_err(|error| Error::of_file("open", path, &error))?;
        let (is_dirty, is_new) = (mode.creates.into(), mode.creates.into());
        let (sync_failure, turn) = Default::default();
        Ok(Self {
            path,
            mode,
            is_readable,
            file_system,
            file: Some(file).into(),
            is_dirty,
            is_new,
            sync_failure,
            turn,
        })
    }

    fn call<T>(&self, action: &str, call: impl FnOnce(&fs::File) -> io::Result<T>) -> Result<T> {
        let file = self.file.read().unwrap_or_else(PoisonError::into_inner);
        let outcome = file.as_ref().ok_or(Errno::BADF.into()).and_then(call);
        outcome.map_err(|error| Error::of_file(action, &self.path, &error))
    }

    fn change(&self, action: &str, call: impl FnOnce(&fs::File) -> io::Result<()>) -> Result<()> {
        let outcome = self.call(action, call);
        self.is_dirty.store(true, SeqCst);
        outcome
    }

    /// Goes on after a short write, so that its cause is what the next call reports.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.change("write", |file| {
            if bytes.len() >= LONG_WRITE && self.file_system == Some(EXT4) {
                // If this fails for a reason that matters, so does the write.
                _ = rustix::fs::fallocate(
                    file,
                    FallocateFlags::KEEP_SIZE,
                    offset,
                    bytes.len() as u64,
                );
            }
            file.write_all_at(bytes, offset)
        })
    }

    /// Writes ranges of `bytes`, which stand for the file from `start` on.
    pub fn write_each(&self, start: u64, bytes: &[u8], ranges: &[Range<usize>]) -> Result<()> {
        ranges.iter().try_for_each(|it| self.write(start + it.start as u64, &bytes[it.clone()]))
    }

    /// Gives the number of bytes, which is less only at the end of the file.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize> {
        self.call("read", |file| {
            let mut done = 0;
            while done < bytes.len() {
                match file.read_at(&mut bytes[done..], offset + done as u64) {
                    Ok(0) => break,
                    Ok(len) => done += len,
                    Err(error) if error.kind() == Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(done)
        })
    }

    /// Whether it is a file of this node's own, where a lock costs little, and locks work.
    pub fn is_local(&self) -> bool {
        // Some sandboxes imitate such a file system, and have no locks.
        let has_locks = |file: &fs::File| {
            let mut lock = lock_of(libc::F_WRLCK, &(0..1));
            // SAFETY: the command takes this struct, and only fills it in.
            Ok(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) } == 0)
        };
        self.file_system.is_some_and(|it| LOCAL.contains(&it))
            && self.call("examine", has_locks).unwrap_or(false)
    }

    pub fn ends_early(&self, needed: u64) -> Error {
        let text = format!("it ends before byte {needed}");
        Error::of_file("read", &self.path, &io::Error::new(io::ErrorKind::UnexpectedEof, text))
    }

    pub fn size(&self) -> Result<u64> {
        // Unlike `fstat`, this knows the size of a block device.
        self.call("measure", |file| Ok(rustix::fs::seek(file, rustix::fs::SeekFrom::End(0))?))
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        self.change("resize", |file| file.set_len(size))
    }

    pub fn preallocate(&self, size: u64) -> Result<()> {
        self.change("make room in", |file| {
            // SAFETY: it takes only numbers. Where the file system cannot, it writes to each block.
            match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size as _) } {
                0 => Ok(()),
                code => Err(io::Error::from_raw_os_error(code)),
            }
        })
    }

    pub fn sync(&self) -> Result<()> {
        let sync = |file: &fs::File| match file.sync_all() {
            // A device such as /dev/null has nothing to sync.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            outcome => outcome,
        };
        let with_folder = |file: &fs::File| {
            sync(file)?;
            let folder = self.path.parent().filter(|_| self.is_new.swap(false, SeqCst));
            // A folder that may be written but not read cannot be opened.
            folder.and_then(|it| fs::File::open(it).ok()).map_or(Ok(()), |it| sync(&it))
        };
        if self.is_dirty.swap(false, SeqCst)
            && let Err(error) = self.call("sync", with_folder)
        {
            self.sync_failure.get_or_init(|| error);
        }
        self.sync_failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn close(&self) -> Result<()> {
        let file = self.file.write().unwrap_or_else(PoisonError::into_inner).take();
        // SAFETY: the descriptor is ours. Dropping the file would hide the error.
        if file.is_some_and(|file| unsafe { libc::close(file.into_raw_fd()) } != 0) {
            return Err(Error::of_file("close", &self.path, &io::Error::last_os_error()));
        }
        Ok(())
    }

    /// Runs `access` while no other such call writes a range, or reads one that this call writes.
    pub fn locked<T>(
        &self,
        direction: Direction,
        range: Range<isize>,
        access: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let set = |kind: i32| {
            let lock = lock_of(kind, &range);
            self.call("take the lock that atomic mode and romio_ds_write need on", |file| {
                // SAFETY: the command takes this struct.
                while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &lock) } != 0 {
                    Some(io::Error::last_os_error())
                        .filter(|it| it.kind() != Interrupted)
                        .map_or(Ok(()), Err)?;
                }
                Ok(())
            })
        };
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        set(if direction == Direction::Write { libc::F_WRLCK } else { libc::F_RDLCK })?;
        let (outcome, unlocked) = (access(), set(libc::F_UNLCK));
        outcome.and_then(|it| unlocked.map(|()| it))
    }
}

fn lock_of(kind: i32, range: &Range<isize>) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start as _,
        l_len: range.len() as _,
        l_pid: 0,
    }
}
