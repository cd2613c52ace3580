//! One end of a path, as each side describes its own, and the inquiry that fetches the server's.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use weftline_verbs::{Choice, Device, Gid, Library, Paths};

use super::flags::Flags;
use super::machine::{host_name, interface_of};
use super::obstacles;
use crate::args::Args;
use crate::channel::{Channel, Message};
use crate::plan::Wire;

/// What a side would bring to a run. The server's is only its word.
#[derive(Serialize, Deserialize)]
pub struct End {
    pub host: String,
    /// Its address on the side channel.
    pub address: IpAddr,
    /// The transport that it requires.
    pub transport: Wire,
    /// Its RDMA port, or why it has none and what to change.
    pub rdma: Result<Rdma, String>,
}

/// The RDMA port that a run would use.
#[derive(Serialize, Deserialize)]
pub struct Rdma {
    pub device: String,
    pub port: u8,
    pub ethernet: bool,
    pub interface: Option<String>,
    pub mtu: u32,
    /// The GIDs that the flags leave.
    pub gids: Vec<Gid>,
    pub paths: Paths,
}

impl End {
    fn of_this_host(choice: Choice, address: IpAddr, transport: Wire) -> Self {
        let rdma = Rdma::open(&Choice { near: Some(address), ..choice });
        Self { host: host_name(), address, transport, rdma }
    }
}

impl Rdma {
    /// Opens the port as an endpoint would.
    pub fn open(choice: &Choice) -> Result<Self, String> {
        let open = || {
            let device = Device::open(Library::system()?, choice)?;
            let port = device.port();
            let is_left = |gid: &Gid| choice.gid_index.is_none_or(|index| index == gid.index);
            Ok(Self {
                device: port.device.clone(),
                port: port.number,
                ethernet: port.ethernet,
                interface: interface_of(port),
                mtu: port.mtu,
                gids: port.gids.iter().copied().filter(is_left).collect(),
                paths: device.paths()?,
            })
        };
        open().map_err(|error| obstacles::explain(&error, choice))
    }
}

fn question() -> Value {
    json!({ "about": "path" })
}

/// What a server says to `weft info HOST` and `weft survey HOST`.
pub fn answer(args: &Args, asked: Value, local: SocketAddr) -> Result<Value> {
    let is_known = asked.get("about") == question().get("about");
    ensure!(is_known, "this weft does not know the question; run the same weft on both sides");
    Ok(serde_json::to_value(End::of_this_host(args.choice(), local.ip(), args.transport))?)
}

/// Asks the server on `host`. This end comes first, and then the server's.
pub fn inquire(host: &str, flags: &Flags) -> Result<[End; 2]> {
    let mut channel = Channel::connect(host, flags.port, flags.timeout)?;
    channel.send(&Message::Inquiry(question()));
    let Message::Answer(answer) = channel.receive(flags.timeout)? else {
        return Err(channel.out_of_turn());
    };
    let there = serde_json::from_value(answer).ok().with_context(|| {
        format!("the answer of {} makes no sense; run the same weft on both sides", channel.peer())
    })?;
    Ok([End::of_this_host(flags.choice(), channel.local_address()?.ip(), Wire::Auto), there])
}
