//! Starts and ends the library, and answers questions about it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::*};
use std::thread::{self, ThreadId};

use rankwire::{Backend, Device};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::{attributes, comm, request};

static MAIN_THREAD: OnceLock<ThreadId> = OnceLock::new();
static THREAD_LEVEL: AtomicI32 = AtomicI32::new(THREAD_SINGLE);
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// Whether several threads may be in the library at once.
#[inline]
pub fn is_concurrent() -> bool {
    THREAD_LEVEL.load(Relaxed) == THREAD_MULTIPLE
}

#[inline]
pub fn is_finalized() -> bool {
    IS_FINALIZED.load(Acquire)
}

fn begin(level: i32) -> Result {
    let is_first = MAIN_THREAD.set(thread::current().id()).is_ok();
    ensure!(is_first, ERR_OTHER, "MPI can be initialised only once");
    THREAD_LEVEL.store(level, Relaxed);
    unbuffer_stdout();
    comm::predefine(rankwire::init()?)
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

pub fn init_thread(_argc: Ptr<i32>, _argv: Ptr<u8>, required: i32, provided: Ptr<i32>) -> Result {
    let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED];
    let level = levels.into_iter().find(|&level| level >= required).unwrap_or(THREAD_MULTIPLE);
    provided.set(level)?;
    begin(level)
}

pub fn finalize() -> Result {
    let world = comm::get(COMM_WORLD)?;
    attributes::delete_all(&comm::get(COMM_SELF)?.attributes, COMM_SELF)?;
    attributes::delete_all(&world.attributes, COMM_WORLD)?;
    request::reap_orphans();
    world.ranks.clone().finalize()?;
    IS_FINALIZED.store(true, Release);
    comm::forget_all();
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
    flag.set(is_finalized().into())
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

/// There is no backend for AMD's GPUs.
pub fn query_hip_support() -> i32 {
    0
}

pub use query_hip_support as query_rocm_support;

pub fn gpu_query_support(kind: i32, is_supported: Ptr<i32>) -> Result {
    let queries = [query_cuda_support, query_ze_support, query_hip_support];
    let query = queries.get(kind as usize);
    is_supported.set(query.ok_or_else(|| fail!(ERR_ARG, "{kind} is no MPIX_GPU_SUPPORT_ value"))?())
}
