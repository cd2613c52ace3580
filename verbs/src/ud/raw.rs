//! A UD queue pair that carries its user's bytes and nothing else, to and from anyone.
//!
//! It has its device to itself, and no other thread, so it reads the device's events as it polls.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_transport::Port as _;

use super::address::Path;
use super::cache::Cache;
use super::{LINK_KEY, State, Ud, UdAddress, UdPeer};
use crate::route::Class;
use crate::{Device, DeviceEvent, Error, Gid, GidKind};

/// Reading the events is a system call, so it is done this many milliseconds apart.
const EVENT_PERIOD_MS: i64 = 100;
const POLLS_A_READING: u8 = 32;
const MOST_RESTARTS: u32 = 16;
/// How long a dropped port gives the NIC to send what it has.
const LINGER: Duration = Duration::from_millis(2);

/// A port for raw datagrams.
pub struct RawUd {
    ud: Ud,
    cache: Cache,
    /// The GID in its own name.
    gid: Gid,
    /// Whether the user chose that GID.
    pinned: bool,
    events_due_ms: i64,
    polls: u8,
}

impl RawUd {
    /// The most peers whose address handles it keeps.
    pub const CACHED_PEERS: usize = 4096;

    /// Opens a port that exchanges datagrams with those of the same Q_Key. Its GID is the one that
    /// the device was opened with, or else the best, and of those one whose address is `near`.
    ///
    /// # Panics
    ///
    /// If `key` is that of reliable links, or has its high bit set.
    pub fn open(
        device: &Arc<Device>,
        node: Option<usize>,
        key: u32,
        near: Option<IpAddr>,
    ) -> Result<Self, Error> {
        assert!(key != LINK_KEY && key >> 31 == 0, "the Q_Key {key:#x} is reserved");
        let is_near = |gid: &Gid| Some(gid.address()) == near;
        let gid = allowed_gids(device).min_by_key(|gid| (!is_near(gid), Class::of(gid)));
        let gid = *gid.expect("the port was chosen for having such a GID");
        Ok(Self {
            ud: Ud::with_key(device, node, 1, key)?,
            cache: Cache::new(Self::CACHED_PEERS),
            gid,
            pinned: device.gid_index.is_some() || is_near(&gid),
            events_due_ms: 0,
            polls: 0,
        })
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.ud.pair.queues.device
    }

    /// The GID in its name.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// What peers send to.
    pub fn name(&self) -> UdPeer {
        let port = &self.device().port;
        UdPeer {
            kind: self.gid.kind,
            lid: if port.ethernet { 0 } else { port.lid },
            gid: if port.ethernet || port.needs_grh || self.pinned {
                self.gid.raw
            } else {
                [0; 16]
            },
            number: self.ud.pair.number,
        }
    }

    /// Why the port will never work again.
    #[inline]
    pub fn broken(&self) -> Option<&'static str> {
        let stuck =
            (self.ud.failed_restarts >= MOST_RESTARTS).then_some("the queue pair cannot restart");
        self.device().broken.get().copied().or(stuck)
    }

    /// Queues a copy of at most the MTU for the next [`ring`](Self::ring), and returns its number, or
    /// `None` if there is no room until after a poll. [`sent`](Self::sent) passes that number as soon
    /// as it can only if the send is `watched`. The first send to a peer can block while the kernel
    /// resolves the path.
    #[inline]
    pub fn send(&mut self, to: &UdPeer, bytes: &[u8], watched: bool) -> Result<Option<u64>, Error> {
        assert!(bytes.len() <= self.ud.mtu, "a datagram fits the MTU");
        let (device, own) = (&self.ud.pair.queues.device, (self.gid, self.pinned));
        let address =
            self.cache.get(to, || UdAddress::along(device, path(device, own, to)?, to.number))?;
        let Some(packet) = self.ud.queue(address, bytes.len()) else { return Ok(None) };
        packet.copy_from_slice(bytes);
        if watched {
            self.ud.sends.signal_next();
        }
        Ok(Some(self.ud.sends.queued - 1))
    }

    /// Starts what is queued.
    #[inline]
    pub fn ring(&mut self) {
        self.ud.ring();
    }

    /// The sends whose numbers are below this have left.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.ud.sends.done
    }

    /// Passes on at most `most` datagrams, each with its sender if the header names one. After an
    /// error, anything in flight is lost; the port then works again unless it is
    /// [`broken`](Self::broken).
    #[inline]
    pub fn receive(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(Option<UdPeer>, &[u8]),
    ) -> Result<(), String> {
        self.polls = self.polls.wrapping_add(1);
        let is_due =
            self.polls.is_multiple_of(POLLS_A_READING) && coarse_ms() >= self.events_due_ms;
        if is_due || !matches!(self.ud.state, State::Working) {
            self.events_due_ms = coarse_ms() + EVENT_PERIOD_MS;
            self.read_events();
        }
        let ethernet = self.device().port.ethernet;
        let polled = self.ud.poll(most, |done, header, payload| {
            deliver(UdPeer::of(done, header, ethernet), payload);
        });
        polled.map(drop)
    }

    #[cold]
    fn read_events(&self) {
        let name = &self.device().handle.name;
        for event in self.device().read_events() {
            match event {
                DeviceEvent::PortDown => tracing::warn!("{name}'s port is down; check its link"),
                DeviceEvent::PortUp => tracing::info!("{name}'s port is up"),
                DeviceEvent::Failed(_) => {}
            }
        }
    }
}

impl Drop for RawUd {
    fn drop(&mut self) {
        self.ud.sends.signal_next();
        self.ring();
        let start = Instant::now();
        while self.sent() < self.ud.sends.queued
            && start.elapsed() < LINGER
            && self.receive(usize::MAX, |_, _| {}).is_ok()
        {
            std::thread::yield_now();
        }
    }
}

fn allowed_gids(device: &Device) -> impl Iterator<Item = &Gid> {
    device.port.gids.iter().filter(|gid| device.gid_index.is_none_or(|index| index == gid.index))
}

/// The path to `peer`, from a GID of its class: our own if that was chosen for us, else the nearest.
#[cold]
fn path(device: &Device, (own, pinned): (Gid, bool), peer: &UdPeer) -> Result<Path, Error> {
    let (port, name) = (&device.port, &device.handle.name);
    let refuse = |text: &str| Error::NoPath(format!("{name} cannot reach that address: {text}"));
    if port.ethernet == (peer.kind == GidKind::InfiniBand) {
        return Err(refuse("one is InfiniBand and the other RoCE; name another device"));
    }
    if !port.ethernet && peer.gid == [0; 16] {
        return match port.needs_grh {
            true => Err(refuse("this port needs a GID for it; give the peer a gid_index")),
            false => Ok(Path { lid: peer.lid, gids: None }),
        };
    }
    let class = Class::of(&Gid { index: 0, kind: peer.kind, raw: peer.gid });
    let distance = |gid: &Gid| {
        128 - (u128::from_be_bytes(gid.raw) ^ u128::from_be_bytes(peer.gid)).leading_zeros()
    };
    let gid = allowed_gids(device)
        .filter(|gid| Class::of(gid) == class)
        .min_by_key(|&gid| (!(pinned && *gid == own), distance(gid), *gid != own))
        .ok_or_else(|| refuse("their RoCE or IP versions differ; choose another gid_index"))?;
    Ok(Path { lid: peer.lid, gids: Some((gid.index, gid.raw, peer.gid)) })
}

/// The time at the kernel's last tick, which costs a few loads to read.
#[inline]
fn coarse_ms() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}
