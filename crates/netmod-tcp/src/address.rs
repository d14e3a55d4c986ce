//! Where a process listens, and the secret that a caller must prove to it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip128::SipHasher24;

/// Bridges and tunnels of containers and virtual machines, which seldom lead to another host.
const LOCAL_INTERFACES: [&str; 7] = ["docker", "br-", "virbr", "veth", "cni", "podman", "lxc"];

/// After so long a silence, the kernel starts to ask whether the other host is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// What a caller says of itself. No two processes have the same.
pub type Name = [u8; 16];

/// A caller's first bytes: its name, and its proof.
pub(crate) type Hello = [[u8; 16]; 2];

/// Where a listener is, with the right to be let in.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    host: [u8; 16],
    port: [u8; 2],
    pub(crate) secret: [u8; 16],
}

/// Random bytes from the kernel.
pub fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

impl Address {
    pub(crate) fn new(socket: SocketAddr, secret: [u8; 16]) -> Self {
        let host = match socket.ip() {
            IpAddr::V4(host) => host.to_ipv6_mapped(),
            IpAddr::V6(host) => host,
        };
        Self { host: host.octets(), port: socket.port().to_be_bytes(), secret }
    }

    pub(crate) fn socket(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.host).to_canonical(), u16::from_be_bytes(self.port))
    }

    pub(crate) fn hello(&self, name: Name) -> Hello {
        [name, self.proof(b"caller", name)]
    }

    /// What shows a caller that the listener has the secret too.
    pub(crate) fn answer(&self, name: Name) -> [u8; 16] {
        self.proof(b"listener", name)
    }

    fn proof(&self, role: &[u8], name: Name) -> [u8; 16] {
        SipHasher24::new_with_key(&self.secret).hash(&[role, &name].concat()).as_bytes()
    }

    /// Starts to connect. A write succeeds once that is done, and fails if it cannot be.
    pub(crate) fn dial(&self) -> io::Result<TcpStream> {
        let to = self.socket();
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let stream = TcpStream::from(socket_with(family, SocketType::STREAM, flags, None)?);
        prepare(&stream)?;
        match connect(&stream, &to) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(stream),
            Err(error) => Err(error.into()),
        }
    }
}

pub(crate) fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE / 6)?;
    Ok(sockopt::set_tcp_keepidle(stream, KEEPALIVE)?)
}

/// This host's address on an interface, or else the one that other hosts most likely reach.
pub(crate) fn own_host(interface: Option<&str>) -> io::Result<IpAddr> {
    let mut all = if_addrs::get_if_addrs()?;
    all.retain(|it| interface.is_none_or(|name| it.name == name) && !it.is_link_local());
    let best = all.iter().min_by_key(|it| {
        let is_local = LOCAL_INTERFACES.iter().any(|prefix| it.name.starts_with(prefix));
        (!it.is_oper_up() && !it.is_loopback(), it.is_loopback(), is_local, it.ip().is_ipv6())
    });
    match (best, interface) {
        (Some(best), _) => Ok(best.ip()),
        (None, None) => Ok(Ipv4Addr::LOCALHOST.into()),
        (None, Some(name)) => {
            Err(io::Error::other(format!("FI_TCP_IFACE names {name}, which has no address here")))
        }
    }
}
