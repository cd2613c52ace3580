//! Dialling a peer, and admitting one.
//!
//! Each side proves that it holds the listener's secret, or the job's key, by an HMAC over both
//! nonces and both incarnations. Neither secret crosses the wire.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use hmac::{Hmac, Mac as _};
use sha2::Sha256;

use super::lanes::Joining;
use super::message::{self, Introduction, Mac, Message, Nonce, Reason};
use super::{Conn, ConnId, Control, Network, Role};
use crate::address_vector::Spelling;
use crate::mailbox::{Mail, lock};
use crate::{Address, Peer};

/// How long one address is tried alone before the next is tried too.
const STAGGER: Duration = Duration::from_millis(200);
const LONGEST_GREETING: Duration = Duration::from_secs(5);
/// Past this many handshakes in progress, new connections wait in the kernel's backlog. Once the oldest
/// has had its fair time, it is dropped for them.
const MOST_STRANGERS: usize = 1024;
const FAIR_GREETING: Duration = Duration::from_millis(500);
const MOST_ADDRESSES: usize = 16;
const UNEXPECTED: &str = "it broke the handshake";

/// The attempt to reach one peer, over however many addresses it has.
pub(super) struct Dial {
    name: String,
    secret: Option<[u8; 16]>,
    incarnation: Option<u64>,
    untried: VecDeque<SocketAddr>,
    conns: Vec<ConnId>,
    failures: Vec<String>,
    next_try: Duration,
    /// `None` until its turn has come.
    deadline: Option<Duration>,
    /// The contexts that have asked.
    pub(super) askers: BTreeSet<u16>,
}

/// One connection of a dial.
pub(super) struct Dialling {
    pub(super) peer: Peer,
    pub(super) remote: SocketAddr,
    nonce: Nonce,
    transcript: Option<Transcript>,
}

/// An accepted connection that is not admitted yet.
pub(super) struct Greeting {
    remote: SocketAddr,
    since: Duration,
    /// The dialler's nonce and ours, once we have answered.
    nonces: Option<[Nonce; 2]>,
}

/// What a proof covers, the dialler's part first.
#[derive(Clone, Copy)]
struct Transcript {
    nonces: [Nonce; 2],
    incarnations: [u64; 2],
}

impl Transcript {
    fn hmac(&self, role: &str, key: &[u8]) -> Hmac<Sha256> {
        let hmac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        let [dialler, listener] = self.incarnations.map(u64::to_le_bytes);
        hmac.chain_update(role)
            .chain_update(self.nonces.concat())
            .chain_update(dialler)
            .chain_update(listener)
    }

    fn prove(&self, role: &str, key: &[u8]) -> Mac {
        self.hmac(role, key).finalize().into_bytes().into()
    }

    fn proves(&self, role: &str, key: &[u8], proof: Option<Mac>) -> bool {
        proof.is_some_and(|proof| self.hmac(role, key).verify_slice(&proof).is_ok())
    }
}

impl<N: Network> Control<N> {
    fn introduction(&self, to: u64) -> Introduction {
        let (settings, address) = (&self.shared.settings, &self.shared.address);
        Introduction {
            incarnation: address.incarnation,
            tx_contexts: settings.tx_contexts as u16,
            rx_contexts: settings.rx_contexts as u16,
            port: address.port,
            timeout_ms: settings.timeout.as_millis() as u32,
            stranger_since: Some(self.last_session).filter(|_| !self.sessions.contains_key(&to)),
            spreads: settings.spread,
            lightest: self.spread.lightest(),
        }
    }

    /// Finds out who `peer` is, and tells the context.
    pub(super) fn resolve(&mut self, context: u16, peer: Peer) {
        let entry = lock(&self.shared.peers).get(peer).cloned();
        if let Some(incarnation) = entry.as_ref().and_then(|entry| entry.incarnation())
            && self.sessions.contains_key(&incarnation)
        {
            return self.introduce(incarnation, peer, context);
        }
        let Some((incarnation, spelling)) =
            entry.and_then(|it| Some((it.incarnation(), it.spelling?)))
        else {
            let cause = format!("{peer} has left, or was removed");
            return self.tell(context, Mail::PeerLost { peer, cause, forgotten: true });
        };
        if let Some(dial) = self.dials.get_mut(&peer) {
            dial.askers.insert(context);
            return;
        }
        let (name, secret, addresses) = match spelling {
            Spelling::Address(bytes) => {
                let address = Address::from_bytes(&bytes).expect("it was made from one");
                let all = address.candidates(self.shared.namespace);
                (all[0].to_string(), Some(address.secret), Some(all))
            }
            Spelling::Host(name) => {
                let literal = name.parse().ok().map(|address| vec![address]);
                (name.into(), None, literal)
            }
        };

        let dial = Dial {
            name,
            secret,
            incarnation,
            untried: addresses.unwrap_or_default().into(),
            conns: Vec::new(),
            failures: Vec::new(),
            next_try: self.now,
            deadline: None,
            askers: [context].into(),
        };
        self.dials.insert(peer, dial);
        self.dial_turns.ask(peer, false);
        self.start_dials();
    }

    pub(super) fn start_dials(&mut self) {
        let deadline = self.now + self.timeout();
        while let Some(peer) = self.dial_turns.next(self.now) {
            let dial = self.dials.get_mut(&peer).expect("a dial cannot end before its turn");
            // While it waited, the peer may have dialled us, or have been removed.
            let met = dial.incarnation.filter(|it| self.sessions.contains_key(it));
            if met.is_some() || dial.askers.is_empty() {
                self.dial_failed(peer, "it is no longer needed");
                continue;
            }
            dial.deadline = Some(deadline);
            if dial.untried.is_empty() {
                self.network.look_up(peer, &dial.name);
            }
            self.try_next(peer);
        }
    }

    fn end_dial(&mut self, peer: Peer) -> Option<Dial> {
        self.dial_turns.done(peer);
        self.dials.remove(&peer)
    }

    pub(super) fn on_found(&mut self, peer: Peer, addresses: Result<Vec<SocketAddr>, String>) {
        let Some(dial) = self
            .dials
            .get_mut(&peer)
            .filter(|dial| dial.conns.is_empty() && dial.deadline.is_some())
        else {
            return;
        };
        match addresses {
            Ok(addresses) => {
                dial.untried = addresses.into_iter().take(MOST_ADDRESSES).collect();
                self.try_next(peer);
            }
            Err(reason) => self.dial_failed(peer, &format!("{reason}; check the name")),
        }
    }

    fn try_next(&mut self, peer: Peer) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        let Some(remote) = dial.untried.pop_front() else { return };
        let (id, nonce) = (self.network.dial(remote), self.shared.platform.random());
        dial.conns.push(id);
        dial.next_try = self.now + STAGGER;
        let role = Role::Dialling(Box::new(Dialling { peer, remote, nonce, transcript: None }));
        self.conns.insert(id, Conn::new(role));
        self.network.send(id, &message::preamble());
        self.send(id, &Message::Hello { nonce });
    }

    pub(super) fn attempt_failed(
        &mut self,
        peer: Peer,
        id: ConnId,
        remote: SocketAddr,
        reason: &str,
    ) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        dial.conns.retain(|&other| other != id);
        let named = dial.name == remote.to_string();
        dial.failures.push(if named {
            reason.to_owned()
        } else {
            format!("at {remote}, {reason}")
        });
        if dial.conns.is_empty() && dial.untried.is_empty() {
            let reasons = dial.failures.join("; ");
            self.dial_failed(peer, &reasons);
        } else {
            self.try_next(peer);
        }
    }

    fn dial_failed(&mut self, peer: Peer, reason: &str) {
        let Some(dial) = self.end_dial(peer) else { return };
        self.abandon(&dial.conns);
        let incarnation = lock(&self.shared.peers).get(peer).and_then(|entry| entry.incarnation());
        let cause = format!("cannot connect to {peer} ({}): {reason}", dial.name);
        for context in dial.askers {
            // It may have dialled us meanwhile.
            match incarnation.filter(|incarnation| self.sessions.contains_key(incarnation)) {
                Some(incarnation) => self.introduce(incarnation, peer, context),
                None => self
                    .tell(context, Mail::PeerLost { peer, cause: cause.clone(), forgotten: false }),
            }
        }
    }

    fn abandon(&mut self, conns: &[ConnId]) {
        for &id in conns {
            self.conns.remove(id);
            self.network.close(id);
        }
    }

    /// Handles what a listener says to us.
    pub(super) fn on_answer(&mut self, id: ConnId, message: Message) -> Result<(), String> {
        let shared = self.shared.clone();
        let conn = self.conns.get_mut(id).expect("it has just spoken");
        let Role::Dialling(attempt) = &mut conn.role else { unreachable!("it is ours") };
        let (peer, key) = (attempt.peer, shared.settings.job_key.as_deref());
        let dial = self.dials.get_mut(&peer).expect("an attempt belongs to a dial");
        match (message, attempt.transcript) {
            (Message::Goodbye(reason), _) => Err(format!("it refused us: {}", reason.0)),
            (Message::Challenge { nonce, incarnation }, None) => {
                if dial.incarnation.is_some_and(|expected| expected != incarnation) {
                    return Err("another endpoint listens there; if the peer has restarted, insert it again".into());
                }
                let transcript = Transcript {
                    nonces: [attempt.nonce, nonce],
                    incarnations: [shared.address.incarnation, incarnation],
                };
                attempt.transcript = Some(transcript);
                let by_secret = dial.secret.map(|secret| transcript.prove("dial", &secret));
                let by_key =
                    key.filter(|_| by_secret.is_none()).map(|key| transcript.prove("dial", key));
                // The first address to answer wins, so that only one connection is admitted.
                dial.untried.clear();
                let mut others = std::mem::replace(&mut dial.conns, vec![id]);
                others.retain(|&other| other != id);
                self.abandon(&others);
                let me = self.introduction(incarnation);
                self.send(id, &Message::Proof { me, by_secret, by_key });
                Ok(())
            }
            (Message::Welcome { me: them, proof }, Some(transcript))
                if them.incarnation == transcript.incarnations[1] =>
            {
                let needed = dial.secret.as_ref().map(|secret| &secret[..]);
                let needed = needed.or(key.filter(|_| !shared.settings.admit_anyone));
                if needed.is_some_and(|key| !transcript.proves("listen", key, proof)) {
                    return Err(
                        "it did not prove that it holds our job key or the address's secret".into(),
                    );
                }
                let (remote, name) = (attempt.remote, dial.name.clone());
                self.end_forsaken_session(&them);
                lock(&shared.peers).bind(peer, them.incarnation);
                self.join(id, them, Some(remote), &name)?;
                for context in self.end_dial(peer).map(|dial| dial.askers).unwrap_or_default() {
                    self.introduce(them.incarnation, peer, context);
                }
                Ok(())
            }
            _ => Err(UNEXPECTED.into()),
        }
    }

    /// The oldest connection that is not admitted yet, and how long it has had.
    fn oldest_stranger(&self) -> Option<(ConnId, Duration)> {
        let id = *self.strangers.first()?;
        let Role::Greeting(greeting) = &self.conns.get(id)?.role else {
            unreachable!("it is a stranger's")
        };
        Some((id, self.now - greeting.since))
    }

    pub(super) fn has_room_for_a_stranger(&self) -> bool {
        let is_slow = |(_, age)| age >= FAIR_GREETING;
        self.now >= self.accepting_from
            && (self.strangers.len() < MOST_STRANGERS
                || self.oldest_stranger().is_some_and(is_slow))
    }

    /// The listener has failed, as for want of descriptors, and would only fail again at once.
    pub(super) fn pause_accepting(&mut self) {
        self.accepting_from = self.now + super::TICK;
    }

    pub(super) fn on_accepted(&mut self, id: ConnId, remote: SocketAddr) {
        if let Some(&oldest) =
            self.strangers.first().filter(|_| self.strangers.len() >= MOST_STRANGERS)
        {
            self.drop_conn(oldest, "too many handshakes are in progress; try again");
        }

        let remote = SocketAddr::new(remote.ip().to_canonical(), remote.port());
        let greeting = Greeting { remote, since: self.now, nonces: None };
        self.conns.insert(id, Conn::new(Role::Greeting(Box::new(greeting))));
        self.strangers.insert(id);
    }

    /// Handles what a dialler says to us.
    pub(super) fn on_greeting(&mut self, id: ConnId, message: Message) -> Result<(), String> {
        let (incarnation, spent) = (self.shared.address.incarnation, self.is_spent());
        let conn = self.conns.get_mut(id).expect("it has just spoken");
        let Role::Greeting(greeting) = &mut conn.role else { unreachable!("it is a stranger's") };
        let remote = greeting.remote;
        match (message, greeting.nonces) {
            _ if spent => return Err("the endpoint has closed all of its contexts".into()),
            (Message::Hello { nonce: theirs }, None) => {
                let nonce = self.shared.platform.random();
                greeting.nonces = Some([theirs, nonce]);
                self.network.send(id, &message::preamble());
                self.send(id, &Message::Challenge { nonce, incarnation });
                return Ok(());
            }
            (Message::Proof { me: them, by_secret, by_key }, Some(nonces)) => {
                let name = SocketAddr::new(remote.ip(), them.port);
                let transcript =
                    Transcript { nonces, incarnations: [them.incarnation, incarnation] };
                let proof = self.admit(&transcript, by_secret, by_key)?;
                self.end_forsaken_session(&them);
                let me = self.introduction(them.incarnation);
                lock(&self.shared.peers)
                    .meet(them.incarnation, Some(name))
                    .map_err(|it| it.to_string())?;
                self.send(id, &Message::Welcome { me, proof });
                self.join(id, them, None, &name.to_string())?;
            }
            (Message::Lane { ticket, bulk }, None) if self.expects_lane(ticket, bulk) => {
                self.conns.get_mut(id).expect("it has just spoken").role =
                    Role::Lane(Box::new(Joining { ticket, bulk, remote }));
                self.network.release(id);
            }
            _ => return Err(UNEXPECTED.into()),
        }
        self.strangers.remove(&id);
        Ok(())
    }

    /// Checks a dialler's proof, and makes ours with the same key.
    fn admit(
        &self,
        transcript: &Transcript,
        by_secret: Option<Mac>,
        by_key: Option<Mac>,
    ) -> Result<Option<Mac>, &'static str> {
        let settings = &self.shared.settings;
        let keys = [
            (Some(&self.shared.address.secret[..]), by_secret),
            (settings.job_key.as_deref(), by_key),
        ];
        let proved = keys
            .into_iter()
            .find_map(|(key, proof)| key.filter(|key| transcript.proves("dial", key, proof)));
        match (proved, by_secret, by_key, &settings.job_key) {
            (Some(key), ..) => Ok(Some(transcript.prove("listen", key))),
            (_, Some(_), ..) => Err("the address's secret is wrong; copy the address again"),
            _ if settings.admit_anyone => Ok(None),
            (_, _, Some(_), Some(_)) => Err("the job keys differ; give both sides the same one"),
            _ => Err(
                "host:port needs the same job key on both sides, or a listener that admits anyone; \
                      or else use its full address",
            ),
        }
    }

    pub(super) fn refuse(&mut self, id: ConnId, greeting: &Greeting, reason: &str) {
        let remote = greeting.remote;
        self.strangers.remove(&id);
        if reason == super::HUNG_UP {
            return tracing::debug!("{remote} hung up before it was admitted");
        }
        tracing::warn!("refused a connection from {remote}: {reason}");
        if greeting.nonces.is_none() {
            self.network.send(id, &message::preamble());
        }
        self.send(id, &Message::Goodbye(Reason::new(reason)));
    }

    pub(super) fn time_handshakes(&mut self) {
        let patience = self.timeout().min(LONGEST_GREETING);
        while let Some((id, _)) = self.oldest_stranger().filter(|&(_, age)| age >= patience) {
            self.drop_conn(id, "it did not finish the handshake in time");
        }
        for peer in self.dials.keys().copied().collect::<Vec<_>>() {
            let dial = &self.dials[&peer];
            let Some(deadline) = dial.deadline else { continue };
            if self.now >= deadline {
                let silence = format!(
                    "no answer in {:?}; check the address and any firewall",
                    self.timeout()
                );
                let reasons = [&dial.failures[..], &[silence]].concat().join("; ");
                self.dial_failed(peer, &reasons);
            } else if self.now >= dial.next_try {
                self.try_next(peer);
            }
        }
    }
}
