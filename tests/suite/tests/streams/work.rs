//! What an application queues on its streams, on any backend.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use rankwire::stream::Queued;
use rankwire::{Backend, Communicator, GpuBuffer, Stream};
use rankwire_suite::{Gpu, expect};

/// Queues the filling of a buffer with one byte.
pub fn fill(stream: &Stream, buffer: &mut GpuBuffer<u8>, byte: u8) {
    buffer.set_stream(stream).unwrap();
    let (address, len) = (buffer.address(), buffer.len());
    // SAFETY: the buffer has the stream, so it outlives the work, as does the pattern.
    let queued = stream.with_raw(|raw| unsafe {
        if stream.backend() == Backend::Cuda {
            let status =
                cudarc::driver::sys::cuMemsetD8Async(address as u64, byte, len, raw.cast());
            return status as u32;
        }
        if stream.backend() == Backend::Hip {
            return (hip_sys::load().unwrap().hipMemsetAsync)(
                address,
                byte.into(),
                len,
                raw.addr(),
            );
        }
        let (ze, to) = (level_zero_sys::load().unwrap(), with_exposed_provenance_mut(address));
        let (list, pattern) = (raw.cast(), (&raw const byte).cast());
        (ze.zeCommandListAppendMemoryFill)(list, to, pattern, 1, len, null_mut(), 0, null_mut())
            | (ze.zeCommandListAppendBarrier)(list, null_mut(), 0, null_mut())
    });
    assert_eq!(queued.unwrap(), 0, "queueing a fill");
}

/// A buffer of the stream's that will hold one byte throughout.
pub fn filled(gpu: &Gpu, stream: &Stream, len: usize, byte: u8) -> GpuBuffer<u8> {
    let mut buffer = gpu.device().alloc(len).unwrap();
    if len > 0 {
        fill(stream, &mut buffer, byte);
    }
    buffer
}

#[track_caller]
pub fn expect_all(buffer: &GpuBuffer<u8>, byte: u8, what: &str) {
    let found = buffer.to_vec().unwrap();
    if found != vec![byte; found.len()] {
        let at = found.iter().position(|&it| it != byte).unwrap();
        expect!(false, "{what}: byte {at} of {} is {}, not {byte}", found.len(), found[at]);
    }
}

/// Keeps a stream busy, like a slow kernel, until it is ended.
pub struct Stall(Queued<[u8; 0]>);

impl Stall {
    const TAG: u32 = 999;

    pub fn new(world: &Communicator, stream: &Stream) -> Self {
        Self(world.on(stream).recv_owned([], world.rank(), Self::TAG))
    }

    pub fn end(self, world: &Communicator) {
        world.send(&[0_u8; 0], world.rank(), Self::TAG).unwrap();
        self.0.wait().unwrap();
    }
}
