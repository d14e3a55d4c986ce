//! What a CUDA application does for itself, without gpu-mem.

use std::ffi::c_void;
use std::ptr;

use gpu_attr::Attributes;
use rankwire_core::Span;

/// Calls a driver function and checks that it succeeds.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let library = gpu_attr::cuda::library().unwrap();
        type Function = unsafe extern "C" fn($($type),*) -> i32;
        let status = library.get::<Function>(stringify!($name)).unwrap()($($argument),*);
        assert_eq!(status, 0, stringify!($name));
    }};
}
pub(crate) use cu;

pub fn driver_has(function: &str) -> bool {
    // SAFETY: the symbol is only looked up.
    unsafe { gpu_attr::cuda::library().unwrap().get::<*const ()>(function) }.is_ok()
}

pub fn current_context() -> usize {
    let mut context = 0;
    // SAFETY: the output is ours.
    unsafe { cu!(cuCtxGetCurrent(&mut context => *mut usize)) };
    context
}

/// Keeps a live context current on this thread.
pub struct Pushed;

impl Pushed {
    pub fn new(context: usize) -> Self {
        // SAFETY: the trials pass live contexts.
        unsafe { cu!(cuCtxPushCurrent_v2(context => usize)) };
        Self
    }
}

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`.
        unsafe { cu!(cuCtxPopCurrent_v2(&mut 0 => *mut usize)) };
    }
}

/// A stream of the current context. A blocking one is ordered with the default stream.
pub fn stream(blocking: bool) -> usize {
    let mut stream = 0;
    // SAFETY: the output is ours.
    unsafe { cu!(cuStreamCreate(&mut stream => *mut usize, (!blocking).into() => u32)) };
    stream
}

/// Lends memory that stays allocated for as long as the trial uses it.
pub fn span(address: usize, len: usize) -> Span<Attributes> {
    let attributes = gpu_attr::query(ptr::with_exposed_provenance(address), len).unwrap();
    // SAFETY: as the trials promise.
    unsafe { Span::new(address, len, attributes.is_device(), attributes) }
}

/// Zeroed device memory of the current context, which lives as long as that does.
pub fn device_memory(len: usize) -> Span<Attributes> {
    let mut address = 0;
    // SAFETY: the output is ours.
    unsafe { cu!(cuMemAlloc_v2(&mut address => *mut usize, len => usize)) };
    zeroed(address, len)
}

/// The same of managed memory.
pub fn managed_memory(len: usize) -> Span<Attributes> {
    let mut address = 0;
    // SAFETY: the output is ours.
    unsafe { cu!(cuMemAllocManaged(&mut address => *mut usize, len => usize, 1 => u32)) };
    zeroed(address, len)
}

fn zeroed(address: usize, len: usize) -> Span<Attributes> {
    // SAFETY: the callers have just allocated the range.
    unsafe {
        cu!(cuMemsetD8_v2(address => usize, 0 => u8, len => usize));
        cu!(cuCtxSynchronize());
    }
    span(address, len)
}

/// A kernel that spins until the first word of `release` is set.
pub struct Spinner {
    pub release: Span<Attributes>,
    state: *mut u32,
}

impl Spinner {
    /// Returns once the kernel runs in the current context: one block, or all that fit the GPU.
    pub fn start(stream: usize, fill_gpu: bool) -> Self {
        const MULTIPROCESSORS: u32 = 16;
        const THREADS_PER_MULTIPROCESSOR: u32 = 39;
        const THREADS: u32 = 256;
        let release = device_memory(4096);
        let (mut module, mut function, mut state) = (0, 0, ptr::null_mut());
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the output is ours.
            unsafe { cu!(cuDeviceGetAttribute(&mut value => *mut u32, which => u32, 0 => i32)) };
            value
        };
        let fit = attribute(MULTIPROCESSORS) * (attribute(THREADS_PER_MULTIPROCESSOR) / THREADS);
        let blocks = if fill_gpu { fit } else { 1 };
        let ptx = concat!(include_str!("spin.ptx"), "\0").as_ptr();
        // SAFETY: the outputs are ours, and the kernel's memory is never freed.
        unsafe {
            cu!(cuMemHostAlloc(&mut state => *mut *mut u32, 8 => usize, 3 => u32));
            state.write_bytes(0, 2);
            cu!(cuModuleLoadData(&mut module => *mut usize, ptx => *const u8));
            let name = c"spin".as_ptr().cast();
            cu!(cuModuleGetFunction(&mut function => *mut usize, module => usize, name => *const u8));
            let values = [release.address(), state.addr()];
            let parameters = values.each_ref().map(|value| ptr::from_ref(value).cast());
            cu!(cuLaunchKernel(function => usize, blocks => u32, 1 => u32, 1 => u32, THREADS => u32,
                1 => u32, 1 => u32, 0 => u32, stream => usize,
                parameters.as_ptr() => *const *const c_void, 0 => usize));
            while state.read_volatile() == 0 {
                std::thread::yield_now();
            }
        }
        Self { release, state }
    }

    /// Checks that nothing so far has had to wait for the kernel to give up.
    #[track_caller]
    pub fn assert_not_waited_for(&self, what: &str) {
        // SAFETY: the state is two pinned words that are never freed.
        let timed_out = unsafe { self.state.add(1).read_volatile() };
        assert_eq!(timed_out, 0, "{what} waited for the user's kernel");
    }
}
