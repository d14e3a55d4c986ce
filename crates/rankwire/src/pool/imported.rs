//! Another process's pool, and this one's access to it.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_attr::Backend;
use gpu_mem::{DriverPool, Handle, Mapping};

use super::handle::{BUFFER, POOL};
use super::{ExportHandle, HandleType};
use crate::buffer::{Memory, bytes_of};
use crate::stream::{Fence, keeper};
use crate::{Device, Error, ErrorKind, GpuBuffer, Result, Stream};

/// What a device may do with an imported pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    None,
    /// Read and write its buffers.
    ReadWrite,
}

/// Another process's [`Pool`](super::Pool), opened for one device. It cannot allocate.
pub struct ImportedPool {
    device: Device,
    id: u64,
    driver: Option<DriverPool>,
    is_on_owning_device: bool,
    access: Access,
    /// Each mapped buffer holds a clone.
    mapped: Arc<()>,
}

impl ImportedPool {
    /// Opens a pool, from [`Pool::export`](super::Pool::export), for reading and writing.
    pub fn open(device: &Device, handle: &ExportHandle) -> Result<Self> {
        let card = &handle.card;
        if card.what != POOL {
            return Err(Error::invalid(
                "the handle is a buffer's; open the one from `Pool::export`",
            ));
        }
        if card.backend != device.backend() as u8 {
            let text = format!("the pool is another backend's; {device:?} cannot open it");
            return Err(Error::invalid(text));
        }
        let is_on_owning_device = card.gpu == device.0.uuid().0;
        let import = || {
            let kind = HandleType::ALL[usize::from(card.handle_type)].kind();
            let fabric = std::array::from_fn(|index| card.driver[index]);
            let pool = DriverPool::import(&device.0, kind, fabric, handle.fd())?;
            if !is_on_owning_device {
                pool.set_access(true)?;
            }
            Ok(pool)
        };
        let driver = (device.backend() == Backend::Cuda).then(import).transpose();
        Ok(Self {
            device: device.clone(),
            id: card.pool,
            driver: driver.map_err(Error::of_fault)?,
            is_on_owning_device,
            access: Access::ReadWrite,
            mapped: Arc::default(),
        })
    }

    /// What the device that opened it may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Gives up this device's access for good. Its mapped buffers must have been dropped.
    ///
    /// The GPU that a pool lies on always has access, so there this is
    /// [`Unsupported`](ErrorKind::Unsupported) and changes nothing.
    pub fn revoke(&mut self) -> Result<()> {
        if self.is_on_owning_device {
            let text = format!(
                "the pool lies on {:?}, whose access cannot be revoked; drop the imported pool instead",
                self.device
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        if let mapped @ 1.. = Arc::strong_count(&self.mapped) - 1 {
            let text = format!("{mapped} of the pool's buffers are still mapped; drop them first");
            return Err(Error::invalid(text));
        }
        if let Some(driver) = &self.driver {
            driver.set_access(false).map_err(Error::of_fault)?;
        }
        self.access = Access::None;
        Ok(())
    }

    /// Maps a buffer, from [`Pool::export_buffer`](super::Pool::export_buffer). Dropping the result
    /// waits for its stream, if it has one, and unmaps it.
    ///
    /// # Safety
    /// The handle is unchanged, and the exporter keeps the buffer until the result is dropped.
    /// While either process writes the buffer, the other does not use it.
    pub unsafe fn map<T: Pod>(&self, handle: &ExportHandle) -> Result<GpuBuffer<T>> {
        let (card, element) = (&handle.card, bytes_of::<T>(1)?);
        let (driver, len) = (Handle(card.driver), (card.end - card.start) as usize);
        if self.access == Access::None {
            return Err(Error::invalid("access to the pool was revoked; open it again"));
        } else if (card.what, card.pool) != (BUFFER, self.id) || card.end > driver.size() as u64 {
            return Err(Error::invalid("the handle is not of a buffer of this pool; export one"));
        } else if len % element != 0 {
            let name = std::any::type_name::<T>();
            return Err(Error::invalid(format!("{len} bytes are no whole number of {name}")));
        }
        // SAFETY: the caller's promise is the one asked for.
        let mapping = unsafe {
            match &self.driver {
                Some(pool) => pool.map(&self.device.0, &driver),
                None => Mapping::open(&self.device.0, &driver, handle.fd()),
            }
        };
        let mapping = mapping.map_err(|refusal| Error::new(ErrorKind::Gpu, refusal.to_string()))?;
        let (address, attributes) =
            (mapping.address() + card.start as usize, *mapping.attributes());
        let counted = Arc::clone(&self.mapped);
        let unmap = Box::new(move |stream: Option<Stream>| {
            // The exporter may free the buffer as soon as the drop has returned.
            let mut fence = stream.map(Fence::new);
            let is_capturing = |it: &Fence| it.stream.commands().is_capturing() == Ok(true);
            while fence.as_mut().is_some_and(|it| !it.has_passed() && !is_capturing(it)) {
                std::thread::yield_now();
            }
            if let Some(mut fence) = fence.take_if(|fence| !fence.has_passed()) {
                keeper::repeat(move || {
                    let _unmapped_with_the_chore = (&mapping, &counted);
                    fence.has_passed()
                });
            }
        });
        let device = Some(self.device.clone());
        let memory =
            Memory { address, len, attributes, device, pool: None, give_back: Some(unmap) };
        Ok(GpuBuffer::wrap(memory, None))
    }
}

impl fmt::Debug for ImportedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ImportedPool");
        fields.field("device", &self.device).field("access", &self.access).finish_non_exhaustive()
    }
}
