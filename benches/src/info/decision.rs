//! What a run with the same flags would choose from this host, and why.

use anyhow::Result;
use serde::Serialize;
use weftline::Io;
use weftline_topology::Topology;
use weftline_verbs::{Error, Port};

use super::Options;
use super::machine::Machine;
use crate::plan::Wire;

#[derive(Serialize)]
pub struct Decision {
    /// Whether links within this host use shared memory.
    pub shm: bool,
    pub not_shm: Option<&'static str>,
    /// What other links use.
    pub transport: Option<&'static str>,
    pub io: Option<String>,
    pub device: Option<String>,
    pub port: Option<u8>,
    pub port_reason: Option<&'static str>,
    pub not_verbs: Option<String>,
    /// The CPU of each context.
    pub cores: Vec<usize>,
    pub cores_reason: String,
    pub warnings: Vec<String>,
}

impl Decision {
    pub(super) fn make(
        options: &Options,
        machine: &Machine,
        topology: &Topology,
        ports: &Result<Vec<Port>, Error>,
    ) -> Result<Self> {
        let (Options { flags, transport: wire, threads }, limits) = (options, &machine.limits);
        let not_shm = match wire {
            Wire::Verbs | Wire::Tcp => Some("the flags rule out"),
            Wire::Auto | Wire::Shm => (!limits.shared_memory).then_some("is unavailable"),
        };
        let chosen = match (ports, wire) {
            (_, Wire::Shm) => Err("--transport shm rules it out".to_owned()),
            (_, Wire::Tcp) => Err("--transport tcp rules it out".to_owned()),
            (Ok(ports), _) => flags.choice().choose(ports).map_err(|error| error.to_string()),
            (Err(error), _) => Err(error.to_string()),
        };
        let (transport, io) = match (wire, flags.io.required(), limits.io_uring) {
            _ if chosen.is_ok() => (Some("verbs"), None),
            (Wire::Shm, ..) if limits.shared_memory => (Some("shm"), None),
            (Wire::Verbs | Wire::Shm, ..) | (_, Some(Io::IoUring), false) => (None, None),
            (_, Some(Io::Epoll), _) | (_, None, false) => (Some("tcp"), Some(Io::Epoll)),
            _ => (Some("tcp"), Some(Io::IoUring)),
        };
        let port = chosen.as_ref().ok();
        let near = port.and_then(|port| topology.node_of_rdma_device(&port.device));
        let placement = topology.place((*threads).into(), near, flags.cores.as_deref())?;
        Ok(Self {
            shm: not_shm.is_none(),
            not_shm,
            transport,
            io: io.map(|io| io.to_string()),
            device: port.map(|port| port.device.clone()),
            port: port.map(|port| port.number),
            port_reason: port.map(|_| match flags.ib_dev {
                Some(_) => "-d names the device, and the port is active",
                None => {
                    "it is the fastest active port with a routable GID; a run prefers the port \
                     whose address reaches the peer"
                }
            }),
            not_verbs: chosen.err(),
            cores: placement.cpus().to_vec(),
            cores_reason: match (&flags.cores, near) {
                (Some(_), _) => "as --cores says".to_owned(),
                (None, Some(node)) => format!("the least busy, nearest the device's node {node}"),
                (None, None) => "the least busy".to_owned(),
            },
            warnings: placement.warnings().to_vec(),
        })
    }
}
