//! Classifies CUDA memory. What is public here is for rankwire's own crates.
//!
//! Functions come from cudarc's library but are typed here with plain integers: its wrappers
//! panic on a missing symbol, and its enums lack values that a newer driver may return.

use std::cell::Cell;
use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;

use crate::awaited::{Awaited, has_gpu};
use crate::{Attributes, Backend, Description, Error, MemoryKind};

pub(crate) const DESCRIPTION: Description = Description {
    name: "CUDA",
    mpi_name: "cuda",
    hmem_interface: 1,
    device_memory: MemoryKind::CudaDevice,
    managed_memory: MemoryKind::CudaManaged,
    host_memory: MemoryKind::CudaPinned,
};

// `CUpointer_attribute`
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START_ADDR: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const MEMPOOL_HANDLE: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_BASE_ADDR: u32 = 19;

// `CUmemorytype`
const TYPE_UNKNOWN: u32 = 0;
const TYPE_HOST: u32 = 1;

// `CUresult`
const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;
const NOT_INITIALIZED: u32 = 3;
/// Results that mean the pointer cannot be CUDA's: not initialised, shut down, a stub library,
/// no device, no context that knows it, and four ways for the installation to be unusable.
const NOT_RUNNING: [u32; 9] = [NOT_INITIALIZED, 4, 34, 100, 201, 35, 802, 803, 804];

/// No mapping of virtual memory is finer than this.
const GRANULE: usize = 64 << 10;

/// How many allocations a thread remembers.
const REMEMBERED: usize = 4;

thread_local! {
    /// The allocations that this thread last asked about, newest first. They may have been freed.
    static RECENT: [Cell<Attributes>; REMEMBERED] =
        const { [const { Cell::new(Attributes::HOST) }; REMEMBERED] };
}

fn remember(attributes: Attributes) {
    RECENT.with(|recent| recent.iter().fold(attributes, |newer, place| place.replace(newer)));
}

type GetAttributes = unsafe extern "C" fn(u32, *const u32, *mut *mut c_void, u64) -> u32;
type GetAttribute = unsafe extern "C" fn(*mut c_void, u32, u64) -> u32;

/// The driver's library, loaded but not initialised; `None` if it is not installed.
///
/// One that is off the loader's path is found once the application has loaded it.
pub fn library() -> Option<&'static libloading::Library> {
    static LIBRARY: Awaited<&libloading::Library> = Awaited::new();
    // SAFETY: loading the driver asks nothing of the caller, and `culib` panics only if it is absent.
    LIBRARY.get(|| unsafe { sys::is_culib_present().then(|| sys::culib()) }).copied()
}

pub(crate) fn is_possible() -> bool {
    Driver::get().is_some() || has_gpu(&["/dev/nvidiactl"])
}

pub(crate) fn query(start: usize, len: usize) -> Result<Option<Attributes>, Error> {
    Driver::get().filter(|it| it.has_started()).map_or(Ok(None), |driver| driver.query(start, len))
}

/// The driver's answers about one address. Each field has the width that the driver writes.
#[derive(Default)]
struct Pointer {
    memory_type: u32,
    is_managed: u32,
    is_mapped: u32,
    ordinal: i32,
    context: usize,
    id: u64,
    base: u64,
    size: usize,
    pool: usize,
}

impl Pointer {
    fn kind(&self) -> MemoryKind {
        match self {
            Self { memory_type: TYPE_UNKNOWN, .. } => MemoryKind::Host,
            Self { memory_type: TYPE_HOST, size: 0, .. } => MemoryKind::Host,
            Self { is_managed: 1.., .. } => MemoryKind::CudaManaged,
            // This includes mappings of host pages, which the CPU need not have access to.
            Self { context: 0, pool: 0, .. } => MemoryKind::CudaVirtual,
            Self { memory_type: TYPE_HOST, .. } => MemoryKind::CudaPinned,
            Self { pool: 0, .. } => MemoryKind::CudaDevice,
            _ => MemoryKind::CudaPool,
        }
    }

    fn attributes(&self, extent: Range<usize>, id: Option<u64>) -> Attributes {
        let device = u32::try_from(self.ordinal).ok();
        Attributes::new(self.kind(), device, extent.start, extent.len(), id, self.context)
    }
}

/// The id of a run of mappings, which changes when any of them is replaced. The driver counts its
/// own ids up from 1, and never gets as far as these.
fn id_of_run(earlier: u64, last: u64) -> u64 {
    const FIRST: u64 = 1 << 58;
    FIRST + BuildHasherDefault::<DefaultHasher>::new().hash_one((earlier, last)) % FIRST
}

struct Driver {
    get_attributes: GetAttributes,
    get_attribute: GetAttribute,
    is_known_to_have_started: AtomicBool,
}

impl Driver {
    fn get() -> Option<&'static Self> {
        static DRIVER: Awaited<Driver> = Awaited::new();
        let resolve = || {
            let library = library()?;
            // SAFETY: these are cuda.h's signatures, and the library is never unloaded.
            unsafe {
                Some(Self {
                    get_attributes: *library.get("cuPointerGetAttributes").ok()?,
                    get_attribute: *library.get("cuPointerGetAttribute").ok()?,
                    is_known_to_have_started: AtomicBool::new(false),
                })
            }
        };
        DRIVER.get(resolve)
    }

    /// Whether anyone has initialised it. Asking this costs a program that uses no GPU far less
    /// than asking about its buffer would.
    #[inline]
    fn has_started(&self) -> bool {
        if self.is_known_to_have_started.load(Ordering::Relaxed) {
            return true;
        }
        let mut kind = 0_u32;
        let mut place = (&raw mut kind).cast::<c_void>();
        // SAFETY: the value has room for the attribute, and the address is only looked up.
        let code = unsafe {
            (self.get_attributes)(
                1,
                &MEMORY_TYPE,
                &mut place,
                std::ptr::from_ref(self).addr() as u64,
            )
        };
        if code != NOT_INITIALIZED {
            self.is_known_to_have_started.store(true, Ordering::Relaxed);
        }
        code != NOT_INITIALIZED
    }

    #[inline]
    fn query(&self, start: usize, len: usize) -> Result<Option<Attributes>, Error> {
        self.recognise(start, len).map_or_else(|| self.query_anew(start, len), |it| Ok(Some(it)))
    }

    /// The remembered allocation that holds a range. Ids are never reused, so asking for that one
    /// attribute, in place of nine, shows that it is still there.
    #[inline]
    fn recognise(&self, start: usize, len: usize) -> Option<Attributes> {
        let holds = |known: &Attributes| known.holds(start, len);
        let known = RECENT.with(|recent| recent.iter().map(Cell::get).find(holds))?;
        let mut id = 0_u64;
        // SAFETY: the value has room for the attribute, and the address is only looked up.
        let code = unsafe {
            (self.get_attributes)(1, &BUFFER_ID, &mut (&raw mut id).cast(), start as u64)
        };
        (code == SUCCESS && known.id() == Some(id)).then_some(known)
    }

    #[inline(never)]
    fn query_anew(&self, start: usize, len: usize) -> Result<Option<Attributes>, Error> {
        let pointer = self.describe(start)?;
        let attributes = match pointer.kind() {
            MemoryKind::Host => return Ok(None),
            MemoryKind::CudaVirtual => self.follow_mappings(&pointer, start, len)?,
            _ => {
                let base = pointer.base as usize;
                pointer.attributes(base..base + pointer.size, Some(pointer.id))
            }
        };
        if attributes.is_device() && attributes.kind() != MemoryKind::CudaVirtual {
            remember(attributes);
        }
        attributes.holding(start, len).map(Some)
    }

    fn describe(&self, address: usize) -> Result<Pointer, Error> {
        const NAMES: [u32; 9] = [
            MEMORY_TYPE,
            IS_MANAGED,
            MAPPED,
            DEVICE_ORDINAL,
            CONTEXT,
            BUFFER_ID,
            RANGE_START_ADDR,
            RANGE_SIZE,
            MEMPOOL_HANDLE,
        ];
        let mut pointer = Pointer::default();
        let mut values: [*mut c_void; 9] = [
            (&raw mut pointer.memory_type).cast(),
            (&raw mut pointer.is_managed).cast(),
            (&raw mut pointer.is_mapped).cast(),
            (&raw mut pointer.ordinal).cast(),
            (&raw mut pointer.context).cast(),
            (&raw mut pointer.id).cast(),
            (&raw mut pointer.base).cast(),
            (&raw mut pointer.size).cast(),
            (&raw mut pointer.pool).cast(),
        ];
        // SAFETY: each value has room for its attribute, and the address is only looked up.
        let mut ask = |count: usize| unsafe {
            (self.get_attributes)(count as u32, NAMES.as_ptr(), values.as_mut_ptr(), address as u64)
        };
        let code = match ask(NAMES.len()) {
            // Drivers before 11.3 do not know the last attribute.
            INVALID_VALUE => ask(NAMES.len() - 1),
            code => code,
        };
        match code {
            SUCCESS => Ok(pointer),
            code if NOT_RUNNING.contains(&code) => Ok(Pointer::default()),
            code => {
                Err(Error::Driver { backend: Backend::Cuda, call: "cuPointerGetAttributes", code })
            }
        }
    }

    /// Describes the unbroken run of mappings under a range. For virtual memory the driver's
    /// own range is the reservation, of which any part may be unmapped.
    fn follow_mappings(
        &self,
        first: &Pointer,
        start: usize,
        len: usize,
    ) -> Result<Attributes, Error> {
        if first.is_mapped == 0 {
            return Ok(first.attributes(start..start, None));
        }
        let granule = |address: usize| {
            let base = address - address % GRANULE;
            base..(base + GRANULE).min(first.base as usize + first.size)
        };
        let mapping = self.mapping(start);
        let mut id = mapping.is_some().then_some(first.id);
        let mut extent = mapping.unwrap_or_else(|| granule(start));
        while extent.end < start.saturating_add(len) {
            let next = self.describe(extent.end)?;
            let continues = next.kind() == MemoryKind::CudaVirtual && next.base == first.base;
            let mapping = self.mapping(extent.end);
            let end = mapping.clone().unwrap_or_else(|| granule(extent.end)).end;
            if !continues || next.is_mapped == 0 || end <= extent.end {
                break;
            }
            extent.end = end;
            id = id.filter(|_| mapping.is_some()).map(|id| id_of_run(id, next.id));
        }
        Ok(first.attributes(extent, id))
    }

    /// The mapping that holds `address`, if the driver can tell.
    fn mapping(&self, address: usize) -> Option<Range<usize>> {
        let ask = |name| {
            let mut value = 0usize;
            // SAFETY: both attributes are the size of a pointer.
            let code =
                unsafe { (self.get_attribute)((&raw mut value).cast(), name, address as u64) };
            (code == SUCCESS).then_some(value)
        };
        let base = ask(MAPPING_BASE_ADDR)?;
        Some(base..base.checked_add(ask(MAPPING_SIZE)?)?).filter(|range| range.contains(&address))
    }
}

#[cfg(test)]
mod tests;
