//! Buffers of unexpected messages, kept so that the next need no allocation.

/// Classes are powers of two, so a small message never sits in a large buffer, which would break
/// the bound that credit sets.
const SMALLEST: usize = 64;
const CLASSES: usize = 12;
const BYTES_PER_CLASS: usize = 512 << 10;
const BUFFERS_PER_CLASS: usize = 1024;

#[derive(Default)]
pub(super) struct Spares([Vec<Vec<u8>>; CLASSES]);

fn class_of(len: usize) -> usize {
    len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize
}

impl Spares {
    pub fn copy_of(&mut self, payload: &[u8]) -> Vec<u8> {
        let class = class_of(payload.len());
        let spare = self.0.get_mut(class).and_then(Vec::pop);
        let mut buffer = spare.unwrap_or_else(|| Vec::with_capacity(SMALLEST << class));
        buffer.extend_from_slice(payload);
        buffer
    }

    pub fn give_back(&mut self, mut buffer: Vec<u8>) {
        let room = (BYTES_PER_CLASS / buffer.capacity().max(1)).min(BUFFERS_PER_CLASS);
        if let Some(spares) = self.0.get_mut(class_of(buffer.capacity()))
            && spares.len() < room
        {
            buffer.clear();
            spares.push(buffer);
        }
    }
}
