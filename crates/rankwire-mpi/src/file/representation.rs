//! Data representations: the size and the form that numbers have in a file.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::datatype::construct::times;
use crate::datatype::{self, Type, external};
use crate::error::{Result, ensure, fail};
use crate::memory::{Bytes, Region};
use crate::registry::lock;

type Extent = unsafe extern "C" fn(Handle, *mut i64, Ptr<u8>) -> i32;
type Conversion<Count> = unsafe extern "C" fn(Ptr<u8>, Handle, Count, *mut u8, i64, Ptr<u8>) -> i32;

pub struct Registered {
    name: Vec<u8>,
    read: Ptr<u8>,
    write: Ptr<u8>,
    /// Whether those two take large counts.
    is_large: bool,
    extent: Extent,
    state: Ptr<u8>,
}

static REGISTERED: Mutex<BTreeMap<Vec<u8>, Arc<Registered>>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub enum Representation {
    Native,
    /// The standard leaves it to the library. It is the same as `native`.
    Internal,
    External32,
    Registered(Arc<Registered>),
}

/// The program's side of a transfer.
pub struct Items {
    buffer: Ptr<u8>,
    handle: Handle,
    pub region: Region,
    /// Their datatype, with the sizes that it has in the file.
    in_file: Type,
}

impl Items {
    pub fn new(buffer: Ptr<u8>, count: i64, handle: Handle, form: &Representation) -> Result<Self> {
        let region = Region::new(buffer, count, handle)?;
        Ok(Self { buffer, handle, in_file: form.of(region.datatype())?, region })
    }

    pub fn len_in_file(&self) -> Result<usize> {
        args::count(times(self.region.count(), self.in_file.size)?)
    }
}

impl Representation {
    pub fn named(name: &[u8]) -> Result<Self> {
        let known = [Self::Native, Self::Internal, Self::External32];
        let known = known.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
        known.or_else(|| lock(&REGISTERED).get(name).cloned().map(Self::Registered)).ok_or_else(
            || {
                let name = name.escape_ascii();
                fail!(
                    ERR_UNSUPPORTED_DATAREP,
                    "{name} is not native, internal, external32 or registered"
                )
            },
        )
    }

    pub fn name(&self) -> &[u8] {
        match self {
            Self::Native => b"native",
            Self::Internal => b"internal",
            Self::External32 => b"external32",
            Self::Registered(it) => &it.name,
        }
    }

    pub fn converts(&self) -> bool {
        matches!(self, Self::External32 | Self::Registered(_))
    }

    /// A datatype as it lies in a file.
    pub fn of(&self, datatype: &Type) -> Result<Type> {
        match self {
            Self::Native | Self::Internal => Ok(datatype.clone()),
            Self::External32 => datatype::rescale::rescaled(datatype, &|it| Ok(it.external_size)),
            Self::Registered(own) => datatype::rescale::rescaled(datatype, &|it| {
                let (handle, mut extent) = (it.handle.unwrap_or(DATATYPE_NULL), 0);
                // SAFETY: the program gave it for this call.
                let code = unsafe { (own.extent)(handle, &mut extent, own.state) };
                let is_valid = code == SUCCESS && extent > 0;
                ensure!(is_valid, ERR_CONVERSION, "the representation's extent function failed");
                Ok(extent)
            }),
        }
    }

    /// A copy of the items, as the file is to get them.
    pub fn export(&self, items: &Items) -> Result<Bytes> {
        match self {
            Self::External32 => external::export(&items.region, items.len_in_file()?),
            Self::Registered(own) if !own.write.is_null() => {
                let mut bytes = Bytes::allocate(items.len_in_file()?)?;
                let elements = items.region.count() * items.in_file.elements;
                own.convert(own.write, items, elements, &mut bytes).map(|()| bytes)
            }
            _ => check_unconverted(items).and_then(|()| items.region.snapshot()),
        }
    }

    /// Gives the items the first `len` of the bytes that were read, and says how many of their own
    /// bytes that has filled.
    pub fn import(&self, items: &Items, mut bytes: Bytes, len: usize) -> Result<usize> {
        let (elements, _) = items.in_file.prefix(len as i64, |it| it.size);
        let filled = items.region.datatype().prefix(elements, |it| it.elements).1 as usize;
        match self {
            Self::External32 => external::import(&mut bytes, &items.region, filled)?,
            Self::Registered(own) if !own.read.is_null() => {
                own.convert(own.read, items, elements, &mut bytes)?;
            }
            _ => check_unconverted(items)
                .and_then(|()| items.region.write(&bytes.part(0, filled)))?,
        }
        Ok(filled)
    }
}

fn check_unconverted(items: &Items) -> Result {
    ensure!(
        items.len_in_file()? == items.region.len(),
        ERR_CONVERSION,
        "the representation changes the size of the data, so it needs a conversion function"
    );
    Ok(())
}

impl Registered {
    fn convert(
        &self,
        function: Ptr<u8>,
        items: &Items,
        elements: i64,
        bytes: &mut Bytes,
    ) -> Result {
        ensure!(
            self.is_large || elements <= i32::MAX.into(),
            ERR_VALUE_TOO_LARGE,
            "{elements} elements need a representation from MPI_Register_datarep_c"
        );
        let (own, datatype, packed) =
            (items.buffer, items.handle, bytes.as_mut_slice().as_mut_ptr());
        // SAFETY: the program gave it for this call, with the type that `is_large` says.
        let code = unsafe {
            match self.is_large {
                _ if elements == 0 => None,
                true => function
                    .callback::<Conversion<i64>>()
                    .map(|call| call(own, datatype, elements, packed, 0, self.state)),
                false => function
                    .callback::<Conversion<i32>>()
                    .map(|call| call(own, datatype, elements as i32, packed, 0, self.state)),
            }
        };
        let has_succeeded = code.is_none_or(|it| it == SUCCESS);
        ensure!(has_succeeded, ERR_CONVERSION, "the representation's conversion function failed");
        Ok(())
    }
}

fn register(name: Ptr<u8>, [read, write, extent, state]: [Ptr<u8>; 4], is_large: bool) -> Result {
    let name = name.text()?;
    let fits = (1..MAX_DATAREP_STRING as usize).contains(&name.len());
    ensure!(fits, ERR_ARG, "a representation's name has 1 to {} bytes", MAX_DATAREP_STRING - 1);
    let is_new = Representation::named(&name).is_err();
    ensure!(is_new, ERR_DUP_DATAREP, "there is a representation {} already", name.escape_ascii());
    // SAFETY: the standard gives it this type.
    let extent = unsafe { extent.callback() }
        .ok_or_else(|| fail!(ERR_ARG, "the extent function is null"))?;
    let new = Registered { name: name.clone(), read, write, is_large, extent, state };
    lock(&REGISTERED).insert(name, Arc::new(new));
    Ok(())
}

pub fn register_datarep(
    name: Ptr<u8>,
    read: Ptr<u8>,
    write: Ptr<u8>,
    extent: Ptr<u8>,
    state: Ptr<u8>,
) -> Result {
    register(name, [read, write, extent, state], false)
}

pub fn register_datarep_c(
    name: Ptr<u8>,
    read: Ptr<u8>,
    write: Ptr<u8>,
    extent: Ptr<u8>,
    state: Ptr<u8>,
) -> Result {
    register(name, [read, write, extent, state], true)
}
