//! What an administrator or a benchmark may fix about a device's queue pairs.

use std::time::Duration;

use crate::{Error, Port, sys};

/// The unit of a NIC's retry timer.
const TICK: Duration = Duration::from_nanos(4096);

/// The settings of every queue pair and address handle on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// From 0 to 15.
    pub service_level: u8,
    /// In the routing header. On RoCE v2 it is the IP header's DSCP and ECN.
    pub traffic_class: u8,
    /// The place of the partition key in the port's table.
    pub partition_index: u16,
    /// How long the NIC waits for an acknowledgement before it sends again.
    pub retry_timeout: Duration,
    /// The most bytes in a packet, if fewer than the port's.
    pub mtu: Option<u32>,
    /// The most bytes to send inline.
    pub inline_limit: usize,
    /// The most reads and atomics that a queue pair issues at once.
    pub outstanding_reads: u8,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            service_level: 0,
            traffic_class: 0,
            partition_index: 0,
            retry_timeout: TICK * (1 << 16),
            mtu: None,
            inline_limit: 512,
            outstanding_reads: 128,
        }
    }
}

impl Tuning {
    /// Says what no device could accept.
    pub fn check(&self) -> Result<(), String> {
        let Self { service_level, mtu, retry_timeout, .. } = *self;
        let fault = match mtu {
            Some(mtu) if !(mtu.is_power_of_two() && (256..=4096).contains(&mtu)) => {
                format!("the MTU must be 256, 512, 1024, 2048 or 4096, not {mtu}")
            }
            _ if service_level > 15 => {
                format!("the service level must be from 0 to 15, not {service_level}")
            }
            _ if retry_timeout.is_zero() || retry_timeout > TICK * (1 << 31) => {
                format!(
                    "the retry timeout must be above 0 and at most 8796 s, not {retry_timeout:?}"
                )
            }
            _ if self.outstanding_reads == 0 => "at least one read must be allowed".to_owned(),
            _ => return Ok(()),
        };
        Err(fault)
    }

    pub(crate) fn fit(&self, port: &Port) -> Result<(), Error> {
        let (name, number) = (&port.device, port.number);
        let fault = match self.mtu {
            Some(mtu) if mtu > port.mtu => {
                format!("the MTU of {name} port {number} is {}; ask for no more", port.mtu)
            }
            _ if self.partition_index >= port.partitions.max(1) => format!(
                "{name} port {number} has no partition key at index {}; choose from 0 to {}",
                self.partition_index,
                port.partitions.max(1) - 1
            ),
            _ => return self.check().map_err(Error::NoPath),
        };
        Err(Error::NoPath(fault))
    }

    /// The timeout as a NIC takes it: 4.096 µs times two to this power, rounded up. Zero would mean for ever.
    pub(crate) fn retry_exponent(&self) -> u8 {
        (1..31).find(|&power| TICK * (1 << power) >= self.retry_timeout).unwrap_or(31)
    }

    /// The path from port `number` to a LID and, if packets carry them, from a GID's index to a GID.
    pub(crate) fn path(&self, number: u8, dlid: u16, gids: Option<(u8, [u8; 16])>) -> sys::AhAttr {
        let grh = gids.map(|(sgid_index, raw)| sys::GlobalRoute {
            dgid: sys::RawGid { raw },
            sgid_index,
            hop_limit: 64,
            traffic_class: self.traffic_class,
            ..Default::default()
        });
        sys::AhAttr {
            grh: grh.unwrap_or_default(),
            is_global: grh.is_some().into(),
            dlid,
            sl: self.service_level,
            port_num: number,
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_timeout_is_rounded_up_and_is_never_for_ever() {
        let exponent =
            |retry_timeout| Tuning { retry_timeout, ..Tuning::default() }.retry_exponent();
        assert_eq!(Tuning::default().retry_exponent(), 16);
        assert_eq!(exponent(Duration::from_nanos(1)), 1);
        assert_eq!(exponent(Duration::from_millis(67)), 14);
        assert_eq!(exponent(Duration::from_millis(68)), 15);
        assert_eq!(exponent(TICK * (1 << 31)), 31);
    }
}
