//! Memory of the Level Zero test driver.

use std::ptr::null_mut;

use level_zero_sys::*;
use ofi_test_provider::Kind;

use crate::user::pointer;

pub const KINDS: [Kind; 3] = [Kind::Device, Kind::UsmHost, Kind::UsmShared];

/// A context of its own on the first device.
pub struct Gpu {
    ze: &'static Loader,
    context: ze_context_handle_t,
    device: ze_device_handle_t,
}

#[track_caller]
fn check(result: ze_result_t) {
    assert_eq!(result, ZE_RESULT_SUCCESS);
}

impl Gpu {
    pub fn new() -> Self {
        let ze = load().unwrap();
        let (mut driver, mut device, mut context) = (null_mut(), null_mut(), null_mut());
        let wanted =
            ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
        // SAFETY: each call gets room for one handle.
        unsafe {
            check((ze.zeInit)(0));
            check((ze.zeDriverGet)(&mut 1, &mut driver));
            check((ze.zeDeviceGet)(driver, &mut 1, &mut device));
            check((ze.zeContextCreate)(driver, &wanted, &mut context));
        }
        Self { ze, context, device }
    }

    pub fn allocate(&self, kind: Kind, len: usize) -> usize {
        let &Self { ze, context, device } = self;
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC;
        let on_device = &ze_device_mem_alloc_desc_t { stype, ..Default::default() };
        let stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC;
        let on_host = &ze_host_mem_alloc_desc_t { stype, ..Default::default() };
        let mut start = null_mut();
        let out = &raw mut start;
        // SAFETY: the handles are open and the descriptions are filled in.
        check(unsafe {
            match kind {
                Kind::Device => (ze.zeMemAllocDevice)(context, on_device, len, 0, device, out),
                Kind::UsmHost => (ze.zeMemAllocHost)(context, on_host, len, 0, out),
                _ => (ze.zeMemAllocShared)(context, on_device, on_host, len, 0, device, out),
            }
        });
        start.expose_provenance()
    }

    pub fn free(&self, address: usize) {
        // SAFETY: the address came from `allocate`, and the CPU never touches it.
        check(unsafe { (self.ze.zeMemFree)(self.context, pointer(address)) });
    }

    pub fn copy(&self, to: usize, from: usize, len: usize) {
        let (stype, mode) =
            (ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
        let wanted = ze_command_queue_desc_t { stype, mode, ..Default::default() };
        let (ze, mut list, to, from) = (self.ze, null_mut(), pointer(to), pointer(from));
        // SAFETY: the tests pass live ranges, and the copy has ended when the append returns.
        unsafe {
            check((ze.zeCommandListCreateImmediate)(self.context, self.device, &wanted, &mut list));
            check((ze.zeCommandListAppendMemoryCopy)(
                list,
                to,
                from,
                len,
                null_mut(),
                0,
                null_mut(),
            ));
            check((ze.zeCommandListDestroy)(list));
        }
    }
}
