//! The address that ranks exchange: an endpoint's name, and what must agree for it to be of use.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ofi_sys::fi_addr_t;
use rankwire_core::Fault;

use crate::fabric::{Fabric, Offering};
use crate::siblings;

/// Changes whenever addresses or messages change their layout.
const MAGIC: &[u8] = b"ofi2";

/// Gives a rank's address, or `None` if this transport does not serve it. It may ask the launcher.
pub type Lookup = Arc<dyn Fn(usize) -> Result<Option<Vec<u8>>, Fault> + Send + Sync>;

/// Finds the peers' addresses, each when it is first needed.
pub(crate) struct Book {
    lookup: Lookup,
    own_name: Vec<u8>,
}

impl Book {
    pub fn new(lookup: Lookup, own_name: Vec<u8>) -> Self {
        Self { lookup, own_name }
    }

    fn name_of(&self, ours: &Offering, rank: usize) -> Result<Option<Vec<u8>>, Fault> {
        (self.lookup)(rank)?.map(|it| decode(ours, rank, &it).map(<[u8]>::to_vec)).transpose()
    }

    fn is_sibling(&self, name: &[u8]) -> bool {
        name != self.own_name && siblings::share_a_process(name, &self.own_name)
    }

    /// The least name of the ranks in this process, if it has several and that matters. It does
    /// only to a provider that reaches no further than the node.
    pub fn first_sibling(&self, ours: &Offering, size: usize) -> Result<Option<Vec<u8>>, Fault> {
        let ranks = if self.own_name.starts_with(siblings::SCHEME) { 0..size } else { 0..0 };
        let names: Vec<_> = ranks.map(|rank| self.name_of(ours, rank)).collect::<Result<_, _>>()?;
        let least = names.into_iter().flatten().filter(|name| self.is_sibling(name)).min();
        Ok(least.map(|name| name.min(self.own_name.clone())))
    }

    /// Gives the provider a rank's address. Returns its name for that, and where the rank listens
    /// if over TCP.
    #[cold]
    pub fn insert(
        &self,
        fabric: &mut Fabric,
        rank: usize,
    ) -> Result<(fi_addr_t, Option<SocketAddr>), Fault> {
        let name = self.name_of(&fabric.offering, rank)?.ok_or_else(|| not_served(rank))?;
        let listener = socket_address(&name).filter(|_| fabric.offering.is_tcp());
        let spelling = if self.is_sibling(&name) { siblings::alias(&name) } else { name };
        let address = fabric.insert(&spelling).ok_or_else(|| {
            Fault::Transport(format!(
                "libfabric provider {} does not accept the address of rank {rank}; set FI_PROVIDER \
                 to a provider that reaches all ranks",
                fabric.offering.provider
            ))
        })?;
        Ok((address, listener))
    }
}

#[cold]
pub(crate) fn not_served(rank: usize) -> Fault {
    Fault::Transport(format!("the libfabric transport was given no address for rank {rank}"))
}

/// The provider and its wire protocol, in words.
fn dialect(offering: &Offering) -> String {
    let Offering { provider, protocol: (protocol, version), address_format, tag_bits, .. } =
        offering;
    format!(
        "{provider} (protocol {protocol}.{version}, address format {address_format}, {tag_bits}-bit tags)"
    )
}

pub(crate) fn encode(offering: &Offering, name: &[u8]) -> Vec<u8> {
    [MAGIC, dialect(offering).as_bytes(), b"\0", name].concat()
}

/// The endpoint's name in the address of `peer`, if an endpoint of ours can talk to it.
pub(crate) fn decode<'a>(
    ours: &Offering,
    peer: usize,
    address: &'a [u8],
) -> Result<&'a [u8], Fault> {
    let mut parts = address.strip_prefix(MAGIC).unwrap_or_default().splitn(2, |&byte| byte == 0);
    let (Some(theirs), Some(name @ [_, ..])) = (parts.next(), parts.next()) else {
        return Err(Fault::Transport(format!(
            "rank {peer} gave a libfabric address that this rank cannot read; run the same version \
             of rankwire on every rank"
        )));
    };
    let (ours, theirs) = (dialect(ours), String::from_utf8_lossy(theirs));
    if ours != theirs {
        return Err(Fault::Transport(format!(
            "rank {peer} uses libfabric provider {theirs}, but this rank uses {ours}; give every \
             rank the same libfabric, and set FI_PROVIDER to a provider that all of them have"
        )));
    }
    Ok(name)
}

/// Reads a Linux `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = name.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let host = match rustix::net::AddressFamily::from_raw(u16::from_ne_bytes(*family)) {
        rustix::net::AddressFamily::INET => Ipv4Addr::from(*rest.first_chunk::<4>()?).into(),
        rustix::net::AddressFamily::INET6 => {
            let host = Ipv6Addr::from(*rest.get(4..)?.first_chunk::<16>()?);
            // A link-local address means nothing without the peer's own interface number.
            Some(host).filter(|host| !host.is_unicast_link_local())?.into()
        }
        _ => return None,
    };
    Some(SocketAddr::new(host, u16::from_be_bytes(*port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offering(provider: &str) -> Offering {
        Offering { provider: provider.into(), ..Offering::default() }
    }

    #[test]
    fn a_name_survives_with_its_zero_bytes() {
        let address = encode(&offering("tcp"), &[2, 0, 0, 7, 0]);
        assert_eq!(decode(&offering("tcp"), 1, &address), Ok(&[2, 0, 0, 7, 0][..]));
    }

    #[test]
    fn an_address_without_a_name_is_an_error() {
        let address = encode(&offering("tcp"), &[1]);
        for len in 0..address.len() {
            assert!(decode(&offering("tcp"), 1, &address[..len]).is_err(), "cut to {len}");
        }
    }

    #[test]
    fn a_socket_name_gives_its_host_and_port() {
        let name = [&2_u16.to_ne_bytes()[..], &[1, 2, 127, 0, 0, 1], &[0; 8]].concat();
        assert_eq!(socket_address(&name), "127.0.0.1:258".parse().ok());
        assert_eq!(socket_address(b"fi_shm://1:0:0"), None);
    }
}
