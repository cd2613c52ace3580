//! A session with one incarnation of a peer: who it is, whether it lives, and its end.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::choice::Choice;
use super::message::{Introduction, Message, Reason};
use super::{ConnId, Control, Network, Role};
use crate::mailbox::{Known, Mail, Ticket, lock};
use crate::peer::BACKGROUND;
use crate::{MAX_CONTEXTS, Peer};

/// News of a loss waits this long, so that what is still crossing the data path arrives first.
const GRACE: Duration = Duration::from_millis(100);
const BEATS_A_TIMEOUT: u32 = 4;
/// Each way of naming a peer can add a connection.
const MOST_CONNS: usize = 64;

pub(super) struct Session {
    pub(super) known: Known,
    /// How many contexts the peer has. Its background context comes after them.
    pub(super) contexts: u16,
    /// We send on the first.
    conns: Vec<ConnId>,
    /// The one that the peer sends on, once it has.
    incoming: Option<ConnId>,
    /// Where we have reached its listener.
    pub(super) listener: Option<SocketAddr>,
    pub(super) local_ip: Option<IpAddr>,
    pub(super) choice: Choice,
    /// Its links, by local and remote context.
    pub(super) links: BTreeMap<(u16, u16), Vec<Ticket>>,
    /// Links that have ended by a fault, until the peer says that its context lives.
    pub(super) wrecks: BTreeMap<(u16, u16), Ticket>,
    /// The contexts that know of it.
    pub(super) audience: BTreeSet<u16>,
    heard: Duration,
    /// When it ends, if the connection that we send on has gone.
    doomed: Option<Duration>,
    next_beat: Duration,
    beat_every: Duration,
}

impl Session {
    /// What our contexts call one of the peer's.
    pub(super) fn name_of(&self, remote: u16) -> u16 {
        if remote == self.contexts { BACKGROUND } else { remote }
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
        self.conns.get_mut(&id).expect("it has just spoken").role = Role::Session(incarnation);
        let session = self.sessions.entry(incarnation).or_insert_with(|| Session {
            known: Known {
                identity,
                rx_contexts: them.rx_contexts,
                name: format!("{identity} ({name})").into(),
                polls: (0..=contexts).map(|_| AtomicU32::new(0)).collect(),
            },
            contexts,
            conns: Vec::new(),
            incoming: None,
            listener,
            local_ip: self.network.local_address(id).map(|address| address.ip()),
            choice: Choice::default(),
            links: BTreeMap::new(),
            wrecks: BTreeMap::new(),
            audience: BTreeSet::new(),
            heard: self.now,
            doomed: None,
            next_beat: self.now,
            beat_every: Duration::from_millis(them.timeout_ms.into()) / BEATS_A_TIMEOUT,
        });
        session.conns.push(id);
        session.listener = session.listener.or(listener);
        if conns == 0 {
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
        session.audience.insert(context);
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
        (session.heard, session.incoming) = (self.now, Some(id));
        match message {
            Message::Heartbeat { polls } => {
                for (count, polls) in session.known.polls.iter().zip(polls) {
                    count.store(polls, Ordering::Relaxed);
                }
            }
            Message::Broken { from, to } => {
                if let Some(ticket) = session.wrecks.remove(&(to, from)) {
                    let identity = session.known.identity;
                    self.tell_after_grace(incarnation, to, Mail::LinkBroken { identity, ticket });
                }
            }
            Message::Goodbye(reason) => return Err(reason.0),
            Message::Transports { round, verbs, tcp } => {
                self.on_transports(incarnation, round, verbs, tcp)?
            }
            Message::Probe(offer) => self.on_probe(incarnation, &offer),
            Message::ProbeConnected => self.on_probe_connected(incarnation),
            Message::ProbeResult(result) => self.on_probe_result(incarnation, result),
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
                    let context = link.local;
                    self.tell(context, Mail::Traded { handle, terms });
                }
            }
            _ => return Err("it broke the control protocol".to_owned()),
        }
        Ok(())
    }

    /// Closes a session's connections and forgets its links.
    fn take_session(&mut self, incarnation: u64) -> Option<Session> {
        let session = self.sessions.remove(&incarnation)?;
        self.probing.remove(&incarnation);
        for id in &session.conns {
            self.conns.remove(id);
            self.network.close(*id);
        }
        session.links.values().flatten().for_each(|&ticket| _ = self.forget_link(ticket));
        Some(session)
    }

    /// The peer's last words may be unread on another connection, whose end then ends the session.
    pub(super) fn lose_session_conn(&mut self, id: ConnId, incarnation: u64, reason: &str) {
        match self.sessions.get_mut(&incarnation) {
            Some(session)
                if session.conns.len() > 1
                    && session.incoming != Some(id)
                    && reason == super::HUNG_UP =>
            {
                if session.conns[0] == id {
                    // What we said on it may be lost, so the session cannot go on.
                    session.doomed = Some(self.now + GRACE);
                } else {
                    session.conns.retain(|&other| other != id);
                }
            }
            _ => self.end_session(incarnation, reason),
        }
    }

    fn end_session(&mut self, incarnation: u64, reason: &str) {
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

    pub(super) fn time_sessions(&mut self) {
        while self.farewells.front().is_some_and(|news| news.due <= self.now) {
            let news = self.farewells.pop_front().expect("it was just seen");
            self.tell(news.context, news.event);
        }
        let (timeout, mut silent, mut doomed) = (self.timeout(), Vec::new(), Vec::new());
        let beat = std::cell::LazyCell::new(|| {
            let polls = self.shared.desks.iter().map(|desk| desk.polls.load(Ordering::Relaxed));
            Message::Heartbeat { polls: polls.collect() }.encode()
        });
        for (&incarnation, session) in &mut self.sessions {
            if session.doomed.is_some_and(|end| end <= self.now) {
                doomed.push(incarnation);
            } else if self.now > session.heard + timeout {
                silent.push(incarnation);
            } else if self.now >= session.next_beat {
                session.next_beat = self.now + session.beat_every.saturating_sub(super::TICK);
                self.network.send(session.conns[0], &beat);
            }
        }
        doomed.into_iter().for_each(|incarnation| self.end_session(incarnation, super::HUNG_UP));
        for incarnation in silent {
            self.say(
                incarnation,
                &Message::Goodbye(Reason::new(format!("it heard nothing from us for {timeout:?}"))),
            );
            self.end_session(incarnation, &format!("it has been silent for {timeout:?}"));
        }
    }
}
