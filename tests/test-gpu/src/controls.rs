//! The tests' side: finds the built driver and reaches the copy of it that is in use.

use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

/// The [`Switch::name`]s that are on from the start, with commas between.
pub const SWITCHES_VARIABLE: &str = "TEST_GPU";

/// A change in the driver's behaviour. All are off by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Switch {
    /// Allocations fail.
    RefuseAllocation,
    /// Appending a copy fails.
    RefuseCopy,
    /// Making an IPC handle fails.
    RefuseIpcExport,
    /// Opening an IPC handle fails.
    RefuseIpcOpen,
    /// The driver has no devices.
    NoDevices,
    /// Level Zero: every context sees every other's memory, as on Intel's driver. libfabric relies on that.
    GlobalPointers,
    /// Level Zero: an allocation's id is its address.
    AddressIds,
    /// Submitted work waits until this is turned off.
    HoldCopies,
    /// Level Zero: `zeInit` fails, as a real driver's does on a machine without its GPU.
    RefuseInit,
    /// Level Zero: allocations of up to 2 MiB are cut from a pool and report its id, as on Intel's
    /// recent GPUs, unless they are made for export.
    PoolSmallAllocations,
    /// Level Zero: a neural processor is listed before the GPUs.
    NpuFirst,
    /// HIP: device memory is described as that of another client of ROCr, such as OpenMP.
    ForeignMemory,
    /// HIP: compiling a kernel fails.
    RefuseCompiling,
}

impl Switch {
    pub(crate) const ALL: [Self; 13] = [
        Self::RefuseAllocation,
        Self::RefuseCopy,
        Self::RefuseIpcExport,
        Self::RefuseIpcOpen,
        Self::NoDevices,
        Self::GlobalPointers,
        Self::AddressIds,
        Self::HoldCopies,
        Self::RefuseInit,
        Self::PoolSmallAllocations,
        Self::NpuFirst,
        Self::ForeignMemory,
        Self::RefuseCompiling,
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
            Self::PoolSmallAllocations => "pool-small-allocations",
            Self::NpuFirst => "npu-first",
            Self::ForeignMemory => "foreign-memory",
            Self::RefuseCompiling => "refuse-compiling",
        }
    }
}

/// What the driver holds and has done in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// Live contexts. HIP has none, and counts the devices that have been used.
    pub contexts: u64,
    /// Bytes allocated and not freed, of all three kinds.
    pub live_bytes: u64,
    /// Open IPC mappings.
    pub ipc_mappings: u64,
    /// Copies queued so far.
    pub copy_calls: u64,
    /// Times that work was handed to a device.
    pub submissions: u64,
}

/// One of the test drivers, as the tests see it.
pub struct Controls {
    file: &'static str,
    library: OnceLock<Library>,
}

impl Controls {
    /// For the driver that cargo builds under this name.
    pub const fn new(file: &'static str) -> Self {
        Self { file, library: OnceLock::new() }
    }

    /// The built driver. A test program that travels to a real GPU may have left it behind.
    pub fn find(&self) -> Option<PathBuf> {
        let program = std::env::current_exe().expect("the running program has a path");
        let folders = program.ancestors().skip(1).take(2);
        let folders = folders.flat_map(|folder| [folder.join("deps"), folder.to_owned()]);
        folders.map(|folder| folder.join(self.file)).find(|place| place.exists())
    }

    /// The built driver. Panics if there is none near the running program.
    pub fn path(&self) -> PathBuf {
        let lacking = || panic!("no {} near this program; list it as a dev-dependency", self.file);
        self.find().unwrap_or_else(lacking)
    }

    /// Loads the driver into this process for good.
    pub fn load(&self) -> &Library {
        // SAFETY: the drivers have no initialisers.
        self.library.get_or_init(|| unsafe { Library::new(self.path()) }.expect("it loads"))
    }

    /// Turns a switch on or off for the whole process.
    pub fn set(&self, switch: Switch, on: bool) {
        // SAFETY: this is the type of `state::test_gpu_set`.
        let set = unsafe { self.load().get::<extern "C" fn(Switch, bool)>("test_gpu_set") };
        set.expect("every test driver has it")(switch, on)
    }

    /// Reads the counters.
    pub fn counters(&self) -> Counters {
        // SAFETY: this is the type of `state::test_gpu_counters`.
        let read = unsafe { self.load().get::<extern "C" fn() -> Counters>("test_gpu_counters") };
        read.expect("every test driver has it")()
    }
}
