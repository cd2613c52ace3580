//! Handing a link's connections to its context. Each end says `Ready` once it can receive.
//!
//! A link has a lane for frames, and on TCP may get a second for bulk data.

use super::links::Setup;
use super::message::{self, Message};
use super::{Conn, Control, Network, Role};
use crate::Transport;
use crate::mailbox::{Connection, Mail, OpenLink, Stream, Ticket};

#[derive(Default)]
pub(super) struct Lane {
    started: bool,
    /// Whether the other end has said `Ready`.
    pub(super) ready: bool,
    finished: bool,
}

/// A connection that is becoming one of a link's sockets.
pub(super) struct Joining {
    pub(super) ticket: Ticket,
    pub(super) bulk: bool,
    pub(super) remote: std::net::SocketAddr,
}

impl<N: Network> Control<N> {
    pub(super) fn dial_lane(&mut self, ticket: Ticket, bulk: bool) {
        let Some(link) = self.links.get_mut(&ticket).filter(|link| link.dials) else { return };
        let (Some(theirs), Some(remote)) = (link.theirs, self.sessions[&link.incarnation].listener)
        else {
            return;
        };
        if std::mem::replace(&mut link.lanes[usize::from(bulk)].started, true) {
            return;
        }
        self.await_peer(ticket, true);
        let (id, hello) = (self.network.dial(remote), Message::Lane { ticket: theirs, bulk });
        self.conns.insert(id, Conn::new(Role::Lane(Box::new(Joining { ticket, bulk, remote }))));
        self.network.send(id, &[message::preamble(), hello.encode()].concat());
        self.network.release(id);
    }

    /// Both contexts ask, as each meets its first bulk transfer. Only the dialling end acts.
    pub(super) fn want_bulk_lane(&mut self, ticket: Ticket) {
        self.dial_lane(ticket, true);
    }

    /// Whether a stranger's ticket admits it as one of a link's sockets. Each is admitted once.
    pub(super) fn expects_lane(&mut self, ticket: Ticket, bulk: bool) -> bool {
        let link = self.links.get_mut(&ticket).filter(|link| link.offered && !link.dials);
        link.is_some_and(|link| {
            !std::mem::replace(&mut link.lanes[usize::from(bulk)].started, true)
        })
    }

    pub(super) fn on_lane(&mut self, ticket: Ticket, bulk: bool, stream: Stream) {
        if let Some(link) = self.links.get_mut(&ticket) {
            link.setup().streams[usize::from(bulk)] = Some(stream);
            self.advance(ticket);
        }
    }

    pub(super) fn on_ready(&mut self, incarnation: u64, ticket: Ticket, bulk: bool) {
        if let Some(link) = self.link_of(incarnation, ticket) {
            link.lanes[usize::from(bulk)].ready = true;
            self.advance(ticket);
        }
    }

    pub(super) fn finish_lanes(&mut self, ticket: Ticket) {
        [false, true].into_iter().for_each(|bulk| self.finish_lane(ticket, bulk));
        if let Some(link) = self.links.get_mut(&ticket).filter(|link| link.lanes[0].finished) {
            link.setup.take_if(|it| it.deadline.is_none() && it.streams[1].is_none());
        }
    }

    /// Lets the context use a lane once both ends have it. The dialling end waits for `Ready`, so
    /// that the other control thread never reads a context's bytes.
    fn finish_lane(&mut self, ticket: Ticket, bulk: bool) {
        let Some(link) = self.links.get_mut(&ticket) else { return };
        let (Some(transport), Some(setup)) = (link.transport, &mut link.setup) else { return };
        let (context, dials) = (link.local, link.dials);
        let (lane, stream) =
            (&mut link.lanes[usize::from(bulk)], &mut setup.streams[usize::from(bulk)]);
        let complete = match transport {
            Transport::Shm | Transport::Verbs => lane.ready && !bulk,
            Transport::Tcp => stream.is_some() && (lane.ready || !dials) && (link.opened || !bulk),
        };
        if !complete || std::mem::replace(&mut lane.finished, true) {
            return;
        }
        let stream = stream.take().filter(|_| transport == Transport::Tcp);
        self.await_peer(ticket, false);
        if let Some(stream) = stream {
            match bulk {
                true => self.tell(context, Mail::BulkLane { ticket, stream }),
                false => self.open(ticket, Connection::Tcp(stream)),
            }
            if !dials {
                self.say_ready(ticket, bulk);
            }
        }
        if !bulk {
            self.tell(context, Mail::LinkReady { ticket });
        }
    }

    pub(super) fn say_ready(&mut self, ticket: Ticket, bulk: bool) {
        let link = &self.links[&ticket];
        let theirs = link.theirs.expect("both offers are in");
        self.say(link.incarnation, &Message::Ready { ticket: theirs, bulk });
    }

    pub(super) fn open(&mut self, ticket: Ticket, connection: Connection) {
        let link = self.links.get_mut(&ticket).expect("it is being set up");
        let Some(Setup {
            ours: Some(ours),
            theirs: Some(theirs),
            info,
            nic_atomics,
            early_trades,
            ..
        }) = link.setup.as_deref_mut()
        else {
            unreachable!("both offers are in");
        };
        let session = self.sessions.get_mut(&link.incarnation).expect("the session is open");
        session.add_to_audience(link.local);
        link.opened = true;
        let open = OpenLink {
            peer: session.known.clone(),
            remote: session.name_of(link.remote),
            ticket,
            connection,
            info: info.take().expect("the transport is chosen"),
            nic_atomics: *nic_atomics,
            credit: theirs.credit,
            granted: ours.granted,
        };
        let (incarnation, context, early_trades) =
            (link.incarnation, link.local, std::mem::take(early_trades));
        self.tell_of(incarnation, context, Mail::LinkOpen(Box::new(open)));
        for (handle, key) in early_trades {
            self.on_trade(incarnation, ticket, handle, key);
        }
    }
}
