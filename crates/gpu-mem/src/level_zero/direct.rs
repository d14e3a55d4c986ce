//! Direct commands on an immediate command list, by Intel's extensions for words of memory.

use std::ptr::with_exposed_provenance_mut as raw;

use gpu_attr::level_zero::platform;
use gpu_attr::{Attributes, Backend};
use level_zero_sys::{HOST_SCOPE, MemorySync, WaitDescription};
use rankwire_core::Fault;

use super::check;
use super::stream::ZeStream;
use crate::stream::Commands;
use crate::{Device, Direct, Rect, Word};

pub(super) struct ZeDirect {
    stream: ZeStream,
    zex: MemorySync,
    /// The driver's own handle of the stream's list.
    list: usize,
}

impl ZeDirect {
    pub fn new(stream: ZeStream, memory: &Attributes) -> Option<Self> {
        let (platform, (context, list)) = (platform().ok()?, stream.handles());
        let is_reached = memory.backend() == Some(Backend::LevelZero)
            && Device::of(memory).is_ok_and(|owner| owner.context() == context);
        let driver = platform.devices.get(stream.device.ordinal() as usize)?.driver;
        // SAFETY: the loader has listed the driver, and the stream's list is live.
        let (zex, list) =
            unsafe { (platform.ze.memory_sync(driver)?, platform.ze.drivers_list(raw(list))?) };
        is_reached.then(|| Self { stream, zex, list: list.expose_provenance() })
    }
}

struct Imported {
    zex: MemorySync,
    address: usize,
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: we have imported it.
        unsafe { (self.zex.release)(raw(self.zex.driver), self.address) };
    }
}

impl Direct for ZeDirect {
    fn device(&self) -> Device {
        self.stream.device.clone()
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<Box<dyn Send + Sync>, Fault> {
        // SAFETY: the caller keeps the range mapped.
        let code = unsafe { (self.zex.import)(raw(self.zex.driver), address, len) };
        check("zexDriverImportExternalPointer", code)?;
        Ok(Box::new(Imported { zex: self.zex, address }))
    }

    unsafe fn words(&self, words: &[Word]) -> Result<(), Fault> {
        let (MemorySync { wait, write, .. }, list) = (self.zex, raw(self.list));
        self.stream.between_barriers(|| {
            words.iter().try_for_each(|&word| {
                let (Word::Set(at) | Word::Take(at)) = word;
                // SAFETY: we are alone at the list, and the caller keeps the words.
                unsafe {
                    if word == Word::Take(at) {
                        let code = wait(list, &WaitDescription::AT_LEAST, at, 1, 0);
                        check("zexCommandListAppendWaitOnMemory", code)?;
                    }
                    let code = write(list, &HOST_SCOPE, at, (word == Word::Set(at)).into());
                    check("zexCommandListAppendWriteToMemory", code)
                }
            })
        })
    }

    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault> {
        // SAFETY: passed on.
        unsafe { self.stream.copy(copies) }
    }
}
