//! The C side of the provider: libfabric's objects and their tables of operations.
//!
//! Each `extern "C"` function here is called as its libfabric man page describes, which is what
//! makes its pointers valid. The tables leave out what `getinfo` does not offer.

mod domain;
mod endpoint;
mod info;
mod queue;
mod transfers;

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};

use ofi_sys::*;

use crate::endpoint::{Endpoint, Resources};
use crate::violation;

/// libfabric's entry point into the provider.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    std::sync::LazyLock::force(&crate::settings::UNIVERSE);
    // libfabric writes to this, and a process may hold two copies of libfabric.
    Box::leak(Box::new(fi_provider {
        version: 1 << 16,
        fi_version: LATEST_API_VERSION,
        name: c"strict".as_ptr(),
        getinfo: Some(info::getinfo),
        fabric: Some(domain::open_fabric),
        ..Default::default()
    }))
}

/// Everything in a domain, under one lock.
struct State {
    resources: Resources,
    /// Present from `fi_enable` on.
    endpoint: Option<Endpoint>,
    /// The classes of the open endpoint, completion queue and address vector.
    open: Vec<u32>,
    /// The classes of the objects bound to the endpoint.
    bound: Vec<u32>,
    min_multi_receive: usize,
}

struct Domain {
    state: Mutex<State>,
    /// The user has promised to make one call at a time.
    serialised: bool,
    caps: u64,
}

impl Domain {
    fn lock(&self) -> MutexGuard<'_, State> {
        if self.serialised {
            let rule = "two threads at once in a domain with FI_THREAD_DOMAIN";
            return self.state.try_lock().unwrap_or_else(|_| violation(rule));
        }
        self.state.lock().expect("a panic here aborts")
    }
}

/// One of libfabric's `fid_*` structs, followed by what is ours.
#[repr(C)]
struct Object<F, T> {
    public: F,
    domain: Arc<Domain>,
    own: T,
}

impl<F, T> Object<F, T> {
    /// Hands a new object to the user.
    ///
    /// # Safety
    /// `out` is writable.
    unsafe fn open(out: *mut *mut F, public: F, domain: &Arc<Domain>, own: T) -> c_int {
        let object = Box::new(Self { public, domain: Arc::clone(domain), own });
        // SAFETY: passed on from the caller.
        unsafe { out.write(Box::into_raw(object).cast()) };
        0
    }

    /// # Safety
    /// `handle` came from [`Self::open`] with these types, and stays open during `'a`.
    unsafe fn of<'a, H>(handle: *mut H) -> &'a Self {
        // SAFETY: `public` is the first field, so the handle points at the whole object.
        unsafe { &*handle.cast() }
    }

    /// # Safety
    /// As for [`Self::of`], and the handle is not used again.
    unsafe fn close(handle: *mut fid) -> Box<Self> {
        // SAFETY: `open` made it from a box.
        unsafe { Box::from_raw(handle.cast()) }
    }
}

impl State {
    /// Notes the opening of an object of which a domain has at most one.
    fn claim(&mut self, class: u32) -> bool {
        let free = !self.open.contains(&class);
        if free {
            self.open.push(class);
        }
        free
    }

    fn release(&mut self, class: u32) {
        let rule = "a completion queue or address vector was closed before its endpoint";
        crate::require!(!self.bound.contains(&class), "{rule}");
        self.open.retain(|&open| open != class);
    }
}

/// libfabric only reads the tables, though its fields are not `const`.
fn table<T>(operations: &'static T) -> *mut T {
    std::ptr::from_ref(operations).cast_mut()
}

fn header(class: u32, context: *mut c_void, operations: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: table(operations) }
}

const fn closed_by(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    extern "C" fn bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
        -FI_ENOSYS
    }
    extern "C" fn control(_: *mut fid, _: c_int, _: *mut c_void) -> c_int {
        -FI_ENOSYS
    }
    fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close),
        bind: Some(bind),
        control: Some(control),
        ops_open: None,
        tostr: None,
        ops_set: None,
    }
}
