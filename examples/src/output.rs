//! Output files that replace the old ones only once they are whole.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

/// Where a program's result goes. Unless it is committed, a file stays as it was.
pub enum Output {
    /// A file without a name yet, so that not even a killed program leaves half of one.
    Replacement(AtomicWriteFile),
    /// A pipe, a device or standard output.
    Stream(File),
}

impl Output {
    /// Opens `path`, or standard output for `-`. Symbolic links are followed.
    pub fn create(path: &Path) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        if path == Path::new("-") {
            return Ok(Self::Stream(stdout));
        }
        // This also refuses folders and write-protected files.
        let old = match File::options().write(true).open(path) {
            Ok(old) => old,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(error) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => return Err(error),
            Err(_) => {
                return match fs::read_link(path) {
                    Ok(target) => Self::create(&path.with_file_name(".").join(target)),
                    Err(_) => AtomicWriteFile::open(path).map(Self::Replacement),
                };
            }
        };
        let (about_old, about_stdout) = (old.metadata()?, stdout.metadata()?);
        if (about_old.dev(), about_old.ino()) == (about_stdout.dev(), about_stdout.ino()) {
            Ok(Self::Stream(stdout))
        } else if about_old.is_file() {
            AtomicWriteFile::open(path.canonicalize()?).map(Self::Replacement)
        } else {
            Ok(Self::Stream(old))
        }
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        match self {
            Self::Replacement(replacement) => replacement.as_file(),
            Self::Stream(file) => file,
        }
    }

    /// Puts what was written in place of the old file.
    pub fn commit(self) -> io::Result<()> {
        match self {
            Self::Replacement(replacement) => replacement.commit(),
            Self::Stream(_) => Ok(()),
        }
    }
}
