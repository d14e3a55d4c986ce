//! The table getters through which the loader finds the entry points.

use level_zero_sys::*;

use crate::commands::*;
use crate::objects::*;
use crate::{ipc, memory, memory_sync};

macro_rules! table {
    ($getter:ident, $table:ty, { $($slot:ident: $function:expr,)* }) => {
        #[unsafe(no_mangle)]
        #[allow(clippy::missing_transmute_annotations)]
        extern "C" fn $getter(_version: ze_api_version_t, table: &mut $table) -> ze_result_t {
            // SAFETY: each function takes its slot's arguments, with integers for handles and
            // addresses, and references or transparent wrappers for other pointers.
            unsafe { $(table.$slot = std::mem::transmute($function as *const ());)* }
            ZE_RESULT_SUCCESS
        }
    };
}

/// Older loaders refuse a driver that lacks any getter.
macro_rules! empty_tables {
    ($($getter:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $getter(_version: ze_api_version_t, _table: *mut ()) -> ze_result_t {
            ZE_RESULT_SUCCESS
        }
    )*};
}

table!(zeGetGlobalProcAddrTable, ze_global_dditable_t, {
    pfnInit: init,
});
table!(zeGetDriverProcAddrTable, ze_driver_dditable_t, {
    pfnGet: get_drivers,
    pfnGetExtensionFunctionAddress: memory_sync::find,
});
table!(zeGetDeviceProcAddrTable, ze_device_dditable_t, {
    pfnGet: get_devices,
    pfnGetSubDevices: get_sub_devices,
    pfnGetProperties: device_properties,
    pfnGetCommandQueueGroupProperties: queue_groups,
    pfnCanAccessPeer: can_access_peer,
});
table!(zeGetContextProcAddrTable, ze_context_dditable_t, {
    pfnCreate: create_context,
    pfnDestroy: destroy_context,
});
table!(zeGetCommandQueueProcAddrTable, ze_command_queue_dditable_t, {
    pfnCreate: create_queue,
    pfnDestroy: destroy::<Queue>,
    pfnExecuteCommandLists: execute,
    pfnSynchronize: synchronize_queue,
});
table!(zeGetCommandListProcAddrTable, ze_command_list_dditable_t, {
    pfnCreate: create_list,
    pfnCreateImmediate: create_immediate_list,
    pfnDestroy: destroy::<List>,
    pfnClose: close_list,
    pfnReset: reset_list,
    pfnAppendBarrier: append_barrier,
    pfnAppendMemoryCopy: append_copy,
    pfnAppendMemoryCopyRegion: append_copy_region,
    pfnAppendMemoryFill: append_fill,
    pfnAppendSignalEvent: append_signal,
    pfnAppendWaitOnEvents: append_wait,
});
table!(zeGetFenceProcAddrTable, ze_fence_dditable_t, {
    pfnCreate: create_fence,
    pfnDestroy: destroy::<Signal>,
    pfnHostSynchronize: wait_for_signal,
    pfnQueryStatus: query_signal,
    pfnReset: set_signal::<false>,
});
table!(zeGetEventPoolProcAddrTable, ze_event_pool_dditable_t, {
    pfnCreate: create_event_pool,
    pfnDestroy: destroy::<EventPool>,
});
table!(zeGetEventProcAddrTable, ze_event_dditable_t, {
    pfnCreate: create_event,
    pfnDestroy: destroy::<Signal>,
    pfnHostSignal: set_signal::<true>,
    pfnHostSynchronize: wait_for_signal,
    pfnQueryStatus: query_signal,
    pfnHostReset: set_signal::<false>,
});
table!(zeGetMemProcAddrTable, ze_mem_dditable_t, {
    pfnAllocShared: memory::allocate_shared,
    pfnAllocDevice: memory::allocate_device,
    pfnAllocHost: memory::allocate_host,
    pfnFree: memory::free,
    pfnGetAllocProperties: memory::properties,
    pfnGetAddressRange: memory::range,
    pfnGetIpcHandle: ipc::export,
    pfnOpenIpcHandle: ipc::open,
    pfnCloseIpcHandle: ipc::close,
});

empty_tables! {
    zeGetDeviceExpProcAddrTable zeGetEventExpProcAddrTable zeGetFabricEdgeExpProcAddrTable
    zeGetFabricVertexExpProcAddrTable zeGetImageExpProcAddrTable zeGetImageProcAddrTable
    zeGetKernelExpProcAddrTable zeGetKernelProcAddrTable zeGetModuleBuildLogProcAddrTable
    zeGetModuleProcAddrTable zeGetPhysicalMemProcAddrTable zeGetSamplerProcAddrTable
    zeGetVirtualMemProcAddrTable zesGetDeviceProcAddrTable zesGetDiagnosticsProcAddrTable
    zesGetDriverProcAddrTable zesGetEngineProcAddrTable zesGetFabricPortProcAddrTable
    zesGetFanProcAddrTable zesGetFirmwareProcAddrTable zesGetFrequencyProcAddrTable
    zesGetLedProcAddrTable zesGetMemoryProcAddrTable zesGetPerformanceFactorProcAddrTable
    zesGetPowerProcAddrTable zesGetPsuProcAddrTable zesGetRasProcAddrTable
    zesGetSchedulerProcAddrTable zesGetStandbyProcAddrTable zesGetTemperatureProcAddrTable
    zetGetCommandListProcAddrTable zetGetContextProcAddrTable zetGetDebugProcAddrTable
    zetGetDeviceProcAddrTable zetGetKernelProcAddrTable zetGetMetricGroupExpProcAddrTable
    zetGetMetricGroupProcAddrTable zetGetMetricProcAddrTable zetGetMetricQueryPoolProcAddrTable
    zetGetMetricQueryProcAddrTable zetGetMetricStreamerProcAddrTable zetGetModuleProcAddrTable
    zetGetTracerExpProcAddrTable
}
