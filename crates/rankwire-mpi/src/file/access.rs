//! Reads and writes, in every form.

use std::sync::Arc;

use rankwire::file::raw::Direction::{self, Read, Write};
use rankwire::file::raw::Scope::{self, Collective, Independent};
use rankwire::layout::{LaidOut, Layout};
use rankwire::{Pending, RawBuffer, Request};

use super::representation::Items;
use super::view::View;
use super::{FILES, File};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Error, Result, ensure, fail};
use crate::memory::Bytes;
use crate::registry::lock;
use crate::request::{self, Task, Work};
use crate::status::{Outcome, Status};

#[derive(Clone, Copy)]
enum Pointer {
    /// An offset in etypes.
    Explicit(i64),
    Individual,
    Shared,
}

#[derive(Clone, Copy)]
enum Form {
    Blocking(Ptr<Status>),
    Immediate(Ptr<Handle>),
    /// The first half of a split collective.
    Begin,
}

/// A call whose arguments have been checked.
struct Transfer {
    view: Arc<View>,
    items: Items,
    /// Where a read arrives, unless it goes straight to the items.
    staged: Option<Bytes>,
    direction: Direction,
    /// The bytes that it asks of the file.
    len: usize,
}

impl Transfer {
    fn new(
        file: &File,
        direction: Direction,
        (buffer, count, datatype): (Ptr<u8>, i64, Handle),
    ) -> Result<(Self, LaidOut<RawBuffer>)> {
        let view = file.view();
        let items = Items::new(buffer, count, datatype, &view.representation)?;
        match direction {
            Write => file.check_writable()?,
            Read => {
                ensure!(
                    file.amode & MODE_WRONLY == 0,
                    ERR_ACCESS,
                    "the file is open only for writing"
                );
            }
        }
        let (len, unit) = (items.len_in_file()?, view.unit);
        let is_whole = (len as u64).is_multiple_of(unit);
        ensure!(is_whole, ERR_TYPE, "{len} bytes are no whole number of etypes of {unit}");
        let whole = Layout::of::<u8>().repeat(len)?;
        let dense = |bytes: Bytes| LaidOut::new(bytes.lend(), &whole);
        let region = Some(&items.region).filter(|_| !view.representation.converts());
        let as_it_lies =
            region.and_then(|it| it.dense().map(dense).or_else(|| Some(it.spread()?.buffer)));
        let (lent, staged) = match (as_it_lies, direction) {
            (Some(lent), _) => (lent, None),
            (None, Write) => (dense(view.representation.export(&items)?), None),
            (None, Read) => Bytes::allocate(len).map(|it| (dense(it.clone()), Some(it)))?,
        };
        Ok((Self { view, items, staged, direction, len }, lent))
    }

    /// The lent buffer has been dropped.
    fn finish(self, moved: rankwire::Result<usize>) -> Outcome {
        let filled = moved.map_err(Error::from).and_then(|moved| match self.staged {
            Some(bytes) => self.view.representation.import(&self.items, bytes, moved),
            None if self.direction == Write && moved == self.len => Ok(self.items.region.len()),
            None => Ok(moved),
        });
        let status = Status::new(ANY_SOURCE, ANY_TAG, *filled.as_ref().unwrap_or(&0));
        Outcome { status, result: filled.map(drop) }
    }
}

struct Running {
    under_way: Option<(Request<LaidOut<RawBuffer>>, Transfer)>,
    outcome: Outcome,
}

impl Task for Running {
    fn test(&mut self) -> bool {
        self.under_way.as_mut().is_none_or(|(request, _)| request.test())
    }

    fn outcome(&mut self) -> Outcome {
        if let Some((request, transfer)) = self.under_way.take() {
            let moved = request.wait().map(|(_, status)| status.bytes()).map_err(Into::into);
            self.outcome = transfer.finish(moved);
        }
        self.outcome.clone()
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        Some(&mut self.under_way.as_mut()?.0)
    }
}

/// Moves a pointer past `len` bytes, and gives the position at which those start.
fn advance(file: &File, pointer: Pointer, scope: Scope, len: u64) -> Result<u64> {
    match (pointer, scope) {
        (Pointer::Shared, Independent) => Ok(file.shared.advance(len)?),
        (Pointer::Shared, Collective) => {
            Ok(file.shared.advance_in_order(file.raw.ranks_in_turn(), len)?)
        }
        (Pointer::Explicit(offset), _) => {
            file.check_not_sequential().and_then(|()| file.view().position_of(offset))
        }
        (Pointer::Individual, _) => {
            file.check_not_sequential()?;
            let position = &mut lock(&file.cursor).position;
            Ok(std::mem::replace(position, position.saturating_add(len)))
        }
    }
}

fn access(
    handle: Handle,
    kind @ (direction, scope): (Direction, Scope),
    pointer: Pointer,
    items: (Ptr<u8>, i64, Handle),
    form: Form,
) -> Result {
    let file = FILES.get(handle)?;
    let checked = match form {
        Form::Immediate(request) => request.check(),
        Form::Begin if lock(&file.split).is_some() => {
            Err(fail!(ERR_IO, "a split collective call has begun on this file; end it first"))
        }
        _ => Ok(()),
    };
    let checked = checked.and_then(|()| Transfer::new(&file, direction, items));
    // The other ranks of a collective call learn of a bad argument, and do not wait for ever.
    let position = advance(&file, pointer, scope, checked.as_ref().map_or(0, |it| it.0.len as u64));
    let ((transfer, mut buffer), position) = match checked.and_then(|it| Ok((it, position?))) {
        Err(error) if scope == Collective => {
            file.raw.decline(&error.0.text);
            return Err(error);
        }
        outcome => outcome?,
    };
    let place = (&transfer.view.bytes, position);
    if let Form::Blocking(status) = form {
        let moved = file.raw.transfer(kind, place, &mut buffer);
        drop(buffer);
        return transfer.finish(moved).write(status);
    }
    let under_way = Some((file.raw.start(kind, place, buffer), transfer));
    let work = Work::Other(Box::new(Running { under_way, outcome: Outcome::EMPTY }));
    if let Form::Immediate(request) = form {
        return request::publish(file.parent.on_behalf_of(handle), work, request);
    }
    *lock(&file.split) = Some(work);
    Ok(())
}

pub fn end(file: Handle, _buffer: Ptr<u8>, status: Ptr<Status>) -> Result {
    let work = lock(&FILES.get(file)?.split).take();
    let work =
        work.ok_or_else(|| fail!(ERR_IO, "no split collective call has begun on this file"))?;
    work.finish().write(status)
}

/// Each row has a read and a write, with their scope, pointer and form.
macro_rules! calls {
    ($($read:ident $write:ident: $scope:ident, $pointer:ident $(($offset:ident))?, $form:ident $(($out:ident))?;)*) => {$(
        calls!(@one $read Read $scope $pointer $(($offset))? , $form $(($out))?);
        calls!(@one $write Write $scope $pointer $(($offset))? , $form $(($out))?);
    )*};
    (@one $name:ident $direction:ident $scope:ident $pointer:ident $(($offset:ident))?, $form:ident $(($out:ident))?) => {
        pub fn $name(
            file: Handle,
            $($offset: i64,)?
            buffer: Ptr<u8>,
            count: i64,
            datatype: Handle,
            $(out: Ptr<$out>,)?
        ) -> Result {
            let form = Form::$form $(({ let out: Ptr<$out> = out; out }))?;
            access(file, ($direction, $scope), Pointer::$pointer $(($offset))?, (buffer, count, datatype), form)
        }
    };
}

calls! {
    file_read_at file_write_at: Independent, Explicit(offset), Blocking(Status);
    file_iread_at file_iwrite_at: Independent, Explicit(offset), Immediate(Handle);
    file_read_at_all file_write_at_all: Collective, Explicit(offset), Blocking(Status);
    file_iread_at_all file_iwrite_at_all: Collective, Explicit(offset), Immediate(Handle);
    file_read_at_all_begin file_write_at_all_begin: Collective, Explicit(offset), Begin;
    file_read file_write: Independent, Individual, Blocking(Status);
    file_iread file_iwrite: Independent, Individual, Immediate(Handle);
    file_read_all file_write_all: Collective, Individual, Blocking(Status);
    file_iread_all file_iwrite_all: Collective, Individual, Immediate(Handle);
    file_read_all_begin file_write_all_begin: Collective, Individual, Begin;
    file_read_shared file_write_shared: Independent, Shared, Blocking(Status);
    file_iread_shared file_iwrite_shared: Independent, Shared, Immediate(Handle);
    file_read_ordered file_write_ordered: Collective, Shared, Blocking(Status);
    file_read_ordered_begin file_write_ordered_begin: Collective, Shared, Begin;
}

pub use self::{
    end as file_read_all_end, end as file_read_at_all_end, end as file_read_ordered_end,
    end as file_write_all_end, end as file_write_at_all_end, end as file_write_ordered_end,
};
