//! An enabled endpoint: admits operations and drives both directions.

mod receiving;
mod sending;

use std::collections::BTreeMap;

use ofi_sys::{FI_ADDR_UNSPEC, FI_RECV, FI_SEND, fi_addr_t};

use self::receiving::{Posted, Receiver};
use self::sending::{Link, Payload};
use crate::completions::{Class, Completions, Context};
use crate::memory::Lent;
use crate::regions::{Descriptor, Regions};
use crate::settings::{INJECT_SIZE, Settings};
use crate::sockets::{Header, Name, Waiter};
use crate::{gpu, require, violation};

/// The most bytes that are copied at once, so that memory use does not grow with a message.
const CHUNK: usize = 128 << 10;
/// The most reads or writes on one stream in one turn of progress.
const STEPS: usize = 64;

/// What an endpoint shares with the rest of its domain.
pub struct Resources {
    pub settings: Settings,
    pub regions: Regions,
    pub addresses: Vec<Name>,
    pub waiter: Waiter,
}

impl Resources {
    fn name_of(&self, address: fi_addr_t) -> Name {
        let name = self.addresses.get(address as usize).copied();
        name.unwrap_or_else(|| violation(format!("{address} is not in the address vector")))
    }
}

/// A send or a receive as the user gave it.
pub struct Transfer {
    pub memory: Lent,
    pub descriptor: Descriptor,
    pub peer: fi_addr_t,
    pub tag: Option<u64>,
    /// Absent only from `fi_inject` and its kin, which have no completion.
    pub context: Option<Lent>,
}

/// The operation was not taken: `FI_EAGAIN`.
pub struct Busy;

pub struct Endpoint {
    name: Name,
    links: BTreeMap<Name, Link>,
    receiver: Receiver,
    pub completions: Completions,
    /// A send was turned away, and its caller must not sleep through the room for it.
    send_waits: bool,
}

impl Endpoint {
    pub fn new(name: Name, min_multi_receive: usize, resources: &Resources) -> Self {
        Self {
            name,
            links: BTreeMap::new(),
            receiver: Receiver::new(name, min_multi_receive, &resources.waiter),
            completions: Completions::new(resources.settings.seed),
            send_waits: false,
        }
    }

    pub fn send(
        &mut self,
        resources: &mut Resources,
        transfer: Transfer,
        data: Option<u64>,
        inject: bool,
    ) -> Result<(), Busy> {
        let Transfer { memory, descriptor, peer, tag, context } = transfer;
        let peer = resources.name_of(peer);
        let registered = if inject { memory.part(0, 0) } else { memory };
        let buffer = resources.regions.admit(registered, descriptor, FI_SEND);
        let payload =
            if inject { Payload::Copied(injected(memory)) } else { Payload::Lent(buffer) };

        // As on real providers, the first send to a peer only starts the connection.
        let connected = self.links.contains_key(&peer);
        let busy = !connected || !self.has_room(resources) || self.completions.one_in(16);
        let link =
            self.links.entry(peer).or_insert_with(|| Link::new(peer, resources.settings.loses));
        resources.waiter.ring();
        self.send_waits |= busy;
        // An inject has no completion to wait for, so it leaves now or is not taken.
        if busy || (inject && !link.make_way(resources, &mut self.completions)) {
            return Err(Busy);
        }
        let context = context.map(|context| self.completions.begin(Class::Send, context, buffer));
        link.queue(Header { source: self.name, len: memory.len(), tag, data }, payload, context);
        if inject {
            link.advance(resources, &mut self.completions);
        }
        Ok(())
    }

    pub fn receive(
        &mut self,
        resources: &mut Resources,
        transfer: Transfer,
        ignore: u64,
        multi: bool,
    ) -> Result<(), Busy> {
        let Transfer { memory, descriptor, peer, tag, context } = transfer;
        let buffer = resources.regions.admit(memory, descriptor, FI_RECV);
        if self.completions.receives() >= resources.settings.receive_queue {
            return Err(Busy);
        }
        let class = if multi { Class::MultiReceive } else { Class::Receive };
        let context = self.completions.begin(class, context.expect("not an inject"), buffer);
        let source = (peer != FI_ADDR_UNSPEC).then(|| resources.name_of(peer));
        self.receiver.post(Posted { context, buffer, source, tag, ignore, multi, used: 0 });
        resources.waiter.ring();
        Ok(())
    }

    /// Only a receive that can still match is cancelled; anything else completes as usual.
    pub fn cancel(&mut self, resources: &mut Resources, context: Context) {
        self.receiver.cancel(context, &mut self.completions);
        resources.waiter.ring();
    }

    pub fn progress(&mut self, resources: &mut Resources) {
        for link in self.links.values_mut() {
            self.send_waits |= link.way_has_cleared();
            link.advance(resources, &mut self.completions);
        }
        self.receiver.advance(resources, &mut self.completions);
        if self.send_waits || !self.completions.is_empty() {
            resources.waiter.ring();
        }
    }

    /// Whether the caller may sleep on the wait object.
    pub fn try_wait(&mut self, resources: &mut Resources) -> bool {
        self.progress(resources);
        let may_retry = self.has_room(resources) && std::mem::take(&mut self.send_waits);
        let idle = self.completions.is_empty() && !may_retry;
        if idle {
            resources.waiter.arm();
        }
        idle
    }

    fn has_room(&self, resources: &Resources) -> bool {
        self.completions.sends() < resources.settings.send_queue
    }
}

fn injected(memory: Lent) -> Vec<u8> {
    let len = memory.len();
    require!(len <= INJECT_SIZE, "{len} bytes were injected, but inject_size is {INJECT_SIZE}");
    if let Some(allocation) = gpu::find(memory.address()).filter(|_| len > 0) {
        violation(format!("{} memory was injected", allocation.kind.name()));
    }
    let mut bytes = Vec::new();
    memory.read(None, &mut bytes);
    bytes
}

/// `FI_TAGGED` or `FI_MSG`.
fn family(tag: Option<u64>) -> u64 {
    if tag.is_some() { ofi_sys::FI_TAGGED } else { ofi_sys::FI_MSG }
}
