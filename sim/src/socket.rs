//! Sockets and listeners that never block.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;

use crate::connection::{Connection, End, Segment};
use crate::{Machine, Network, Traffic};

const FIRST_FREE_PORT: u16 = 32768;
const OPENING_LEN: usize = 4096;

/// Takes connections at one address.
pub struct Listener {
    network: Network,
    address: SocketAddr,
    id: u64,
}

impl Listener {
    /// Listens on a machine's `port`, or on a free one if that is zero.
    pub fn bind(network: &Network, machine: Machine, port: u16) -> io::Result<Self> {
        let mut state = network.lock();
        let ports = if port == 0 { FIRST_FREE_PORT..=u16::MAX } else { port..=port };
        let address = ports
            .map(|port| SocketAddr::new(machine.ip(), port))
            .find(|address| !state.listeners.contains_key(address))
            .ok_or(ErrorKind::AddrInUse)?;
        state.last_id += 1;
        let id = state.last_id;
        state.listeners.insert(address, (id, VecDeque::new()));
        Ok(Self { network: network.clone(), address, id })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next connection, and where it comes from.
    pub fn accept(&self) -> Option<(Socket, SocketAddr)> {
        let mut state = self.network.lock();
        let (_, backlog) = state.listeners.get_mut(&self.address).filter(|it| it.0 == self.id)?;
        let id = backlog.pop_front()?;
        let remote = state.connections[&id].ends[0].address;
        Some((Socket { network: self.network.clone(), id, side: 1 }, remote))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut state = self.network.lock();
        if state.listeners.get(&self.address).is_some_and(|(id, _)| *id == self.id) {
            state.stop_listening(self.address);
        }
    }
}

/// One end of a connection.
pub struct Socket {
    network: Network,
    id: u64,
    side: usize,
}

impl Socket {
    /// Starts to connect. Bytes may be written at once. An address that no machine has never answers.
    pub fn dial(network: &Network, from: Machine, to: SocketAddr) -> Self {
        let mut state = network.lock();
        state.last_id += 1;
        let (id, due) = (state.last_id, state.due());
        let mut ours = End::new(Some(from), SocketAddr::new(from.ip(), 1 | id as u16), true);
        ours.outgoing.push_back((due, Segment::Open));
        let ends = [ours, End::new(state.machine_at(to.ip()), to, false)];
        let (traffic, buffer_len) = (Traffic::Control, usize::MAX);
        state.connections.insert(id, Connection { ends, traffic, bulk: false, buffer_len });
        state.moving.insert(id);
        Self { network: network.clone(), id, side: 0 }
    }

    fn with<T>(&self, body: impl FnOnce(&mut End) -> T) -> T {
        let mut state = self.network.lock();
        body(&mut state.connections.get_mut(&self.id).expect("it is held").ends[self.side])
    }

    /// Names it in the network's [alerts](Network::take_alerts).
    pub fn set_label(&self, label: usize) {
        self.with(|end| end.label = label);
    }

    /// This end's address.
    pub fn address(&self) -> SocketAddr {
        self.with(|end| end.address)
    }

    /// Makes it one of a link's connections, with buffers of a size that chance picks.
    pub(crate) fn carry_data(&self, bulk: bool) {
        let mut state = self.network.lock();
        let buffer_len = [700, 9000, 64 << 10, 1 << 20][state.rng.usize(..4)];
        let buffer_len = if bulk { buffer_len.max(4096) } else { buffer_len };
        let connection = state.connections.get_mut(&self.id).expect("it is held");
        (connection.traffic, connection.bulk) = (Traffic::Data, bulk);
        connection.buffer_len = buffer_len;
    }

    /// Sends as many of the bytes as there is room for, in up to three pieces.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.network.lock();
        let pieces = [1, 1, 2, 3][state.rng.usize(..4)];
        let cuts: Vec<_> = (0..pieces).map(|_| (state.rng.usize(..256), state.due())).collect();
        let connection = state.connections.get_mut(&self.id).expect("it is held");
        let (end, is_data) = (&mut connection.ends[self.side], connection.traffic == Traffic::Data);
        if end.shut || end.failure.is_some() {
            return Err(end.failure.unwrap_or(ErrorKind::BrokenPipe).into());
        }
        let room = connection.buffer_len.saturating_sub((end.written - end.taken) as usize);
        let len = bytes.len().min(room);
        let mut rest = &bytes[..len];
        for (piece, (share, due)) in (1..).zip(cuts).filter(|_| len > 0) {
            let (front, back) = match piece == pieces {
                true => (rest, &[][..]),
                false => rest.split_at(rest.len() * share / 256),
            };
            end.outgoing.push_back((due, Segment::Bytes(front.to_vec())));
            rest = back;
        }
        end.written += len as u64;
        if !is_data && end.opening.len() < OPENING_LEN {
            end.opening.extend_from_slice(bytes);
        }
        state.activity += u64::from(is_data && len > 0);
        state.moving.insert(self.id);
        Ok(len)
    }

    /// Takes what has arrived. Zero means the end of the stream.
    pub fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        self.with(|end| match end.failure {
            _ if !end.unread.is_empty() => end.unread.read(bytes),
            _ if end.ended => Ok(0),
            Some(kind) => Err(kind.into()),
            None if end.shut => Ok(0),
            None => Err(ErrorKind::WouldBlock.into()),
        })
    }

    /// Appends all that has arrived to `bytes`, up to `most`, and otherwise behaves as `read`.
    pub fn read_into(&self, bytes: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let (start, len) = (bytes.len(), self.with(|end| end.unread.make_contiguous().len()));
        bytes.resize(start + len.min(most), 0);
        self.read(&mut bytes[start..])
    }

    /// Whether a read would return something other than `WouldBlock`.
    pub(crate) fn is_readable(&self) -> bool {
        self.with(|end| end.has_news() || end.shut)
    }

    /// The bytes that have been written, and those of them that the other host has taken.
    pub(crate) fn progress(&self) -> (u64, u64) {
        self.with(|end| (end.written, end.taken))
    }

    /// Sends and takes no more. What has arrived can still be read.
    pub(crate) fn shut_down(&self) {
        self.network.lock().shut(self.id, self.side, false);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.lock().release(self.id, self.side);
    }
}
