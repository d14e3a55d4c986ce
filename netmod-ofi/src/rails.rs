//! Spreads the fragments of large messages over several NICs.
//!
//! A *rail* is an endpoint on one NIC, and talks to the peer's rail of the same number. The first
//! carries all packets, puts and gets. A fragment's lane picks its rail, so both ends agree with
//! no further message, and a message of one fragment stays on the first.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use std::sync::Arc;

use gpu_attr::Attributes;
use rankwire_core::{
    Exposure, Fault, Fragment, Limits, Posted, Reason, Registration, Remote, Sink, Sleep, Span,
    Transport,
};
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::io::Errno;
use slab::Slab;

use crate::endpoint::Opened;
use crate::{Config, Endpoint, Lookup, OfiTransport, Provider};

/// The most NICs that one rank uses.
pub const MOST_RAILS: usize = 8;

/// Takes 20 µs at 200 Gbit/s, which hides the provider's own handshake for the next one.
const FRAGMENT: usize = 512 << 10;

/// A rail with no fragments may still owe a peer an acknowledgement, so it is polled this seldom.
const POLLS_PER_IDLE_POLL: u32 = 256;

/// A rank's open endpoints, one on each of its NICs, which know no peers yet.
pub struct Rails(Opened);

impl Rails {
    /// As [`Endpoint::open`], on all of this rank's share of the node's NICs.
    pub fn open(rank: usize, size: usize, config: &Config) -> Result<Self, Fault> {
        Opened::new(rank, size, config, MOST_RAILS).map(Self)
    }

    /// What was opened. There is at least one, and they differ only in their domains.
    pub fn providers(&self) -> Vec<&Provider> {
        self.0.endpoints.iter().map(Endpoint::provider).collect()
    }

    /// Why this is far slower than the machine's network, with the cure, if it is.
    pub fn fallback(&self) -> Option<&str> {
        self.0.fallback.as_deref()
    }

    /// What the other ranks need to reach this one: each endpoint's address after its length.
    pub fn address(&self) -> Vec<u8> {
        let framed =
            |address: Vec<u8>| [&(address.len() as u16).to_le_bytes()[..], &address].concat();
        self.0.endpoints.iter().map(Endpoint::address).flat_map(framed).collect()
    }

    /// As [`Endpoint::connect`].
    pub fn connect(
        self,
        addresses: &[Option<Vec<u8>>],
    ) -> Result<Box<dyn Transport<Attributes>>, Fault> {
        let served: Vec<_> = (0..addresses.len()).filter(|&it| addresses[it].is_some()).collect();
        let addresses = addresses.to_vec();
        self.connect_lazily(
            Arc::new(move |rank| Ok(addresses.get(rank).cloned().flatten())),
            &served,
        )
    }

    /// As [`Endpoint::connect_lazily`]. Ranks need not have the same number of NICs.
    pub fn connect_lazily(
        self,
        lookup: Lookup,
        checked: &[usize],
    ) -> Result<Box<dyn Transport<Attributes>>, Fault> {
        let connect = |(rail, endpoint): (usize, Endpoint)| {
            let lookup = Arc::clone(&lookup);
            let on_rail =
                move |rank| Ok(lookup(rank)?.and_then(|it| Some(split(&it).get(rail)?.to_vec())));
            endpoint.connect_lazily(Arc::new(on_rail), if rail == 0 { checked } else { &[] })
        };
        let mut rails: Vec<_> =
            self.0.endpoints.into_iter().enumerate().map(connect).collect::<Result<_, _>>()?;
        if rails.len() == 1 {
            return Ok(Box::new(rails.remove(0)));
        }
        Ok(Box::new(Striped {
            shared: FxHashMap::default(),
            lookup,
            rails,
            registrations: Slab::new(),
            polls_until_idle_poll: 0,
            descriptors: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|error| {
                Fault::Transport(format!("cannot watch several NICs: {error}; raise `ulimit -n`"))
            })?,
        }))
    }
}

/// The endpoints' addresses. What cannot be split is left whole, for the first endpoint to refuse.
fn split(address: &[u8]) -> Vec<&[u8]> {
    let (mut parts, mut rest) = (Vec::new(), address);
    while let Some((len, after)) = rest.split_first_chunk()
        && let Some((part, after)) = after.split_at_checked(u16::from_le_bytes(*len).into())
    {
        parts.push(part);
        rest = after;
    }
    if parts.is_empty() { vec![address] } else { parts }
}

/// The transport of a rank that has several rails.
struct Striped {
    rails: Vec<OfiTransport>,
    /// How many rails each peer has in common with this rank.
    shared: FxHashMap<usize, u16>,
    lookup: Lookup,
    /// What each rail calls a registered span.
    registrations: Slab<[Registration; MOST_RAILS]>,
    polls_until_idle_poll: u32,
    /// Readable when any rail's descriptor is.
    descriptors: OwnedFd,
}

impl Striped {
    /// The fragment's rail, and the fragment as that knows it.
    fn route(
        &mut self,
        fragment: Fragment<Attributes>,
    ) -> Result<(&mut OfiTransport, Fragment<Attributes>), Fault> {
        if !self.shared.contains_key(&fragment.peer) {
            let theirs = (self.lookup)(fragment.peer)?.map_or(1, |address| split(&address).len());
            self.shared.insert(fragment.peer, theirs.min(self.rails.len()) as u16);
        }
        // The low bits of a lane count the fragments of its message.
        Ok(self.on(usize::from(fragment.lane as u16 % self.shared[&fragment.peer]), fragment))
    }

    fn on(
        &mut self,
        rail: usize,
        fragment: Fragment<Attributes>,
    ) -> (&mut OfiTransport, Fragment<Attributes>) {
        let all = self.registrations.get((fragment.registration.0 as usize).wrapping_sub(1));
        let registration = all.map_or(Registration(0), |all| all[rail]);
        (&mut self.rails[rail], Fragment { registration, ..fragment })
    }
}

impl Transport<Attributes> for Striped {
    fn limits(&self) -> Limits {
        let first = self.rails[0].limits();
        Limits {
            bulk: first.bulk.min(FRAGMENT),
            staged_bulk: first.staged_bulk.min(FRAGMENT),
            hmem: self.rails.iter().all(|rail| rail.limits().hmem),
            ..first
        }
    }

    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        self.rails[0].send_packet(peer, head, payload)
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.rails[0].flush()
    }

    fn register(&mut self, span: Span<Attributes>, writable: bool) -> Result<Registration, Reason> {
        let mut all = [Registration(0); MOST_RAILS];
        for index in 0..self.rails.len() {
            all[index] = self.rails[index].register(span, writable).inspect_err(|_| {
                self.rails[..index].iter_mut().zip(all).for_each(|(rail, own)| rail.release(own));
            })?;
        }
        Ok(Registration(self.registrations.insert(all) as u64 + 1))
    }

    fn release(&mut self, registration: Registration) {
        let all = self.registrations.remove(registration.0 as usize - 1);
        self.rails.iter_mut().zip(all).for_each(|(rail, own)| rail.release(own));
    }

    fn receive_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        let (rail, fragment) = self.route(fragment)?;
        rail.receive_fragment(fragment)
    }

    fn send_fragment(&mut self, fragment: Fragment<Attributes>) -> Result<Posted, Fault> {
        let (rail, fragment) = self.route(fragment)?;
        rail.send_fragment(fragment)
    }

    fn expose(&mut self, span: Span<Attributes>) -> Option<Exposure> {
        self.rails[0].expose(span)
    }

    fn conceal(&mut self, exposure: Exposure) {
        self.rails[0].conceal(exposure);
    }

    fn access(
        &mut self,
        fragment: Fragment<Attributes>,
        remote: Remote,
        writes: bool,
    ) -> Result<Posted, Fault> {
        let (rail, fragment) = self.on(0, fragment);
        rail.access(fragment, remote, writes)
    }

    fn give_up_on(&mut self, peer: usize) {
        self.rails.iter_mut().for_each(|rail| rail.give_up_on(peer));
        self.polls_until_idle_poll = 0;
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let polls_all = self.polls_until_idle_poll == 0;
        self.polls_until_idle_poll =
            self.polls_until_idle_poll.checked_sub(1).unwrap_or(POLLS_PER_IDLE_POLL);
        let mut moved = self.rails[0].poll(sink)?;
        for rail in
            self.rails[1..].iter_mut().filter(|rail| polls_all || rail.is_moving_fragments())
        {
            moved |= rail.poll(sink)?;
        }
        Ok(moved)
    }

    fn is_drained(&self) -> bool {
        self.rails[0].is_drained()
    }

    fn arm(&mut self) -> Sleep {
        // Whatever ends the sleep may be on any rail.
        self.polls_until_idle_poll = 0;
        let mut sleep = Sleep::Descriptor(self.descriptors.as_raw_fd());
        for rail in &mut self.rails {
            match rail.arm() {
                Sleep::NotNow => return Sleep::NotNow,
                Sleep::Timed => sleep = Sleep::Timed,
                Sleep::Descriptor(descriptor) => {
                    // SAFETY: it is the rail's, which is open.
                    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                    let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
                    let added = epoll::add(&self.descriptors, descriptor, data, flags);
                    if !matches!(added, Ok(()) | Err(Errno::EXIST)) {
                        sleep = Sleep::Timed;
                    }
                }
            }
        }
        sleep
    }
}
