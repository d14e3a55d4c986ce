//! HIP's result codes, attributes and flags.

use std::ffi::c_uint;

/// `hipError_t`.
pub type Status = c_uint;

pub const hipSuccess: Status = 0;
pub const hipErrorInvalidValue: Status = 1;
pub const hipErrorOutOfMemory: Status = 2;
pub const hipErrorInvalidPitchValue: Status = 12;
pub const hipErrorInvalidDevicePointer: Status = 17;
pub const hipErrorNoDevice: Status = 100;
pub const hipErrorInvalidDevice: Status = 101;
pub const hipErrorInvalidContext: Status = 201;
pub const hipErrorInvalidHandle: Status = 400;
pub const hipErrorNotFound: Status = 500;
pub const hipErrorNotReady: Status = 600;
pub const hipErrorHostMemoryNotRegistered: Status = 713;
pub const hipErrorNotSupported: Status = 801;
pub const hipErrorStreamCaptureImplicit: Status = 906;

pub const HIP_POINTER_ATTRIBUTE_HOST_POINTER: c_uint = 4;
pub const HIP_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
pub const HIP_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub const HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub const HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_uint = 11;

pub const hipEventDisableTiming: c_uint = 2;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub const hipHostRegisterPortable: c_uint = 1;
pub const hipIpcMemLazyEnablePeerAccess: c_uint = 1;
pub const hipMemAttachGlobal: c_uint = 1;
pub const hipMemcpyDefault: c_uint = 4;
pub const hipStreamCaptureModeRelaxed: c_uint = 2;
pub const hipStreamNonBlocking: c_uint = 1;
pub const hipStreamWaitValueGte: c_uint = 0;

pub const hipStreamLegacy: usize = 1;
pub const hipStreamPerThread: usize = 2;
