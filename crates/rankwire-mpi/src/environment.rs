//! Starts and ends the library, and answers questions about it.
//!
//! The rank joins its job at the first `MPI_Init` or session. A session may follow the end of all
//! others, so a process that has had one leaves the job only when it exits.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::*};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};

use rankwire::{Backend, Device};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::registry::lock;
use crate::{attributes, comm, request};

static MAIN_THREAD: OnceLock<ThreadId> = OnceLock::new();
static THREAD_LEVEL: AtomicI32 = AtomicI32::new(THREAD_SINGLE);
static HAS_WORLD_ENDED: AtomicBool = AtomicBool::new(false);
static IS_CONCURRENT: AtomicBool = AtomicBool::new(false);
static HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// The sessions that have not ended, and the process that made the first. Held while the rank joins.
static SESSIONS: Mutex<(usize, Option<u32>)> = Mutex::new((0, None));

/// Whether several threads may be in the library at once.
#[inline]
pub fn is_concurrent() -> bool {
    IS_CONCURRENT.load(Relaxed)
}

/// Whether the rank has left its job.
#[inline]
pub fn is_finalized() -> bool {
    HAS_LEFT.load(Acquire)
}

pub fn has_joined() -> bool {
    comm::any().is_some()
}

/// The caller holds the lock of [`SESSIONS`].
fn join(level: i32) -> Result {
    if level == THREAD_MULTIPLE && !IS_CONCURRENT.swap(true, Relaxed) {
        comm::forget_all();
    }
    if has_joined() {
        return Ok(());
    }
    unbuffer_stdout();
    comm::predefine(rankwire::init()?)
}

fn leave() -> Result {
    request::reap_orphans();
    comm::get(COMM_WORLD)?.ranks.clone().finalize()?;
    HAS_LEFT.store(true, Release);
    comm::forget_all();
    Ok(())
}

fn begin(level: i32) -> Result {
    let is_first = MAIN_THREAD.set(thread::current().id()).is_ok();
    ensure!(is_first, ERR_OTHER, "MPI can be initialised only once");
    THREAD_LEVEL.store(level, Relaxed);
    let _sessions = lock(&SESSIONS);
    join(level)
}

pub fn begin_session(level: i32) -> Result {
    let (open, process) = &mut *lock(&SESSIONS);
    ensure!(
        !is_finalized(),
        ERR_OTHER,
        "MPI_Finalize has taken this rank out of its job; make a first session before that call"
    );
    join(level)?;
    if process.replace(std::process::id()).is_none() {
        // SAFETY: the library is never unloaded once it has started.
        unsafe { libc::atexit(leave_at_exit) };
    }
    *open += 1;
    Ok(())
}

pub fn end_session() {
    lock(&SESSIONS).0 -= 1;
}

/// A process that exits with a session or the world still open has failed, and waits for nobody.
extern "C" fn leave_at_exit() {
    let is_world_open = MAIN_THREAD.get().is_some() && !HAS_WORLD_ENDED.load(Acquire);
    // A forked child must not act for the rank.
    let is_done = SESSIONS.try_lock().is_ok_and(|it| *it == (0, Some(std::process::id())));
    if is_done && !is_world_open {
        flush_files();
        crate::boundary::enter("MPI_Session_finalize", COMM_WORLD, leave);
    }
}

/// A rank is killed when another fails, and what it has buffered would be lost.
fn unbuffer_stdout() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: it is the C library's own stream, which may lose its buffer once that is empty.
    unsafe {
        libc::fflush(stdout);
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0);
    }
}

/// The launcher may end us before `exit` flushes the program's files.
pub fn flush_files() {
    // SAFETY: null means every stream.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

pub fn init(_argc: Ptr<i32>, _argv: Ptr<u8>) -> Result {
    begin(THREAD_SINGLE)
}

/// Every level is provided.
pub fn level_for(required: i32) -> i32 {
    let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED];
    levels.into_iter().find(|&level| level >= required).unwrap_or(THREAD_MULTIPLE)
}

pub fn init_thread(_argc: Ptr<i32>, _argv: Ptr<u8>, required: i32, provided: Ptr<i32>) -> Result {
    let level = level_for(required);
    provided.set(level)?;
    begin(level)
}

pub fn finalize() -> Result {
    if MAIN_THREAD.get().is_none() || HAS_WORLD_ENDED.load(Acquire) {
        return Err(comm::not_running());
    }
    let world = comm::get(COMM_WORLD)?;
    attributes::delete_all(&comm::get(COMM_SELF)?.attributes, COMM_SELF)?;
    attributes::delete_all(&world.attributes, COMM_WORLD)?;
    if lock(&SESSIONS).1.is_none() {
        leave()?;
    } else if let Err(error) = world.ranks.barrier() {
        // A rank that has had no session leaves the job at once.
        ensure!(error.kind() == rankwire::ErrorKind::PeerFinalized, ERR_OTHER, "{error}");
    }
    HAS_WORLD_ENDED.store(true, Release);
    Ok(())
}

pub fn end_job(code: i32) -> ! {
    match comm::get(COMM_WORLD) {
        Ok(world) => world.ranks.abort(code),
        Err(_) => std::process::exit(code),
    }
}

pub fn abort(_comm: Handle, code: i32) -> Result {
    flush_files();
    end_job(code)
}

pub fn initialized(flag: Ptr<i32>) -> Result {
    flag.set(MAIN_THREAD.get().is_some().into())
}

pub fn finalized(flag: Ptr<i32>) -> Result {
    flag.set(HAS_WORLD_ENDED.load(Acquire).into())
}

pub fn query_thread(level: Ptr<i32>) -> Result {
    level.set(THREAD_LEVEL.load(Relaxed))
}

pub fn is_thread_main(flag: Ptr<i32>) -> Result {
    flag.set((MAIN_THREAD.get() == Some(&thread::current().id())).into())
}

pub fn get_version(major: Ptr<i32>, minor: Ptr<i32>) -> Result {
    major.set(VERSION).and(minor.set(SUBVERSION))
}

pub fn abi_get_version(major: Ptr<i32>, minor: Ptr<i32>) -> Result {
    major.set(ABI_VERSION).and(minor.set(ABI_SUBVERSION))
}

pub fn get_library_version(text: Ptr<u8>, len: Ptr<i32>) -> Result {
    let version = concat!("rankwire ", env!("CARGO_PKG_VERSION"));
    len.set(text.set_text(version.as_bytes(), MAX_LIBRARY_VERSION_STRING)?)
}

pub fn get_processor_name(text: Ptr<u8>, len: Ptr<i32>) -> Result {
    let mut name = [0_u8; MAX_PROCESSOR_NAME as usize];
    // SAFETY: the buffer is longer than it is said to be.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    len.set(text.set_text(name, MAX_PROCESSOR_NAME)?)
}

pub fn wtime() -> f64 {
    // Programs call this around each short operation, and `Instant`'s arithmetic would double its cost.
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    static START: OnceLock<i64> = OnceLock::new();
    let (start, now) = (*START.get_or_init(|| now().tv_sec), now());
    (now.tv_sec - start) as f64 + now.tv_nsec as f64 * 1e-9
}

pub fn wtick() -> f64 {
    1e-9
}

/// The standard gives it a meaning only in profiling tools.
pub fn pcontrol(_level: i32) -> Result {
    Ok(())
}

pub fn query_cuda_support() -> i32 {
    (Device::count(Backend::Cuda) > 0).into()
}

pub fn query_ze_support() -> i32 {
    (Device::count(Backend::LevelZero) > 0).into()
}

pub fn query_hip_support() -> i32 {
    (Device::count(Backend::Hip) > 0).into()
}

pub use query_hip_support as query_rocm_support;

pub fn gpu_query_support(kind: i32, is_supported: Ptr<i32>) -> Result {
    let queries = [query_cuda_support, query_ze_support, query_hip_support];
    let query = queries.get(kind as usize);
    is_supported.set(query.ok_or_else(|| fail!(ERR_ARG, "{kind} is no MPIX_GPU_SUPPORT_ value"))?())
}
