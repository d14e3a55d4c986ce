//! Handles, and the entry points for the driver, its devices and contexts.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use level_zero_sys::*;

use crate::Switch;
use crate::state::{Array, Out, Outcome, count, is_on, misuse, require, status};

/// Any of the handle types. The loader never looks behind one.
pub type Handle = usize;

static FIXED: [[u64; 8]; 3] = [[0; 8]; 3];
static OBJECTS: Mutex<BTreeMap<Handle, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// Gives an object a handle that is never reused, so that stale ones are caught.
pub fn insert(object: impl Any + Send + Sync) -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    let handle = NEXT.fetch_add(16, Ordering::Relaxed);
    OBJECTS.lock().unwrap().insert(handle, Arc::new(object));
    handle
}

pub fn get<T: Any + Send + Sync>(handle: Handle) -> Outcome<Arc<T>> {
    require(handle != 0, ZE_RESULT_ERROR_INVALID_NULL_HANDLE)?;
    let object = OBJECTS.lock().unwrap().get(&handle).cloned();
    let object = object.and_then(|object| object.downcast().ok());
    Ok(object.unwrap_or_else(|| misuse(&format!("use of a dead {}", std::any::type_name::<T>()))))
}

pub extern "C" fn destroy<T: Any + Send + Sync>(handle: Handle) -> ze_result_t {
    status(|| {
        let _dropped_after_the_lock = get::<T>(handle)?;
        OBJECTS.lock().unwrap().remove(&handle);
        Ok(())
    })
}

fn devices() -> Vec<Handle> {
    let present = if is_on(Switch::NoDevices) { 0 } else { 2 };
    FIXED[..present].iter().map(|slot| slot.as_ptr().addr()).collect()
}

pub fn ordinal(device: Handle) -> Outcome<usize> {
    devices().iter().position(|&known| known == device).ok_or(ZE_RESULT_ERROR_INVALID_NULL_HANDLE)
}

pub extern "C" fn init(_flags: u32) -> ze_result_t {
    status(|| require(!is_on(Switch::RefuseInit), ZE_RESULT_ERROR_UNINITIALIZED))
}

pub extern "C" fn get_drivers(room: &mut u32, out: Array<Handle>) -> ze_result_t {
    // SAFETY: `room` belongs to `out`.
    unsafe { out.fill(room, &[FIXED[2].as_ptr().addr()]) }
}

pub extern "C" fn get_devices(_driver: Handle, room: &mut u32, out: Array<Handle>) -> ze_result_t {
    // SAFETY: `room` belongs to `out`.
    unsafe { out.fill(room, &devices()) }
}

pub extern "C" fn get_sub_devices(_: Handle, room: &mut u32, _: Array<Handle>) -> ze_result_t {
    *room = 0;
    ZE_RESULT_SUCCESS
}

pub extern "C" fn device_properties(
    device: Handle,
    out: &mut ze_device_properties_t,
) -> ze_result_t {
    status(|| {
        let (ordinal, stype, next) = (ordinal(device)?, out.stype, out.pNext);
        *out = ze_device_properties_t { stype, pNext: next, ..Default::default() };
        out.type_ = ZE_DEVICE_TYPE_GPU;
        out.maxMemAllocSize = crate::memory::LARGEST as u64;
        out.uuid.id = [0x70 + ordinal as u8; 16];
        let name = format!("Test GPU {ordinal}");
        out.name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        Ok(())
    })
}

pub extern "C" fn queue_groups(
    _device: Handle,
    room: &mut u32,
    out: Array<ze_command_queue_group_properties_t>,
) -> ze_result_t {
    let copy = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
    let groups = [copy | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE, copy].map(|flags| {
        ze_command_queue_group_properties_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES,
            flags,
            maxMemoryFillPatternSize: 1,
            numQueues: 1,
            ..Default::default()
        }
    });
    // SAFETY: `room` belongs to `out`.
    unsafe { out.fill(room, &groups) }
}

pub extern "C" fn can_access_peer(_: Handle, _: Handle, out: Out<ze_bool_t>) -> ze_result_t {
    status(|| out.put(1))
}

pub struct Context;

pub extern "C" fn create_context(
    _: Handle,
    _: &ze_context_desc_t,
    out: Out<Handle>,
) -> ze_result_t {
    count().contexts += 1;
    status(|| out.put(insert(Context)))
}

pub extern "C" fn destroy_context(context: Handle) -> ze_result_t {
    let code = destroy::<Context>(context);
    count().contexts -= u64::from(code == ZE_RESULT_SUCCESS);
    code
}
