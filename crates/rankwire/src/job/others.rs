//! The ranks of other jobs that this one knows, and the transport that reaches them.
//!
//! They are peers of the first worker, numbered after the job's ranks in the order in which this
//! rank has met them. So processes tell each other of a rank by its name, never by its number.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, Zeroable};
use gpu_attr::Attributes;
use netmod_tcp::{Address, Name, TcpTransport};
use rustc_hash::FxHashMap;

use super::Membership;
use crate::communicator::Members;
use crate::p2p::error_of;
use crate::progress::{Engine, Step};
use crate::{Error, ErrorKind, Result};

/// The parts of a [`Name`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Place {
    job: u64,
    rank: u32,
    node: u32,
}

/// All that a rank of another job needs to reach this one. It holds a secret.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Contact {
    name: Name,
    address: Address,
}

/// Never take the worker's lock while holding this.
#[derive(Default)]
pub(super) struct Others(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The transport's place in the engine, once it is open.
    link: Option<usize>,
    /// By number, less the size of the job.
    names: Vec<Name>,
    numbers: FxHashMap<Name, u32>,
}

/// The interface on which to listen for other jobs, if the user has named one.
pub(super) fn interface() -> Option<String> {
    std::env::var("FI_TCP_IFACE").ok().filter(|name| !name.is_empty())
}

pub(crate) fn error_of_socket(error: io::Error) -> Error {
    Error::new(ErrorKind::Transport, error.to_string())
}

impl Known {
    fn transport<'a>(&self, engine: &'a mut Engine) -> Option<&'a mut TcpTransport<Attributes>> {
        engine.transport_at(self.link?)?.as_any()?.downcast_mut()
    }
}

fn stoppage(engine: &Engine) -> Error {
    error_of(engine.stoppage().unwrap_or(rankwire_core::Failure::Finalized))
}

impl Membership {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.others.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether any of these ranks is of another job.
    pub fn spans_jobs(&self, members: &Members) -> bool {
        match members {
            Members::First(size) => *size > self.nodes.size(),
            Members::Listed { .. } => members.iter().any(|peer| self.is_other(peer)),
        }
    }

    pub fn is_other(&self, peer: u32) -> bool {
        peer as usize >= self.nodes.size()
    }

    /// What every process calls a peer.
    pub fn name_of(&self, peer: u32) -> Name {
        match (peer as usize).checked_sub(self.nodes.size()) {
            Some(index) => self.known().names[index],
            None => {
                let node = self.nodes.node_of(peer as usize) as u32;
                bytemuck::cast(Place { job: self.job, rank: peer, node })
            }
        }
    }

    /// A number for a peer's node, which is the same in every process. Jobs share no node.
    pub fn node_of(&self, peer: u32) -> u64 {
        let Place { job, node, .. } = bytemuck::cast(self.name_of(peer));
        job ^ u64::from(node)
    }

    /// This rank's contact. It starts to listen at the first call.
    pub fn contact(&self) -> Result<Contact> {
        let name = self.name_of(self.rank as u32);
        let mut entered = self.workers.first().enter();
        let (engine, mut known) = (&mut entered.worker.engine, self.known());
        if known.link.is_none() {
            let opened = TcpTransport::open(name, interface().as_deref())
                .map_err(|error| error_of_socket(error).during("cannot listen for other jobs"))?;
            known.link = Some(engine.add_transport(Box::new(opened)).map_err(error_of)?);
        }
        let address = known.transport(engine).map(|transport| transport.address());
        Ok(Contact { name, address: address.ok_or_else(|| stoppage(engine))? })
    }

    /// The numbers of these ranks, of which any may be new. This rank has given out its contact.
    ///
    /// It gets in touch with those at the `watched` places, and so will hear of their death.
    pub fn introduce(
        &self,
        contacts: &[Contact],
        watched: impl Iterator<Item = usize>,
    ) -> Result<Vec<u32>> {
        let mut entered = self.workers.first().enter();
        let (worker, mut known) = (&mut entered.worker, self.known());
        let number = |&Contact { name, address }: &Contact| {
            let Place { job, rank, .. } = bytemuck::cast(name);
            if let Some(number) = known.numbers.get(&name).or((job == self.job).then_some(&rank)) {
                return Ok(*number);
            }
            let number = worker.engine.known_ranks();
            let added = known.transport(&mut worker.engine).map(|it| it.add(number, name, address));
            let added = added.ok_or_else(|| stoppage(&worker.engine))?;
            let number = worker.add_peer(known.link.expect("the transport is open"));
            known.names.push(name);
            known.numbers.insert(name, number);
            added.map(|()| number).map_err(Error::of_fault)
        };
        let numbers = contacts.iter().map(number).collect::<Result<Vec<_>>>()?;
        drop(known);
        let watched = watched.map(|place| numbers[place]).filter(|&peer| self.is_other(peer));
        watched.for_each(|peer| worker.engine.knock(peer));
        worker.engine.flush();
        Ok(numbers)
    }

    /// Waits until all that was sent to these ranks would arrive even if this process ended.
    pub fn flush_to(&self, members: &Members) {
        self.workers.first().enter().wait(|state| {
            let holds_any = self
                .known()
                .transport(&mut state.worker.engine)
                .is_some_and(|it| members.iter().any(|peer| it.holds_any_for(peer as usize)));
            Step::from((!holds_any).then_some(()))
        });
    }
}
