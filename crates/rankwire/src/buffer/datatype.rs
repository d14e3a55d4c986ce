//! The element types of the calls that end in `_vec`, which need not be plain data.

use std::any::{Any, type_name};
use std::borrow::Cow;

use bytemuck::{CheckedBitPattern, NoUninit, Pod};

use crate::{Error, ErrorKind, Result};

/// An element type for the calls that end in `_vec`, such as
/// [`send_vec`](crate::Communicator::send_vec) and [`alltoall_vec`](crate::Communicator::alltoall_vec).
///
/// Numbers, `bool`, `char` and all plain data (`bytemuck::Pod`) have it already. Derive it for other
/// structs, with or without padding, and for enums without fields. Only the derive may implement it.
///
/// ```
/// #[derive(rankwire::Datatype, Debug, PartialEq)]
/// struct Particle {
///     position: [f64; 3],
///     is_alive: bool,
/// }
///
/// let world = rankwire::init()?;
/// let sent = [Particle { position: [0.5; 3], is_alive: true }];
/// world.send_vec(&sent, 0, 7)?;
/// assert_eq!(world.recv_vec::<Particle>(0, 7)?.0, sent);
/// # Ok::<(), rankwire::Error>(())
/// ```
///
/// An element takes `size_of::<T>()` bytes of the message. A derived type is copied field by field,
/// so its padding is never read and travels as zeros. Bytes that are no value of the type, such as
/// a 2 for a `bool`, fail the receive with [`ErrorKind::Mismatch`].
///
/// A field that points elsewhere is refused:
///
/// ```compile_fail,E0277
/// #[derive(rankwire::Datatype)]
/// struct Named {
///     name: String,
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "put `#[derive(rankwire::Datatype)]` on your own type; for a `String`, a `Vec` or an \
            `Option`, use the calls that end in `_value`"
)]
pub trait Datatype: Sized + 'static {
    /// What a message of these is received into.
    #[doc(hidden)]
    type Bits: Pod;

    /// Writes to the start of `bytes`, which are zeros.
    #[doc(hidden)]
    fn write_bytes(&self, bytes: &mut [u8]);

    /// Reads from the start of `bytes`.
    #[doc(hidden)]
    fn read_bytes(bytes: &[u8]) -> Option<Self>;

    /// The message of some elements.
    #[doc(hidden)]
    fn to_message(elements: &[Self]) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; size_of_val(elements)];
        let places = bytes.chunks_exact_mut(size_of::<Self>().max(1));
        elements.iter().zip(places).for_each(|(element, place)| element.write_bytes(place));
        bytes.into()
    }
}

impl<T: NoUninit + CheckedBitPattern<Bits: Pod>> Datatype for T {
    type Bits = T::Bits;

    #[inline]
    fn write_bytes(&self, bytes: &mut [u8]) {
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(self));
    }

    #[inline]
    fn read_bytes(bytes: &[u8]) -> Option<Self> {
        bytemuck::checked::try_pod_read_unaligned(&bytes[..size_of::<T>()]).ok()
    }

    #[inline]
    fn to_message(elements: &[Self]) -> Cow<'_, [u8]> {
        bytemuck::cast_slice(elements).into()
    }
}

/// Reads an array for the derive.
#[inline]
pub fn read_array<T, const N: usize>(
    bytes: &[u8],
    read: impl Fn(&[u8]) -> Option<T>,
) -> Option<[T; N]> {
    let elements: [_; N] = std::array::from_fn(|index| read(&bytes[index * size_of::<T>()..]));
    elements.iter().all(Option::is_some).then(|| elements.map(|it| it.expect("each is there")))
}

/// Fails unless so many bytes are whole elements. `message` names them.
pub(crate) fn check_whole<T>(bytes: usize, message: impl std::fmt::Display) -> Result<()> {
    if bytes.checked_rem(size_of::<T>()) == Some(0) {
        return Ok(());
    }
    let text = format!("{message} is not a whole number of {}", type_name::<T>());
    Err(Error::new(ErrorKind::Mismatch, text))
}

/// The elements of a message.
pub(crate) fn from_message<T: Datatype>(bytes: &[u8]) -> Result<Vec<T>> {
    check_whole::<T>(bytes.len(), format_args!("a message of {} bytes", bytes.len()))?;
    let mut elements = Vec::with_capacity(bytes.len() / size_of::<T>());
    for (index, bytes) in bytes.chunks_exact(size_of::<T>()).enumerate() {
        elements.push(T::read_bytes(bytes).ok_or_else(|| invalid::<T>(index))?);
    }
    Ok(elements)
}

#[cold]
fn invalid<T>(index: usize) -> Error {
    let name = type_name::<T>();
    let text = format!("element {index} is not a valid {name}; check the type that was sent");
    Error::new(ErrorKind::Mismatch, text)
}

/// Memory that the library has allocated for a message.
pub(crate) struct Room<P>(pub Vec<P>);

// SAFETY: plain data is only bytes, which any thread could make for itself.
unsafe impl<P: Pod> Send for Room<P> {}

/// A [`Room`] of any element type.
pub(crate) trait AnyRoom: Any + Send {
    fn bytes(&mut self) -> &mut [u8];
}

impl<P: Pod> AnyRoom for Room<P> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl<P: Pod> Room<P> {
    /// Room for a message of this many bytes, which are whole elements.
    pub fn new(bytes: usize) -> Result<Self> {
        let text = || format!("{bytes} bytes do not fit in memory; send them in parts");
        let elements = bytemuck::allocation::try_zeroed_vec(bytes / size_of::<P>().max(1));
        elements.map(Self).map_err(|()| Error::new(ErrorKind::Limit, text()))
    }
}

impl dyn AnyRoom {
    /// Plain data that was received as its own type needs no copy.
    pub fn take_elements<T: Datatype>(&mut self) -> Result<Vec<T>> {
        match (self as &mut dyn Any).downcast_mut::<Room<T>>() {
            Some(room) => Ok(std::mem::take(&mut room.0)),
            None => from_message(self.bytes()),
        }
    }
}
