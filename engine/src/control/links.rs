//! Setting up a link between two contexts, and ending it.
//!
//! Both ends do the same. Each sends one offer, when its own context asks or the other's offer
//! comes, so two ends that ask at once simply pair up. With both offers in hand they reach the same
//! choice of transport. Each hands its end to its context, and says `Ready` once it can receive.

use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_verbs::UdOffer;

use super::kinds::Offered;
use super::message::{self, LinkOffer, Message, Reason};
use super::{Conn, ContextState, Control, Network, Role};
use crate::mailbox::{Connection, MAX_UNREAD, Mail, OpenLink, Stream, Ticket, lock};
use crate::{LinkInfo, LinkKind, Peer, Target, Transport};

pub(super) const CONTEXT_CLOSED: &str = "the context has closed";

const SET_UPS_A_TURN: usize = 8;

pub(super) struct Link {
    pub(super) incarnation: u64,
    pub(super) local: u16,
    remote: u16,
    pub(super) ours: Option<Ours>,
    pub(super) their_port: Option<Result<UdOffer, Reason>>,
    pub(super) theirs: Option<LinkOffer>,
    /// The transport, once both offers are in.
    info: Option<LinkInfo>,
    /// Whether this end opens a TCP link's sockets.
    dials: bool,
    /// The socket for frames, and the one for bulk data.
    pub(super) lanes: [Lane; 2],
    /// Whether the context has asked for it, and whether it waits for its turn to be set up.
    asked: bool,
    queued: bool,
    /// Whether the context has been given its end.
    pub(super) opened: bool,
    nic_atomics: bool,
    /// When what the other end owes us is overdue.
    deadline: Option<Duration>,
    /// The trades that the other end has not answered.
    pub(super) trades: usize,
    /// The handles and keys of those that it sent before this end had opened.
    pub(super) early_trades: Vec<(u64, u64)>,
}

pub(super) struct Ours {
    granted: u32,
    can_dial: bool,
    pub(super) verbs: Offered,
    tcp: Result<(), String>,
}

#[derive(Default)]
pub(super) struct Lane {
    started: bool,
    stream: Option<Stream>,
    /// Whether the other end has said `Ready`.
    pub(super) ready: bool,
    finished: bool,
}

impl<N: Network> Control<N> {
    pub(super) fn link_of(&mut self, incarnation: u64, ticket: Ticket) -> Option<&mut Link> {
        self.links.get_mut(&ticket).filter(|link| link.incarnation == incarnation)
    }

    fn add_link(&mut self, incarnation: u64, local: u16, remote: u16) -> Ticket {
        let ticket = Ticket::from_le_bytes(self.shared.platform.random());
        let session = self.sessions.get_mut(&incarnation).expect("the session is open");
        session.links.entry((local, remote)).or_default().push(ticket);
        let (ours, theirs, info, dials, lanes, opened, nic_atomics, deadline, trades) =
            Default::default();
        let link = Link {
            incarnation,
            local,
            remote,
            asked: false,
            queued: false,
            their_port: None,
            early_trades: Vec::new(),
            ours,
            theirs,
            info,
            dials,
            lanes,
            opened,
            nic_atomics,
            deadline,
            trades,
        };
        self.links.insert(ticket, link);
        ticket
    }

    pub(super) fn want_link(&mut self, context: u16, identity: Peer, remote: u16) {
        let incarnation =
            lock(&self.shared.peers).get(identity).and_then(|entry| entry.incarnation);
        let Some((incarnation, session)) =
            incarnation.and_then(|it| Some((it, self.sessions.get_mut(&it)?)))
        else {
            let refused =
                Mail::LinkRefused { identity, remote, reason: "the peer is lost".to_owned() };
            return self.tell_after_grace(incarnation.unwrap_or(0), context, refused);
        };
        session.audience.insert(context);
        let remote = remote.min(session.contexts);
        if !session.links.contains_key(&(context, remote)) {
            let ticket = self.add_link(incarnation, context, remote);
            self.advance(ticket);
        }
        for ticket in &self.sessions[&incarnation].links[&(context, remote)] {
            self.links.get_mut(ticket).expect("it is listed").asked = true;
        }
    }

    pub(super) fn on_offer(&mut self, incarnation: u64, offer: LinkOffer) -> Result<(), String> {
        let session = &self.sessions[&incarnation];
        if usize::from(offer.to) >= self.contexts.len() || offer.from > session.contexts {
            return Err("it asked for a link to a context that does not exist".to_owned());
        }
        // A context's link to itself is two links here, and an offer never pairs with itself.
        let tickets = session.links.get(&(offer.to, offer.from)).into_iter().flatten().copied();
        let existing = tickets.clone().find(|&ticket| ticket != offer.ticket);
        let unpaired = existing.filter(|ticket| self.links[ticket].theirs.is_none());
        let ticket = match (offer.answers, unpaired) {
            (None, None) if existing.is_some() || tickets.count() > 1 => {
                return Err("it asked for the same link twice".to_owned());
            }
            (None, None) => self.add_link(incarnation, offer.to, offer.from),
            (answers, Some(ticket)) if answers.is_none_or(|answered| answered == ticket) => ticket,
            (answers, _) => {
                let (ticket, ours) = (Some(offer.ticket), answers.unwrap_or(0));
                self.say(
                    incarnation,
                    &Message::CloseLink {
                        ticket,
                        ours,
                        reason: Reason::new("it was withdrawn"),
                        orderly: true,
                    },
                );
                return Ok(());
            }
        };
        self.links.get_mut(&ticket).expect("it is listed").theirs = Some(offer);
        self.advance(ticket);
        Ok(())
    }

    pub(super) fn advance_links(&mut self, test: impl Fn(&Link) -> bool) {
        let tickets = self.links.iter().filter(|(_, link)| test(link)).map(|(&ticket, _)| ticket);
        tickets.collect::<Vec<_>>().into_iter().for_each(|ticket| self.advance(ticket));
    }

    pub(super) fn advance_session_links(&mut self, incarnation: u64) {
        let tickets: Vec<_> =
            self.sessions[&incarnation].links.values().flatten().copied().collect();
        tickets.into_iter().for_each(|ticket| self.advance(ticket));
    }

    /// Takes every step that a link is ready for. The slow ones wait for their turn.
    pub(super) fn advance(&mut self, ticket: Ticket) {
        match self.links.get_mut(&ticket) {
            Some(Link { info: Some(_), .. }) => self.finish_lanes(ticket),
            Some(link) if !link.queued => {
                link.queued = true;
                self.setting_up.push_back(ticket);
            }
            _ => {}
        }
    }

    /// Making a queue pair takes milliseconds, so only a few are made between two heartbeats.
    pub(super) fn set_up_links(&mut self) {
        let mut left = SET_UPS_A_TURN;
        while left > 0
            && let Some(ticket) = self.setting_up.pop_front()
        {
            let Some(link) = self.links.get_mut(&ticket) else { continue };
            (link.queued, left) = (false, left - 1);
            match self.offer(ticket).and_then(|()| self.choose(ticket)) {
                Ok(()) => self.finish_lanes(ticket),
                Err(reason) => self.close_link(ticket, &reason),
            }
        }
    }

    fn finish_lanes(&mut self, ticket: Ticket) {
        [false, true].into_iter().for_each(|bulk| self.finish_lane(ticket, bulk));
    }

    fn offer(&mut self, ticket: Ticket) -> Result<(), String> {
        let Some(link) = self.links.get(&ticket).filter(|link| link.ours.is_none()) else {
            return Ok(());
        };
        // A new round needs the peer's answer, which brings us back here.
        if self.choose_again(link.incarnation) {
            return Ok(());
        }
        let link = self.links.get_mut(&ticket).expect("it was just seen");
        let (session, desk) =
            (&self.sessions[&link.incarnation], &self.shared.desks[usize::from(link.local)]);
        let (route, tcp) = match (
            &session.choice.verbs,
            &session.choice.tcp,
            &self.contexts[usize::from(link.local)],
        ) {
            (.., ContextState::Closed) => return Err(CONTEXT_CLOSED.to_owned()),
            // Its windows' keys exist only once it is open, so this key is stale.
            (.., ContextState::Unopened)
                if usize::from(link.local) == self.shared.settings.context_count() =>
            {
                return Err(
                    "there is no background context, so the window's key is stale".to_owned()
                );
            }
            (Some(route), Some(tcp), ContextState::Open(_)) => (route.clone(), tcp.clone()),
            _ => return Ok(()),
        };
        if desk.mail.len() > MAX_UNREAD {
            return Err("the context has not polled for a long time".to_owned());
        }
        let receives = self.shared.settings.has_rx_half(link.local);
        let granted = if receives { desk.budget.first_grant() } else { Some(0) };
        let granted =
            granted.ok_or("the context is full of unmatched messages from peers that have left")?;
        let (context, incarnation, can_dial) =
            (link.local, link.incarnation, session.listener.is_some());
        let verbs = self.offer_verbs(context, incarnation, route);
        let link = self.links.get_mut(&ticket).expect("it was just seen");
        let offer = LinkOffer {
            ticket,
            answers: link.theirs.as_ref().map(|theirs| theirs.ticket),
            from: link.local,
            to: link.remote,
            credit: granted,
            queue_pair: verbs.rc.as_ref().map(|pair| pair.offer()).map_err(Reason::new),
            can_dial,
            datagrams: verbs.ud.as_ref().map(drop).map_err(Reason::new),
        };
        link.ours = Some(Ours { granted, can_dial, verbs, tcp });
        self.say(incarnation, &Message::Link(offer));
        Ok(())
    }

    fn choose(&mut self, ticket: Ticket) -> Result<(), String> {
        let deadline = self.now + self.timeout();
        let Some(link) = self.links.get_mut(&ticket).filter(|link| link.info.is_none()) else {
            return Ok(());
        };
        if link.ours.is_some() && link.theirs.is_some() {
            link.deadline.get_or_insert(deadline);
        }
        let Some(verdict) = self.choose_kind(ticket)? else { return Ok(()) };
        let link = self.links.get_mut(&ticket).expect("it is being set up");
        let (Some(ours), Some(theirs)) = (&link.ours, &link.theirs) else { return Ok(()) };
        let session = self.sessions.get_mut(&link.incarnation).expect("the session is open");
        let target =
            Target { peer: session.known.identity, context: Some(session.name_of(link.remote)) };
        let (transport, (kind, passed_over, device, gid_index, mtu)) =
            (Transport::Tcp, Default::default());
        let mut info = LinkInfo { target, transport, kind, passed_over, device, gid_index, mtu };
        let connection = match (verdict, &ours.tcp, &self.shared.device) {
            (Ok((connection, route)), _, Ok(device)) => {
                let is_rc = matches!(connection, Connection::Rc(_));
                link.nic_atomics = is_rc && route.atomics;
                (info.transport, info.device) =
                    (Transport::Verbs, Some(device.port().device.clone()));
                info.kind = Some(if is_rc { LinkKind::Rc } else { LinkKind::Ud });
                (info.gid_index, info.mtu) = (Some(route.gid.index), Some(route.mtu));
                Some(connection)
            }
            (Err(verbs), Err(tcp), _) => {
                return Err(format!(
                    "no transport reaches it: not verbs ({verbs}), nor TCP ({tcp})"
                ));
            }
            (verdict, ..) => {
                info.passed_over.extend(verdict.err().map(|reason| (Transport::Verbs, reason)));
                None
            }
        };
        if session.choice.logged.replace(info.transport) != Some(info.transport) {
            log_choice(&session.known.name, &info, self.shared.device.is_ok());
        }
        link.dials =
            connection.is_none() && ours.can_dial && (!theirs.can_dial || ticket < theirs.ticket);
        (link.info, link.deadline) = (Some(info), Some(deadline));
        match connection {
            Some(connection) => {
                self.open(ticket, connection);
                self.say_ready(ticket, false);
            }
            None => self.dial_lane(ticket, false),
        }
        Ok(())
    }

    fn dial_lane(&mut self, ticket: Ticket, bulk: bool) {
        let Some(link) = self.links.get_mut(&ticket).filter(|link| link.dials) else { return };
        let (Some(theirs), Some(remote)) =
            (&link.theirs, self.sessions[&link.incarnation].listener)
        else {
            return;
        };
        if std::mem::replace(&mut link.lanes[usize::from(bulk)].started, true) {
            return;
        }
        link.deadline = Some(self.now + self.shared.settings.timeout);
        let (id, hello) =
            (self.network.dial(remote), Message::Lane { ticket: theirs.ticket, bulk });
        self.conns.insert(
            id,
            Conn { role: Role::Lane { ticket, bulk }, reader: Default::default(), remote },
        );
        self.network.send(id, &[message::preamble(), hello.encode()].concat());
        self.network.release(id);
    }

    /// Both contexts ask, as each meets its first bulk transfer. Only the dialling end acts.
    pub(super) fn want_bulk_lane(&mut self, ticket: Ticket) {
        self.dial_lane(ticket, true);
    }

    /// Whether a stranger's ticket admits it as one of a link's sockets. Each is admitted once.
    pub(super) fn expects_lane(&mut self, ticket: Ticket, bulk: bool) -> bool {
        let link = self.links.get_mut(&ticket).filter(|link| link.ours.is_some() && !link.dials);
        link.is_some_and(|link| {
            !std::mem::replace(&mut link.lanes[usize::from(bulk)].started, true)
        })
    }

    pub(super) fn on_lane(&mut self, ticket: Ticket, bulk: bool, stream: Stream) {
        if let Some(link) = self.links.get_mut(&ticket) {
            link.lanes[usize::from(bulk)].stream = Some(stream);
            self.advance(ticket);
        }
    }

    pub(super) fn on_ready(&mut self, incarnation: u64, ticket: Ticket, bulk: bool) {
        if let Some(link) = self.link_of(incarnation, ticket) {
            link.lanes[usize::from(bulk)].ready = true;
            self.advance(ticket);
        }
    }

    /// Lets the context use a lane once both ends have it. The dialling end waits for `Ready`, so
    /// that the other control thread never reads a context's bytes.
    fn finish_lane(&mut self, ticket: Ticket, bulk: bool) {
        let Some(link) = self.links.get_mut(&ticket) else { return };
        let Some(transport) = link.info.as_ref().map(|info| info.transport) else { return };
        let (context, dials, lane) = (link.local, link.dials, &mut link.lanes[usize::from(bulk)]);
        let complete = match transport {
            Transport::Verbs => lane.ready && !bulk,
            Transport::Tcp => {
                lane.stream.is_some() && (lane.ready || !dials) && (link.opened || !bulk)
            }
        };
        if !complete || std::mem::replace(&mut lane.finished, true) {
            return;
        }
        link.deadline = None;
        if let Some(stream) = lane.stream.take().filter(|_| transport == Transport::Tcp) {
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

    fn say_ready(&mut self, ticket: Ticket, bulk: bool) {
        let link = &self.links[&ticket];
        let theirs = link.theirs.as_ref().expect("both offers are in").ticket;
        self.say(link.incarnation, &Message::Ready { ticket: theirs, bulk });
    }

    fn open(&mut self, ticket: Ticket, connection: Connection) {
        let link = self.links.get_mut(&ticket).expect("it is being set up");
        let (Some(ours), Some(theirs), Some(info)) = (&link.ours, &link.theirs, link.info.clone())
        else {
            unreachable!("both offers are in");
        };
        let session = self.sessions.get_mut(&link.incarnation).expect("the session is open");
        session.audience.insert(link.local);
        link.opened = true;
        let (peer, remote, credit, granted) =
            (session.known.clone(), session.name_of(link.remote), theirs.credit, ours.granted);
        let nic_atomics = link.nic_atomics;
        let open =
            OpenLink { peer, remote, ticket, connection, info, nic_atomics, credit, granted };
        let (incarnation, context) = (link.incarnation, link.local);
        let early_trades = std::mem::take(&mut link.early_trades);
        self.tell_of(incarnation, context, Mail::LinkOpen(Box::new(open)));
        for (handle, key) in early_trades {
            self.on_trade(incarnation, ticket, handle, key);
        }
    }

    /// Ends a link from this side, for a fault.
    pub(super) fn close_link(&mut self, ticket: Ticket, reason: &str) {
        self.end_link(ticket, reason, false);
    }

    pub(super) fn end_link(&mut self, ticket: Ticket, reason: &str, orderly: bool) {
        if let Some(link) = self.links.get(&ticket) {
            let theirs = link.theirs.as_ref().map(|theirs| theirs.ticket);
            let reason = Reason::new(reason);
            self.say(
                link.incarnation,
                &Message::CloseLink { ticket: theirs, ours: ticket, reason, orderly },
            );
        }
        self.lose_link(ticket, reason, orderly);
    }

    pub(super) fn on_close_link(
        &mut self,
        incarnation: u64,
        ticket: Option<Ticket>,
        theirs: Ticket,
        reason: &str,
        orderly: bool,
    ) {
        let is_paired =
            |ours: &Ticket| self.links[ours].theirs.as_ref().is_some_and(|it| it.ticket == theirs);
        let ticket = ticket.or_else(|| {
            self.sessions[&incarnation].links.values().flatten().copied().find(is_paired)
        });
        if let Some(ticket) = ticket.filter(|&ticket| self.link_of(incarnation, ticket).is_some()) {
            self.lose_link(ticket, &format!("on the peer, {reason}"), orderly);
        }
    }

    /// A context's link to itself loses both of its ends together.
    fn lose_link(&mut self, ticket: Ticket, reason: &str, orderly: bool) {
        let Some(&Link { incarnation, local, remote, opened, .. }) = self.links.get(&ticket) else {
            return;
        };
        let session = self.sessions.get_mut(&incarnation).expect("the session is open");
        let identity = session.known.identity;
        let tickets = session.links.remove(&(local, remote)).expect("it is listed");
        let closing = self.shared.desks[usize::from(local)].closing.load(Ordering::Acquire);
        let broken = !(orderly || closing);
        session.choice.stale |= opened || matches!(session.choice.verbs, Some(Err(_)));
        session.wrecks.remove(&(local, remote));
        session.wrecks.extend((broken && opened).then_some(((local, remote), ticket)));
        let (to, remote) = (remote, session.name_of(remote));
        if broken {
            self.say(incarnation, &Message::Broken { from: local, to });
        }
        for ticket in tickets {
            let reason = reason.to_owned();
            let link = self.forget_link(ticket).expect("it is listed");
            if link.opened {
                self.tell_after_grace(incarnation, local, Mail::LinkLost { ticket, reason });
            } else if link.asked {
                self.tell_of(incarnation, local, Mail::LinkRefused { identity, remote, reason });
            }
        }
    }

    pub(super) fn forget_link(&mut self, ticket: Ticket) -> Option<Link> {
        let link = self.links.remove(&ticket)?;
        let desk = &self.shared.desks[usize::from(link.local)];
        if let Some(ours) = link.ours.as_ref().filter(|ours| !link.opened && ours.granted > 0) {
            desk.budget.refund(ours.granted);
        }
        Some(link)
    }

    pub(super) fn time_links(&mut self) {
        let late =
            self.links.iter().filter(|(_, link)| link.deadline.is_some_and(|it| it <= self.now));
        for ticket in late.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.close_link(ticket, &format!("setting it up took more than {:?}", self.timeout()));
        }
    }
}

fn log_choice(peer: &str, info: &LinkInfo, has_device: bool) {
    match info.passed_over.first() {
        Some((_, reason)) if has_device => {
            tracing::warn!("{peer} is reached by TCP, not verbs: {reason}")
        }
        Some((_, reason)) => tracing::info!("{peer} is reached by TCP, not verbs: {reason}"),
        None => tracing::info!("{peer} is reached by {}", info.transport),
    }
}
