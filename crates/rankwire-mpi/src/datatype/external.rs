//! Packs in the portable format `external32`: big-endian, with sizes that the standard fixes.

use std::convert::Infallible;

use super::Datatype;
use super::construct::times;
use super::pack::advance;
use super::predefined::{self, Class};
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::error::{Result, ensure};
use crate::memory::{Bytes, Region};

/// How a basic type's numbers are kept. A complex one has two.
#[derive(Clone, Copy)]
struct Number {
    native: usize,
    external: usize,
    is_signed: bool,
    /// The x87's 80 bits, which travel as IEEE's 128.
    is_extended: bool,
}

impl Number {
    fn of(handle: Handle) -> Option<Self> {
        let (class, size) = predefined::basic(handle)?;
        let is_complex = matches!(class, Class::Complex | Class::LongDoubleComplex);
        let native = if is_complex { size / 2 } else { size } as usize;
        let external = match handle {
            LONG | UNSIGNED_LONG => 4,
            WCHAR => 2,
            _ => native,
        };
        let is_extended = cfg!(target_arch = "x86_64")
            && matches!(class, Class::LongDouble | Class::LongDoubleComplex);
        Some(Self { native, external, is_signed: handle == LONG, is_extended })
    }

    fn export(self, from: &[u8], to: &mut [u8]) {
        let mut value = from.iter().rfold(0, |value, &byte| value << 8 | u128::from(byte));
        if self.is_extended {
            value = value >> 64 << 112 | u128::from((value as u64) << 1) << 48;
        }
        to.copy_from_slice(&value.to_be_bytes()[16 - self.external..]);
    }

    fn import(self, from: &[u8], to: &mut [u8]) {
        let sign = if self.is_signed && from[0] > 127 { u128::MAX } else { 0 };
        let mut value = from.iter().fold(sign, |value, &byte| value << 8 | u128::from(byte));
        if self.is_extended {
            let (head, fraction) = (value >> 112, value << 16 >> 65);
            value = head << 64 | u128::from(head & 0x7fff != 0) << 63 | fraction;
        }
        to.copy_from_slice(&value.to_le_bytes()[..self.native]);
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "numbers are read as little-endian");

/// Visits each number of `count` items, in message order.
fn numbers(datatype: &Datatype, count: i64, visit: &mut impl FnMut(Number)) {
    let number = |item: &Datatype| item.handle.and_then(Number::of);
    let is_whole = |item: &Datatype, _| item.size == 0 || number(item).is_some();
    let Ok(()) = datatype.walk(0, count, is_whole, |item, _, count| {
        if let Some(number) = number(item) {
            (0..count * item.size / number.native as i64).for_each(|_| visit(number));
        }
        Ok::<_, Infallible>(())
    });
}

/// What a basic type of `size` bytes is packed into.
pub(super) fn basic_size(handle: Handle, size: i64) -> Option<i64> {
    Number::of(handle).map(|number| size / number.native as i64 * number.external as i64)
}

fn packed_size(format: Ptr<u8>, count: i64, datatype: Handle) -> Result<usize> {
    let is_known = format.text()? == b"external32";
    ensure!(is_known, ERR_UNSUPPORTED_DATAREP, "the only data representation is external32");
    args::count(count)?;
    args::count(times(count, super::get(datatype)?.external_size)?)
}

/// The `len` bytes that items have in `external32`.
pub fn export(data: &Region, len: usize) -> Result<Bytes> {
    let (mut native, mut external) = (data.snapshot()?, Bytes::allocate(len)?);
    let (mut from, mut to) = (&*native.as_mut_slice(), external.as_mut_slice());
    numbers(data.datatype(), data.count(), &mut |it| {
        it.export(next(&mut from, it.native), next_mut(&mut to, it.external));
    });
    Ok(external)
}

/// The reverse, which fills only the first `len` bytes of the items.
pub fn import(external: &mut Bytes, data: &Region, len: usize) -> Result {
    let mut native = Bytes::allocate(data.len())?;
    let (mut from, mut to) = (&*external.as_mut_slice(), native.as_mut_slice());
    numbers(data.datatype(), data.count(), &mut |it| {
        it.import(next(&mut from, it.external), next_mut(&mut to, it.native));
    });
    data.write(&native.part(0, len))
}

pub fn pack_external(
    format: Ptr<u8>,
    data: Ptr<u8>,
    count: i64,
    datatype: Handle,
    packed: Ptr<u8>,
    size: i64,
    position: Integers,
) -> Result {
    let (len, data) = (packed_size(format, count, datatype)?, Region::new(data, count, datatype)?);
    advance(packed, size, position, len, |packed| packed.write(&export(&data, len)?))
}

pub fn unpack_external(
    format: Ptr<u8>,
    packed: Ptr<u8>,
    size: i64,
    position: Integers,
    data: Ptr<u8>,
    count: i64,
    datatype: Handle,
) -> Result {
    let (len, data) = (packed_size(format, count, datatype)?, Region::new(data, count, datatype)?);
    advance(packed, size, position, len, |packed| {
        import(&mut packed.snapshot()?, &data, data.len())
    })
}

pub fn pack_external_size(format: Ptr<u8>, count: i64, datatype: Handle, size: Integers) -> Result {
    size.set(packed_size(format, count, datatype)? as i64)
}

fn next<'a>(rest: &mut &'a [u8], len: usize) -> &'a [u8] {
    rest.split_off(..len).expect("the datatype has measured it")
}

fn next_mut<'a>(rest: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    rest.split_off_mut(..len).expect("the datatype has measured it")
}
