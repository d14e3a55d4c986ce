//! Starts the transport in two steps, with an exchange of addresses between them.

use ofi_sys::FI_HMEM_SYSTEM;
use rankwire_core::{Fault, PeerMap};

use crate::choice::{self, Candidate};
use crate::fabric::{Arena, Descriptor, Fabric, Info, RegionRequest};
use crate::fragments::Fragments;
use crate::inbox::Inbox;
use crate::link::Link;
use crate::nics::{self, Order};
use crate::outbox::Outbox;
use crate::siblings::OwnedLink;
use crate::watch::Watch;
use crate::{Config, Lookup, OfiTransport, Provider, address, fallback};

const ARENA_BYTES: usize = Outbox::BYTES + Inbox::BYTES;
const _: () = assert!(ARENA_BYTES < 11 << 20);

/// An open endpoint that knows no peers yet.
pub struct Endpoint {
    fabric: Fabric,
    provider: Provider,
    name: Vec<u8>,
    rank: u32,
    size: usize,
    config: Config,
}

/// A rank's endpoints, one on each of its NICs.
pub(crate) struct Opened {
    pub endpoints: Vec<Endpoint>,
    /// Why they are far slower than the machine's network, if they are.
    pub fallback: Option<String>,
}

impl Opened {
    /// Opens up to `most` NICs of the rank's share, or else the best candidate that works.
    pub fn new(rank: usize, size: usize, config: &Config, most: usize) -> Result<Self, Fault> {
        let rank = u32::try_from(rank)
            .ok()
            .filter(|_| rank < size)
            .ok_or_else(|| Fault::Transport(format!("a job of {size} has no rank {rank}")))?;
        let candidates = choice::candidates(choice::load(config, size)?, config)?;
        let Order { candidates, own } = nics::arrange(candidates, config);
        let (mut endpoints, mut first_failure) = (Vec::new(), None);
        for (index, candidate) in candidates.into_iter().enumerate() {
            if !endpoints.is_empty() && index >= own.min(most) {
                break;
            }
            let (provider, offering) = (Provider::of(&candidate), candidate.plain.offering.clone());
            match open_candidate(candidate, size, config.hmem) {
                Ok(mut fabric) => {
                    let (name, config) = (fabric.name()?, config.clone());
                    endpoints.push(Endpoint { fabric, provider, name, rank, size, config });
                }
                Err(fault) => {
                    tracing::warn!("{fault}");
                    first_failure.get_or_insert((offering, fault));
                }
            }
        }
        let Some(used) = endpoints.first().map(|first| &first.fabric.offering) else {
            return Err(first_failure.expect("there is at least one candidate").1);
        };
        let fallback = fallback::explain(used, first_failure, config);
        Ok(Self { endpoints, fallback })
    }
}

impl Endpoint {
    /// Loads libfabric and opens the best provider that works, on one NIC, for `rank` of `size`.
    pub fn open(rank: usize, size: usize, config: &Config) -> Result<Self, Fault> {
        Opened::new(rank, size, config, 1).map(|mut opened| opened.endpoints.remove(0))
    }

    /// The provider that was opened.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// What the other ranks need to reach this one.
    pub fn address(&self) -> Vec<u8> {
        address::encode(&self.fabric.offering, &self.name)
    }

    /// Takes the ranks' addresses, with `None` for those that this transport does not serve.
    /// It waits for nobody: connections are made by the first sends.
    pub fn connect(self, addresses: &[Option<Vec<u8>>]) -> Result<OfiTransport, Fault> {
        if addresses.len() != self.size {
            let (given, size) = (addresses.len(), self.size);
            return Err(Fault::Transport(format!("{given} addresses were given for {size} ranks")));
        }
        let served: Vec<_> = (0..self.size).filter(|&rank| addresses[rank].is_some()).collect();
        let addresses = addresses.to_vec();
        self.connect_lazily(std::sync::Arc::new(move |rank| Ok(addresses[rank].clone())), &served)
    }

    /// As [`Self::connect`], but a peer's address is looked up when it is first sent to. Only those
    /// of `checked` are looked up now, to find a mismatch early.
    pub fn connect_lazily(self, lookup: Lookup, checked: &[usize]) -> Result<OfiTransport, Fault> {
        // Declared before the fabric, so that an early return closes the fabric first.
        let arena = Arena::new(ARENA_BYTES)?;
        let mut fabric = self.fabric;
        fabric.tag_mask = self.config.key.tag_mask(fabric.offering.tag_bits);
        let arena_descriptor = register(&mut fabric, &arena)?;
        let book = address::Book::new(lookup, self.name);
        let first_sibling = book.first_sibling(&fabric.offering, self.size)?;
        let link = Link {
            fabric,
            arena,
            arena_descriptor,
            rank: self.rank,
            size: self.size,
            peers: PeerMap::around(self.rank, self.size),
            book,
            key: self.config.key,
            watch: Watch::new(self.config.connect_timeout),
            keeps_going: self.config.keeps_going,
            is_cut_off: false,
            losses: Vec::new(),
        };
        let mut link = OwnedLink::new(link, first_sibling.as_deref());
        checked.iter().try_for_each(|&rank| link.address_of(rank).map(drop))?;
        OfiTransport::new(link, self.provider, &self.config)
    }
}

fn open_candidate(candidate: Candidate, size: usize, hmem: bool) -> Result<Fabric, Fault> {
    let operations = Fragments::FIRST_OPERATION + Fragments::OPERATIONS;
    let open = |info: Info| {
        let improved = info.improvements().find_map(|it| Fabric::open(it, size, operations).ok());
        improved.map_or_else(|| Fabric::open(info, size, operations), Ok)
    };
    if let Some(info) = candidate.with_hmem.filter(|_| hmem) {
        match open(info) {
            Ok(fabric) => return Ok(fabric),
            Err(fault) => tracing::info!("trying again without HMEM: {fault}"),
        }
    }
    open(candidate.plain)
}

fn register(fabric: &mut Fabric, arena: &Arena) -> Result<Descriptor, Fault> {
    if !fabric.offering.uses_host_regions {
        return Ok(Descriptor::NONE);
    }
    let (address, len) = (arena.address(), arena.len());
    let request = RegionRequest {
        address,
        len,
        writable: true,
        is_exposed: false,
        interface: FI_HMEM_SYSTEM,
        device: 0,
    };
    fabric.register(request).map(|region| region.descriptor).map_err(|code| {
        let what = format!("register {len} bytes of packet buffers (is ulimit -l lower?)");
        fabric.fault(&what, code)
    })
}
