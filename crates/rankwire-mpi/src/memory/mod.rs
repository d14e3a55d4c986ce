//! From a pointer, a count and a datatype to a buffer that rankwire takes.
//!
//! Dense data is lent as it lies. Data with gaps is lent with a layout, or, where a call takes
//! none, is packed into host memory.

mod blocks;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rankwire::layout::LaidOut;
use rankwire::{Buffer, BufferMut, RawBuffer};

pub use self::blocks::{Blocks, dense_blocks};
use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::comm;
use crate::datatype::{self, Type, too_large};
use crate::error::{Result, ensure};

/// Linux maps nothing below this, so it catches null, `MPI_IN_PLACE` and offsets from them.
const LOWEST_ADDRESS: i64 = 4096;

/// Items of a committed datatype in the program's memory, of any kind.
///
/// The program has promised to leave them alone until the operation on them has ended.
#[derive(Clone)]
pub struct Region {
    origin: i64,
    count: i64,
    len: usize,
    datatype: Type,
}

impl Region {
    #[inline(always)]
    pub fn new(buffer: Ptr<u8>, count: i64, datatype: Handle) -> Result<Self> {
        Self::at(buffer, 0, count, datatype)
    }

    /// The items that start `offset` bytes into a buffer.
    #[inline(always)]
    pub fn at(buffer: Ptr<u8>, offset: i64, count: i64, datatype: Handle) -> Result<Self> {
        args::count(count)?;
        // Programs leave the type of an empty buffer null.
        let datatype = if count == 0 && datatype == DATATYPE_NULL { BYTE } else { datatype };
        let (datatype, origin) =
            (datatype::get(datatype)?, (buffer.address() as i64).wrapping_add(offset));
        let is_committed = datatype.is_committed.load(Relaxed);
        ensure!(is_committed, ERR_TYPE, "the datatype is not committed; call MPI_Type_commit");
        let len = count.checked_mul(datatype.size).ok_or_else(too_large)? as usize;
        let is_mapped = len == 0 || origin.wrapping_add(datatype.true_lb) >= LOWEST_ADDRESS;
        ensure!(
            is_mapped,
            ERR_BUFFER,
            "the buffer is null, or is MPI_IN_PLACE where it may not be"
        );
        Ok(Self { origin, count, len, datatype })
    }

    pub fn datatype(&self) -> &Type {
        &self.datatype
    }

    pub fn count(&self) -> i64 {
        self.count
    }

    /// The bytes of its message.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// One of so many equal parts, each of whole items.
    #[inline]
    pub fn part(&self, index: usize, parts: usize) -> Self {
        let (count, len) = (self.count / parts as i64, self.len / parts);
        let offset = (index as i64 * count).wrapping_mul(self.datatype.extent);
        Self {
            origin: self.origin.wrapping_add(offset),
            count,
            len,
            datatype: self.datatype.clone(),
        }
    }

    /// Where it lies, if it is one run of bytes.
    #[inline(always)]
    pub fn dense(&self) -> Option<Bytes> {
        let start = self.origin.wrapping_add(self.datatype.true_lb) as usize;
        self.datatype.is_dense_for(self.count).then(|| Bytes::at(start, self.len))
    }

    /// It as one buffer with a layout, unless it spans several allocations or kinds of memory.
    pub fn spread(&self) -> Option<Spread> {
        let shape = self.datatype.shape()?;
        let layout = match self.count {
            1 => shape.layout.clone(),
            count => shape.layout.repeat(count as usize).ok()?,
        };
        let touched = layout.touched();
        let (start, len) = (self.origin.wrapping_add(touched.start as i64) as usize, touched.len());
        let is_device = is_on_gpu(start, len).ok()?;
        let is_host = |start| is_on_gpu(start, 1).is_ok_and(|it| !it);
        if !is_device {
            // A driver vouches for all of a range of its own, but only for the start of another.
            is_host(start.wrapping_add(len.max(1) - 1)).then_some(())?;
            for &sample in self.datatype.page_samples() {
                let at = |item: i64| self.origin.wrapping_add(sample + item * self.datatype.extent);
                (0..self.count).all(|item| is_host(at(item) as usize)).then_some(())?;
            }
        }
        let layout =
            if touched.start == 0 { layout } else { layout.shifted(-touched.start).ok()? };
        Some(Spread { buffer: LaidOut::new(Bytes::at(start, len).lend(), &layout), is_device })
    }

    /// Whether the process has memory at its last item, and at all others if it is dense.
    pub fn is_mapped(&self) -> bool {
        let last =
            (self.count - 1).wrapping_mul(self.datatype.extent).wrapping_add(self.datatype.true_lb);
        let Bytes { start, len, .. } =
            self.dense().unwrap_or_else(|| Bytes::at(self.origin.wrapping_add(last) as usize, 1));
        let within = start % rustix::param::page_size();
        let page = std::ptr::with_exposed_provenance_mut(start - within);
        // SAFETY: with this flag it changes nothing, and fails if a page is not mapped.
        let is_on_host = || unsafe { libc::msync(page, len + within, libc::MS_ASYNC) } == 0;
        is_on_gpu(start, len).is_ok_and(|is_on_gpu| is_on_gpu || is_on_host())
    }

    /// Its message, for as long as the program leaves it alone.
    fn outgoing(&self) -> Result<Bytes> {
        self.dense().map_or_else(|| self.snapshot(), Ok)
    }

    /// A copy of its message.
    pub fn snapshot(&self) -> Result<Bytes> {
        let bytes = Bytes::allocate(self.len)?;
        self.read(&bytes).map(|()| bytes)
    }

    /// Where its packed message is to arrive, and what then remains to be done.
    pub fn staged(&self) -> Result<(Bytes, Delivery)> {
        let bytes = Bytes::allocate(self.len)?;
        Ok((bytes.clone(), Delivery::new(bytes, vec![self.clone()])))
    }

    pub fn copy_to(&self, other: &Self) -> Result {
        match other.dense() {
            Some(to) => self.read(&to),
            None => other.write(&self.outgoing()?),
        }
    }

    pub fn read(&self, to: &Bytes) -> Result {
        self.transfer(
            to,
            |own| copy_by_message(&own, to.clone().lend()),
            |copy, own, packed, len| copy(own, packed, len),
        )
    }

    /// `from` may be shorter than the region.
    pub fn write(&self, from: &Bytes) -> Result {
        self.transfer(
            from,
            |own| copy_by_message(&from.clone().lend(), own),
            |copy, own, packed, len| copy(packed, own, len),
        )
    }

    /// Copies at once if a GPU takes part and a layout can say it, and otherwise run by run.
    fn transfer(
        &self,
        packed: &Bytes,
        at_once: impl FnOnce(LaidOut<RawBuffer>) -> Result,
        by_run: impl Fn(CopyFn, usize, usize, usize) -> Result,
    ) -> Result {
        let (is_packed_on_gpu, mut done) = (is_on_gpu(packed.start, packed.len)?, 0);
        let is_all_host = match self.dense().is_none().then(|| self.spread()).flatten() {
            Some(it) if it.is_device || is_packed_on_gpu => return at_once(it.buffer),
            spread => spread.is_some(),
        };
        self.datatype.runs(self.origin, self.count, &mut |start, len| {
            let (start, at, len) =
                (start as usize, packed.start + done, (len as usize).min(packed.len - done));
            done += len;
            if len == 0 {
                return Ok(());
            }
            let needs_gpu = !is_all_host && (is_packed_on_gpu || is_on_gpu(start, len)?);
            by_run(if needs_gpu { copy_anywhere } else { copy_on_host }, start, at, len)
        })
    }
}

/// The program's items as they lie, if they are one run of bytes and `Region::new` accepts them.
#[inline(always)]
pub fn dense(buffer: Ptr<u8>, count: i64, datatype: Handle) -> Option<Bytes> {
    #[inline(never)]
    fn of_any_type(buffer: Ptr<u8>, count: i64, datatype: Handle) -> Option<(usize, usize)> {
        Region::new(buffer, count, datatype).ok()?.dense().map(|bytes| (bytes.start, bytes.len))
    }
    let (start, len) = match datatype::predefined::basic(datatype) {
        Some((_, size)) if buffer.address() as i64 >= LOWEST_ADDRESS => {
            (buffer.address(), usize::try_from(count.checked_mul(size)?).ok()?)
        }
        _ => of_any_type(buffer, count, datatype)?,
    };
    Some(Bytes::at(start, len))
}

/// Copies one basic element out of the program's memory, of any kind.
#[inline]
pub fn read_basic(from: Ptr<u8>, to: &mut [u8]) -> Result {
    ensure!(from.address() as i64 >= LOWEST_ADDRESS, ERR_BUFFER, "the buffer is null");
    let copy: CopyFn =
        if is_on_gpu(from.address(), to.len())? { copy_anywhere } else { copy_on_host };
    copy(from.address(), to.as_mut_ptr().expose_provenance(), to.len())
}

pub struct Spread {
    pub buffer: LaidOut<RawBuffer>,
    is_device: bool,
}

type CopyFn = fn(usize, usize, usize) -> Result;

/// Whether the CPU can use `len` bytes of a buffer.
#[inline(always)]
pub fn is_on_host(buffer: Ptr<u8>, len: usize) -> bool {
    buffer.address() as i64 >= LOWEST_ADDRESS
        && (gpu_attr::has_no_driver() || is_on_gpu(buffer.address(), len).is_ok_and(|it| !it))
}

#[inline(never)]
fn is_on_gpu(start: usize, len: usize) -> Result<bool> {
    let attributes = gpu_attr::query(std::ptr::with_exposed_provenance(start), len);
    Ok(attributes.map_err(rankwire::Error::from)?.is_device())
}

fn copy_on_host(from: usize, to: usize, len: usize) -> Result {
    let from = std::ptr::with_exposed_provenance::<u8>(from);
    // SAFETY: both are runs of a `Region` or of `Bytes`, and the drivers have called them host memory.
    unsafe { from.copy_to(std::ptr::with_exposed_provenance_mut(to), len) };
    Ok(())
}

fn copy_anywhere(from: usize, to: usize, len: usize) -> Result {
    copy_by_message(&Bytes::at(from, len).lend(), Bytes::at(to, len).lend())
}

fn copy_by_message(from: &impl Buffer, mut to: impl BufferMut) -> Result {
    comm::with_loopback(|own| own.sendrecv(from, 0, 0, &mut to, 0, 0).map(drop))
}

/// Aligned for any element.
struct Heap(*mut libc::c_void);

// SAFETY: it is only ever freed through this.
unsafe impl Send for Heap {}
// SAFETY: as above.
unsafe impl Sync for Heap {}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: it came from `calloc`, and the last `Bytes` in it has gone.
        unsafe { libc::free(self.0) }
    }
}

/// One run of bytes: the program's, or ours.
#[derive(Clone, Default)]
pub struct Bytes {
    start: usize,
    len: usize,
    owner: Option<Arc<Heap>>,
}

impl Bytes {
    #[inline(always)]
    fn at(start: usize, len: usize) -> Self {
        Self { start, len, owner: None }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn allocate(len: usize) -> Result<Self> {
        // SAFETY: any size may be asked for.
        let heap = Heap(unsafe { libc::calloc(len.max(1), 1) });
        ensure!(!heap.0.is_null(), ERR_NO_MEM, "there is no room to pack {len} bytes");
        Ok(Self { start: heap.0.expose_provenance(), len, owner: Some(Arc::new(heap)) })
    }

    /// The bytes of a copy that is ours alone.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.owner.as_mut().is_some_and(|owner| Arc::get_mut(owner).is_some()));
        // SAFETY: it is initialised host memory, and nothing else refers to it.
        unsafe {
            std::slice::from_raw_parts_mut(
                std::ptr::with_exposed_provenance_mut(self.start),
                self.len,
            )
        }
    }

    /// As much of `len` bytes at `offset` as there is.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self {
            start: self.start + offset,
            len: len.min(self.len - offset),
            owner: self.owner.clone(),
        }
    }

    #[inline(always)]
    pub fn lend(self) -> RawBuffer {
        // SAFETY: the program keeps its memory until the operation has ended, and `owner` keeps ours.
        let buffer =
            unsafe { RawBuffer::new(std::ptr::with_exposed_provenance(self.start), self.len) };
        match self.owner {
            None => buffer,
            Some(owner) => buffer.with_owner(owner),
        }
    }
}

/// Takes packed bytes, once they have arrived, to the regions that they are for.
#[derive(Default)]
pub struct Delivery(Option<Box<[(Region, Bytes)]>>);

impl Delivery {
    /// For regions whose messages lie one after the other.
    pub fn new(packed: Bytes, regions: Vec<Region>) -> Self {
        let mut offset = 0;
        let with_bytes = |region: Region| {
            offset += region.len;
            let bytes = packed.part(offset - region.len, region.len);
            (region, bytes)
        };
        Self::of_each(regions.into_iter().map(with_bytes).collect())
    }

    pub fn of_each(regions: Vec<(Region, Bytes)>) -> Self {
        Self((!regions.is_empty()).then(|| regions.into()))
    }

    /// Delivers the first `len` bytes, once.
    #[inline]
    pub fn finish(&mut self, mut len: usize) -> Result {
        let Some(pending) = self.0.take() else { return Ok(()) };
        pending.iter().try_for_each(|(region, bytes)| {
            let arrived = bytes.part(0, len);
            len -= arrived.len;
            region.write(&arrived)
        })
    }
}
