//! Compiles kernels with hipRTC, since AMD's GPUs have no portable code that could be shipped.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::mem::ManuallyDrop;
use std::ptr::null;

use libloading::os::unix::Library;

use crate::Runtime;

type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut usize,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_uint;
type Compile = unsafe extern "C" fn(usize, c_int, Strings) -> c_uint;
type Get<T> = unsafe extern "C" fn(usize, *mut T) -> c_uint;
type Destroy = unsafe extern "C" fn(*mut usize) -> c_uint;

/// `hipDeviceProp_tR0600`, of which one field is in use.
#[repr(C, align(8))]
pub struct DeviceProperties {
    before: [u8; 1160],
    /// `gcnArchName`.
    pub architecture: [u8; 256],
    after: [u8; 56],
}

impl DeviceProperties {
    const EMPTY: Self = Self { before: [0; 1160], architecture: [0; 256], after: [0; 56] };
}

impl Runtime {
    /// The option that names a device's architecture; `None` before ROCm 6. Without it, hipRTC asks
    /// whichever `libamdhip64.so` it finds about the current device.
    fn target(&self, device: c_int) -> Option<CString> {
        type GetProperties = unsafe extern "C" fn(*mut DeviceProperties, c_int) -> c_uint;
        let mut properties = DeviceProperties::EMPTY;
        // SAFETY: the version in the function's name fixes the layout of its output.
        let code = unsafe {
            self.library.get::<GetProperties>("hipGetDevicePropertiesR0600").ok()?(
                &mut properties,
                device,
            )
        };
        let name =
            CStr::from_bytes_until_nul(&properties.architecture).ok().filter(|_| code == 0)?;
        CString::new([b"--offload-arch=", name.to_bytes()].concat()).ok()
    }

    /// Compiles for `device`, which is current, into what `hipModuleLoadData` takes.
    pub fn compile(&self, source: &CStr, device: c_int) -> Result<Vec<u8>, String> {
        let target = self.target(device);
        let options: Vec<_> = target.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the symbol is only looked for, and hipRTC's initialisers ask nothing of us.
        unsafe {
            // Until ROCm 7, the runtime's library holds the compiler too.
            if self.library.get::<*const ()>("hiprtcCreateProgram").is_ok() {
                return compile_with(&self.library, source, &options);
            }
            let files = ["libhiprtc.so.7", "libhiprtc.so", "/opt/rocm/lib/libhiprtc.so"];
            let library = files.into_iter().find_map(|file| Library::new(file).ok());
            let library = library.ok_or("libhiprtc cannot be loaded; install it from ROCm")?;
            compile_with(&ManuallyDrop::new(library), source, &options)
        }
    }
}

/// # Safety
/// The library's functions have the types of hiprtc.h, and the options are C strings.
unsafe fn compile_with(
    library: &Library,
    source: &CStr,
    options: &[*const c_char],
) -> Result<Vec<u8>, String> {
    let lacking = |_| "libhiprtc lacks a function; install a newer ROCm".to_owned();
    let check =
        |code| if code == 0 { Ok(()) } else { Err(format!("hipRTC failed with code {code}")) };
    // SAFETY: the caller vouches for the types. The outputs are ours, and have the room asked for.
    unsafe {
        let create = library.get::<Create>("hiprtcCreateProgram").map_err(lacking)?;
        let compile = library.get::<Compile>("hiprtcCompileProgram").map_err(lacking)?;
        let get_size = library.get::<Get<usize>>("hiprtcGetCodeSize").map_err(lacking)?;
        let get_code = library.get::<Get<u8>>("hiprtcGetCode").map_err(lacking)?;
        let destroy = library.get::<Destroy>("hiprtcDestroyProgram").map_err(lacking)?;
        let (mut program, mut size) = (0, 0);
        check(create(&mut program, source.as_ptr(), c"rankwire".as_ptr(), 0, null(), null()))?;
        let code = check(compile(program, options.len() as c_int, options.as_ptr()))
            .and_then(|()| check(get_size(program, &mut size)))
            .and_then(|()| {
                let mut code = vec![0; size];
                check(get_code(program, code.as_mut_ptr())).map(|()| code)
            });
        destroy(&mut program);
        code
    }
}
