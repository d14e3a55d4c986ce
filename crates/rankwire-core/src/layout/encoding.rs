//! A layout as words, for a peer to rebuild. Their number grows with its description, not its bytes.

use super::{Kind, Layout};

const CONTIGUOUS: u64 = 0;
const REPEAT: u64 = 1;
const LIST: u64 = 2;
const KIND_BITS: u32 = 2;

impl Layout {
    pub(crate) fn encode(&self, to: &mut Vec<u8>) {
        let mut put = |kind: u64, count: usize, rest: &[isize]| {
            to.extend(((count as u64) << KIND_BITS | kind).to_ne_bytes());
            to.extend(bytemuck::cast_slice::<_, u8>(rest));
        };
        match self.kind() {
            None => put(CONTIGUOUS, self.len, &[self.shift]),
            Some(Kind::Repeat { count, stride, element }) => {
                put(REPEAT, *count, &[self.shift, *stride]);
                element.encode(to);
            }
            Some(Kind::List(list)) => {
                put(LIST, list.len(), &[self.shift]);
                list.parts().for_each(|part| part.encode(to));
            }
        }
    }

    /// Takes a layout off the front of `from`. `None` if the words make none within `depth` levels.
    pub(crate) fn decode(from: &mut &[u8], depth: usize) -> Option<Self> {
        let mut word = || {
            let (word, rest) = from.split_first_chunk()?;
            *from = rest;
            Some(u64::from_ne_bytes(*word))
        };
        let (first, shift) = (word()?, word()? as isize);
        let count = (first >> KIND_BITS) as usize;
        let layout = match first % (1 << KIND_BITS) {
            CONTIGUOUS => Self::contiguous(count).ok()?,
            REPEAT => {
                let stride = word()? as isize;
                Self::decode(from, depth.checked_sub(1)?)?.repeated(count, stride).ok()?
            }
            LIST => {
                let (depth, mut made) = (depth.checked_sub(1)?, 0);
                let parts = (0..count).map_while(|_| Some((0, Self::decode(from, depth)?)));
                Self::structure(parts.inspect(|_| made += 1)).ok().filter(|_| made == count)?
            }
            _ => return None,
        };
        layout.shifted(shift).ok()
    }
}
