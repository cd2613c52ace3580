//! Who is at the other end of a raw datagram, and how a receive tells.
//!
//! | fabric | the 40 bytes ahead of the payload | the sender is |
//! |---|---|---|
//! | InfiniBand, without `IBV_WC_GRH` | undefined | the completion's LID |
//! | InfiniBand, with it | a GRH | that LID, and the GRH's source |
//! | RoCE v1 | a GRH, whose next header is 0x1b | its source |
//! | RoCE v2 on IPv6 | an IPv6 header, whose next header is UDP | its source |
//! | RoCE v2 on IPv4 | 20 undefined bytes, then an IPv4 header | its source, mapped to IPv6 |

use std::net::Ipv4Addr;

use super::HEADER_LEN;
use super::address::NUMBER_MASK;
use crate::{GidKind, sys};

const NEXT_IS_UDP: u8 = 17;
const NEXT_IS_TRANSPORT: u8 = 0x1b;

/// A UD queue pair anywhere on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UdPeer {
    /// The protocol that reaches it.
    pub kind: GidKind,
    /// Its port's LID. Zero on RoCE.
    pub lid: u16,
    /// Its port's GID. All zeroes where the LID alone routes to it.
    pub gid: [u8; 16],
    /// The queue pair's number.
    pub number: u32,
}

impl UdPeer {
    /// The sender of a datagram, unless its header makes no sense.
    #[inline]
    pub(super) fn of(done: &sys::Wc, header: &[u8; HEADER_LEN], ethernet: bool) -> Option<Self> {
        let (number, has_header) = (done.src_qp & NUMBER_MASK, done.wc_flags & sys::WC_GRH != 0);
        let source = std::array::from_fn(|index| header[8 + index]);
        let (kind, lid, gid) = match (ethernet, has_header, header[6]) {
            (false, false, _) => (GidKind::InfiniBand, done.slid, [0; 16]),
            (false, true, _) => (GidKind::InfiniBand, done.slid, source),
            (true, false, _) => return None,
            _ if is_ipv4(header) => {
                let ip = Ipv4Addr::new(header[32], header[33], header[34], header[35]);
                (GidKind::RoceV2, 0, ip.to_ipv6_mapped().octets())
            }
            _ if header[0] >> 4 != 6 => return None,
            (.., NEXT_IS_UDP) => (GidKind::RoceV2, 0, source),
            (.., NEXT_IS_TRANSPORT) => (GidKind::RoceV1, 0, source),
            _ => return None,
        };
        Some(Self { kind, lid, gid, number })
    }
}

/// The undefined half can look like the start of an IPv6 header. Then the checksum decides, as it
/// does for `ibv_init_ah_from_wc`.
#[inline]
fn is_ipv4(header: &[u8; HEADER_LEN]) -> bool {
    let ip = &header[HEADER_LEN / 2..];
    let words = ip.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    ip[0] == 0x45 && (header[0] >> 4 != 6 || words.sum::<u32>() % 0xffff == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From 192.168.0.1 to 192.168.0.199, with the checksum 0xb861.
    const IPV4: [u8; 20] =
        [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 17, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199];

    fn sender(header: &[u8]) -> Option<(GidKind, String)> {
        let done = sys::Wc { wc_flags: sys::WC_GRH, ..Default::default() };
        let peer = UdPeer::of(&done, header.try_into().unwrap(), true)?;
        Some((peer.kind, std::net::Ipv6Addr::from(peer.gid).to_string()))
    }

    #[test]
    fn an_ipv4_header_is_found_whatever_lies_ahead_of_it() {
        for garbage in 0..=255 {
            let found = sender(&[[garbage; 20], IPV4].concat());
            assert_eq!(found, Some((GidKind::RoceV2, "::ffff:192.168.0.1".into())));
        }
    }

    #[test]
    fn a_gid_that_looks_like_an_ipv4_header_is_still_a_gid() {
        let source = Ipv4Addr::new(0x45, 0, 0, 9).to_ipv6_mapped().octets();
        let header = |next| [&[0x60, 0, 0, 0, 0, 24, next, 1][..], &source, &[7; 16]].concat();
        assert_eq!(sender(&header(0x1b)), Some((GidKind::RoceV1, "::ffff:69.0.0.9".into())));
        assert_eq!((sender(&header(6)), sender(&[0; 40])), (None, None));
    }
}
