//! A datagram endpoint's address, and its serialised form. `docs/wire-format.md` gives the layout.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use weftline_verbs::{GidKind, UdPeer};

use crate::address::{check_version, from_text, take};
use crate::{Error, Result, Transport};

const VERSION: u8 = 1;
const PREFIX: &str = "weft-datagram:";
const WHAT: &str = "datagram address";
const UDP: u8 = 0;
/// The fabrics of UD, numbered from one.
const KINDS: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
/// LIDs from here on are for multicast.
const FIRST_GROUP_LID: u16 = 0xc000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Udp(SocketAddr),
    Ud(UdPeer),
}

/// Where a datagram goes, or came from: a UD queue pair, or a UDP port.
///
/// It holds no secret. `Display` and `FromStr` give and take its text form, and any UDP port has one
/// through `From<SocketAddr>`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DatagramAddress(pub(super) Place);

impl DatagramAddress {
    /// The most bytes that an address serialises to.
    pub const MAX_LEN: usize = 64;

    /// The transport that reaches it. [`Transport::Tcp`] stands for UDP.
    pub fn transport(&self) -> Transport {
        match self.0 {
            Place::Udp(_) => Transport::Tcp,
            Place::Ud(_) => Transport::Verbs,
        }
    }

    /// Its IP address and port, on UDP.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        if let Place::Udp(address) = self.0 { Some(address) } else { None }
    }

    /// The serialised form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (kind, short, long, wide) = match self.0 {
            Place::Udp(SocketAddr::V4(it)) => {
                (UDP, it.port(), 0, it.ip().to_ipv6_mapped().octets())
            }
            Place::Udp(SocketAddr::V6(it)) => (UDP, it.port(), it.scope_id(), it.ip().octets()),
            Place::Ud(UdPeer { kind, lid, gid, number }) => {
                let index = KINDS.iter().position(|&it| it == kind).expect("every kind is listed");
                (index as u8 + 1, lid, number, gid)
            }
        };
        [&[VERSION, kind][..], &short.to_le_bytes(), &long.to_le_bytes(), &wide].concat()
    }

    /// Reads the serialised form. Zeroes may pad it to 64 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_version(WHAT, bytes, VERSION)?;
        Self::parse(&bytes[1..]).filter(|_| bytes.len() <= Self::MAX_LEN).ok_or_else(|| {
            Error::invalid(
                "the datagram address is cut short or damaged; copy it whole from its endpoint",
            )
        })
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let [kind] = take(&mut bytes)?;
        let short = u16::from_le_bytes(take(&mut bytes)?);
        let long = u32::from_le_bytes(take(&mut bytes)?);
        let wide: [u8; 16] = take(&mut bytes)?;
        if bytes.iter().any(|&byte| byte != 0) {
            return None;
        }
        if kind == UDP {
            return Some(SocketAddr::from(SocketAddrV6::new(wide.into(), short, 0, long)).into());
        }
        let kind = *KINDS.get(usize::from(kind) - 1)?;
        let routes = match kind {
            GidKind::InfiniBand => (1..FIRST_GROUP_LID).contains(&short),
            GidKind::RoceV1 | GidKind::RoceV2 => short == 0 && wide != [0; 16],
        };
        let peer = UdPeer { kind, lid: short, gid: wide, number: long };
        (routes && long >> 24 == 0).then_some(Self(Place::Ud(peer)))
    }
}

impl From<SocketAddr> for DatagramAddress {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        Self(Place::Udp(match (address.ip().to_canonical(), address) {
            (IpAddr::V6(ip), SocketAddr::V6(it)) => {
                SocketAddrV6::new(ip, it.port(), 0, it.scope_id()).into()
            }
            (ip, _) => (ip, address.port()).into(),
        }))
    }
}

impl fmt::Display for DatagramAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

impl FromStr for DatagramAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&from_text(WHAT, PREFIX, text)?)
    }
}

impl fmt::Debug for DatagramAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Place::Udp(address) => write!(f, "UDP {address}"),
            Place::Ud(UdPeer { kind, lid, gid, number }) => {
                let gid = Ipv6Addr::from(gid);
                write!(f, "UD queue pair {number} ({kind:?}, LID {lid}, GID {gid})")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_layout() {
        let udp = DatagramAddress::from(SocketAddr::from(([127, 0, 0, 1], 0x1234)));
        let peer = UdPeer { kind: GidKind::InfiniBand, lid: 0x41, gid: [0; 16], number: 0x03_0201 };
        let cases = [
            (udp, "weft-datagram:010034120000000000000000000000000000ffff7f000001"),
            (
                DatagramAddress(Place::Ud(peer)),
                "weft-datagram:010141000102030000000000000000000000000000000000",
            ),
        ];
        for (address, text) in cases {
            assert_eq!((&*address.to_string(), text.parse().ok()), (text, Some(address)));
        }
    }

    #[test]
    fn padding_is_accepted_and_damage_is_not() {
        let address = DatagramAddress::from("[fe80::1%3]:9".parse::<SocketAddr>().unwrap());
        let mut bytes = address.to_bytes().to_vec();
        assert!((0..bytes.len()).all(|len| DatagramAddress::from_bytes(&bytes[..len]).is_err()));
        bytes.resize(64, 0);
        assert_eq!(DatagramAddress::from_bytes(&bytes).unwrap(), address);
        for (index, value, words) in
            [(0, 2, "version 2"), (1, 4, "damaged"), (1, 3, "damaged"), (63, 1, "damaged")]
        {
            let mut bytes = bytes.clone();
            bytes[index] = value;
            assert!(DatagramAddress::from_bytes(&bytes).unwrap_err().to_string().contains(words));
        }
    }
}
