//! Files that the ranks of a communicator write and read together.
//!
//! A [`Layout`] says where a rank's bytes lie in the file. So an array that some ranks have written
//! can be read by any other number of them.
//!
//! ```
//! use rankwire::file::File;
//! use rankwire::layout::Layout;
//! # let path = std::env::temp_dir().join(format!("rankwire-{}", std::process::id()));
//! # rankwire::local(2, |world| -> rankwire::Result<()> {
//! let first = 3 * world.rank();
//! let columns = Layout::of::<f32>().subarray(&[4, 6], &[0..4, first..first + 3])?;
//! let file = File::create(&world, &path)?;
//! file.write_all(0, &columns, &[world.rank() as f32; 12])?;
//! file.close()?;
//!
//! let mut row = [9.0_f32; 6];
//! File::open(&world, &path)?.read_at(0, &mut row)?;
//! assert_eq!(row, [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
//! # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
//! # std::fs::remove_file(path).unwrap();
//! ```

mod disk;
mod pointer;
#[doc(hidden)]
pub mod raw;
mod sieve;
mod transfer;
mod two_phase;

use std::fmt;
use std::path::Path;

use self::raw::{Direction, Mode, RawFile, Scope, Transfer};
use crate::buffer::Loan;
use crate::layout::Layout;
use crate::request::Held;
use crate::{Buffer, BufferMut, Communicator, Error, Request, Result};

/// A file that all ranks of a communicator have open.
///
/// Buffers may be of any kind of memory. Every call but [`write_at`](Self::write_at),
/// [`read_at`](Self::read_at), their requests and [`size`](Self::size) is a collective, and fails on
/// all ranks if it does on any. Dropping it waits for its requests, closes this rank's descriptor,
/// and reports nothing.
pub struct File(RawFile);

impl File {
    /// Makes a file for writing and reading, or empties the one that is there.
    pub fn create(ranks: &Communicator, path: impl AsRef<Path>) -> Result<Self> {
        let mode = Mode { writes: true, creates: true, truncates: true, ..Mode::READ };
        RawFile::open(ranks, path.as_ref(), mode).map(Self)
    }

    /// Opens a file for reading.
    pub fn open(ranks: &Communicator, path: impl AsRef<Path>) -> Result<Self> {
        RawFile::open(ranks, path.as_ref(), Mode::READ).map(Self)
    }

    /// Opens a file for writing and reading, and keeps what it holds.
    pub fn open_for_update(ranks: &Communicator, path: impl AsRef<Path>) -> Result<Self> {
        RawFile::open(ranks, path.as_ref(), Mode { writes: true, ..Mode::READ }).map(Self)
    }

    /// Writes each rank's buffer to the bytes that its `place` picks, from `offset` bytes into the
    /// file. The two must be equally long.
    pub fn write_all(
        &self,
        offset: u64,
        place: &Layout,
        buffer: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        let loan = buffer.lend_spread();
        self.transfer(Direction::Write, Scope::Collective, offset, Some(place), loan)
    }

    /// The reverse of [`write_all`](Self::write_all). The file must hold all of those bytes.
    pub fn read_all(
        &self,
        offset: u64,
        place: &Layout,
        buffer: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        let loan = buffer.lend_spread_mut();
        self.transfer(Direction::Read, Scope::Collective, offset, Some(place), loan)
    }

    /// Writes a buffer `offset` bytes into the file, without the other ranks.
    pub fn write_at(&self, offset: u64, buffer: &(impl Buffer + ?Sized)) -> Result<()> {
        self.transfer(Direction::Write, Scope::Independent, offset, None, buffer.lend_spread())
    }

    /// Fills a buffer from `offset` bytes into the file, without the other ranks.
    pub fn read_at(&self, offset: u64, buffer: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.transfer(Direction::Read, Scope::Independent, offset, None, buffer.lend_spread_mut())
    }

    /// Starts [`write_all`](Self::write_all) as a request, which owns the buffer until it ends.
    pub fn iwrite_all<B: Buffer + Send + 'static>(
        &self,
        offset: u64,
        place: &Layout,
        buffer: B,
    ) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let transfer = plan(Direction::Write, offset, Some(place), held.get().lend_spread());
        self.0.enqueue(Scope::Collective, held, transfer)
    }

    /// Starts [`read_all`](Self::read_all) as a request, which owns the buffer until it ends.
    pub fn iread_all<B: BufferMut + Send + 'static>(
        &self,
        offset: u64,
        place: &Layout,
        buffer: B,
    ) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let transfer = plan(Direction::Read, offset, Some(place), held.get().lend_spread_mut());
        self.0.enqueue(Scope::Collective, held, transfer)
    }

    /// Starts [`write_at`](Self::write_at) as a request, which owns the buffer until it ends.
    pub fn iwrite_at<B: Buffer + Send + 'static>(&self, offset: u64, buffer: B) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let transfer = plan(Direction::Write, offset, None, held.get().lend_spread());
        self.0.enqueue(Scope::Independent, held, transfer)
    }

    /// Starts [`read_at`](Self::read_at) as a request, which owns the buffer until it ends.
    pub fn iread_at<B: BufferMut + Send + 'static>(&self, offset: u64, buffer: B) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let transfer = plan(Direction::Read, offset, None, held.get().lend_spread_mut());
        self.0.enqueue(Scope::Independent, held, transfer)
    }

    /// The length of the file, in bytes.
    pub fn size(&self) -> Result<u64> {
        self.0.size()
    }

    /// Returns once all that any rank has written is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    /// Closes it, and reports the errors that some file systems hold back until then. It does not
    /// [`sync`](Self::sync).
    pub fn close(self) -> Result<()> {
        self.0.close(false)
    }

    fn transfer(
        &self,
        direction: Direction,
        scope: Scope,
        offset: u64,
        place: Option<&Layout>,
        loan: Result<Loan>,
    ) -> Result<()> {
        self.0.run(scope, plan(direction, offset, place, loan)).map(drop)
    }
}

fn plan(
    direction: Direction,
    offset: u64,
    place: Option<&Layout>,
    loan: Result<Loan>,
) -> Result<Transfer> {
    loan.and_then(|loan| {
        let whole = Layout::of::<u8>().repeat(loan.len())?;
        let (place, len) = (place.unwrap_or(&whole), loan.len());
        if place.bytes() != len {
            let text = format!("the buffer has {len} bytes, and its place {}", place.bytes());
            return Err(Error::invalid(text + "; they must be equally long"));
        }
        let access = raw::View::new(offset, place)?.access(0, len)?;
        Ok(Transfer { direction, access, loan, may_pass_end: false })
    })
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("File").field(&self.0.path()).finish()
    }
}
