//! What carries an endpoint's datagrams, and how it is chosen.

use std::net::SocketAddr;

use weftline_topology::Topology;
use weftline_uring::Udp;
use weftline_verbs::RawUd;

use super::address::{DatagramAddress, Place};
use crate::endpoint::open_transports;
use crate::platform::Platform;
use crate::{Builder, Error, ErrorKind, IoInfo, Result, Transport, devices, host};

/// That of perftest and of rdma-core's examples, so that their datagrams and ours can meet.
const Q_KEY: u32 = 0x1111_1111;
/// Where the interface is not known.
const ETHERNET_MTU: usize = 1500;

/// What a datagram endpoint runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DatagramInfo {
    /// [`Transport::Verbs`] for UD, or [`Transport::Tcp`] for UDP.
    pub transport: Transport,
    /// On UDP, why verbs was passed over.
    pub passed_over: Option<String>,
    /// The RDMA device, on UD.
    pub device: Option<String>,
    /// The index of the GID in its address, on UD.
    pub gid_index: Option<u8>,
    /// On UDP, whether it has io_uring. [`Io::Epoll`](crate::Io::Epoll) stands for plain
    /// non-blocking calls, since one socket needs no epoll.
    pub io: Option<IoInfo>,
}

#[allow(clippy::large_enum_variant, reason = "an endpoint has one, and every poll reads it")]
pub(super) enum Carrier {
    Ud(RawUd),
    Udp(Udp),
}

pub(super) struct Opened {
    pub(super) carrier: Carrier,
    pub(super) address: DatagramAddress,
    pub(super) max_len: usize,
    pub(super) info: DatagramInfo,
}

/// Opens the best carrier that the settings allow.
pub(super) fn open(settings: &mut Builder) -> Result<Opened> {
    let near = Some(settings.listen.ip().to_canonical());
    settings.verbs.near = near;
    settings.transports.retain(|&transport| transport != Transport::Shm);
    if settings.transports.is_empty() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "shared memory carries no datagrams; allow verbs or TCP",
        ));
    }
    let (devices, sockets, _) = open_transports(settings, &Platform::Real)?;
    let (node, choice) = (weftline_topology::current_node(), &settings.verbs);
    let named = choice.device.is_some() || choice.port.is_some() || choice.gid_index.is_some();
    let device = devices.map(|mut all| {
        let topology = (all.len() > 1).then(Topology::discover).and_then(Result::ok);
        all.remove(topology.map_or(0, |it| devices::choose(&all, &it, node, std::iter::empty())))
    });
    let port =
        device.and_then(|it| RawUd::open(&it, node, Q_KEY, near).map_err(|it| it.to_string()));
    match port {
        Ok(port) => Ok(Opened {
            address: DatagramAddress(Place::Ud(port.name())),
            max_len: port.device().port().mtu as usize,
            info: DatagramInfo {
                transport: Transport::Verbs,
                passed_over: None,
                device: Some(port.device().port().device.clone()),
                gid_index: Some(port.gid().index),
                io: None,
            },
            carrier: Carrier::Ud(port),
        }),
        Err(reason) if named || sockets.is_err() => Err(Error::resources(reason)),
        Err(reason) => open_udp(settings, node, reason),
    }
}

fn open_udp(settings: &Builder, node: Option<usize>, passed_over: String) -> Result<Opened> {
    let listen = settings.listen;
    let bound = Udp::bind(listen).and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (mut local, socket) = bound.map_err(|error| {
        Error::resources(format!(
            "cannot listen on {listen}: {error}; choose another address or port"
        ))
    })?;
    let udp = Udp::open(socket, node, settings.io)
        .map_err(|error| Error::new(ErrorKind::Unsupported, error))?;
    if local.ip().is_unspecified() {
        local = SocketAddr::new(host::own_ips(local.is_ipv6())[0], local.port());
    }
    let ip = local.ip().to_canonical();
    let interface = if ip.is_loopback() { Some("lo".into()) } else { host::interface_with(ip) };
    let mtu = interface.and_then(|name| udp.mtu_of(&name)).unwrap_or(ETHERNET_MTU);
    let headers = if ip.is_ipv4() { 20 + 8 } else { 40 + 8 };
    Ok(Opened {
        address: host::advertised(settings, local).into(),
        max_len: mtu.saturating_sub(headers).min(Udp::MAX_LEN),
        info: DatagramInfo {
            transport: Transport::Tcp,
            passed_over: Some(passed_over),
            device: None,
            gid_index: None,
            io: Some(udp.io().clone()),
        },
        carrier: Carrier::Udp(udp),
    })
}

/// What became of a datagram that was offered to a carrier.
pub(super) enum Offer {
    NoRoom,
    Left,
    /// It has left once [`Carrier::sent`] is above this.
    Queued(u64),
}

impl Carrier {
    /// Takes a copy of a datagram that fits. Only one that is `watched` is sure to be seen leaving.
    #[inline]
    pub(super) fn send(
        &mut self,
        to: &DatagramAddress,
        bytes: &[u8],
        watched: bool,
    ) -> Result<Offer> {
        match (self, &to.0) {
            (Self::Ud(port), Place::Ud(peer)) => match port.send(peer, bytes, watched) {
                Ok(number) => Ok(number.map_or(Offer::NoRoom, Offer::Queued)),
                Err(error) => Err(Error::new(ErrorKind::NotSent, error)),
            },
            (Self::Udp(udp), &Place::Udp(address)) => match udp.send(address, bytes) {
                Ok(taken) => Ok(if taken { Offer::Left } else { Offer::NoRoom }),
                Err(error) => Err(Error::new(
                    ErrorKind::NotSent,
                    format!(
                        "cannot send to {address}: {error}; check the route to it from the \
                         address that this endpoint listens on"
                    ),
                )),
            },
            (Self::Ud(_), Place::Udp(_)) => Err(mismatch("UDP", "UD")),
            (Self::Udp(_), Place::Ud(_)) => Err(mismatch("UD", "UDP")),
        }
    }

    #[inline]
    pub(super) fn ring(&mut self) {
        if let Self::Ud(port) = self {
            port.ring();
        }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        if let Self::Ud(port) = self { port.sent() } else { 0 }
    }

    /// Passes on at most `most` datagrams: the sender, the bytes that were kept, and the whole length.
    #[inline]
    pub(super) fn receive(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(Option<DatagramAddress>, &[u8], usize),
    ) -> Result<(), String> {
        match self {
            Self::Ud(port) => port.receive(most, |peer, bytes| {
                deliver(peer.map(|peer| DatagramAddress(Place::Ud(peer))), bytes, bytes.len());
            }),
            Self::Udp(udp) => udp
                .receive(most, |from, bytes, len| deliver(Some(from.into()), bytes, len))
                .map_err(|error| format!("cannot receive on UDP: {error}")),
        }
    }

    /// After an error from `receive`, whether it will work again.
    pub(super) fn recovers(&self) -> bool {
        matches!(self, Self::Ud(port) if port.broken().is_none())
    }

    pub(super) fn dropped(&self) -> u64 {
        if let Self::Udp(udp) = self { udp.dropped() } else { 0 }
    }
}

#[cold]
fn mismatch(theirs: &str, ours: &str) -> Error {
    Error::invalid(format!(
        "the address is on {theirs} and this endpoint on {ours}; open both with the same transports"
    ))
}
