//! Host memory that the ranks of a node copy with no system call.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use gpu_attr::Attributes;

use super::gpu::bytes_of;
use super::{Buffer, BufferMut, Lend, LendMut, Loan};
use crate::{Error, Result};

/// A slice of host memory that the other ranks of the node can map.
///
/// A large message from any part of it is a plain memory copy, which is faster than the kernel's
/// cross-process copy and works where that is forbidden. With cross-process copies off, a message
/// into it from other host memory takes the ring. A forked child shares its bytes.
pub struct SharedBuffer<T> {
    memory: netmod_shm::SharedBuffer,
    element: PhantomData<T>,
}

impl<T: Pod> SharedBuffer<T> {
    /// Allocates `len` zeroed elements.
    pub fn new(len: usize) -> Result<Self> {
        let memory = netmod_shm::SharedBuffer::new(bytes_of::<T>(len)?).map_err(Error::of_fault)?;
        Ok(Self { memory, element: PhantomData })
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory)
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}

impl<T: Pod> Buffer for SharedBuffer<T> {
    type Element = T;
}

impl<T: Pod> BufferMut for SharedBuffer<T> {}

impl<T: Pod> Lend for SharedBuffer<T> {
    #[inline]
    fn lend(&self) -> Result<Loan> {
        // SAFETY: the range is this buffer, which is host memory.
        Ok(unsafe { Loan::known(self.memory.address(), self.memory.len(), Attributes::HOST) })
    }
}

impl<T: Pod> LendMut for SharedBuffer<T> {
    #[inline]
    fn lend_mut(&mut self) -> Result<Loan> {
        self.lend()
    }
}

impl<T: Pod> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
