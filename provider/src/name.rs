//! The 64 bytes by which libfabric's users pass an endpoint around.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use weftline::{Address, DatagramAddress};

pub const LEN: usize = 64;

// An engine's address starts with its version, which is far below these.
const DATAGRAM: u8 = 0xfe;
const HOST: u8 = 0xff;

/// Those of `FI_ADDR_STR` that a host and a port follow.
const SCHEMES: [&str; 4] = ["weftline", "fi_sockaddr", "fi_sockaddr_in", "fi_sockaddr_in6"];

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    /// It carries the secret that admits whoever holds it.
    Reliable(Address),
    Datagram(DatagramAddress),
    /// A node and a service.
    Host(SocketAddr),
}

impl Name {
    /// Every address, and a port that the kernel picks.
    pub const ANY: Self = Self::Host(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0));

    /// With no node, a source is every address, and a destination is this host.
    pub fn resolve(
        node: Option<&str>,
        service: Option<&str>,
        is_source: bool,
    ) -> Result<Self, String> {
        let node = node.unwrap_or(if is_source { "::" } else { "127.0.0.1" });
        let found = match (node.split_once("://"), service) {
            (None, _) => (node, port(service, 0)?).to_socket_addrs(),
            (Some((scheme, rest)), None) if SCHEMES.contains(&scheme) => rest.to_socket_addrs(),
            _ => return Err(format!("give {node:?} as weftline://HOST:PORT, with no service")),
        };
        let found = found.map_err(|error| format!("cannot find the node {node:?}: {error}"))?;
        let best = found.min_by_key(SocketAddr::is_ipv6).map(Self::Host);
        best.ok_or_else(|| format!("the node {node:?} has no address"))
    }

    /// The destination that is so many nodes and services after these, as `fi_av_insertsym` counts.
    pub fn resolve_after(
        (node, nodes): (&str, usize),
        (service, services): (&str, usize),
    ) -> Result<Self, String> {
        let Some(node) = node_after(node, nodes) else {
            return Err(format!("there is no node {nodes} after {node:?}; end it with a number"));
        };
        Self::resolve(Some(&node), Some(&port(Some(service), services)?.to_string()), false)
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

fn port(service: Option<&str>, after: usize) -> Result<u16, String> {
    let service = service.unwrap_or("0");
    let first: u16 =
        service.parse().map_err(|_| format!("the service {service:?} is not a port number"))?;
    let port = after.try_into().ok().and_then(|after| first.checked_add(after));
    port.ok_or_else(|| format!("there is no port {after} after {first}; ask for fewer"))
}

fn node_after(node: &str, after: usize) -> Option<String> {
    Some(match node.parse() {
        _ if after == 0 => node.to_owned(),
        Ok(IpAddr::V4(ip)) => {
            Ipv4Addr::from(ip.to_bits().checked_add(after.try_into().ok()?)?).to_string()
        }
        Ok(IpAddr::V6(ip)) => Ipv6Addr::from(ip.to_bits().checked_add(after as u128)?).to_string(),
        Err(_) => {
            let stem = node.trim_end_matches(|it: char| it.is_ascii_digit());
            let (digits, width) = (&node[stem.len()..], node.len() - stem.len());
            format!("{stem}{:0width$}", digits.parse::<usize>().ok()?.checked_add(after)?)
        }
    })
}

/// It leaves the secret out, and all but the first of a host's addresses.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("weftline://")?;
        match self {
            Self::Reliable(address) => address.socket_addrs().take(1).try_for_each(|it| it.fmt(f)),
            Self::Datagram(address) => match address.socket_addr() {
                Some(address) => address.fmt(f),
                None => address.fmt(f),
            },
            Self::Host(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_and_services_count_up_as_far_as_they_go() {
        assert_eq!(node_after("127.0.0.255", 1).unwrap(), "127.0.1.0");
        assert_eq!(node_after("::1", 15).unwrap(), "::10");
        assert_eq!(node_after("host009", 1).unwrap(), "host010");
        assert_eq!(node_after("host", 0).unwrap(), "host");
        assert_eq!((node_after("host", 1), node_after("255.255.255.255", 1)), (None, None));
        assert_eq!(port(Some("65534"), 1), Ok(65535));
        assert!(port(Some("65534"), 2).is_err());
    }

    #[test]
    fn a_printed_name_is_a_node() {
        for text in ["weftline://127.0.0.1:5000", "weftline://[::1]:5000"] {
            assert_eq!(Name::resolve(Some(text), None, false).unwrap().to_string(), text);
            assert!(Name::resolve(Some(text), Some("1"), false).is_err());
        }
    }
}
