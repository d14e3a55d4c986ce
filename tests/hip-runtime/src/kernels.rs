//! The entry points that compile, load and launch gpu-mem's copy kernel.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use hip_sys::*;
use test_gpu::Switch;
use test_gpu::engine::Work;
use test_gpu::entry::{Array, Error, Out, require};
use test_gpu::memory::{Kind, Origin, Place, holding};
use test_gpu::objects::{Handle, get, insert, remove};
use test_gpu::state::{count, is_on, misuse};

use crate::devices::{current, use_current};
use crate::status;
use crate::streams::Stream;

/// Marks the address under which a kernel finds registered memory.
const ALIAS: usize = 1 << 62;

struct Program;

/// A module or its function.
struct Loaded {
    device: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Tile {
    to: usize,
    from: usize,
    to_pitch: usize,
    from_pitch: usize,
    width: u32,
    height: u32,
}

/// What a kernel on `device` finds at an address.
fn reach(device: usize, address: usize, len: usize) -> Place {
    let place = Place::find(address & !ALIAS, len).ok().filter(|place| {
        place.allocation.as_ref().is_some_and(|it| {
            (it.origin == Origin::Registered) == (address & ALIAS != 0)
                && (it.kind != Kind::Device || it.owner.device == device)
        })
    });
    place.unwrap_or_else(|| misuse(&format!("a kernel faulted on {len} bytes at {address:#x}")))
}

fn copy_tiles(device: usize, table: usize, count: usize) -> Vec<Work> {
    if reach(device, table, count * size_of::<Tile>()).allocation.unwrap().kind != Kind::Host {
        misuse("the imitated kernel takes its table only from pinned memory");
    }
    // SAFETY: that is host memory, and holds so many.
    let tiles =
        unsafe { std::slice::from_raw_parts(with_exposed_provenance::<Tile>(table), count) };
    let copy = |tile: &Tile| {
        let (width, height) = (tile.width as usize, tile.height as usize);
        let end = |address, pitch| (reach(device, address, (height - 1) * pitch + width), pitch);
        let (to, from) = (end(tile.to, tile.to_pitch), end(tile.from, tile.from_pitch));
        Work::CopyRows { to, from, width, height }
    };
    tiles.iter().map(copy).collect()
}

#[unsafe(no_mangle)]
extern "C" fn hipHostGetDevicePointer(out: Out<usize>, address: usize, flags: c_uint) -> Status {
    status(|| {
        let found = holding(address).filter(|_| flags == 0).ok_or(Error::Invalid)?;
        out.put(if found.origin == Origin::Registered { address | ALIAS } else { address })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcCreateProgram(
    out: Out<Handle>,
    _source: usize,
    _name: usize,
    _: c_int,
    _: usize,
    _: usize,
) -> c_uint {
    status(|| out.put(insert(Program)))
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcCompileProgram(
    _program: Handle,
    count: c_int,
    options: Array<*const c_char>,
) -> c_uint {
    const COMPILATION_FAILED: c_uint = 6;
    // SAFETY: `count` belongs to `options`, which are C strings.
    let is_for_us = unsafe {
        options
            .read(count as usize)
            .iter()
            .any(|&it| CStr::from_ptr(it) == c"--offload-arch=gfx90a")
    };
    if is_on(Switch::RefuseCompiling) || !is_for_us { COMPILATION_FAILED } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcGetCodeSize(program: Handle, out: Out<usize>) -> c_uint {
    status(|| get::<Program>(program).and_then(|_| out.put(1)))
}

/// The code is the number of the device that it is for.
#[unsafe(no_mangle)]
extern "C" fn hiprtcGetCode(program: Handle, out: Out<u8>) -> c_uint {
    status(|| get::<Program>(program).and_then(|_| out.put(current() as u8)))
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcDestroyProgram(program: &Handle) -> c_uint {
    status(|| remove::<Program>(*program).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoadData(out: Out<Handle>, code: &u8) -> Status {
    status(|| {
        require(usize::from(*code) == current(), Error::Invalid)?;
        out.put(insert(Loaded { device: use_current() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleGetFunction(
    out: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    status(|| {
        // SAFETY: the caller gives a C string.
        require(unsafe { CStr::from_ptr(name) } == c"copy_tiles", hipErrorNotFound)?;
        out.put(insert(Loaded { device: get::<Loaded>(module)?.device }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLaunchKernel(
    function: Handle,
    blocks: c_uint,
    _: c_uint,
    _: c_uint,
    threads: c_uint,
    _: c_uint,
    _: c_uint,
    _shared_bytes: c_uint,
    stream: Handle,
    arguments: Array<&usize>,
    _extra: usize,
) -> Status {
    status(|| {
        require(!is_on(Switch::RefuseCopy), Error::NoMemory)?;
        let (device, stream) = (get::<Loaded>(function)?.device, Stream::find(stream)?);
        require(device == stream.device && device == current(), hipErrorInvalidDevice)?;
        require(threads <= 1024 && blocks.checked_mul(threads) > Some(0), Error::Invalid)?;
        // SAFETY: the kernel has two arguments.
        let arguments = unsafe { arguments.read(2) };
        let (table, tiles) = (*arguments[0], *arguments[1]);
        count().copy_calls += 1;
        stream.submit(Work::Kernel(Arc::new(move || copy_tiles(device, table, tiles))), None);
        Ok(())
    })
}
