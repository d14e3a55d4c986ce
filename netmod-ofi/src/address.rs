//! The address that ranks exchange: an endpoint's name, and what must agree for it to be of use.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rankwire_core::Fault;

use crate::fabric::Offering;

/// Changes whenever addresses or messages change their layout.
const MAGIC: &[u8] = b"ofi2";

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
