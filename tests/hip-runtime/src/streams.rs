//! The entry points for streams and events.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use hip_sys::*;
use test_gpu::Switch;
use test_gpu::engine::{Command, Engine, Flag, Work};
use test_gpu::entry::{Error, Out, Outcome, require};
use test_gpu::memory::{Kind, Place};
use test_gpu::objects::{self, Handle, get, insert, remove};
use test_gpu::state::{count, is_on, misuse};

use crate::devices::{DEVICES, current, use_current};
use crate::status;

pub struct Stream {
    pub device: usize,
    engine: Engine,
    is_capturing: AtomicBool,
}

impl Stream {
    fn create() -> Handle {
        let is_capturing = AtomicBool::new(false);
        insert(Self { device: use_current(), engine: Engine::new(false), is_capturing })
    }

    /// Null names the current device's default stream.
    pub fn find(handle: Handle) -> Outcome<Arc<Self>> {
        static DEFAULTS: [OnceLock<Handle>; DEVICES] = [const { OnceLock::new() }; DEVICES];
        get(if handle == 0 { *DEFAULTS[current()].get_or_init(Self::create) } else { handle })
    }

    /// Queues work behind all that came before.
    pub fn submit(&self, work: Work, signal: Option<Arc<Flag>>) {
        if self.is_capturing.load(Ordering::SeqCst) {
            misuse("the library queued work on a stream that is being captured");
        }
        let command = |work, signal| Command { waits: Vec::new(), work, signal };
        self.engine.submit(vec![command(work, None), command(Work::Barrier, signal)]);
    }

    fn copy(&self, ends: [Place; 2], work: impl FnOnce([Place; 2]) -> Work) -> Outcome {
        require(!is_on(Switch::RefuseCopy), Error::NoMemory)?;
        let known = ends.iter().filter_map(|end| end.allocation.as_ref());
        let is_pageable = known.clone().count() < 2;
        let on_gpus = known.filter(|it| it.kind == Kind::Device);
        let devices: Vec<_> = on_gpus.map(|it| it.owner.device).collect();
        if !devices.is_empty() && !devices.contains(&self.device) {
            misuse("a copy would move to another device's default stream");
        }
        count().copy_calls += 1;
        let work = work(ends);
        let waits = is_pageable || devices.is_empty() && matches!(work, Work::CopyRows { .. });
        self.submit(work, None);
        if waits {
            self.engine.drain(u64::MAX);
        }
        Ok(())
    }
}

pub fn drain_device(device: usize) {
    for stream in objects::all::<Stream>().iter().filter(|stream| stream.device == device) {
        stream.engine.drain(u64::MAX);
    }
}

/// Memory that the runtime knows.
fn known(address: usize, len: usize) -> Outcome<Place> {
    Some(Place::find(address, len)?)
        .filter(|place| place.allocation.is_some())
        .ok_or(Error::Invalid)
}

fn word(address: usize) -> Outcome<Place> {
    require(address.is_multiple_of(size_of::<u32>()), Error::Invalid)?;
    known(address, size_of::<u32>())
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreateWithPriority(out: Out<Handle>, flags: c_uint, _: c_int) -> Status {
    status(|| {
        // Streams that wait for the default stream are not imitated.
        require(flags == hipStreamNonBlocking, Error::Unsupported)?;
        out.put(Stream::create())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    status(|| {
        get::<Stream>(stream)?.engine.drain(u64::MAX);
        remove::<Stream>(stream).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    status(|| Stream::find(stream).map(|stream| _ = stream.engine.drain(u64::MAX)))
}

/// No graph is recorded, and the capture never ends.
#[unsafe(no_mangle)]
extern "C" fn hipStreamBeginCapture(stream: Handle, _mode: c_uint) -> Status {
    status(|| get::<Stream>(stream).map(|it| it.is_capturing.store(true, Ordering::SeqCst)))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamIsCapturing(stream: Handle, out: Out<c_uint>) -> Status {
    status(|| out.put(Stream::find(stream)?.is_capturing.load(Ordering::SeqCst).into()))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWriteValue32(stream: Handle, to: usize, value: u32, _: c_uint) -> Status {
    status(|| {
        Stream::find(stream)?.submit(Work::Write { to: word(to)?, value }, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWaitValue32(
    stream: Handle,
    address: usize,
    value: u32,
    flags: c_uint,
    mask: u32,
) -> Status {
    status(|| {
        require((flags, mask) == (hipStreamWaitValueGte, u32::MAX), Error::Unsupported)?;
        Stream::find(stream)?.submit(Work::Await { word: word(address)?, value }, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyAsync(
    to: usize,
    from: usize,
    len: usize,
    kind: c_uint,
    stream: Handle,
) -> Status {
    status(|| {
        require(kind == hipMemcpyDefault && to.abs_diff(from) >= len, Error::Invalid)?;
        let ends = [Place::find(to, len)?, Place::find(from, len)?];
        Stream::find(stream)?.copy(ends, |[to, from]| Work::Copy { to, from, len })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpy2DAsync(
    to: usize,
    to_pitch: usize,
    from: usize,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: c_uint,
    stream: Handle,
) -> Status {
    status(|| {
        require(kind == hipMemcpyDefault && height > 0, Error::Invalid)?;
        let end = |address, pitch: usize| {
            require((width..i32::MAX as usize).contains(&pitch), hipErrorInvalidPitchValue)?;
            Place::find(address, (height - 1) * pitch + width)
        };
        Stream::find(stream)?.copy([end(to, to_pitch)?, end(from, from_pitch)?], |[to, from]| {
            Work::CopyRows { to: (to, to_pitch), from: (from, from_pitch), width, height }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemsetAsync(to: usize, byte: c_int, len: usize, stream: Handle) -> Status {
    status(|| {
        let fill = Work::Fill { to: known(to, len)?, byte: byte as u8, len };
        Stream::find(stream)?.submit(fill, None);
        Ok(())
    })
}

struct Event {
    device: usize,
    /// `None` until it is first recorded.
    passed: Mutex<Option<Arc<Flag>>>,
}

#[unsafe(no_mangle)]
extern "C" fn hipEventCreateWithFlags(out: Out<Handle>, _flags: c_uint) -> Status {
    status(|| out.put(insert(Event { device: use_current(), passed: Mutex::default() })))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(event: Handle) -> Status {
    status(|| remove::<Event>(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    status(|| {
        let (event, stream, flag) = (get::<Event>(event)?, Stream::find(stream)?, Arc::default());
        require(event.device == stream.device, hipErrorInvalidHandle)?;
        *event.passed.lock().unwrap() = Some(Arc::clone(&flag));
        stream.submit(Work::Barrier, Some(flag));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventQuery(event: Handle) -> Status {
    status(|| {
        let passed = get::<Event>(event)?.passed.lock().unwrap().clone();
        require(passed.is_none_or(|flag| flag.poll()), hipErrorNotReady)
    })
}
