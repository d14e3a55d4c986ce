//! The tests' side: finds the built driver and reaches the copy of it that the loader uses.

use std::path::PathBuf;
use std::sync::LazyLock;

use libloading::Library;

/// Tells the loader which drivers to use.
pub const LOADER_VARIABLE: &str = "ZE_ENABLE_ALT_DRIVERS";
/// The [`Switch::name`]s that are on from the start, with commas between.
pub const SWITCHES_VARIABLE: &str = "ZE_TEST_DRIVER";

/// A change in the driver's behaviour. All are off by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Switch {
    /// Allocations fail.
    RefuseAllocation,
    /// Appending a copy fails.
    RefuseCopy,
    /// `zeMemGetIpcHandle` fails.
    RefuseIpcExport,
    /// `zeMemOpenIpcHandle` fails.
    RefuseIpcOpen,
    /// The driver has no devices.
    NoDevices,
    /// Every context sees every other's memory, as on Intel's driver. libfabric relies on that.
    GlobalPointers,
    /// An allocation's id is its address.
    AddressIds,
    /// Submitted work waits until this is turned off.
    HoldCopies,
    /// `zeInit` fails, as a real driver's does on a machine without its GPU.
    RefuseInit,
}

impl Switch {
    pub(crate) const ALL: [Self; 9] = [
        Self::RefuseAllocation,
        Self::RefuseCopy,
        Self::RefuseIpcExport,
        Self::RefuseIpcOpen,
        Self::NoDevices,
        Self::GlobalPointers,
        Self::AddressIds,
        Self::HoldCopies,
        Self::RefuseInit,
    ];

    /// Its name in [`SWITCHES_VARIABLE`].
    pub fn name(self) -> &'static str {
        match self {
            Self::RefuseAllocation => "refuse-allocation",
            Self::RefuseCopy => "refuse-copy",
            Self::RefuseIpcExport => "refuse-ipc-export",
            Self::RefuseIpcOpen => "refuse-ipc-open",
            Self::NoDevices => "no-devices",
            Self::GlobalPointers => "global-pointers",
            Self::AddressIds => "address-ids",
            Self::HoldCopies => "hold-copies",
            Self::RefuseInit => "refuse-init",
        }
    }
}

/// What the driver holds and has done in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// Live contexts.
    pub contexts: u64,
    /// Bytes allocated and not freed, of all three kinds.
    pub live_bytes: u64,
    /// Open IPC mappings.
    pub ipc_mappings: u64,
    /// Copies appended to command lists so far.
    pub copy_calls: u64,
    /// Times that work was handed to a device: executions, and appends to immediate lists.
    pub submissions: u64,
}

/// The built driver. Panics if there is none near the running program.
pub fn path() -> PathBuf {
    const FILE: &str = "libze_test_driver.so";
    let program = std::env::current_exe().expect("the running program has a path");
    let folders = program.ancestors().skip(1).take(2);
    let mut places = folders.flat_map(|folder| [folder.join("deps").join(FILE), folder.join(FILE)]);
    places.find(|place| place.exists()).unwrap_or_else(|| {
        panic!("no {FILE} near {program:?}; list ze-test-driver as a dev-dependency")
    })
}

/// Makes this process and its children use the test driver. Call it before Level Zero starts.
///
/// # Safety
/// As for [`std::env::set_var`]: no other thread is running.
pub unsafe fn install() {
    // SAFETY: the caller has no other thread.
    unsafe { std::env::set_var(LOADER_VARIABLE, path()) }
}

static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    let file = std::env::var_os(LOADER_VARIABLE).map_or_else(path, PathBuf::from);
    // SAFETY: the driver has no initialisers.
    unsafe { Library::new(&file) }.expect("the test driver loads")
});

/// Turns a switch on or off for the whole process.
pub fn set(switch: Switch, on: bool) {
    // SAFETY: this is the type of `state::ze_test_driver_set`.
    let set = unsafe { DRIVER.get::<extern "C" fn(Switch, bool)>("ze_test_driver_set") };
    set.expect("the loader's driver is the test driver")(switch, on)
}

/// Reads the counters.
pub fn counters() -> Counters {
    // SAFETY: this is the type of `state::ze_test_driver_counters`.
    let read = unsafe { DRIVER.get::<extern "C" fn() -> Counters>("ze_test_driver_counters") };
    read.expect("the loader's driver is the test driver")()
}
