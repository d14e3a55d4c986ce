//! The store of a launcher that speaks PMIx, reached through `libpmix`, which is loaded at run time.
//!
//! The types and constants are those of the PMIx standard's ABI. The library's calls may be made
//! from any thread.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};

use crate::Error;
use crate::mapping::Mapping;
use crate::store::{Idle, Store};

const LIBRARY: &str = "libpmix.so.2";

type Status = c_int;
const SUCCESS: Status = 0;
/// A non-blocking call has ended at once, and will not call back.
const OPERATION_SUCCEEDED: Status = -157;

/// Stands for the job as a whole.
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;

const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTE_OBJECT: u16 = 27;

const JOB_SIZE: &CStr = c"pmix.job.size";
const APPNUM: &CStr = c"pmix.appnum";
const LOCAL_SIZE: &CStr = c"pmix.local.size";
const COLLECT_DATA: &CStr = c"pmix.collect";
const NODE_ID: &CStr = c"pmix.nodeid";
const PROCESS_MAPPING: &CStr = c"pmix.anlmap";

/// `pmix_proc_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`. A string is `data`, a byte object `data` and `len`, and a number lies over `data`.
#[repr(C)]
struct Value {
    kind: u16,
    data: *mut u8,
    len: usize,
    rest_of_union: usize,
}

/// A value of one of the types that we read.
enum Datum {
    Number(u32),
    Bytes(Vec<u8>),
}

/// `pmix_info_t`: a directive for a call.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn yes(key: &CStr) -> Info {
        // A Boolean is the first byte.
        let data = std::ptr::without_provenance_mut(1_usize.to_le());
        let value = Value { kind: TYPE_BOOL, data, len: 0, rest_of_union: 0 };
        let mut info = Info { key: [0; 512], flags: 0, value };
        info.key[..key.count_bytes()].copy_from_slice(key.to_bytes());
        info
    }
}

type Callback = unsafe extern "C" fn(Status, *mut c_void);

#[derive(Debug)]
struct Calls {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence_nb: unsafe extern "C" fn(
        *const Process,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> Status,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    fn load() -> Result<Calls, libloading::Error> {
        use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
        // SAFETY: the library's initialisers ask nothing of us, each field has the type that the
        // standard gives its symbol, and the library is never unloaded.
        unsafe {
            // Global, because the plug-ins of older versions take their symbols from it.
            let library =
                Box::leak(Box::new(Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL)?));
            Ok(Calls {
                init: *library.get("PMIx_Init")?,
                finalize: *library.get("PMIx_Finalize")?,
                abort: *library.get("PMIx_Abort")?,
                put: *library.get("PMIx_Put")?,
                commit: *library.get("PMIx_Commit")?,
                fence_nb: *library.get("PMIx_Fence_nb")?,
                get: *library.get("PMIx_Get")?,
                error_string: *library.get("PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the library has a static string for every number.
        let status = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error::Pmix { call, status: status.to_string_lossy().into_owned() })
    }
}

/// This process's membership of a PMIx job.
#[derive(Debug)]
pub(crate) struct Pmix {
    calls: Calls,
    own: Process,
    size: usize,
}

impl Pmix {
    /// Connects to the launcher, once per process.
    pub fn join() -> Result<Pmix, Error> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        let calls = Calls::load().map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            Error::NoPmixLibrary(cause.unwrap_or_else(|| error.to_string()))
        })?;
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::AlreadyJoined);
        }
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `own` is writable, and there are no directives.
        calls.check("PMIx_Init", unsafe { (calls.init)(&mut own, null(), 0) })?;
        let pmix = Pmix { calls, own, size: 0 };
        let size = pmix.number(RANK_WILDCARD, JOB_SIZE)?;
        if pmix.rank() >= size {
            let status = format!("rank {} in a job of {size}", pmix.rank());
            return Err(Error::Pmix { call: "PMIx_Init", status });
        }
        Ok(Pmix { size, ..pmix })
    }

    pub fn rank(&self) -> usize {
        self.own.rank as usize
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn meet(&self, directives: &[Info], idle: Idle) -> Result<(), Error> {
        unsafe extern "C" fn release(status: Status, sender: *mut c_void) {
            // SAFETY: this is the box that was given to the fence, which calls back once.
            let _ = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<Status>>()) }.send(status);
        }
        let (sender, released) = mpsc::channel::<Status>();
        let sender = Box::into_raw(Box::new(sender)).cast();
        let first = directives.first().map_or(null(), std::ptr::from_ref);
        // SAFETY: no list of processes means the whole job, and the box lives until `release`. The
        // directives outlive the wait for that.
        match unsafe { (self.calls.fence_nb)(null(), 0, first, directives.len(), release, sender) }
        {
            SUCCESS => {}
            // SAFETY: with any other status the library does not call back.
            OPERATION_SUCCEEDED => unsafe { release(SUCCESS, sender) },
            // SAFETY: as above.
            refusal => unsafe { release(refusal, sender) },
        }
        loop {
            match released.recv_timeout(idle()) {
                Ok(status) => return self.calls.check("PMIx_Fence", status),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => unreachable!("`release` always sends"),
            }
        }
    }

    fn number(&self, rank: u32, key: &CStr) -> Result<usize, Error> {
        match self.fetch(rank, key)? {
            Some(Datum::Number(number)) => Ok(number as usize),
            _ => Err(wrong_type(key)),
        }
    }

    fn bytes(&self, rank: u32, key: &CStr) -> Result<Vec<u8>, Error> {
        match self.fetch(rank, key)? {
            Some(Datum::Bytes(bytes)) => Ok(bytes),
            _ => Err(wrong_type(key)),
        }
    }

    /// `None` for a value of another type.
    fn fetch(&self, rank: u32, key: &CStr) -> Result<Option<Datum>, Error> {
        let (process, mut found) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: the process and the key outlive the call, and `found` is writable.
        let status = unsafe { (self.calls.get)(&process, key.as_ptr(), null(), 0, &mut found) };
        self.calls.check("PMIx_Get", status)?;
        // SAFETY: success leaves us a value from `malloc`, of which only the fields of its kind are
        // read. A string or byte object owns a second block.
        unsafe {
            let datum = match (*found).kind {
                TYPE_UINT32 => Some(Datum::Number((&raw const (*found).data).cast::<u32>().read())),
                TYPE_STRING | TYPE_BYTE_OBJECT if (*found).data.is_null() => {
                    Some(Datum::Bytes(Vec::new()))
                }
                kind @ (TYPE_STRING | TYPE_BYTE_OBJECT) => {
                    let data = (*found).data;
                    let len =
                        if kind == TYPE_STRING { libc::strlen(data.cast()) } else { (*found).len };
                    let bytes = std::slice::from_raw_parts(data, len).to_vec();
                    libc::free(data.cast());
                    Some(Datum::Bytes(bytes))
                }
                _ => None,
            };
            libc::free(found.cast());
            Ok(datum)
        }
    }
}

fn wrong_type(key: &CStr) -> Error {
    Error::Pmix { call: "PMIx_Get", status: format!("{key:?} has a value of another type") }
}

fn key(round: u64) -> CString {
    CString::new(format!("rankwire.{round}")).expect("digits hold no NUL")
}

impl Store for Pmix {
    fn put(&self, round: u64, bytes: &[u8]) -> Result<(), Error> {
        let (data, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        let mut value = Value { kind: TYPE_BYTE_OBJECT, data, len, rest_of_union: 0 };
        // SAFETY: the library copies the key and the bytes before it returns, and changes neither.
        let status = unsafe { (self.calls.put)(SCOPE_GLOBAL, key(round).as_ptr(), &mut value) };
        self.calls.check("PMIx_Put", status)?;
        // SAFETY: it has no arguments.
        self.calls.check("PMIx_Commit", unsafe { (self.calls.commit)() })
    }

    /// The values go to every host's server, from which ranks fetch them. Left to fetch from each
    /// other, Slurm's servers answer "not found" for a later round of a rank that they have asked.
    fn fence(&self, idle: Idle) -> Result<(), Error> {
        self.meet(&[Info::yes(COLLECT_DATA)], idle)
    }

    fn barrier(&self, idle: Idle) -> Result<(), Error> {
        self.meet(&[], idle)
    }

    fn get(&self, round: u64, rank: usize) -> Result<Vec<u8>, Error> {
        self.bytes(rank as u32, &key(round))
    }

    fn mapping(&self) -> Result<Mapping, Error> {
        if self.number(RANK_WILDCARD, LOCAL_SIZE).is_ok_and(|local| local == self.size) {
            return Ok(Mapping::default());
        }
        // Slurm gives the short form. Elsewhere the library has each rank's host in its own memory.
        let text = self.bytes(RANK_WILDCARD, PROCESS_MAPPING).ok();
        if let Some(mapping) = text.and_then(|text| Mapping::parse(str::from_utf8(&text).ok()?)) {
            return Ok(mapping);
        }
        let hosts = (0..self.size as u32).map(|rank| self.number(rank, NODE_ID));
        Ok(hosts
            .collect::<Result<Vec<_>, _>>()
            .map(|hosts| Mapping::of(&hosts))
            .unwrap_or_default())
    }

    fn program_index(&self) -> Option<usize> {
        self.number(self.own.rank, APPNUM).ok()
    }

    fn abort(&self, code: i32) {
        // SAFETY: the message is a C string, and no list of processes means the whole job.
        unsafe { (self.calls.abort)(code, c"a rank aborted the job".as_ptr(), null(), 0) };
    }

    fn finalize(&self) -> Result<(), Error> {
        // SAFETY: there are no directives.
        self.calls.check("PMIx_Finalize", unsafe { (self.calls.finalize)(null(), 0) })
    }
}
