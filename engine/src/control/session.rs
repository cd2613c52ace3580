//! A session with one incarnation of a peer: who it is, whether it lives, and its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use smallvec::SmallVec;

use super::choice::Choice;
use super::liveness::Pulse;
use super::message::{Introduction, Message, Reason};
use super::spread::Share;
use super::{ConnId, Control, Network, Role};
use crate::lazy::Lazy;
use crate::mailbox::{Acquaintance, Known, Mail, Ticket, lock};
use crate::peer::BACKGROUND;
use crate::{MAX_CONTEXTS, Peer, Transport};

/// News of a loss waits this long, so that what is still crossing the data path arrives first.
const GRACE: Duration = Duration::from_millis(100);

/// Each way of naming a peer can add a connection.
const MOST_CONNS: usize = 64;

/// A local context, and one of the peer's.
type Ends = (u16, u16);

/// An endpoint may have tens of thousands, so the usual one holds all of its lists in place.
pub(super) struct Session {
    pub(super) known: Known,
    /// We send on the first.
    conns: SmallVec<[ConnId; 2]>,
    /// The one that the peer sends on, once it has. No connection has the id zero.
    incoming: ConnId,
    /// Where we have reached its listener.
    pub(super) listener: Option<SocketAddr>,
    pub(super) choice: Choice,
    /// In order of their ends, and then of age.
    links: SmallVec<[(Ends, Ticket); 1]>,
    /// Links that have ended by a fault, until the peer says that its context lives.
    pub(super) wrecks: Lazy<Vec<(Ends, Ticket)>>,
    /// The contexts that know of it, in order.
    audience: SmallVec<[u16; 8]>,
    pub(super) pulse: Pulse,
    /// Our number for it, and the peer's once it has named its transports.
    pub(super) number: u32,
    their_number: Option<u32>,
    share: Share,
}

impl Session {
    /// How many contexts the peer has. Its background context comes after them.
    pub(super) fn contexts(&self) -> u16 {
        self.known.polls.len() as u16 - 1
    }

    /// What our contexts call one of the peer's.
    pub(super) fn name_of(&self, remote: u16) -> u16 {
        if remote == self.contexts() { BACKGROUND } else { remote }
    }

    pub(super) fn conn(&self) -> ConnId {
        self.conns[0]
    }

    pub(super) fn add_to_audience(&mut self, context: u16) {
        if let Err(position) = self.audience.binary_search(&context) {
            self.audience.insert(position, context);
        }
    }

    fn places_of(&self, ends: Ends) -> std::ops::Range<usize> {
        self.links.partition_point(|link| link.0 < ends)
            ..self.links.partition_point(|link| link.0 <= ends)
    }

    pub(super) fn add_link(&mut self, ends: Ends, ticket: Ticket) {
        self.links.insert(self.places_of(ends).end, (ends, ticket));
    }

    pub(super) fn links_between(&self, ends: Ends) -> impl Iterator<Item = Ticket> {
        self.links[self.places_of(ends)].iter().map(|&(_, ticket)| ticket)
    }

    pub(super) fn take_links(&mut self, ends: Ends) -> Vec<Ticket> {
        self.links.drain(self.places_of(ends)).map(|(_, ticket)| ticket).collect()
    }

    pub(super) fn tickets(&self) -> impl Iterator<Item = Ticket> {
        self.links.iter().map(|&(_, ticket)| ticket)
    }
}

/// News of a loss, waiting out its grace.
pub(super) struct Farewell {
    due: Duration,
    incarnation: u64,
    context: u16,
    event: Mail,
}

impl<N: Network> Control<N> {
    pub(super) fn session(&mut self, incarnation: u64) -> &mut Session {
        self.sessions.get_mut(&incarnation).expect("the session is open")
    }

    /// A peer's new connection can overtake its goodbye on the old one. It must not join that session.
    pub(super) fn end_forsaken_session(&mut self, them: &Introduction) {
        let theirs = self.sessions.get(&them.incarnation).and_then(|session| session.their_number);
        if theirs
            .zip(them.stranger_since)
            .is_some_and(|(number, since)| since.wrapping_sub(number) as i32 >= 0)
        {
            self.end_session(them.incarnation, "it has started a new session");
        }
    }

    /// Makes an admitted connection part of its peer's session, which may be new.
    pub(super) fn join(
        &mut self,
        id: ConnId,
        them: Introduction,
        listener: Option<SocketAddr>,
        name: &str,
    ) -> Result<(), String> {
        let (incarnation, contexts) = (them.incarnation, them.tx_contexts.max(them.rx_contexts));
        let conns = self.sessions.get(&incarnation).map_or(0, |session| session.conns.len());
        if usize::from(contexts) > MAX_CONTEXTS || conns >= MOST_CONNS {
            if conns == 0 {
                lock(&self.shared.peers).forget(incarnation);
            }
            return Err("it has too many contexts or connections".to_owned());
        }
        let identity =
            lock(&self.shared.peers).meet(incarnation, None).map_err(|error| error.to_string())?;
        self.conns.get_mut(id).expect("it has just spoken").role = Role::Session(incarnation);
        self.last_session = self.last_session.wrapping_add((conns == 0).into());
        let session = self.sessions.entry(incarnation).or_insert_with(|| {
            Box::new(Session {
                known: Arc::new(Acquaintance {
                    identity,
                    rx_contexts: them.rx_contexts,
                    first_context: if self.shared.settings.spread {
                        them.lightest.min(them.rx_contexts)
                    } else {
                        0
                    },
                    name: format!("{identity} ({name})").into(),
                    polls: (0..=contexts).map(|_| AtomicU32::new(0)).collect(),
                }),
                conns: SmallVec::new(),
                incoming: 0,
                listener,
                choice: Choice::default(),
                links: SmallVec::new(),
                wrecks: Lazy::default(),
                audience: SmallVec::new(),
                pulse: Pulse::new(self.now, them.timeout_ms),
                number: self.last_session,
                their_number: None,
                share: self.spread.add(if them.spreads { them.tx_contexts } else { 0 }),
            })
        });
        session.conns.push(id);
        session.listener = session.listener.or(listener);
        if conns == 0 {
            self.schedule(incarnation);
            self.offer_transports(incarnation, 0);
        }
        Ok(())
    }

    pub(super) fn say(&mut self, incarnation: u64, message: &Message) {
        if let Some(session) = self.sessions.get(&incarnation) {
            self.send(session.conns[0], message);
        }
    }

    /// Tells a context who its handle `peer` is.
    pub(super) fn introduce(&mut self, incarnation: u64, peer: Peer, context: u16) {
        let Some(session) = self.sessions.get_mut(&incarnation) else { return };
        session.add_to_audience(context);
        let known = session.known.clone();
        // It may have been removed while we dialled, and the context has then been told.
        if lock(&self.shared.peers).get(peer).is_some() {
            self.tell_of(incarnation, context, Mail::Resolved { peer, known });
        }
    }

    /// Tells a context something about a peer, after any older news of it.
    pub(super) fn tell_of(&mut self, incarnation: u64, context: u16, event: Mail) {
        let is_older = |news: &Farewell| news.incarnation == incarnation && news.context == context;
        while let Some(position) = self.farewells.iter().position(is_older) {
            let older = self.farewells.remove(position).expect("it was just found");
            self.tell(context, older.event);
        }
        self.tell(context, event);
    }

    pub(super) fn tell_after_grace(&mut self, incarnation: u64, context: u16, event: Mail) {
        self.farewells.push_back(Farewell { due: self.now + GRACE, incarnation, context, event });
    }

    pub(super) fn on_message(
        &mut self,
        id: ConnId,
        incarnation: u64,
        message: Message,
    ) -> Result<(), String> {
        let session = self.sessions.get_mut(&incarnation).expect("its connection is open");
        session.pulse.hear(self.now);
        session.incoming = id;
        match message {
            Message::Heartbeat { polls } => {
                for (count, polls) in session.known.polls.iter().zip(polls) {
                    count.store(polls, Ordering::Relaxed);
                }
            }
            Message::Broken { from, to } => {
                if let Some(position) =
                    session.wrecks.iter().position(|wreck| wreck.0 == (to, from))
                {
                    let (_, ticket) = session.wrecks.swap_remove(position);
                    let identity = session.known.identity;
                    self.tell_after_grace(incarnation, to, Mail::LinkBroken { identity, ticket });
                }
            }
            Message::Goodbye(reason) => return Err(reason.0),
            Message::Transports { session: number, round, verbs, tcp, shm } => {
                session.their_number = Some(number);
                self.on_transports(incarnation, round, verbs, tcp, shm)?
            }
            Message::Mapped(result) => self.on_mapped(incarnation, result),
            Message::Seated { context, device } => self.on_seated(incarnation, context, device),
            Message::Probe(pair, offer) => self.on_probe((incarnation, pair), &offer),
            Message::ProbeConnected(pair) => self.on_probe_connected((incarnation, pair)),
            Message::ProbeResult(pair, result) => self.on_probe_result((incarnation, pair), result),
            Message::Link(offer) => self.on_offer(incarnation, offer)?,
            Message::Datagrams { ticket, port } => self.on_datagrams(incarnation, ticket, port),
            Message::Ready { ticket, bulk } => self.on_ready(incarnation, ticket, bulk),
            Message::CloseLink { ticket, ours, reason, orderly } => {
                self.on_close_link(incarnation, ticket, ours, &reason.0, orderly)
            }
            Message::Trade { ticket, handle, key } => {
                self.on_trade(incarnation, ticket, handle, key)
            }
            Message::Traded { ticket, handle, terms } => {
                if let Some(link) = self.link_of(incarnation, ticket) {
                    link.trades = link
                        .trades
                        .checked_sub(1)
                        .ok_or("it answered a trade that was not asked for")?;
                    let (context, is_shm) = (link.local, link.transport == Some(Transport::Shm));
                    let mapped =
                        terms.as_ref().filter(|_| is_shm).and_then(super::sharing::map_window);
                    self.tell(context, Mail::Traded { handle, terms: terms.map(Box::new), mapped });
                }
            }
            _ => return Err("it broke the control protocol".to_owned()),
        }
        Ok(())
    }

    /// Closes a session's connections and forgets its links.
    fn take_session(&mut self, incarnation: u64) -> Option<Box<Session>> {
        let session = self.sessions.remove(&incarnation)?;
        self.end_probes(incarnation);
        self.spread.remove(session.share);
        self.pulses.remove(&(session.pulse.due(), incarnation));
        for &id in &session.conns {
            self.conns.remove(id);
            self.network.close(id);
        }
        session.tickets().for_each(|ticket| _ = self.forget_link(ticket));
        Some(session)
    }

    /// The peer's last words may be unread on another connection, whose end then ends the session.
    pub(super) fn lose_session_conn(&mut self, id: ConnId, incarnation: u64, reason: &str) {
        match self.sessions.get_mut(&incarnation) {
            Some(session)
                if session.conns.len() > 1
                    && session.incoming != id
                    && reason == super::HUNG_UP =>
            {
                if session.conns[0] == id {
                    // What we said on it may be lost, so the session cannot go on.
                    self.doom(incarnation, self.now + GRACE);
                } else {
                    session.conns.retain(|other| *other != id);
                }
            }
            _ => self.end_session(incarnation, reason),
        }
    }

    pub(super) fn end_session(&mut self, incarnation: u64, reason: &str) {
        let Some(session) = self.take_session(incarnation) else { return };
        let cause = format!("{} is lost: {reason}", session.known.name);
        tracing::info!("{cause}");
        let mut peers = lock(&self.shared.peers);
        let handles = peers.handles(incarnation).to_vec();
        let forgotten = peers.forget(incarnation);
        drop(peers);
        // The answer to a dial can still be unread. It must not bring the peer back, to be lost twice.
        for peer in &handles {
            if let Some(dial) = self.dials.get_mut(peer) {
                dial.askers.retain(|context| !session.audience.contains(context));
            }
        }
        for context in session.audience {
            for &peer in &handles {
                self.tell_after_grace(
                    incarnation,
                    context,
                    Mail::PeerLost { peer, cause: cause.clone(), forgotten },
                );
            }
        }
    }

    /// The user has removed a peer from the address vector.
    pub(super) fn remove(&mut self, incarnation: Option<u64>, handles: &[Peer]) {
        let ours = |it: &u64| {
            self.sessions.get(it).is_some_and(|session| handles.contains(&session.known.identity))
        };
        if let Some(incarnation) = incarnation.filter(ours) {
            self.say(
                incarnation,
                &Message::Goodbye(Reason::new("it removed us from its address vector")),
            );
            self.take_session(incarnation);
        }
        for &peer in handles {
            if let Some(dial) = self.dials.get_mut(&peer) {
                dial.askers.clear();
            }
            for context in 0..self.contexts.len() as u16 {
                let cause = format!("{peer} was removed from the address vector");
                self.tell_of(
                    incarnation.unwrap_or(0),
                    context,
                    Mail::PeerLost { peer, cause, forgotten: true },
                );
            }
        }
    }

    /// Ends every session, saying why.
    pub(super) fn leave(&mut self, reason: &str) {
        while let Some(&incarnation) = self.sessions.keys().next() {
            self.say(incarnation, &Message::Goodbye(Reason::new(reason)));
            self.end_session(incarnation, "this endpoint is closing");
        }
    }

    pub(super) fn time_farewells(&mut self) {
        while self.farewells.front().is_some_and(|news| news.due <= self.now) {
            let news = self.farewells.pop_front().expect("it was just seen");
            self.tell(news.context, news.event);
        }
        if self.farewells.is_empty() {
            self.farewells.shrink_to_fit();
        }
    }
}
