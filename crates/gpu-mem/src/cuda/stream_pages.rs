//! Blocks of pinned memory for the user's streams, recycled because unpinning waits for the GPU.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwire_core::Fault;

use super::api::{Api, Current, PORTABLE_AND_MAPPED, PointerAttribute};
use crate::Relay;
use crate::pages::Pages;

/// Smaller blocks are cut from pages of this size, which are kept for good.
const SHEET: usize = 1 << 20;
/// The bytes of larger spare blocks that [`trim`] leaves.
const KEPT: usize = 256 << 20;

/// Spare blocks, by size and context. It is never locked during a driver call.
type Spares = BTreeMap<(usize, usize), Vec<(usize, Option<Pages>)>>;

fn spares() -> MutexGuard<'static, Spares> {
    static SPARES: Mutex<Spares> = Mutex::new(BTreeMap::new());
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Block {
    address: usize,
    /// Its size and context.
    class: (usize, usize),
    /// `None` for a part of a sheet.
    pages: Option<Pages>,
}

impl Block {
    pub fn take(api: &Api, _current: &Current, context: usize, len: usize) -> Result<Self, Fault> {
        let size = match len.max(64).next_power_of_two() {
            small @ ..=SHEET => small,
            large => len.next_multiple_of(large / 8),
        };
        let class = (size, context);
        let pop = || spares().get_mut(&class)?.pop();
        while let Some((address, pages)) = pop() {
            // A destroyed context takes its pins along, and a new one may get its handle.
            if is_pinned(api, address) {
                return Ok(Self { address, class, pages });
            }
        }
        let pages = Pages::new(size.max(SHEET))?;
        let address = pages.address();
        // SAFETY: a context is current, and the pages stay mapped for as long as they are pinned.
        unsafe { api.host_register(address, pages.len(), PORTABLE_AND_MAPPED) }
            .check(&format!("pin {size} bytes of host memory for a stream"))?;
        if size >= SHEET {
            return Ok(Self { address, class, pages: Some(pages) });
        }
        std::mem::forget(pages);
        let rest = (address..address + SHEET).step_by(size).skip(1).rev();
        spares().entry(class).or_default().extend(rest.map(|address| (address, None)));
        Ok(Self { address, class, pages: None })
    }
}

fn is_pinned(api: &Api, address: usize) -> bool {
    matches!(api.pointer(PointerAttribute::MemoryType, address), Ok(1..))
}

impl Relay for Block {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        spares().entry(self.class).or_default().push((self.address, self.pages.take()));
    }
}

pub(crate) fn trim() {
    let (mut bytes, mut excess) = (0, Vec::new());
    for (&(size, context), blocks) in spares().range_mut((SHEET, 0)..) {
        let kept = blocks.len().min((KEPT - bytes) / size);
        bytes += kept * size;
        excess.extend(blocks.drain(kept..).map(|block| (context, block)));
    }
    for (context, (address, _pages)) in excess {
        if let Ok(api) = super::api::api()
            && is_pinned(api, address)
            // SAFETY: the pin shows that its context is alive.
            && let Ok(_current) = unsafe { Current::enter(api, context) }
        {
            // SAFETY: no stream uses a spare block.
            let _ = unsafe { api.host_unregister(address) };
        }
    }
}
