//! Windows: their making and freeing, and what a program can ask of them.

pub mod epochs;
pub mod operations;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use rankwire::window::raw::{Memory, RawWindow};
use rankwire::{ErrorKind, RawBuffer, SharedBuffer};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::attributes::{self, Attributes};
use crate::comm::{self, group};
use crate::error::{Error, Result, ensure, fail};
use crate::handlers::Handler;
use crate::info::{self, Info};
use crate::op;
use crate::registry::{Registry, lock};
use crate::request::Origin;

/// The hints that a window reports, with their defaults. None changes what it does.
const HINTS: [(&str, &str); 7] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    ("alloc_shared_noncontig", "false"),
];

pub struct Win {
    raw: RawWindow,
    handle: AtomicUsize,
    /// The communicator that it was made from, whose worker it shares.
    parent: Origin,
    /// The values of its predefined attributes, which the program gets pointers to.
    pub base: usize,
    pub size: i64,
    pub unit: i32,
    pub flavor: i32,
    /// The memory that the library has allocated for it.
    _memory: Option<SharedBuffer<u8>>,
    hints: Mutex<Info>,
    pub handler: Mutex<Handler>,
    pub name: Mutex<Vec<u8>>,
    pub attributes: Attributes,
}

pub static WINDOWS: Registry<Arc<Win>> = Registry::new("window", ERR_WIN, WIN_NULL);

/// The windows last used, by their handles. It spares each operation a lock and a count.
static RECENT: [AtomicPtr<Win>; 256] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 256];

/// A window, for the length of one call.
#[inline(always)]
pub fn get<'call>(handle: Handle) -> Result<&'call Win> {
    #[inline(never)]
    fn look_up(handle: Handle) -> Result<*mut Win> {
        let found = WINDOWS.with(handle, |window| Arc::as_ptr(window).cast_mut())?;
        RECENT[handle % RECENT.len()].store(found, Release);
        Ok(found)
    }
    let recent = RECENT[handle % RECENT.len()].load(Acquire);
    // SAFETY: a window leaves the table before it goes, and may not be freed during a call on it.
    unsafe {
        match recent.as_ref() {
            Some(window) if window.handle.load(Relaxed) == handle => Ok(window),
            _ => look_up(handle).map(|found| &*found),
        }
    }
}

/// Makes a window in which this rank exposes the `size` bytes at `base`, and gives where those lie.
fn publish(
    (comm, info, new): (Handle, Handle, Ptr<Handle>),
    (base, size, unit): (usize, i64, i64),
    flavor: i32,
    memory: Option<SharedBuffer<u8>>,
) -> Result<usize> {
    // SAFETY: the program, or else `memory`, keeps it until the window has been freed.
    let raw = unsafe {
        let buffer = RawBuffer::new(std::ptr::with_exposed_provenance::<u8>(base), size as usize);
        let exposed = match flavor {
            WIN_FLAVOR_DYNAMIC => Memory::Dynamic,
            WIN_FLAVOR_SHARED => Memory::Shared(memory.as_ref(), size as usize, unit as usize),
            _ => Memory::Fixed(&buffer, unit as usize),
        };
        RawWindow::new(&comm::intra(comm)?.ranks, exposed, op::numbered).map_err(unless_shared)?
    };
    let base = if flavor == WIN_FLAVOR_SHARED {
        raw.address(raw.ranks().rank())?.unwrap_or(0)
    } else {
        base
    };
    let hints = HINTS.map(|(key, value)| (key.into(), value.into())).to_vec();
    let (handle, name, attributes) = Default::default();
    let (parent, unit, hints, handler) =
        (comm.into(), unit as i32, hints.into(), Handler::FATAL.into());
    let window = Win {
        raw,
        handle,
        parent,
        base,
        size,
        unit,
        flavor,
        _memory: memory,
        hints,
        handler,
        name,
        attributes,
    };
    window.take_hints(info)?;
    let window = Arc::new(window);
    window.handle.store(WINDOWS.insert(Arc::clone(&window)), Relaxed);
    new.set(window.handle.load(Relaxed)).map(|()| base)
}

fn unless_shared(error: rankwire::Error) -> Error {
    if error.kind() == ErrorKind::Unsupported {
        fail!(ERR_RMA_SHARED, "{error}")
    } else {
        error.into()
    }
}

impl Win {
    fn take_hints(&self, given: Handle) -> Result {
        for (key, value) in info::hints(given)? {
            lock(&self.hints)
                .iter_mut()
                .filter(|it| it.0 == key)
                .for_each(|it| it.1.clone_from(&value));
        }
        Ok(())
    }
}

fn check(size: i64, unit: i64, (comm, info, new): (Handle, Handle, Ptr<Handle>)) -> Result {
    comm::intra(comm).and(info::check_hints(info)).and(new.check())?;
    ensure!(size >= 0, ERR_SIZE, "the size {size} is negative");
    ensure!(unit > 0, ERR_DISP, "the displacement unit {unit} is not positive");
    Ok(())
}

pub fn win_create(
    base: Ptr<u8>,
    size: i64,
    unit: i64,
    info: Handle,
    comm: Handle,
    new: Ptr<Handle>,
) -> Result {
    check(size, unit, (comm, info, new))?;
    ensure!(size == 0 || !base.is_null(), ERR_BASE, "the base of {size} bytes is null");
    publish((comm, info, new), (base.address(), size, unit), WIN_FLAVOR_CREATE, None).map(drop)
}

pub fn win_create_dynamic(info: Handle, comm: Handle, new: Ptr<Handle>) -> Result {
    check(0, 1, (comm, info, new))?;
    publish((comm, info, new), (0, 0, 1), WIN_FLAVOR_DYNAMIC, None).map(drop)
}

/// Allocates on every rank, or on none.
fn allocate(comm: Handle, size: usize) -> Result<SharedBuffer<u8>> {
    let (memory, ranks) = (SharedBuffer::new(size), &comm::intra(comm)?.ranks);
    let mut has_failed = u8::from(memory.is_err());
    ranks.allreduce(
        rankwire::collective::InPlace,
        &mut has_failed,
        rankwire::collective::Op::Max,
    )?;
    let memory = memory.map_err(|error| fail!(ERR_NO_MEM, "{error}"))?;
    ensure!(has_failed == 0, ERR_NO_MEM, "another rank has no room for its part of the window");
    Ok(memory)
}

pub fn win_allocate(
    size: i64,
    unit: i64,
    info: Handle,
    comm: Handle,
    base: Ptr<u8>,
    new: Ptr<Handle>,
) -> Result {
    check(size, unit, (comm, info, new)).and(base.check())?;
    let mut memory = allocate(comm, size as usize)?;
    let start = if size == 0 { 0 } else { memory.as_mut_ptr().expose_provenance() };
    publish((comm, info, new), (start, size, unit), WIN_FLAVOR_ALLOCATE, Some(memory))?;
    base.cast().set(start)
}

/// The first rank allocates the parts of all, side by side.
pub fn win_allocate_shared(
    size: i64,
    unit: i64,
    info: Handle,
    comm: Handle,
    base: Ptr<u8>,
    new: Ptr<Handle>,
) -> Result {
    check(size, unit, (comm, info, new)).and(base.check())?;
    let ranks = &comm::intra(comm)?.ranks;
    let mut sizes = vec![0_usize; ranks.size()];
    ranks.allgather(size as usize, &mut sizes)?;
    let total = sizes.iter().fold(0, |sum: usize, &size| sum.saturating_add(size));
    let memory = allocate(comm, if ranks.rank() == 0 { total } else { 0 })?;
    let start = publish((comm, info, new), (0, size, unit), WIN_FLAVOR_SHARED, Some(memory))?;
    base.cast().set(start)
}

pub fn win_shared_query(
    handle: Handle,
    rank: i32,
    size: Ptr<i64>,
    unit: crate::args::Integers,
    base: Ptr<u8>,
) -> Result {
    let (window, raw) = get(handle).map(|window| (window, &window.raw))?;
    ensure!(window.flavor != WIN_FLAVOR_DYNAMIC, ERR_RMA_FLAVOR, "a dynamic window has no parts");
    let first_filled =
        || (0..raw.ranks().size()).find(|&it| raw.extent(it).is_ok_and(|it| it.0 > 0));
    let rank = if rank == PROC_NULL { first_filled().unwrap_or(0) } else { rank as usize };
    let ((len, its_unit), address) = (raw.extent(rank)?, raw.address(rank)?);
    size.set(address.map_or(0, |_| len as i64))?;
    unit.set(its_unit as i64)?;
    base.cast().set(address.filter(|_| len > 0).unwrap_or(0))
}

pub fn win_attach(handle: Handle, base: Ptr<u8>, size: i64) -> Result {
    let window = get(handle)?;
    ensure!(window.flavor == WIN_FLAVOR_DYNAMIC, ERR_RMA_FLAVOR, "the window is not dynamic");
    ensure!(size >= 0, ERR_SIZE, "the size {size} is negative");
    ensure!(size == 0 || !base.is_null(), ERR_BASE, "the base of {size} bytes is null");
    // SAFETY: the program keeps it until it has been detached.
    let attached = unsafe {
        let memory =
            RawBuffer::new(std::ptr::with_exposed_provenance::<u8>(base.address()), size as usize);
        window.raw.attach(&memory, base.address())
    };
    attached.map_err(|error| fail!(ERR_RMA_ATTACH, "{error}"))
}

pub fn win_detach(handle: Handle, base: Ptr<u8>) -> Result {
    let window = get(handle)?;
    ensure!(window.flavor == WIN_FLAVOR_DYNAMIC, ERR_RMA_FLAVOR, "the window is not dynamic");
    window.raw.detach(base.address()).map_err(|error| fail!(ERR_BASE, "{error}"))
}

pub fn win_free(place: Ptr<Handle>) -> Result {
    let handle = place.get()?;
    let window = get(handle)?;
    let freed = window.raw.free().map_err(Error::from);
    freed
        .and_then(|()| attributes::delete_all(&window.attributes, handle))
        .map_err(|error| error.on(handle))?;
    RECENT[handle % RECENT.len()].store(std::ptr::null_mut(), Release);
    WINDOWS.free(place).map(drop)
}

pub fn win_for_kernels(handle: Handle, for_kernels: Ptr<u8>) -> Result {
    for_kernels.cast().set(get(handle)?.raw.for_kernels()?)
}

pub fn win_get_group(handle: Handle, new: Ptr<Handle>) -> Result {
    group::GROUPS.publish(get(handle)?.raw.ranks().group(), new)
}

pub fn win_set_info(handle: Handle, info: Handle) -> Result {
    get(handle)?.take_hints(info)
}

pub fn win_get_info(handle: Handle, hints_in_use: Ptr<Handle>) -> Result {
    let mut hints = lock(&get(handle)?.hints).clone();
    hints.push(info::memory_kinds());
    info::INFOS.publish(hints, hints_in_use)
}
