//! The flags that set up queue pairs. The client's apply to both sides, unless the server has its own.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use weftline::Builder;
use weftline_verbs::Tuning;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Fabric (each implies --transport verbs)", about = None, long_about = None)]
pub struct Fabric {
    /// The most bytes in a packet: 256, 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(short, long, value_name = "BYTES")]
    #[serde(rename = "mtu_limit")]
    pub mtu: Option<u32>,
    /// The most bytes, headers included, to send inside a work request [default: up to 512]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES")]
    pub inline_size: Option<u16>,
    /// Reads and atomics that a link has in the NIC at once [default: the device's most]
    #[arg(short, long, value_name = "COUNT")]
    pub outs: Option<u8>,
    /// The service level, from 0 to 15 [default: 0]
    #[arg(short = 'S', long, value_name = "LEVEL")]
    pub sl: Option<u8>,
    /// The traffic class; on RoCE v2, DSCP times four plus ECN [default: 0]
    #[arg(long, value_name = "CLASS")]
    pub tclass: Option<u8>,
    /// The partition key's place in the port's table [default: 0]
    #[arg(long = "pkey_index", value_name = "INDEX")]
    pub pkey_index: Option<u16>,
    /// The NIC sends again after 4.096 microseconds times two to this power [default: 14]
    #[arg(short = 'u', long, value_name = "POWER")]
    pub qp_timeout: Option<u8>,
}

impl Fabric {
    /// The first flag that was given.
    pub fn flag(&self) -> Option<&'static str> {
        self.given().next().map(|(flag, ..)| flag)
    }

    /// Each flag that was given, its name in the header, and its value.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &'static str, u32)> {
        let flags = [
            ("-m", "MTU limit", self.mtu),
            ("-I", "Inline limit", self.inline_size.map(u32::from)),
            ("-o", "Reads at once", self.outs.map(u32::from)),
            ("-S", "Service level", self.sl.map(u32::from)),
            ("--tclass", "Traffic class", self.tclass.map(u32::from)),
            ("--pkey_index", "Partition index", self.pkey_index.map(u32::from)),
            ("-u", "QP timeout", self.qp_timeout.map(u32::from)),
        ];
        flags.into_iter().filter_map(|(flag, name, value)| Some((flag, name, value?)))
    }

    /// These settings, and `other`'s where these have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            mtu: self.mtu.or(other.mtu),
            inline_size: self.inline_size.or(other.inline_size),
            outs: self.outs.or(other.outs),
            sl: self.sl.or(other.sl),
            tclass: self.tclass.or(other.tclass),
            pkey_index: self.pkey_index.or(other.pkey_index),
            qp_timeout: self.qp_timeout.or(other.qp_timeout),
        }
    }

    pub fn check(&self) -> Result<()> {
        let fits = self.qp_timeout.is_none_or(|power| (1..=31).contains(&power));
        ensure!(fits, "-u must be from 1 to 31; weft never waits for ever");
        ensure!(self.outs != Some(0), "-o must be from 1 to 255");
        self.tuning().check().map_err(|fault| anyhow!(fault))
    }

    pub fn tuning(&self) -> Tuning {
        let usual = Tuning::default();
        Tuning {
            service_level: self.sl.unwrap_or(usual.service_level),
            traffic_class: self.tclass.unwrap_or(usual.traffic_class),
            partition_index: self.pkey_index.unwrap_or(usual.partition_index),
            retry_timeout: Duration::from_nanos(4096 << self.qp_timeout.unwrap_or(14).min(31)),
            mtu: self.mtu,
            inline_limit: self.inline_size.map_or(usual.inline_limit, usize::from),
            outstanding_reads: self.outs.unwrap_or(usual.outstanding_reads),
        }
    }

    pub fn apply(&self, builder: Builder) -> Builder {
        let tuning = self.tuning();
        let builder = builder
            .service_level(tuning.service_level)
            .traffic_class(tuning.traffic_class)
            .partition_index(tuning.partition_index)
            .retry_timeout(tuning.retry_timeout)
            .inline_limit(tuning.inline_limit)
            .outstanding_reads(tuning.outstanding_reads);
        tuning.mtu.into_iter().fold(builder, Builder::mtu)
    }
}
