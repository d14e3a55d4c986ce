//! Views, and the pointers into them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rankwire::file::raw::{self, Order};

use super::representation::Representation;
use super::{FILES, File};
use crate::abi::*;
use crate::args::{Handle, Integers, Ptr};
use crate::datatype::{self, Type, query, too_large};
use crate::error::{Error, Result, ensure, fail};
use crate::info;
use crate::registry::lock;

pub struct View {
    pub bytes: raw::View,
    /// The bytes that an etype has in the file.
    pub unit: u64,
    pub representation: Representation,
    displacement: i64,
    /// The etype and the filetype.
    types: [Type; 2],
}

/// A rank's view, and its individual pointer in bytes of that.
pub struct Cursor {
    pub view: Arc<View>,
    pub position: u64,
}

impl Cursor {
    pub fn new() -> Result<Self> {
        let view = View::new(0, [BYTE; 2], Representation::Native, false)?;
        Ok(Self { view: Arc::new(view), position: 0 })
    }
}

impl View {
    fn new(
        displacement: i64,
        types: [Handle; 2],
        representation: Representation,
        is_written: bool,
    ) -> Result<Self> {
        ensure!(displacement >= 0, ERR_ARG, "the displacement {displacement} is negative");
        let types = [datatype::get(types[0])?, datatype::get(types[1])?];
        let place = |given: &Type, name: &str| {
            let is_committed = given.is_committed.load(Relaxed);
            ensure!(is_committed, ERR_TYPE, "the {name} is not committed; call MPI_Type_commit");
            let in_file = representation.of(given)?;
            ensure!(in_file.true_lb >= 0, ERR_IO, "the {name} has a negative displacement");
            let bytes = raw::View::new(displacement as u64, &in_file.layout()?)?;
            ensure!(bytes.order > Order::Mixed, ERR_IO, "the {name}'s displacements decrease");
            let writes_twice = is_written && bytes.order == Order::Overlapping;
            ensure!(!writes_twice, ERR_IO, "the {name} overlaps itself, and the file is writable");
            Ok::<_, Error>((in_file.size as u64, bytes))
        };
        let ((unit, _), (size, bytes)) =
            (place(&types[0], "etype")?, place(&types[1], "filetype")?);
        ensure!(
            size.is_multiple_of(unit),
            ERR_TYPE,
            "a filetype of {size} bytes cannot be made of etypes of {unit}"
        );
        Ok(Self { bytes, unit: unit.max(1), representation, displacement, types })
    }

    /// The position of an offset in etypes.
    pub fn position_of(&self, offset: i64) -> Result<u64> {
        ensure!(offset >= 0, ERR_ARG, "the offset {offset} is negative");
        Ok(offset.checked_mul(self.unit as i64).ok_or_else(too_large)? as u64)
    }
}

impl File {
    pub(super) fn view(&self) -> Arc<View> {
        Arc::clone(&lock(&self.cursor).view)
    }

    /// Where a seek from `current` leads.
    fn seek(&self, view: &View, current: u64, offset: i64, whence: i32) -> Result<u64> {
        self.check_not_sequential()?;
        let base = match whence {
            SEEK_SET => 0,
            SEEK_CUR => current,
            SEEK_END => view.bytes.end_in(self.raw.size()?),
            _ => return Err(fail!(ERR_ARG, "{whence} is no MPI_SEEK_ value")),
        };
        view.position_of((base.div_ceil(view.unit) as i64).saturating_add(offset))
    }
}

pub fn file_set_view(
    file: Handle,
    displacement: i64,
    etype: Handle,
    filetype: Handle,
    representation: Ptr<u8>,
    info: Handle,
) -> Result {
    let file = FILES.get(file)?;
    let (ranks, is_sequential) = (file.raw.ranks_in_turn(), file.amode & MODE_SEQUENTIAL != 0);
    let current =
        is_sequential.then(|| file.shared.replace_together(ranks, |_| None)).transpose()?;
    let check = || {
        let displacement = match current {
            Some(it) if displacement == DISPLACEMENT_CURRENT => {
                file.view().bytes.offset_of(it)? as i64
            }
            _ => displacement,
        };
        let representation = Representation::named(&representation.text()?)?;
        let is_written = file.amode & MODE_RDONLY == 0;
        Ok((
            View::new(displacement, [etype, filetype], representation, is_written)?,
            info::hints(info)?,
        ))
    };
    let (view, hints) = file.agree(check())?;
    file.take_hints(&hints)?;
    file.shared.replace_together(ranks, |_| Some(0))?;
    *lock(&file.cursor) = Cursor { view: Arc::new(view), position: 0 };
    Ok(())
}

pub fn file_get_view(
    file: Handle,
    displacement: Ptr<i64>,
    etype: Ptr<Handle>,
    filetype: Ptr<Handle>,
    representation: Ptr<u8>,
) -> Result {
    let view = FILES.get(file)?.view();
    displacement.set(view.displacement).and(etype.check()).and(filetype.check())?;
    representation.set_text(view.representation.name(), MAX_DATAREP_STRING)?;
    etype.set(query::handle_to(&view.types[0]))?;
    filetype.set(query::handle_to(&view.types[1]))
}

pub fn file_get_type_extent(file: Handle, datatype: Handle, extent: Integers) -> Result {
    extent.set(FILES.get(file)?.view().representation.of(&datatype::get(datatype)?)?.extent)
}

pub fn file_get_byte_offset(file: Handle, offset: i64, in_bytes: Ptr<i64>) -> Result {
    let view = FILES.get(file)?.view();
    in_bytes.set(view.bytes.offset_of(view.position_of(offset)?)? as i64)
}

pub fn file_get_position(file: Handle, offset: Ptr<i64>) -> Result {
    let file = FILES.get(file)?;
    file.check_not_sequential()?;
    let cursor = lock(&file.cursor);
    offset.set((cursor.position / cursor.view.unit) as i64)
}

pub fn file_get_position_shared(file: Handle, offset: Ptr<i64>) -> Result {
    let file = FILES.get(file)?;
    offset.set((file.shared.advance(0)? / file.view().unit) as i64)
}

pub fn file_seek(file: Handle, offset: i64, whence: i32) -> Result {
    let file = FILES.get(file)?;
    let mut cursor = lock(&file.cursor);
    cursor.position = file.seek(&cursor.view, cursor.position, offset, whence)?;
    Ok(())
}

pub fn file_seek_shared(file: Handle, offset: i64, whence: i32) -> Result {
    let (file, mut outcome) = (FILES.get(file)?, Ok(()));
    file.raw.compare("seeking", (offset, whence))?;
    let current = file.shared.replace_together(file.raw.ranks_in_turn(), |current| {
        file.seek(&file.view(), current, offset, whence).map_err(|it| outcome = Err(it)).ok()
    })?;
    // Every rank finds a bad argument for itself, so that all give the same class.
    file.agree(outcome.and(file.seek(&file.view(), current, offset, whence)).map(drop))
}
