//! Files with all that MPI asks of them: views, atomic mode and non-blocking calls.
//!
//! This is internal to rankwire's crates, and may change in any release.
#![allow(missing_docs)]

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

pub use rankwire_core::Order;
use rankwire_core::file::{self as plan, Aggregation};

use super::disk::Disk;
pub use super::pointer::SharedPointer;
pub(super) use super::transfer::Transfer;
use super::transfer::{Opened, agree};
use crate::buffer::Loan;
use crate::layout::{Layout, error_of};
use crate::request::Held;
use crate::request::background::Queue;
use crate::{BufferMut, Communicator, Error, Request, Result};

/// Large enough for a file system, and small enough that the first exchange and the last write,
/// which nothing overlaps, are short.
const DOMAIN: usize = 4 << 20;
const PAGE: usize = 4 << 10;
const LARGEST_DOMAIN: usize = 1 << 30;

#[derive(Clone, Copy, Debug, Hash)]
pub struct Mode {
    pub reads: bool,
    pub writes: bool,
    pub creates: bool,
    pub must_be_new: bool,
    pub truncates: bool,
}

impl Mode {
    pub const READ: Self =
        Self { reads: true, writes: false, creates: false, must_be_new: false, truncates: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Independent,
    Collective,
}

/// Whether writes may take in the gaps between small blocks, for which every write takes a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sieving {
    Unchanged,
    /// Only on a file system of the node's own.
    Automatic,
    Enabled,
    Disabled,
}

/// The bytes of a file that a rank sees. Positions count only those.
#[derive(Clone, Debug)]
pub struct View {
    bytes: plan::View,
    displacement: u64,
    pub order: Order,
}

impl View {
    /// Repeats `tile` from `displacement` bytes into the file.
    pub fn new(displacement: u64, tile: &Layout) -> Result<Self> {
        let bytes = tile.at(isize::try_from(displacement).unwrap_or(isize::MAX))?;
        if bytes.touched().start < 0 {
            return Err(before_start());
        }
        let order = bytes.order();
        let bytes = plan::View::new(bytes, tile.extent()).map_err(error_of)?;
        Ok(Self { bytes, displacement, order })
    }

    pub fn offset_of(&self, position: u64) -> Result<u64> {
        Ok(self.bytes.offset_of(position).map_err(error_of)?.max(self.displacement))
    }

    /// The first position that is not in a file of `len` bytes.
    pub fn end_in(&self, len: u64) -> u64 {
        self.bytes.end_in(len)
    }

    pub(super) fn access(&self, position: u64, len: usize) -> Result<rankwire_core::Layout> {
        let access = self.bytes.access(position, len).map_err(error_of)?;
        if access.touched().start < 0 { Err(before_start()) } else { Ok(access) }
    }

    fn transfer(&self, direction: Direction, position: u64, loan: Loan) -> Result<Transfer> {
        Ok(Transfer {
            direction,
            access: self.access(position, loan.len())?,
            loan,
            may_pass_end: true,
        })
    }
}

fn before_start() -> Error {
    Error::invalid("the layout reaches before the start of the file; give it a larger offset")
}

/// Calls that say so are collectives. Those fail on all ranks if they do on any.
pub struct RawFile {
    opened: Arc<Opened>,
    /// Two, since an independent transfer must not wait for ranks that a collective one needs.
    independent: Queue,
    collective: Queue,
}

impl RawFile {
    /// A collective.
    pub fn open(ranks: &Communicator, path: &Path, mode: Mode) -> Result<Self> {
        if ranks.is_inter() {
            return Err(Error::invalid("an inter-communicator cannot open a file; merge it first"));
        }
        let ranks = ranks.twin(ranks.agree_on_id("opening a file", mode)?);
        let step = |opens: bool, mode| {
            let disk = opens.then(|| Disk::open(path, mode)).transpose();
            agree(&ranks, disk.as_ref().map(drop).map_err(Error::clone)).and(disk)
        };
        // One rank makes the file, and the others then find it there.
        let first = step(ranks.rank() == 0, mode)?;
        let other = step(ranks.rank() != 0, Mode { creates: false, truncates: false, ..mode })?;
        let disk = first.or(other).expect("each rank has opened it in one step");
        let aggregation = Mutex::new(aggregation(&ranks, None, None)?);
        let (is_atomic, tags, spare) = Default::default();
        let sieves = can_all_sieve(&ranks, &disk, Sieving::Automatic)?.into();
        let opened = Arc::new(Opened { ranks, disk, aggregation, is_atomic, sieves, tags, spare });
        Ok(Self { opened, independent: Queue::default(), collective: Queue::default() })
    }

    /// Takes this rank's place in [`Self::open`], which then fails on the others.
    pub fn decline_to_open(ranks: &Communicator) {
        _ = ranks.agree_on_id("opening a file", ());
    }

    pub fn delete(path: &Path) -> Result<()> {
        std::fs::remove_file(path).map_err(|error| Error::of_file("delete", path, &error))
    }

    pub fn path(&self) -> &Path {
        &self.opened.disk.path
    }

    pub fn group(&self) -> crate::topology::Group {
        self.opened.ranks.group()
    }

    /// The file's own communicator, once the collective transfers that were started have ended.
    pub fn ranks_in_turn(&self) -> &Communicator {
        self.collective.drain(&self.opened.ranks.context);
        &self.opened.ranks
    }

    /// A collective, which fails on every rank if any has an objection.
    pub fn poll_objections(&self, objection: Option<&str>) -> Result<()> {
        self.agree(objection.map_or(Ok(()), |it| Err(Error::invalid(it))))
    }

    /// Takes this rank's place in a collective transfer, which then fails on all. It does not block.
    pub fn decline(&self, why: &str) {
        let (opened, error) = (Arc::clone(&self.opened), Error::invalid(why));
        let work = move || opened.run(Scope::Collective, Err(error));
        if self.opened.ranks.size() > 1 {
            drop(self.collective.start(&self.opened.ranks.context, Held::new((), false), work));
        }
    }

    fn agree(&self, own: Result<()>) -> Result<()> {
        agree(self.ranks_in_turn(), own)
    }

    /// A collective, which checks that all ranks have passed the same `terms`.
    pub fn compare(&self, call: &str, terms: impl std::hash::Hash) -> Result<()> {
        let digest = std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, (call, terms));
        let (ranks, mut most) = (self.ranks_in_turn(), [0, digest, !digest]);
        ranks.allreduce(crate::collective::InPlace, &mut most, crate::collective::Op::Max)?;
        crate::topology::decide(call, most).map(drop)
    }

    /// The bytes in a domain, and the number of aggregators.
    pub fn aggregation(&self) -> [usize; 2] {
        let aggregation = self.opened.aggregation();
        [aggregation.domain, aggregation.aggregators.len()]
    }

    /// A collective, in which the first rank's wishes count. A 0 leaves it to the library.
    pub fn set_hints(&self, [domain, count]: [usize; 2], sieving: Sieving) -> Result<()> {
        let mut wishes = [domain, count, sieving as usize];
        self.ranks_in_turn().broadcast(&mut wishes, 0)?;
        let changes = [Sieving::Automatic, Sieving::Enabled, Sieving::Disabled];
        if let Some(sieving) = changes.into_iter().find(|it| *it as usize == wishes[2]) {
            // No rank may sieve while another writes with no lock, so all stop before any changes.
            self.drain();
            let sieves = can_all_sieve(&self.opened.ranks, &self.opened.disk, sieving)?;
            self.opened.sieves.store(sieves, Relaxed);
        }
        let [domain, count, _] = wishes.map(|it| (it > 0).then_some(it));
        let new = aggregation(&self.opened.ranks, domain, count)?;
        *self.opened.aggregation.lock().unwrap_or_else(PoisonError::into_inner) = new;
        Ok(())
    }

    pub fn sieves(&self) -> bool {
        self.opened.sieves.load(Relaxed)
    }

    pub fn is_atomic(&self) -> bool {
        self.opened.is_atomic.load(Relaxed)
    }

    /// A collective.
    pub fn set_atomic(&self, is_atomic: bool) -> Result<()> {
        self.drain();
        self.compare("setting atomic mode", is_atomic)?;
        self.opened.is_atomic.store(is_atomic, Relaxed);
        Ok(())
    }

    pub fn size(&self) -> Result<u64> {
        self.opened.disk.size()
    }

    /// A collective.
    pub fn set_size(&self, size: u64) -> Result<()> {
        self.compare("resizing a file", size)?;
        self.on_first_rank(|disk| disk.set_size(size))
    }

    /// A collective.
    pub fn preallocate(&self, size: u64) -> Result<()> {
        self.compare("preallocating a file", size)?;
        self.on_first_rank(|disk| if size == 0 { Ok(()) } else { disk.preallocate(size) })
    }

    fn on_first_rank(&self, call: impl FnOnce(&Disk) -> Result<()>) -> Result<()> {
        self.agree(if self.opened.ranks.rank() == 0 { call(&self.opened.disk) } else { Ok(()) })
    }

    fn drain(&self) {
        self.independent.drain(&self.opened.ranks.context);
        self.collective.drain(&self.opened.ranks.context);
    }

    /// A collective.
    pub fn sync(&self) -> Result<()> {
        self.drain();
        self.agree(self.opened.disk.sync())
    }

    /// A collective.
    pub fn close(&self, deletes: bool) -> Result<()> {
        self.drain();
        let closed = self.agree(self.opened.disk.close());
        closed.and(if deletes { self.on_first_rank(|it| Self::delete(&it.path)) } else { Ok(()) })
    }

    pub(super) fn run(&self, scope: Scope, transfer: Result<Transfer>) -> Result<usize> {
        if scope == Scope::Collective {
            self.ranks_in_turn();
        }
        self.opened.run(scope, transfer)
    }

    /// Moves a buffer's bytes to or from a position, and gives their number. A read stops at the end
    /// of the file.
    pub fn transfer(
        &self,
        (direction, scope): (Direction, Scope),
        (view, position): (&View, u64),
        buffer: &mut impl BufferMut,
    ) -> Result<usize> {
        self.run(
            scope,
            lend(buffer, direction).and_then(|it| view.transfer(direction, position, it)),
        )
    }

    /// Starts [`Self::transfer`]. The status has the number of bytes.
    pub fn start<B: BufferMut + Send + 'static>(
        &self,
        (direction, scope): (Direction, Scope),
        (view, position): (&View, u64),
        buffer: B,
    ) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let transfer =
            lend(held.get(), direction).and_then(|it| view.transfer(direction, position, it));
        self.enqueue(scope, held, transfer)
    }

    pub(super) fn enqueue<B: Send>(
        &self,
        scope: Scope,
        held: Held<B>,
        transfer: Result<Transfer>,
    ) -> Request<B> {
        let queue = if scope == Scope::Collective { &self.collective } else { &self.independent };
        let opened = Arc::clone(&self.opened);
        queue.start(&self.opened.ranks.context, held, move || opened.run(scope, transfer))
    }
}

/// A job that held the rank's last communicator would finalize, and so wait for its own request.
impl Drop for RawFile {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.drain();
        }
    }
}

fn lend(buffer: &mut impl BufferMut, direction: Direction) -> Result<Loan> {
    if direction == Direction::Read { buffer.lend_spread_mut() } else { buffer.lend_spread() }
}

fn can_all_sieve(ranks: &Communicator, disk: &Disk, wish: Sieving) -> Result<bool> {
    if !disk.mode.writes {
        return Ok(false);
    }
    let is_wanted = wish == Sieving::Enabled || wish == Sieving::Automatic && disk.is_local();
    let mut all = u8::from(is_wanted && disk.is_readable);
    ranks.allreduce(crate::collective::InPlace, &mut all, crate::collective::Op::Min)?;
    Ok(all == 1)
}

fn aggregation(
    ranks: &Communicator,
    domain: Option<usize>,
    count: Option<usize>,
) -> Result<Aggregation> {
    let nodes: Vec<u32> = ranks.nodes_of_members().map(|node| node as u32).collect();
    let domain = domain.map_or(DOMAIN, |it| it.min(LARGEST_DOMAIN).next_multiple_of(PAGE));
    Ok(Aggregation { domain, aggregators: plan::choose_aggregators(&nodes, count) })
}
