//! The one extension structure in use, which no function's signature names.

use std::ffi::c_void;

use crate::{ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC, ze_structure_type_t};

/// `ze_external_memory_export_desc_t`, for the `pNext` of an allocation's description.
#[allow(missing_docs, non_snake_case)]
#[repr(C)]
pub struct ExportDescription {
    pub stype: ze_structure_type_t,
    pub pNext: *const c_void,
    pub flags: u32,
}

impl ExportDescription {
    /// Asks for memory that can be exported as a Linux dma-buf.
    pub const DMA_BUF: Self = Self {
        stype: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC,
        pNext: std::ptr::null(),
        flags: 2,
    };
}
