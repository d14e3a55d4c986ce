//! The buffers of simulated users: what is in them before, and what must be after.

use std::ops::Range;

use fastrand::Rng;

use crate::Shape;
use crate::memory::{Buffer, Memory, Span};

/// Bytes on each side of a buffer that nobody may write.
const GUARD: usize = 16;
const BLANK: u8 = 0xb1;
/// What the user's other work leaves in a buffer that is not lent.
const SCRIBBLE: u8 = 0x5c;

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The CPU may touch it.
    Host,
    /// Only a GPU may.
    Device,
}

/// The buffer that an operation is to be given.
#[derive(Clone, Debug)]
pub struct Wish {
    /// The bytes of message that it holds.
    pub len: usize,
    /// Where it is.
    pub kind: Kind,
    /// Its layout, if any, which has `len` bytes.
    pub shape: Option<Shape>,
    /// It has no memory behind it, and only the places of its bytes are checked.
    pub is_hollow: bool,
    /// The user's GPU work on it has not ended yet.
    pub gated: bool,
}

impl Wish {
    /// An ordinary buffer.
    pub fn new(len: usize, kind: Kind) -> Self {
        Self { len, kind, shape: None, is_hollow: false, gated: false }
    }

    /// A buffer with a layout.
    pub fn laid_out(shape: Shape, kind: Kind) -> Self {
        let len = shape.layout.len();
        Self { shape: Some(shape), ..Self::new(len, kind) }
    }

    pub(crate) fn has_gaps(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| !shape.layout.is_contiguous())
    }

    /// The bytes from its first to its last, counted from its origin.
    fn touched(&self) -> Range<isize> {
        self.shape.as_ref().map_or(0..self.len as isize, |shape| shape.layout.touched())
    }
}

pub struct UserBuffer {
    pub wish: Wish,
    /// With its guards.
    pub region: Span,
}

/// The first `len` bytes of a send's message.
pub fn message(send: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    Rng::with_seed(send as u64).fill(&mut bytes);
    bytes.truncate(len);
    bytes
}

impl UserBuffer {
    pub fn new(memory: &mut Memory, wish: Wish) -> Self {
        let region = memory.allocate(
            wish.touched().len() + 2 * GUARD,
            wish.kind == Kind::Device,
            wish.is_hollow,
        );
        let buffer = Self { wish, region };
        buffer.take_back(memory);
        buffer
    }

    fn origin(&self) -> isize {
        GUARD as isize - self.wish.touched().start
    }

    pub fn buffer(&self) -> Buffer {
        match &self.wish.shape {
            Some(shape) => Buffer::laid_out(self.region, self.origin(), &shape.layout).unwrap(),
            None => self.region.part(GUARD, self.wish.len).into(),
        }
    }

    /// The whole region when the buffer holds `bytes`, and then blanks.
    fn image(&self, bytes: &[u8]) -> Vec<u8> {
        let mut image = vec![BLANK; self.region.len()];
        match &self.wish.shape {
            Some(shape) => shape.unpack(bytes, &mut image, self.origin()),
            None => image[GUARD..][..bytes.len()].copy_from_slice(bytes),
        }
        image
    }

    /// Lets the engine use the buffer, which holds a send's message or else is blank.
    pub fn lend(&self, memory: &mut Memory, send: Option<usize>) {
        self.check_untouched(memory);
        memory.region(self.region).is_lent = true;
        if let Some(backing) = memory.backing(self.region) {
            backing.write(&self.image(&send.map_or(Vec::new(), |it| message(it, self.wish.len))));
        }
    }

    pub fn take_back(&self, memory: &mut Memory) {
        memory.region(self.region).is_lent = false;
        if let Some(backing) = memory.backing(self.region) {
            backing.write(&vec![SCRIBBLE; backing.len()]);
        }
    }

    pub fn check_untouched(&self, memory: &Memory) {
        let is_untouched = |it: Span| it.bytes() == vec![SCRIBBLE; it.len()];
        assert!(memory.backing(self.region).is_none_or(is_untouched), "written while not lent");
    }

    /// Checks that the buffer holds the first `len` bytes of a send, or of anything, and that
    /// nothing else was written.
    pub fn check_holds(&self, memory: &mut Memory, send: Option<usize>, len: usize) {
        if !memory.region(self.region).is_lent {
            return assert!(send.is_none() || len == 0, "delivered behind a gate");
        }
        let Some(backing) = memory.backing(self.region) else { return };
        let found = backing.bytes();
        let bytes = match (send, &self.wish.shape) {
            (Some(send), _) => message(send, len),
            (None, Some(shape)) => shape.pack(found, self.origin())[..len].to_vec(),
            (None, None) => found[GUARD..][..len].to_vec(),
        };
        let image = self.image(&bytes);
        if image != found {
            let wrong = image.iter().zip(found).position(|(wanted, found)| wanted != found);
            panic!("byte {wrong:?} is wrong, of {len} in {:?}", self.wish);
        }
    }
}
