//! The entry points for queues, command lists, events and fences.

use std::sync::{Arc, Mutex};

use level_zero_sys::*;

use test_gpu::engine::{Command, Engine, Flag, Work};
use test_gpu::entry::{Array, Error, Out, Outcome, require};
use test_gpu::objects::{Handle, get, insert};
use test_gpu::state::{count, is_on};

use crate::memory::place;
use crate::objects::{Context, ordinal};
use crate::{Switch, status};

/// The context, device and queue group, which a list must share with its queue.
#[derive(Clone, Copy, PartialEq)]
struct Home {
    context: Handle,
    device: usize,
    group: u32,
}

impl Home {
    fn new(context: Handle, device: Handle, group: u32) -> Outcome<Self> {
        get::<Context>(context)?;
        require(group < 2, Error::Invalid)?;
        Ok(Self { context, device: ordinal(device)?, group })
    }
}

pub struct Queue {
    home: Home,
    engine: Engine,
}

pub struct List {
    home: Home,
    immediate: Option<Engine>,
    recording: Mutex<Recording>,
}

#[derive(Default)]
struct Recording {
    commands: Vec<Command>,
    is_closed: bool,
}

pub struct EventPool {
    context: Handle,
    len: u32,
}

/// An event or a fence.
pub struct Signal {
    context: Handle,
    flag: Arc<Flag>,
}

fn engine(wanted: &ze_command_queue_desc_t) -> Engine {
    Engine::new(wanted.mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)
}

/// The flag of a handle that may be null.
fn flag(context: Handle, signal: Handle) -> Outcome<Option<Arc<Flag>>> {
    if signal == 0 {
        return Ok(None);
    }
    let signal = get::<Signal>(signal)?;
    require(signal.context == context, ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT)?;
    Ok(Some(signal.flag.clone()))
}

pub extern "C" fn create_queue(
    context: Handle,
    device: Handle,
    wanted: &ze_command_queue_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        let home = Home::new(context, device, wanted.ordinal)?;
        out.put(insert(Queue { home, engine: engine(wanted) }))
    })
}

pub extern "C" fn execute(
    queue: Handle,
    len: u32,
    lists: Array<Handle>,
    fence: Handle,
) -> ze_result_t {
    status(|| {
        let (queue, mut commands) = (get::<Queue>(queue)?, Vec::new());
        get::<Context>(queue.home.context)?;
        // SAFETY: `len` belongs to `lists`.
        for list in unsafe { lists.read(len as usize) } {
            let list = get::<List>(list)?;
            let recording = list.recording.lock().unwrap();
            require(list.home == queue.home && recording.is_closed, Error::Invalid)?;
            commands.extend_from_slice(&recording.commands);
        }
        commands.extend(flag(queue.home.context, fence)?.map(Command::signal));
        queue.engine.submit(commands);
        Ok(())
    })
}

pub extern "C" fn synchronize_queue(queue: Handle, nanoseconds: u64) -> ze_result_t {
    status(|| require(get::<Queue>(queue)?.engine.drain(nanoseconds), ZE_RESULT_NOT_READY))
}

pub extern "C" fn create_list(
    context: Handle,
    device: Handle,
    wanted: &ze_command_list_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        let home = Home::new(context, device, wanted.commandQueueGroupOrdinal)?;
        out.put(insert(List { home, immediate: None, recording: Mutex::default() }))
    })
}

pub extern "C" fn create_immediate_list(
    context: Handle,
    device: Handle,
    wanted: &ze_command_queue_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        let home = Home::new(context, device, wanted.ordinal)?;
        out.put(insert(List { home, immediate: Some(engine(wanted)), recording: Mutex::default() }))
    })
}

pub extern "C" fn close_list(list: Handle) -> ze_result_t {
    status(|| get::<List>(list).map(|list| list.recording.lock().unwrap().is_closed = true))
}

pub extern "C" fn reset_list(list: Handle) -> ze_result_t {
    status(|| get::<List>(list).map(|list| *list.recording.lock().unwrap() = Recording::default()))
}

/// `work` is given the list's context.
pub fn append(
    list: Handle,
    signal: Handle,
    waits: Vec<Handle>,
    work: impl FnOnce(Handle) -> Outcome<Work>,
) -> ze_result_t {
    status(|| {
        let list = get::<List>(list)?;
        let context = list.home.context;
        get::<Context>(context)?;
        let waits = waits.into_iter().map(|event| flag(context, event)?.ok_or(Error::Invalid));
        let waits = waits.collect::<Outcome<_>>()?;
        let command = Command { waits, work: work(context)?, signal: flag(context, signal)? };
        let mut recording =
            list.recording.try_lock().map_err(|_| ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
        require(!recording.is_closed, Error::Invalid)?;
        match &list.immediate {
            Some(engine) => engine.submit(vec![command]),
            None => recording.commands.push(command),
        }
        Ok(())
    })
}

pub extern "C" fn append_copy(
    list: Handle,
    to: usize,
    from: usize,
    len: usize,
    signal: Handle,
    wait_count: u32,
    waits: Array<Handle>,
) -> ze_result_t {
    // SAFETY: `wait_count` belongs to `waits`.
    append(list, signal, unsafe { waits.read(wait_count as usize) }, |context| {
        require(!is_on(Switch::RefuseCopy), ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)?;
        require(to.abs_diff(from) >= len, ZE_RESULT_ERROR_OVERLAPPING_REGIONS)?;
        let (to, from) = (place(context, to, len)?, place(context, from, len)?);
        count().copy_calls += 1;
        Ok(Work::Copy { to, from, len })
    })
}

/// Takes only 2-D regions.
pub extern "C" fn append_copy_region(
    list: Handle,
    to: usize,
    to_region: &ze_copy_region_t,
    to_pitch: u32,
    _to_slice_pitch: u32,
    from: usize,
    from_region: &ze_copy_region_t,
    from_pitch: u32,
    _from_slice_pitch: u32,
    signal: Handle,
    wait_count: u32,
    waits: Array<Handle>,
) -> ze_result_t {
    // SAFETY: `wait_count` belongs to `waits`.
    append(list, signal, unsafe { waits.read(wait_count as usize) }, |context| {
        require(!is_on(Switch::RefuseCopy), ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)?;
        let (width, height) = (to_region.width as usize, to_region.height as usize);
        let end = |address: usize, region: &ze_copy_region_t, pitch: usize| {
            let size = (region.width as usize, region.height as usize, region.depth);
            require(size == (width, height, 0) && height > 0 && width <= pitch, Error::Invalid)?;
            let start = address + region.originY as usize * pitch + region.originX as usize;
            Outcome::Ok((place(context, start, (height - 1) * pitch + width)?, pitch))
        };
        let to = end(to, to_region, to_pitch as usize)?;
        let from = end(from, from_region, from_pitch as usize)?;
        count().copy_calls += 1;
        Ok(Work::CopyRows { to, from, width, height })
    })
}

pub extern "C" fn append_fill(
    list: Handle,
    to: usize,
    pattern: &u8,
    pattern_len: usize,
    len: usize,
    signal: Handle,
    wait_count: u32,
    waits: Array<Handle>,
) -> ze_result_t {
    // SAFETY: `wait_count` belongs to `waits`.
    append(list, signal, unsafe { waits.read(wait_count as usize) }, |context| {
        require(pattern_len == 1, ZE_RESULT_ERROR_INVALID_SIZE)?;
        Ok(Work::Fill { to: place(context, to, len)?, byte: *pattern, len })
    })
}

pub extern "C" fn append_barrier(
    list: Handle,
    signal: Handle,
    wait_count: u32,
    waits: Array<Handle>,
) -> ze_result_t {
    // SAFETY: `wait_count` belongs to `waits`.
    append(list, signal, unsafe { waits.read(wait_count as usize) }, |_| Ok(Work::Barrier))
}

pub extern "C" fn append_signal(list: Handle, signal: Handle) -> ze_result_t {
    append(list, signal, Vec::new(), |_| Ok(Work::Barrier))
}

pub extern "C" fn append_wait(list: Handle, wait_count: u32, waits: Array<Handle>) -> ze_result_t {
    append_barrier(list, 0, wait_count, waits)
}

pub extern "C" fn create_event_pool(
    context: Handle,
    wanted: &ze_event_pool_desc_t,
    _device_count: u32,
    _devices: Array<Handle>,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        get::<Context>(context)?;
        out.put(insert(EventPool { context, len: wanted.count }))
    })
}

pub extern "C" fn create_event(
    pool: Handle,
    wanted: &ze_event_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        let pool = get::<EventPool>(pool)?;
        require(wanted.index < pool.len, Error::Invalid)?;
        out.put(insert(Signal { context: pool.context, flag: Arc::default() }))
    })
}

pub extern "C" fn create_fence(
    queue: Handle,
    _: &ze_fence_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    status(|| {
        let context = get::<Queue>(queue)?.home.context;
        out.put(insert(Signal { context, flag: Arc::default() }))
    })
}

pub extern "C" fn set_signal<const VALUE: bool>(signal: Handle) -> ze_result_t {
    status(|| get::<Signal>(signal).map(|signal| signal.flag.set(VALUE)))
}

pub extern "C" fn wait_for_signal(signal: Handle, nanoseconds: u64) -> ze_result_t {
    status(|| require(get::<Signal>(signal)?.flag.wait(nanoseconds), ZE_RESULT_NOT_READY))
}

pub extern "C" fn query_signal(signal: Handle) -> ze_result_t {
    status(|| require(get::<Signal>(signal)?.flag.poll(), ZE_RESULT_NOT_READY))
}
