//! Communicators.

pub mod cartesian;
pub mod duplicate;
pub mod graph;
pub mod group;
pub mod hardware;
pub mod inter;
mod lending;
pub mod ports;
pub mod recovery;
pub mod spawn;
pub mod stream;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use rankwire::Communicator;
use rankwire::topology::Grid;

pub use self::lending::{forget_all, lend};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::attributes::{self, Attributes};
use crate::environment::{is_concurrent, is_finalized};
use crate::error::{Error, Result, ensure, fail};
use crate::handlers::Handler;
use crate::info::{self, check_hints};
use crate::p2p::buffered::Attachment;
use crate::p2p::checked_tag;
use crate::registry::{Recent, Shared, SharedRegistry, lock};

pub struct Comm {
    pub ranks: Communicator,
    handle: AtomicUsize,
    /// The requests that point to it and do not count among its owners. Changed under the rank's lock.
    messages: AtomicUsize,
    grid: Option<Grid>,
    topology: Option<graph::Topology>,
    pub handler: Mutex<Handler>,
    pub name: Mutex<Vec<u8>>,
    pub attributes: Attributes,
    pub attachment: Attachment,
    stream: Option<stream::Attached>,
}

pub static COMMS: SharedRegistry<Comm> = SharedRegistry::new("communicator", ERR_COMM, COMM_NULL);

struct Predefined {
    world: Comm,
    alone: Comm,
    loopback: Mutex<Communicator>,
}

static PREDEFINED: OnceLock<Predefined> = OnceLock::new();

pub fn predefine(world: Communicator) -> Result {
    rankwire::binding::allow_spare_room(&world);
    let alone = world.alone()?;
    let loopback = Mutex::new(alone.duplicate()?);
    rankwire::binding::spread_over_workers(&world, is_concurrent())?;
    spawn::adopt_parents(&world)?;
    let named = |ranks, handle: Handle, name: &str| Comm {
        handle: handle.into(),
        name: Mutex::new(name.into()),
        ..Comm::new(ranks, Handler::FATAL)
    };
    let world = named(world, COMM_WORLD, "MPI_COMM_WORLD");
    let alone = named(alone, COMM_SELF, "MPI_COMM_SELF");
    PREDEFINED.get_or_init(|| Predefined { world, alone, loopback });
    Ok(())
}

#[inline(always)]
fn predefined() -> Result<&'static Predefined> {
    PREDEFINED.get().filter(|_| !is_finalized()).ok_or_else(not_running)
}

#[cold]
pub fn not_running() -> Error {
    fail!(ERR_OTHER, "this call belongs between MPI_Init and MPI_Finalize")
}

#[inline(always)]
pub fn get(handle: Handle) -> Result<Shared<Comm>> {
    predefined_as(handle).map_or_else(|| derived(handle), |comm| Ok(Shared::Predefined(comm)))
}

/// As `get`, for a call that takes no inter-communicator.
pub fn intra(handle: Handle) -> Result<Shared<Comm>> {
    let comm = get(handle)?;
    ensure!(!comm.ranks.is_inter(), ERR_COMM, "this call takes no inter-communicator");
    Ok(comm)
}

/// A way to the rank's requests, which outlive `MPI_Finalize`.
#[inline(always)]
pub fn any() -> Option<&'static Communicator> {
    PREDEFINED.get().map(|it| &it.world.ranks)
}

/// As `get`, for a predefined communicator and with no words for a failure.
#[inline(always)]
fn predefined_as(handle: Handle) -> Option<&'static Comm> {
    let predefined = PREDEFINED.get().filter(|_| !is_finalized())?;
    match handle {
        COMM_WORLD => Some(&predefined.world),
        COMM_SELF => Some(&predefined.alone),
        _ => None,
    }
}

#[inline(never)]
fn derived(handle: Handle) -> Result<Shared<Comm>> {
    thread_local!(static RECENT: Recent<Comm> = const { Recent::new() });
    predefined()?;
    COMMS.get_through(&RECENT, handle)
}

/// Lends a communicator of this rank alone, whose messages copy between any kinds of memory.
pub fn with_loopback(visit: impl FnOnce(&Communicator) -> rankwire::Result<()>) -> Result {
    Ok(visit(&lock(&predefined()?.loopback))?)
}

impl Comm {
    fn new(ranks: Communicator, handler: Handler) -> Self {
        let ((name, attributes, attachment), (handle, messages)) = Default::default();
        let handler = Mutex::new(handler);
        Self {
            ranks,
            handle,
            messages,
            grid: None,
            topology: None,
            handler,
            name,
            attributes,
            attachment,
            stream: None,
        }
    }

    pub fn handle(&self) -> Handle {
        self.handle.load(Relaxed)
    }

    /// The caller holds the rank's lock, so this needs no atomic addition.
    #[inline(always)]
    pub fn count_messages(&self, change: isize) {
        let count = self.messages.load(Relaxed).wrapping_add_signed(change);
        self.messages.store(count, std::sync::atomic::Ordering::Release);
    }

    #[inline(always)]
    pub fn member(&self, rank: i32, class: i32) -> Result<usize> {
        let size = self.ranks.remote_size();
        ensure!((rank as usize) < size, class, "there is no rank {rank} among {size}");
        Ok(rank as usize)
    }

    fn child(&self, ranks: Communicator) -> Self {
        Self::new(ranks, lock(&self.handler).clone())
    }

    fn child_grid(&self, grid: Grid) -> Self {
        let child = self.child(Communicator::clone(&grid));
        Self { topology: Some(graph::Topology::of_grid(&grid)), grid: Some(grid), ..child }
    }
}

fn publish(comm: Option<Comm>, new: Ptr<Handle>) -> Result {
    let Some(comm) = comm.map(Arc::new) else { return new.set(COMM_NULL) };
    new.check()?;
    comm.handle.store(COMMS.insert(Arc::clone(&comm)), Relaxed);
    new.set(comm.handle())
}

/// Gives C a handle to a communicator that Rust has made.
pub fn adopt(ranks: Communicator, new: Ptr<Handle>) -> Result {
    publish(Some(get(COMM_WORLD)?.child(ranks)), new)
}

pub fn comm_rank(comm: Handle, rank: Ptr<i32>) -> Result {
    rank.set(lend(comm)?.ranks.rank() as i32)
}

pub fn comm_size(comm: Handle, size: Ptr<i32>) -> Result {
    size.set(lend(comm)?.ranks.size() as i32)
}

pub fn comm_compare(first: Handle, second: Handle, result: Ptr<i32>) -> Result {
    let (one, other) = (&get(first)?.ranks, &get(second)?.ranks);
    let remote = group::compare(&one.remote_group(), &other.remote_group());
    // The standard orders the likenesses from the closest.
    result.set(match group::compare(&one.group(), &other.group()).max(remote) {
        IDENT if first != second => CONGRUENT,
        likeness => likeness,
    })
}

pub fn comm_create(comm: Handle, group: Handle, new: Ptr<Handle>) -> Result {
    let comm = get(comm)?;
    publish(comm.ranks.create(&group::get(group)?)?.map(|ranks| comm.child(ranks)), new)
}

pub fn comm_create_group(comm: Handle, group: Handle, tag: i32, new: Ptr<Handle>) -> Result {
    let comm = intra(comm)?;
    let made = comm.ranks.create_among(&group::get(group)?, checked_tag(tag)?)?;
    publish(made.map(|ranks| comm.child(ranks)), new)
}

pub fn comm_split(comm: Handle, color: i32, key: i32, new: Ptr<Handle>) -> Result {
    let comm = get(comm)?;
    ensure!(color >= 0 || color == UNDEFINED, ERR_ARG, "the color {color} is negative");
    let part = comm.ranks.split_some(usize::try_from(color).ok(), key.into())?;
    publish(part.map(|ranks| comm.child(ranks)), new)
}

pub fn comm_free(comm: Ptr<Handle>) -> Result {
    let handle = comm.get()?;
    let deleted = COMMS.held(handle).and_then(|it| attributes::delete_all(&it.attributes, handle));
    deleted.and_then(|()| stream::finish(&*get(handle)?)).map_err(|error| error.on(handle))?;
    spawn::note_freed(handle);
    lending::retire(handle, || COMMS.free(comm))
}

/// The communicator is freed even if the other job has failed.
pub fn comm_disconnect(comm: Ptr<Handle>) -> Result {
    let handle = comm.get()?;
    let held = COMMS.held(handle).map_err(|error| error.on(handle))?;
    // A callback may still send.
    attributes::delete_all(&held.attributes, handle).map_err(|error| error.on(handle))?;
    let handler = lock(&held.handler).clone();
    let parted = held.ranks.disconnect().map_err(|it| Error::from(it).for_handler(handle, handler));
    drop(held);
    comm_free(comm).and(parted)
}

pub fn comm_test_inter(comm: Handle, flag: Ptr<i32>) -> Result {
    flag.set(get(comm)?.ranks.is_inter().into())
}

pub fn comm_set_info(comm: Handle, info: Handle) -> Result {
    get(comm).and(check_hints(info))
}

pub fn comm_get_info(comm: Handle, hints_in_use: Ptr<Handle>) -> Result {
    get(comm).and_then(|_| info::INFOS.publish(vec![info::memory_kinds()], hints_in_use))
}
