//! The records in which an origin asks a target for operations.

use bytemuck::{Pod, Zeroable};

use super::{Lock, Place, Rule, Update};
use crate::Layout;
use crate::wire::split;

/// What a record asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Put,
    Get,
    /// With whether the old elements are wanted.
    Accumulate(Update, bool),
    /// The later records wait until the lock has been granted.
    Lock(Lock),
    /// An answer once the earlier operations have ended, before which it releases this lock.
    Flush(Option<Lock>),
    /// One more signal, once the earlier operations have ended.
    Signal,
}

/// The length of the answer to a flush, which is all that it says.
pub(super) mod verdict {
    pub const DONE: usize = 0;
    pub const OUTSIDE: usize = 1;
    pub const FAILED: usize = 2;
}

/// The encoded layout follows it, and then any data that is inline.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    verb: u8,
    flags: u8,
    element: u16,
    rule: u32,
    offset: u64,
    len: u64,
}

const HAS_LAYOUT: u8 = 1;
const IS_INLINE: u8 = 2;
const FIRST_OPERATION: u32 = 3;

pub(super) struct Record<'a> {
    pub verb: Verb,
    pub place: Place,
    /// The data or the operand, unless it comes in a message of its own.
    pub inline: Option<&'a [u8]>,
}

impl Verb {
    /// The bytes that the origin supplies for `len` bytes of the window.
    pub fn data_len(self, len: usize) -> usize {
        match self {
            Self::Put => len,
            Self::Accumulate(update, _) => update.operand_len(len),
            _ => 0,
        }
    }

    /// Appends a record. If it `is_inline`, the caller appends its data.
    #[inline]
    pub fn write(self, place: &Place, is_inline: bool, to: &mut Vec<u8>) {
        let flags =
            (u8::from(place.layout.is_some()) * HAS_LAYOUT) | (u8::from(is_inline) * IS_INLINE);
        let mut head =
            Head { flags, offset: place.offset as u64, len: place.len as u64, ..Head::default() };
        head.verb = match self {
            Self::Put => 0,
            Self::Get => 1,
            Self::Accumulate(Update { rule, element }, fetches) => {
                head.element = element;
                head.rule = match rule {
                    Rule::Keep => 0,
                    Rule::Replace => 1,
                    Rule::CompareAndSwap => 2,
                    Rule::Combine(number) => FIRST_OPERATION + number,
                };
                2 + u8::from(fetches)
            }
            Self::Lock(Lock::Shared) => 4,
            Self::Lock(Lock::Exclusive) => 5,
            Self::Flush(None) => 6,
            Self::Flush(Some(Lock::Shared)) => 7,
            Self::Flush(Some(Lock::Exclusive)) => 8,
            Self::Signal => 9,
        };
        to.extend_from_slice(bytemuck::bytes_of(&head));
        place.layout.iter().for_each(|layout| layout.encode(to));
    }
}

impl<'a> Record<'a> {
    /// Takes a record off the front of `from`. `None` if it makes no sense.
    #[inline]
    pub fn read(from: &mut &'a [u8]) -> Option<Self> {
        let (head, mut rest) = split::<Head>(from)?;
        let rule = match head.rule {
            0 => Rule::Keep,
            1 => Rule::Replace,
            2 => Rule::CompareAndSwap,
            number => Rule::Combine(number - FIRST_OPERATION),
        };
        let (offset, len, element) = (head.offset as usize, head.len as usize, head.element);
        let verb = match head.verb {
            0 => Verb::Put,
            1 => Verb::Get,
            2 | 3 if len.checked_rem(element.into()) == Some(0) => {
                Verb::Accumulate(Update { rule, element }, head.verb == 3)
            }
            4 => Verb::Lock(Lock::Shared),
            5 => Verb::Lock(Lock::Exclusive),
            6 => Verb::Flush(None),
            7 => Verb::Flush(Some(Lock::Shared)),
            8 => Verb::Flush(Some(Lock::Exclusive)),
            9 => Verb::Signal,
            _ => return None,
        };
        let mut record = Self { verb, place: Place::run(offset, len), inline: None };
        if head.flags & HAS_LAYOUT != 0 {
            record.place.layout = Some(Layout::decode(&mut rest, Layout::MAX_DEPTH)?);
        }
        if head.flags & IS_INLINE != 0 {
            let (inline, after) = rest.split_at_checked(verb.data_len(len))?;
            (record.inline, rest) = (Some(inline), after);
        }
        *from = rest;
        Some(record)
    }
}
