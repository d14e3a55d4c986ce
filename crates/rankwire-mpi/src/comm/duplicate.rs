//! Duplicates communicators, blocking or not.

use std::mem::take;

use rankwire::topology::Duplicating;
use rankwire::{Communicator, Pending};

use super::{COMMS, Comm, get, publish};
use crate::args::{Handle, Ptr};
use crate::attributes;
use crate::error::Result;
use crate::info::check_hints;
use crate::registry::lock;
use crate::request::{self, Task, Work};
use crate::status::Outcome;

impl Comm {
    /// A child with this one's topology.
    fn twin(&self, ranks: Communicator) -> Result<Self> {
        Ok(match (&self.grid, &self.topology) {
            (Some(grid), _) => self.child_grid(grid.with_communicator(ranks)?),
            (None, Some(topology)) => self.child_graph(topology.with_communicator(ranks)?),
            (None, None) => self.child(ranks),
        })
    }
}

pub fn comm_dup(handle: Handle, new: Ptr<Handle>) -> Result {
    let comm = get(handle)?;
    let twin = comm.twin(comm.ranks.duplicate()?)?;
    publish(Some(Comm { attributes: attributes::copy_all(&comm.attributes, handle)?, ..twin }), new)
}

pub fn comm_dup_with_info(comm: Handle, info: Handle, new: Ptr<Handle>) -> Result {
    check_hints(info).and_then(|()| comm_dup(comm, new))
}

/// The program gets its handle at once. Until the ranks agree, a stand-in keeps what is set on it.
struct Awaited {
    handle: Handle,
    agreement: Option<Duplicating>,
    result: Result,
}

impl Awaited {
    fn install(&self, agreement: Duplicating) -> Result {
        let (ranks, stand_in) = (agreement.wait()?, get(self.handle)?);
        let (name, attributes) =
            (take(&mut *lock(&stand_in.name)), take(&mut *lock(&stand_in.attributes)));
        let (handle, name, attributes) = (self.handle.into(), name.into(), attributes.into());
        let twin = Comm { handle, name, attributes, ..stand_in.twin(ranks)? };
        drop(stand_in);
        super::lending::retire(self.handle, || COMMS.replace(self.handle, twin))
    }
}

impl Task for Awaited {
    fn test(&mut self) -> bool {
        self.agreement.as_mut().is_none_or(Duplicating::test)
    }

    fn outcome(&mut self) -> Outcome {
        if let Some(agreement) = self.agreement.take() {
            self.result = self.install(agreement);
        }
        self.result.clone().into()
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        self.agreement.as_mut().map(|it| it as &mut dyn Pending)
    }
}

pub fn comm_idup(handle: Handle, new: Ptr<Handle>, request: Ptr<Handle>) -> Result {
    let comm = new.check().and(request.check()).and(get(handle))?;
    let agreement = Some(comm.ranks.iduplicate());
    let attributes = attributes::copy_all(&comm.attributes, handle)?;
    publish(Some(Comm { attributes, ..comm.twin(comm.ranks.clone())? }), new)?;
    let awaited = Awaited { handle: new.get()?, agreement, result: Ok(()) };
    request::publish(handle, Work::Other(Box::new(awaited)), request)
}

pub fn comm_idup_with_info(
    comm: Handle,
    info: Handle,
    new: Ptr<Handle>,
    request: Ptr<Handle>,
) -> Result {
    check_hints(info).and_then(|()| comm_idup(comm, new, request))
}
