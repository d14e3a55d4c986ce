//! Buffers of unexpected messages, kept so that the next need no allocation.

/// Classes are powers of two, so a small message never sits in a large buffer, which would break
/// the bound that credit sets.
const SMALLEST: usize = 64;
const CLASSES: usize = 12;
const BYTES_PER_CLASS: usize = 512 << 10;
const BUFFERS_PER_CLASS: usize = 1024;

#[derive(Default)]
pub(crate) struct Spares([Vec<Box<[u8]>>; CLASSES]);

/// The length of the buffer that holds `len` bytes.
#[inline(always)]
pub(crate) fn room_for(len: usize) -> usize {
    len.max(SMALLEST).next_power_of_two()
}

fn class_of(room: usize) -> usize {
    (room / SMALLEST).ilog2() as usize
}

impl Spares {
    /// A buffer that starts with `payload`.
    pub fn copy_of(&mut self, payload: &[u8]) -> Box<[u8]> {
        let room = room_for(payload.len());
        let spare = self.0.get_mut(class_of(room)).and_then(Vec::pop);
        let mut buffer = spare.unwrap_or_else(|| vec![0; room].into());
        buffer[..payload.len()].copy_from_slice(payload);
        buffer
    }

    pub fn give_back(&mut self, buffer: Box<[u8]>) {
        let most = (BYTES_PER_CLASS >> buffer.len().ilog2()).min(BUFFERS_PER_CLASS);
        if let Some(spares) = self.0.get_mut(class_of(buffer.len()))
            && spares.len() < most
        {
            spares.push(buffer);
        }
    }
}
