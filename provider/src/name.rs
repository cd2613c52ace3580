//! The 64 bytes by which libfabric's users pass an endpoint around.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

use weftline::{Address, DatagramAddress};

pub const LEN: usize = 64;

// An engine's address starts with its version, which is far below these.
const DATAGRAM: u8 = 0xfe;
const HOST: u8 = 0xff;

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    /// It carries the secret that admits whoever holds it.
    Reliable(Address),
    Datagram(DatagramAddress),
    /// A node and a service.
    Host(SocketAddr),
}

impl Name {
    /// With no node, a source is every address, and a destination is this host.
    pub fn resolve(
        node: Option<&str>,
        service: Option<&str>,
        is_source: bool,
    ) -> Result<Self, String> {
        let service = service.unwrap_or("0");
        let port =
            service.parse().map_err(|_| format!("the service {service:?} is not a port number"))?;
        let node = node.unwrap_or(if is_source { "::" } else { "127.0.0.1" });
        let found = (node, port).to_socket_addrs();
        let found = found.map_err(|error| format!("cannot find the node {node:?}: {error}"))?;
        let best = found.min_by_key(SocketAddr::is_ipv6).map(Self::Host);
        best.ok_or_else(|| format!("the node {node:?} has no address"))
    }

    pub fn to_bytes(&self) -> [u8; LEN] {
        let bytes = match self {
            Self::Reliable(address) => address.to_bytes(),
            Self::Datagram(address) => [vec![DATAGRAM], address.to_bytes()].concat(),
            Self::Host(address) => {
                [vec![HOST], DatagramAddress::from(*address).to_bytes()].concat()
            }
        };
        let mut padded = [0; LEN];
        padded[..bytes.len()].copy_from_slice(&bytes);
        padded
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let name = match bytes {
            _ if bytes.len() != LEN => {
                return Err(format!("an address has {LEN} bytes, not {}", bytes.len()));
            }
            [kind @ (DATAGRAM | HOST), rest @ ..] => DatagramAddress::from_bytes(rest).map(|it| {
                it.socket_addr().filter(|_| *kind == HOST).map_or(Self::Datagram(it), Self::Host)
            }),
            _ => Address::from_bytes(bytes).map(Self::Reliable),
        };
        name.map_err(|error| error.to_string())
    }
}

/// It leaves the secret out.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reliable(address) => write!(f, "weftline://{address:?}"),
            Self::Datagram(address) => write!(f, "weftline://{address}"),
            Self::Host(address) => write!(f, "weftline://{address}"),
        }
    }
}
