//! The entry points for the driver, its devices and contexts.

use std::any::Any;

use level_zero_sys::*;
use test_gpu::entry::{Array, Error, Out, Outcome, require};
use test_gpu::objects::{Handle, insert, remove};
use test_gpu::state::{count, is_on};

use crate::{Switch, status};

/// Gives addresses to the two GPUs, the driver and the neural processor.
static FIXED: [[u64; 8]; 4] = [[0; 8]; 4];

pub extern "C" fn destroy<T: Any + Send + Sync>(handle: Handle) -> ze_result_t {
    status(|| remove::<T>(handle).map(drop))
}

fn gpus() -> Vec<Handle> {
    let present = if is_on(Switch::NoDevices) { 0 } else { 2 };
    FIXED[..present].iter().map(|slot| slot.as_ptr().addr()).collect()
}

fn npu() -> Option<Handle> {
    is_on(Switch::NpuFirst).then(|| FIXED[3].as_ptr().addr())
}

pub fn ordinal(device: Handle) -> Outcome<usize> {
    gpus().iter().position(|&known| known == device).ok_or(Error::NullHandle)
}

pub extern "C" fn init(_flags: u32) -> ze_result_t {
    status(|| require(!is_on(Switch::RefuseInit), ZE_RESULT_ERROR_UNINITIALIZED))
}

pub extern "C" fn get_drivers(room: &mut u32, out: Array<Handle>) -> ze_result_t {
    // SAFETY: `room` belongs to `out`.
    unsafe { out.fill(room, &[FIXED[2].as_ptr().addr()]) };
    ZE_RESULT_SUCCESS
}

pub extern "C" fn get_devices(_driver: Handle, room: &mut u32, out: Array<Handle>) -> ze_result_t {
    let devices: Vec<_> = npu().into_iter().chain(gpus()).collect();
    // SAFETY: `room` belongs to `out`.
    unsafe { out.fill(room, &devices) };
    ZE_RESULT_SUCCESS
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
        *out = ze_device_properties_t { stype: out.stype, pNext: out.pNext, ..Default::default() };
        if npu() == Some(device) {
            out.type_ = ZE_DEVICE_TYPE_VPU;
            return Ok(());
        }
        let ordinal = ordinal(device)?;
        out.type_ = ZE_DEVICE_TYPE_GPU;
        out.maxMemAllocSize = test_gpu::memory::LARGEST as u64;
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
    unsafe { out.fill(room, &groups) };
    ZE_RESULT_SUCCESS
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
