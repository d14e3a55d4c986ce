//! The buffers that carry the file, on a GPU or on the host.

use rankwire::{BufferMut, Device, GpuBuffer, Result};

/// Memory to make messages in.
pub trait Store {
    type Chunk: BufferMut + Send + Sync + 'static;

    fn name(&self) -> &'static str;
    fn allocate(&self, len: usize) -> Result<Self::Chunk>;
    /// Fills the whole chunk.
    fn write(chunk: &mut Self::Chunk, bytes: &[u8]) -> Result<()>;
    /// Copies out the start of the chunk.
    fn read(chunk: &Self::Chunk, bytes: &mut [u8]) -> Result<()>;
}

impl Store for Device {
    type Chunk = GpuBuffer<u8>;

    fn name(&self) -> &'static str {
        "device"
    }

    fn allocate(&self, len: usize) -> Result<GpuBuffer<u8>> {
        self.alloc(len)
    }

    fn write(chunk: &mut GpuBuffer<u8>, bytes: &[u8]) -> Result<()> {
        chunk.write(0, bytes)
    }

    fn read(chunk: &GpuBuffer<u8>, bytes: &mut [u8]) -> Result<()> {
        chunk.read(0, bytes)
    }
}

pub struct Host;

impl Store for Host {
    type Chunk = Vec<u8>;

    fn name(&self) -> &'static str {
        "host"
    }

    fn allocate(&self, len: usize) -> Result<Vec<u8>> {
        Ok(vec![0; len])
    }

    fn write(chunk: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
        chunk.copy_from_slice(bytes);
        Ok(())
    }

    fn read(chunk: &Vec<u8>, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&chunk[..bytes.len()]);
        Ok(())
    }
}
