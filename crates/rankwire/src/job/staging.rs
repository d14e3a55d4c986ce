//! A copier whose staging memory the node's other ranks can map, and so copy from directly.

use gpu_attr::Attributes;
use gpu_mem::{Copies, Strided};
use netmod_shm::SharedBuffer;
use rankwire_core::{Copier, Fault, Token};

use crate::buffer::{Span, host_span};

#[derive(Default)]
pub(super) struct SharingCopier {
    // Dropped first, since it unpins the memory below.
    copies: Copies,
    staging: Vec<SharedBuffer>,
}

impl Copier<Attributes> for SharingCopier {
    unsafe fn staging(&mut self, len: usize) -> Result<Span, Fault> {
        let Ok(memory) = SharedBuffer::new(len) else {
            // SAFETY: passed on.
            return unsafe { self.copies.staging(len) };
        };
        let address = memory.address();
        self.staging.push(memory);
        // SAFETY: these are whole pages of host memory, which are ours until after `copies` drops.
        unsafe {
            self.copies.pin(address, len)?;
            Ok(host_span(address, len))
        }
    }

    fn copy(&mut self, to: Span, from: Span, token: Token) {
        self.copies.copy(to, from, token);
    }

    fn copy_strided(&mut self, to: Strided, from: Strided, token: Token) -> bool {
        Copier::copy_strided(&mut self.copies, to, from, token)
    }

    fn flush(&mut self) {
        self.copies.flush();
    }

    fn poll(&mut self, ended: &mut Vec<(Token, Result<(), Fault>)>) {
        self.copies.poll(ended);
    }
}
