//! Orders what libfabric offers, best first.

use std::collections::BTreeSet;
use std::env;

use ofi_sys::{FI_SOCKADDR_IN6, Library};
use rankwire_core::Fault;

use crate::Config;
use crate::fabric::{Info, Offering};

/// Bridges and tunnels of containers and virtual machines, which seldom lead to another node.
const LOCAL_INTERFACES: [&str; 7] = ["docker", "br-", "virbr", "veth", "cni", "podman", "lxc"];

/// The numbers of peers that libfabric is told to expect, in place of its default of 1024.
///
/// rxm asks for 256 completion queue entries for each: soft-RoCE has at most 32,767, and NVIDIA's
/// NICs 4 million. The least leaves room for a process's later jobs, since it is read only once.
const UNIVERSE: [usize; 2] = [64, 8192];

/// What the user has asked for.
#[derive(Debug, Default)]
struct Wishes {
    /// The provider from the settings.
    provider: Option<String>,
    /// `FI_PROVIDER`. libfabric applies it, but lets layered variants of a name through too.
    filter: Option<String>,
    /// `FI_TCP_IFACE`, which we apply because `net` does not.
    interface: Option<String>,
    nics: Vec<String>,
    one_node: bool,
}

impl Wishes {
    fn new(config: &Config) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            provider: config.provider.clone(),
            filter: variable("FI_PROVIDER"),
            interface: variable("FI_TCP_IFACE").or_else(|| variable("FI_NET_IFACE")),
            nics: config.nics.clone(),
            one_node: config.one_node,
        }
    }

    fn allow(&self, offering: &Offering) -> bool {
        let is_named = |name: &String| *name == offering.provider || name == offering.core();
        self.provider.as_ref().is_none_or(is_named)
            && !offering.nic.is_down
            && (self.nics.is_empty() || self.nics.iter().any(|nic| offering.is_on(nic)))
            && (!offering.is_tcp()
                || self.interface.as_ref().is_none_or(|it| *it == offering.domain))
    }

    /// Lower is better.
    fn order(&self, offering: &Offering) -> impl Ord + use<> {
        let is_layered_by_name = offering.provider.contains(';')
            && self
                .filter
                .iter()
                .flat_map(|list| list.split(','))
                .any(|it| it == offering.provider);
        let interface = match offering.domain.as_str() {
            "lo" if self.one_node => 0,
            "lo" => 3,
            name if LOCAL_INTERFACES.iter().any(|prefix| name.starts_with(prefix)) => 2,
            _ => 1,
        };
        let is_link_local = offering.fabric.starts_with("fe80");
        let is_ipv6 = offering.address_format == FI_SOCKADDR_IN6;
        (!is_layered_by_name, offering.speed_class(), is_link_local, interface, is_ipv6)
    }

    /// A name that matches nothing is a slip, which would otherwise only cost speed.
    fn check_nics(&self, offered: &[Info]) -> Result<(), Fault> {
        let is_known = |nic: &&String| offered.iter().any(|info| info.offering.is_on(nic));
        let Some(unknown) = self.nics.iter().find(|nic| !is_known(nic)) else { return Ok(()) };
        let known: BTreeSet<_> = offered.iter().map(|info| &*info.offering.nic.name).collect();
        Err(Fault::Transport(format!(
            "RANKWIRE_NICS names {unknown}, but libfabric offers no such NIC here; choose from: {}",
            Vec::from_iter(known).join(", ")
        )))
    }

    fn nothing_found(&self, (major, minor): (u32, u32)) -> Fault {
        let mut limits = Vec::new();
        limits.extend(self.provider.iter().map(|name| format!("the provider setting {name}")));
        limits.extend(self.filter.iter().map(|list| format!("FI_PROVIDER={list}")));
        limits.extend(self.interface.iter().map(|name| format!("FI_TCP_IFACE={name}")));
        limits.extend(
            (!self.nics.is_empty()).then(|| format!("RANKWIRE_NICS={}", self.nics.join(","))),
        );
        let cure = if limits.is_empty() {
            "bring up a network interface, or install".to_owned()
        } else {
            format!("change or remove {}, or install", limits.join(" and "))
        };
        Fault::Transport(format!(
            "libfabric {major}.{minor} has no provider of reliable, tagged messages here; {cure} a \
             libfabric with the provider that you need (Debian and Ubuntu: libfabric1, Fedora and \
             conda-forge: libfabric)"
        ))
    }
}

impl Offering {
    fn speed_class(&self) -> u8 {
        let over_sockets = ["TCP", "UDP"].iter().any(|prefix| self.fabric.starts_with(prefix));
        match (self.core(), self.provider.contains(';')) {
            ("tcp", false) => 2,
            ("net", false) => 3,
            ("tcp", true) => 4,
            ("net", true) => 5,
            ("psm3", _) if over_sockets => 6,
            // These take most NICs that verbs does. psm3 then does no RDMA and offers no HMEM.
            ("psm3" | "ucx", _) => 1,
            ("udp" | "sockets", _) => 7,
            // These reach no other node.
            ("shm" | "sm2", _) => 8,
            _ if self.provider.ends_with("ofi_rxd") => 6,
            _ => 0,
        }
    }

    /// Whether it is no faster than TCP.
    pub fn is_slow(&self) -> bool {
        self.speed_class() > 1
    }
}

/// One way to open an endpoint.
pub(crate) struct Candidate {
    pub plain: Info,
    /// The same provider and domain, if it claims to take GPU buffers.
    pub with_hmem: Option<Info>,
}

/// Loads libfabric for a job of `size` ranks.
pub(crate) fn load(config: &Config, size: usize) -> Result<Library, Fault> {
    let library = Library::load(config.library.as_deref())
        .map_err(|error| Fault::Transport(error.to_string()))?;
    library.start(size.clamp(UNIVERSE[0], UNIVERSE[1]));
    Ok(library)
}

/// Whether the user has left the way between nodes to us.
pub(crate) fn is_ours(config: &Config) -> bool {
    let Wishes { provider, filter, interface, nics, one_node } = Wishes::new(config);
    provider.or(filter).or(interface).is_none() && nics.is_empty() && !one_node
}

/// At least one candidate, best first. HMEM has no say, so ranks that differ in it choose alike.
pub(crate) fn candidates(library: Library, config: &Config) -> Result<Vec<Candidate>, Fault> {
    let wishes = Wishes::new(config);
    let mut plain = Info::list(library, false)?;
    wishes.check_nics(&plain)?;
    plain.retain(|info| wishes.allow(&info.offering));
    plain.sort_by_key(|info| wishes.order(&info.offering));
    if plain.is_empty() {
        return Err(wishes.nothing_found(library.version()));
    }
    let mut with_hmem = Info::list(library, true).unwrap_or_default();
    with_hmem.retain(|info| info.offering.hmem);
    let pair = |plain: Info| {
        let twin = with_hmem.iter().position(|info| info.offering.is_twin_of(&plain.offering));
        Candidate { with_hmem: twin.map(|index| with_hmem.remove(index)), plain }
    };
    Ok(plain.into_iter().map(pair).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Picks from offerings written as `provider@domain`.
    fn best<'a>(wishes: &Wishes, offered: &[&'a str]) -> Option<&'a str> {
        let parse = |text: &str| {
            let (provider, domain) = text.split_once('@').unwrap();
            Offering { provider: provider.into(), domain: domain.into(), ..Offering::default() }
        };
        let allowed = offered.iter().copied().filter(|text| wishes.allow(&parse(text)));
        allowed.min_by_key(|text| wishes.order(&parse(text)))
    }

    #[test]
    fn real_fabrics_come_first_then_native_tcp_then_rxm() {
        let offered =
            ["shm@shm", "udp;ofi_rxd@e", "tcp;ofi_rxm@e", "net@e", "tcp@e", "verbs;ofi_rxm@mlx5_0"];
        for end in 1..=offered.len() {
            assert_eq!(best(&Wishes::default(), &offered[..end]), Some(offered[end - 1]));
        }
    }

    #[test]
    fn verbs_is_preferred_to_the_providers_that_libfabric_lists_before_it_on_the_same_nic() {
        let offered = ["psm3@mlx5_0", "ucx@mlx5_0", "verbs;ofi_rxm@mlx5_0", "tcp@eth0"];
        assert_eq!(best(&Wishes::default(), &offered), Some(offered[2]));
        assert_eq!(best(&Wishes::default(), &[offered[3], offered[0]]), Some(offered[0]));
    }

    #[test]
    fn one_node_uses_loopback_unless_an_interface_is_named() {
        let offered = ["net@eth0", "net@lo"];
        let mut wishes = Wishes { one_node: true, ..Wishes::default() };
        assert_eq!(best(&wishes, &offered), Some("net@lo"));
        wishes.interface = Some("eth0".into());
        assert_eq!(best(&wishes, &offered), Some("net@eth0"));
        wishes.interface = Some("eth9".into());
        assert_eq!(best(&wishes, &offered), None);
    }

    #[test]
    fn several_nodes_avoid_loopback_and_container_bridges() {
        let offered = ["tcp@lo", "tcp@docker0", "tcp@eth0"];
        assert_eq!(best(&Wishes::default(), &offered), Some("tcp@eth0"));
    }

    #[test]
    fn a_layered_provider_is_used_when_it_is_named() {
        let offered = ["tcp@lo", "tcp;ofi_rxm@lo"];
        let name = Some("tcp;ofi_rxm".to_owned());
        let by_variable = Wishes { filter: name.clone(), ..Wishes::default() };
        assert_eq!(best(&by_variable, &offered), Some(offered[1]));
        assert_eq!(
            best(&Wishes { provider: name, ..Wishes::default() }, &offered),
            Some(offered[1])
        );
    }
}
