//! The first step of start-up: an address to hand round.

use rankwire_core::Fault;

use crate::address::Address;
use crate::descriptors::DescriptorSocket;
use crate::doorbell::Doorbell;
use crate::layout::MAX_MEMBERS;
use crate::node::Node;
use crate::{Config, ShmTransport, os_fault};

/// A rank that can be found but does not yet know the others.
pub struct Endpoint {
    rank: usize,
    size: usize,
    config: Config,
    address: Address,
    doorbell: Doorbell,
    descriptor_socket: DescriptorSocket,
}

impl Endpoint {
    /// Opens the endpoint of `rank` in a job of `size`.
    pub fn open(rank: usize, size: usize, config: &Config) -> Result<Self, Fault> {
        if rank >= size {
            return Err(misuse(format!("there is no rank {rank} in a job of {size}")));
        }
        let address = Address::new()?;
        let opening = |error| os_fault("open a Unix socket", error);
        let doorbell = Doorbell::new(&address).map_err(opening)?;
        let descriptor_socket = DescriptorSocket::new(&address).map_err(opening)?;
        Ok(Self { rank, size, config: config.clone(), address, doorbell, descriptor_socket })
    }

    /// What the other ranks need for [`Endpoint::connect`].
    pub fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    /// Whether the rank at `address` runs under the same kernel, user and namespaces. This sorts a
    /// job's ranks into nodes: it is symmetric and transitive.
    pub fn reaches(&self, address: &[u8]) -> bool {
        Address::parse(address).is_some_and(|address| address.node == self.address.node)
    }

    /// Starts the transport, without waiting for any other rank.
    ///
    /// `addresses` is indexed by rank, with `None` for ranks not to be served. The rank itself is
    /// always served. Ranks that serve each other must name the same set.
    pub fn connect(self, addresses: &[Option<Vec<u8>>]) -> Result<ShmTransport, Fault> {
        if addresses.len() != self.size {
            return Err(misuse(format!("{} addresses for {} ranks", addresses.len(), self.size)));
        }
        let served = addresses.iter().enumerate();
        self.connect_to(served.filter_map(|(rank, bytes)| Some((rank, bytes.as_deref()?))))
    }

    /// As [`Self::connect`], given only the ranks to be served, each with its address.
    pub fn connect_to<'a>(
        self,
        served: impl Iterator<Item = (usize, &'a [u8])>,
    ) -> Result<ShmTransport, Fault> {
        let mut ranks = vec![(self.rank, self.address)];
        for (rank, bytes) in served.filter(|&(rank, _)| rank != self.rank) {
            ranks.push((rank, self.parse_neighbour(rank, bytes)?));
        }
        ranks.sort_by_key(|&(rank, _)| rank);
        if ranks.len() > MAX_MEMBERS {
            let count = ranks.len();
            return Err(misuse(format!("{count} ranks on one node; run at most {MAX_MEMBERS}")));
        }
        let me = ranks.partition_point(|&(rank, _)| rank < self.rank);
        let node = Node::new(me, &ranks, self.doorbell, self.descriptor_socket)?;
        Ok(ShmTransport::new(node, self.size, &self.config))
    }

    fn parse_neighbour(&self, rank: usize, bytes: &[u8]) -> Result<Address, Fault> {
        match Address::parse(bytes) {
            Some(address) if address.node == self.address.node => Ok(address),
            Some(_) => Err(misuse(format!(
                "rank {rank} runs on another node, as another user or in other namespaces than \
                 rank {}; set RANKWIRE_TRANSPORT=auto",
                self.rank
            ))),
            None => Err(misuse(format!(
                "the address of rank {rank} is malformed; run the same rankwire on every rank"
            ))),
        }
    }
}

fn misuse(text: String) -> Fault {
    Fault::Transport(format!("shared memory: {text}"))
}
