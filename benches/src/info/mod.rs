//! `weft info`: what this host has, what a run would choose from it, and what is in the way.

pub mod flags;
mod obstacles;
#[allow(unsafe_code)]
mod probes;

use std::fmt::Display;

use anyhow::Result;
use weftline::Io;
use weftline_topology::{Topology, locked_memory_limit};
use weftline_verbs::{GidKind, Library, Port};

use crate::args::Args;
use crate::plan::Wire;
use crate::terminal;

const EXAMPLES: &str = "Examples:
  weft info                  this host, and what a run would choose from it
  weft info --threads 4      where four contexts would go
  weft info node1            check the path to node1, which runs weft serve";

/// Draws this machine and names its obstacles, or checks the RDMA path to a host step by step.
#[derive(Debug, clap::Parser)]
#[command(name = "info", bin_name = "weft info", args_override_self = true, after_help = EXAMPLES)]
struct Options {
    #[command(flatten)]
    flags: flags::Flags,
    /// The transport that a run would require
    #[arg(long, value_enum, default_value_t)]
    transport: Wire,
    /// How many contexts to place
    #[arg(long, value_name = "COUNT", default_value_t = 1, conflicts_with = "host", value_parser = clap::value_parser!(u16).range(1..=weftline::MAX_CONTEXTS as i64))]
    threads: u16,
}

/// The command line, for the man page and completions.
pub fn command() -> clap::Command {
    <Options as clap::CommandFactory>::command()
}

/// Prints it all. The choice heeds `-d`, `-i`, `-x`, `--transport`, `--io`, `--threads` and
/// `--cores`.
pub fn print(args: &Args) -> Result<()> {
    let topology = Topology::discover()?;
    let ports = Library::system().and_then(Library::ports);
    let no_ring = weftline_uring::probe(Io::IoUring).err().map(|error| error.to_string());
    let no_shm = weftline_shm::Card::new().err().map(|error| error.to_string());
    let obstacles = obstacles::find(&topology, &ports, no_ring.as_deref(), no_shm.as_deref());
    let ports = ports.map_err(|error| error.to_string());

    terminal::print("RDMA ports")?;
    match &ports {
        Ok(ports) => ports.iter().try_for_each(|port| print_port(port, &topology))?,
        Err(reason) => field("none", reason)?,
    }

    terminal::print("NUMA nodes")?;
    for node in topology.nodes() {
        let text = format!("CPUs {}; {} MiB", list(&node.cpus), node.memory_bytes >> 20);
        field(&format!("node {}", node.id), text)?;
    }

    terminal::print("Limits")?;
    field("allowed CPUs", list(topology.allowed()))?;
    field("CPU quota", topology.cpu_quota().map_or("none".into(), |cpus| format!("{cpus:.2}")))?;
    let locked = locked_memory_limit().map(|bytes| format!("{} KiB", bytes >> 10));
    field("locked memory", locked.as_deref().unwrap_or("unlimited"))?;
    field("descriptors", probes::descriptor_limit().map_or("unknown".into(), |it| it.to_string()))?;
    field("io_uring", if no_ring.is_none() { "available" } else { "unavailable" })?;
    field("shared memory", if no_shm.is_none() { "available" } else { "unavailable" })?;

    terminal::print(if obstacles.is_empty() { "No obstacles" } else { "Obstacles" })?;
    obstacles.iter().try_for_each(|(name, text)| field(name, text))?;
    print_choice(args, &topology, &ports, no_ring.is_none(), no_shm.is_none())
}

fn print_choice(
    args: &Args,
    topology: &Topology,
    ports: &Result<Vec<Port>, String>,
    has_ring: bool,
    has_shm: bool,
) -> Result<()> {
    terminal::print("Choice")?;
    let nearby = match (args.transport, has_shm) {
        (Wire::Auto | Wire::Shm, true) => "shm, with this user's processes in this PID namespace",
        (Wire::Auto | Wire::Shm, false) => "not shm, which is unavailable",
        (Wire::Verbs | Wire::Tcp, _) => "not shm, which the flags rule out",
    };
    field("on this host", nearby)?;
    let chosen = match (ports, args.transport) {
        (_, Wire::Shm) => Err("--transport shm rules it out".to_owned()),
        (_, Wire::Tcp) => Err("--transport tcp rules it out".to_owned()),
        (Ok(ports), _) => args.choice().choose(ports).map_err(|error| error.to_string()),
        (Err(reason), _) => Err(reason.clone()),
    };
    match &chosen {
        Ok(port) => {
            field("transport", "verbs, with any peer that a probe reaches")?;
            field("port", format_args!("{} port {}", port.device, port.number))?;
            let why = match args.ib_dev {
                Some(_) => "-d names the device, and the port is active",
                None => {
                    "it is the first active port with the best kind of GID; a run prefers the \
                     port whose address reaches the peer"
                }
            };
            field("because", why)?;
        }
        Err(reason) => {
            let transport = match (args.transport, args.io.required(), has_ring) {
                (Wire::Shm, ..) if has_shm => "shm, which reaches no other host",
                (Wire::Verbs | Wire::Shm, ..) | (_, Some(Io::IoUring), false) => "none",
                (_, Some(Io::Epoll), _) | (_, None, false) => "tcp, on epoll",
                (_, _, true) => "tcp, on io_uring",
            };
            field("transport", transport)?;
            field("not verbs", reason)?;
        }
    }
    let near = chosen.ok().and_then(|port| topology.node_of_rdma_device(&port.device));
    let placement = topology.place(args.threads, near, args.cores.as_deref())?;
    let why = match (&args.cores, near) {
        (Some(_), _) => "as --cores says".to_owned(),
        (None, Some(node)) => format!("the least busy, nearest the device's node {node}"),
        (None, None) => "the least busy".to_owned(),
    };
    field("cores", format_args!("{} ({why})", list(placement.cpus())))
}

fn print_port(port: &Port, topology: &Topology) -> Result<()> {
    let state = if port.active { "active" } else { "down" };
    let layer = if port.ethernet { "RoCE".into() } else { format!("InfiniBand, LID {}", port.lid) };
    let node = topology.node_of_rdma_device(&port.device);
    let node = node.map_or("unknown".into(), |node| node.to_string());
    let name = format!("{} port {}", port.device, port.number);
    field(&name, format_args!("{state}, {layer}, MTU {}, node {node}", port.mtu))?;
    port.gids.iter().try_for_each(|gid| {
        let kind = match gid.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        field(&format!("  GID {}", gid.index), format_args!("{} ({kind})", gid.address()))
    })
}

fn field(name: &str, value: impl Display) -> Result<()> {
    terminal::print(format_args!("  {name:<15} {value}"))
}

/// CPUs as `--cores` takes them.
fn list(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if cpus.is_empty() { "none".into() } else { runs.collect::<Vec<_>>().join(",") }
}

pub fn main() -> std::process::ExitCode {
    crate::test()
}

/// What a server says to `weft info HOST`.
pub fn answer(
    _args: &Args,
    _question: serde_json::Value,
    _local: std::net::SocketAddr,
) -> Result<serde_json::Value> {
    anyhow::bail!("this weft answers no questions; upgrade it")
}
