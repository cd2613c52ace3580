//! What a strict device has, and its limits.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::sys;

pub(super) const GID_TABLE_LEN: u32 = 8;

/// A device's atomics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// It has none.
    None,
    /// Results arrive in the host's byte order.
    HostOrder,
    /// Results arrive big-endian.
    BigEndian,
}

/// A device with one port. The default is a RoCE device with small limits.
#[derive(Clone, Copy, Debug)]
pub struct Nic {
    /// Whether the port is InfiniBand, with a LID and no IP address.
    pub infiniband: bool,
    /// Whether the port is up.
    pub active: bool,
    /// Its MTU in bytes.
    pub mtu: u32,
    /// Its atomics.
    pub atomics: Atomics,
    /// Whether it registers dma-bufs. Any descriptor that can be mapped serves as one.
    pub dma_buf: bool,
    /// Whether its driver has thread domains.
    pub thread_domains: bool,
    /// Whether it retries for ever, whatever count it was given.
    pub never_gives_up: bool,
    /// The deepest send queue.
    pub max_qp_wr: u32,
    /// The deepest completion queue.
    pub max_cqe: u32,
    /// The deepest shared receive queue.
    pub max_srq_wr: u32,
    /// The most pieces in a request.
    pub max_sge: u32,
    /// The most reads and atomics in flight on a queue pair, either way.
    pub max_rd_atomic: u8,
    /// The longest transfer.
    pub max_msg_sz: u32,
    /// The most bytes inline, which no query reveals.
    pub max_inline: u32,
    /// The percentage of the datagrams that it sends which are lost.
    pub loss: u8,
    /// The percentage that arrive again, up to 64 steps after they were sent.
    pub duplication: u8,
    /// The percentage that are held for up to 64 steps, while later ones pass.
    pub reordering: u8,
}

impl Default for Nic {
    fn default() -> Self {
        Self {
            infiniband: false,
            active: true,
            mtu: 1024,
            atomics: Atomics::HostOrder,
            dma_buf: true,
            thread_domains: true,
            never_gives_up: false,
            max_qp_wr: 24,
            max_cqe: 255,
            max_srq_wr: 100,
            max_sge: 2,
            max_rd_atomic: 2,
            max_msg_sz: 64 << 10,
            max_inline: 96,
            loss: 0,
            duplication: 0,
            reordering: 0,
        }
    }
}

impl Nic {
    /// The one entry of a RoCE port's GID table that the switch routes. The others are link-local,
    /// RoCE v1, on a subnet of their own, or empty.
    pub const ROUTED_GID: u8 = 6;

    /// The GID at `index`, and its type, if this is the network's device number `device`.
    pub(super) fn gid(&self, device: usize, index: u32) -> Option<([u8; 16], u32)> {
        let host = device as u16 + 1;

        let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host).octets();
        let ipv4 = |bits| Ipv4Addr::from_bits(0x7f00_0000 | bits).to_ipv6_mapped().octets();
        let (routed, own_subnet) = (77 << 16 | u32::from(host), 1 << 23 | u32::from(host) << 7 | 1);
        match (self.infiniband, index) {
            (true, 0) => Some((link_local, 0)),
            (false, 0) => Some((link_local, sys::GID_TYPE_ROCE_V1)),
            (false, 1) => Some((link_local, sys::GID_TYPE_ROCE_V2)),
            (false, 3) => Some((ipv4(own_subnet), sys::GID_TYPE_ROCE_V2)),
            (false, 5) => Some((ipv4(routed), sys::GID_TYPE_ROCE_V1)),
            (false, 6) => Some((ipv4(routed), sys::GID_TYPE_ROCE_V2)),
            _ => None,
        }
    }

    pub(super) fn lid(&self, device: usize) -> u16 {
        if self.infiniband { 0x40 + device as u16 } else { 0 }
    }

    pub(super) fn mtu_code(&self) -> u32 {
        self.mtu.ilog2() - 7
    }
}
