//! An endpoint's address, and its serialised form. `docs/wire-format.md` gives the layout.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::{Error, Result};

const VERSION: u8 = 1;
const FIXED_LEN: usize = 32;
const PREFIX: &str = "weft:";

/// Where an endpoint listens, which run of it this is, and the secret that admits a peer.
///
/// Whoever holds it can connect, so pass it on as you would a password. `Display` and `FromStr`
/// give and take its text form, secret included. `Debug` leaves the secret out.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) incarnation: u64,
    pub(crate) secret: [u8; 16],
    /// The network namespace of a listener on every address, which others in it reach by loopback.
    /// Zero for a listener on one address.
    pub(crate) host: u32,
    pub(crate) port: u16,
    /// The IPv4 addresses come first.
    pub(crate) ips: Vec<IpAddr>,
}

impl Address {
    /// The most bytes that an address serialises to.
    pub const MAX_LEN: usize = 64;

    /// Keeps the first of `ips` that fit.
    pub(crate) fn fit(mut ips: Vec<IpAddr>) -> Vec<IpAddr> {
        let mut room = Self::MAX_LEN - FIXED_LEN;
        ips.retain(|ip| {
            let left = room.checked_sub(if ip.is_ipv4() { 4 } else { 16 });
            left.inspect(|&left| room = left).is_some()
        });
        ips.sort_by_key(IpAddr::is_ipv6);
        ips
    }

    /// Where its endpoint listens, IPv4 first. Unlike the text form, these are safe to show.
    pub fn socket_addrs(&self) -> impl Iterator<Item = SocketAddr> {
        self.ips.iter().map(|&ip| SocketAddr::new(ip, self.port))
    }

    /// The serialised form, at most [`MAX_LEN`](Self::MAX_LEN) bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let v4 = self.ips.iter().filter(|ip| ip.is_ipv4()).count() as u8;
        let mut bytes = vec![VERSION, v4 | (self.ips.len() as u8 - v4) << 4];
        bytes.extend(self.port.to_le_bytes());
        bytes.extend(self.host.to_le_bytes());
        bytes.extend(self.incarnation.to_le_bytes());
        bytes.extend(self.secret);
        for ip in &self.ips {
            match ip {
                IpAddr::V4(ip) => bytes.extend(ip.octets()),
                IpAddr::V6(ip) => bytes.extend(ip.octets()),
            }
        }
        bytes
    }

    /// Reads the serialised form. Zeroes may pad it to [`MAX_LEN`](Self::MAX_LEN).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_version("address", bytes, VERSION)?;
        Self::parse(&bytes[1..]).filter(|_| bytes.len() <= Self::MAX_LEN).ok_or_else(|| {
            Error::invalid("the address is cut short or damaged; copy it whole from its endpoint")
        })
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let [counts] = take(&mut bytes)?;
        let port = u16::from_le_bytes(take(&mut bytes)?);
        let host = u32::from_le_bytes(take(&mut bytes)?);
        let incarnation = u64::from_le_bytes(take(&mut bytes)?);
        let secret = take(&mut bytes)?;
        let mut ips = Vec::new();
        for _ in 0..counts & 15 {
            ips.push(Ipv4Addr::from(take::<4>(&mut bytes)?).into());
        }
        for _ in 0..counts >> 4 {
            ips.push(Ipv6Addr::from(take::<16>(&mut bytes)?).into());
        }
        let whole = !ips.is_empty() && bytes.iter().all(|&byte| byte == 0);
        whole.then_some(Self { incarnation, secret, host, port, ips })
    }

    /// The socket addresses to try from the network namespace `host`, in order.
    pub(crate) fn candidates(&self, host: u32) -> Vec<SocketAddr> {
        let loopback = (self.host != 0 && self.host == host).then_some(Ipv4Addr::LOCALHOST.into());
        let ips = loopback.into_iter().chain(self.ips.iter().copied());
        let mut all: Vec<_> = ips.map(|ip| SocketAddr::new(ip, self.port)).collect();
        all.truncate(if loopback.is_some() { 1 } else { all.len() });
        all
    }
}

/// Takes the next `N` bytes off the front.
#[inline]
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

/// Checks the first byte of a stored format.
pub(crate) fn check_version(what: &str, bytes: &[u8], known: u8) -> Result<()> {
    match bytes.first() {
        Some(&version) if version == known => Ok(()),
        Some(version) => Err(Error::invalid(format!(
            "the {what} has format version {version}, but this Weftline reads version {known}; \
             check that it is one, or upgrade"
        ))),
        None => Err(Error::invalid(format!("the {what} is empty"))),
    }
}

/// The bytes of a text form: a prefix, then hex. The text may hold a secret, so errors omit it.
pub(crate) fn from_text(what: &str, prefix: &str, text: &str) -> Result<Vec<u8>> {
    let digits = text.trim_start_matches('\u{feff}').trim().strip_prefix(prefix);
    digits.and_then(|digits| hex::decode(digits).ok()).ok_or_else(|| {
        Error::invalid(format!(
            "that is not a whole {what}: one is {prefix:?} and pairs of hex digits"
        ))
    })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&from_text("address", PREFIX, text)?)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Address");
        fields.field("ips", &self.ips).field("port", &self.port).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(ips: &[&str]) -> Address {
        let ips = Address::fit(ips.iter().map(|ip| ip.parse().unwrap()).collect());
        Address { incarnation: 0x0807_0605_0403_0201, secret: [0xab; 16], host: 9, port: 4660, ips }
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let text = "weft:01013412090000000102030405060708abababababababababababababababab7f000001";
        assert_eq!(address(&["127.0.0.1"]).to_string(), text);
        assert_eq!(format!(" {text}\r\n").parse::<Address>().unwrap(), address(&["127.0.0.1"]));
    }

    #[test]
    fn a_host_with_many_addresses_fits_in_64_bytes() {
        let many = address(&[
            "127.0.0.1",
            "::1",
            "127.0.0.2",
            "::2",
            "127.0.0.3",
            "127.0.0.4",
            "127.0.0.5",
        ]);
        assert_eq!((many.to_bytes().len(), many.ips.len()), (64, 5));
        assert_eq!(Address::from_bytes(&many.to_bytes()).unwrap(), many);
    }

    #[test]
    fn padding_is_accepted_and_damage_is_not() {
        let mut bytes = address(&["::1"]).to_bytes();
        assert!((0..bytes.len()).all(|len| Address::from_bytes(&bytes[..len]).is_err()));
        bytes.resize(64, 0);
        assert!(Address::from_bytes(&bytes).is_ok());
        bytes[0] = 2;
        assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("version 2"));
    }

    #[test]
    fn debug_hides_the_secret() {
        let text = format!("{:?}", address(&["127.0.0.1"]));
        assert_eq!(text, "Address { ips: [127.0.0.1], port: 4660, .. }");
    }
}
