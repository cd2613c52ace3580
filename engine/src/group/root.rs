//! Rank 0's side: it admits the others, gathers their parts, and tells all of a rank that is lost.
//!
//! It listens only until every rank has come. Its own rank gets a result after all others have
//! confirmed theirs, so it may exit at once.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hmac::Mac;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::thread::{Outcomes, Role};
use super::wire::{self, Broken, GREETING_LEN, GREETING_TIME, Line, Message, Nonce, Part};
use super::{Terms, name_ranks};
use crate::platform::Platform;

const LISTENER: Token = Token(0);
/// Past this many connections that are not admitted, the oldest is dropped. A rank dials again.
const MOST_STRANGERS: usize = 256;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

struct Stranger {
    line: Line,
    remote: SocketAddr,
    nonce: Nonce,
    since: Instant,
}

struct Member {
    line: Line,
    rank: usize,
    owes_receipt: bool,
}

pub(super) struct Root {
    terms: Terms,
    outcomes: Outcomes,
    listener: Option<TcpListener>,
    last_token: usize,
    strangers: BTreeMap<Token, Stranger>,
    members: BTreeMap<Token, Member>,
    arrived: Vec<bool>,
    /// What last kept a connection out, which may be why a rank is missing.
    obstacle: Option<String>,
    parts: BTreeMap<usize, Part>,
    /// The result that waits for this many receipts.
    held: Option<Vec<Part>>,
    receipts_owed: usize,
    /// The first failure: whether it is a timeout, and its text.
    failure: Option<(bool, String)>,
}

impl Root {
    pub(super) fn new(terms: Terms, listener: Option<TcpListener>, outcomes: Outcomes) -> Self {
        let arrived = (0..terms.size).map(|rank| rank == 0).collect();
        let (last_token, strangers, members, obstacle, parts, held, receipts_owed, failure) =
            Default::default();
        Self {
            terms,
            outcomes,
            listener,
            last_token,
            strangers,
            members,
            arrived,
            obstacle,
            parts,
            held,
            receipts_owed,
            failure,
        }
    }

    fn accept(&mut self, registry: &Registry) {
        for _ in 0..MOST_STRANGERS / 4 {
            let Some(listener) = &self.listener else { return };
            let token = Token(self.last_token + 1);
            let accepted = listener.accept().and_then(|(socket, remote)| {
                let line = Line::new(socket);
                line.watch(registry, token).map(|()| (line, remote))
            });
            let (mut line, remote) = match accepted {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.obstacle = Some(format!("rank 0 could not accept a connection: {error}"));
                    return;
                }
            };
            let nonce = Platform::Real.random();
            line.send(&Message::Challenge { nonce });
            self.last_token = token.0;
            self.strangers.insert(token, Stranger { line, remote, nonce, since: Instant::now() });
            if self.strangers.len() > MOST_STRANGERS {
                self.strangers.pop_first();
            }
        }
        // More may wait, so ask for another event, after those of the connections.
        if let Some(listener) = &self.listener {
            _ = registry.reregister(
                &mut SourceFd(&listener.as_raw_fd()),
                LISTENER,
                Interest::READABLE,
            );
        }
    }

    fn greet(&mut self, token: Token, mut stranger: Stranger) {
        let verdict = match stranger.line.receive(GREETING_LEN) {
            Ok(None) => return drop(self.strangers.insert(token, stranger)),
            Ok(Some(message)) => self.admit(&mut stranger, &message),
            Err(Broken::Closed) => return,
            Err(Broken::Garbled(reason)) => Err(reason),
        };
        match verdict {
            Ok(rank) => {
                self.arrived[rank] = true;
                self.members
                    .insert(token, Member { line: stranger.line, rank, owes_receipt: false });
                if self.members.len() + 1 == self.terms.size {
                    self.stop_listening();
                }
            }
            Err(reason) => self.refuse(stranger, reason),
        }
    }

    fn admit(&self, stranger: &mut Stranger, message: &Message) -> Result<usize, String> {
        let &Message::Hello { rank, size, timeout_ms, nonce, proof } = message else {
            return Err("it did not start with a greeting".to_owned());
        };
        let prove = |role| wire::proof(&self.terms.key, role, [stranger.nonce, nonce], rank);
        if prove("member").verify_slice(&proof).is_err() {
            return Err("its job key is not rank 0's; give every rank the same one".to_owned());
        }
        if size as usize != self.terms.size {
            return Err(format!(
                "rank {rank} has a size of {size}, and rank 0 of {}; give every rank the same one",
                self.terms.size
            ));
        }
        match self.arrived.get(rank as usize) {
            None => return Err(format!("a group of {size} has no rank {rank}")),
            Some(true) => {
                return Err(format!(
                    "rank {rank} has joined already; give each process its own rank"
                ));
            }
            Some(false) => {}
        }
        let proof = prove("root").finalize().into_bytes().into();
        stranger.line.pace(timeout_ms);
        stranger.line.send(&Message::Welcome { timeout_ms: self.terms.timeout_ms(), proof });
        Ok(rank as usize)
    }

    fn refuse(&mut self, Stranger { mut line, remote, .. }: Stranger, reason: String) {
        tracing::warn!(%remote, reason, "the group's root refused a connection");
        self.obstacle = Some(format!("{} was refused, as {reason}", remote.ip().to_canonical()));
        line.send(&Message::Refused { reason });
    }

    fn stop_listening(&mut self) {
        self.listener = None;
        self.strangers.clear();
    }

    /// Handles what a member has sent. An error ends a sentence that starts with its rank.
    fn serve(&mut self, token: Token) -> Result<(), String> {
        let limit = wire::longest_message(self.terms.size);
        while let Some(member) = self.members.get_mut(&token) {
            member.line.flush();
            let rank = member.rank;
            match member.line.receive(limit).map_err(|broken| broken.verdict())? {
                None => break,
                Some(Message::Heartbeat) => {}
                Some(Message::Leaving) => return Err("has left the group".to_owned()),
                Some(Message::Received) if member.owes_receipt => {
                    member.owes_receipt = false;
                    self.receipts_owed -= 1;
                }
                Some(Message::Part(part)) if !self.parts.contains_key(&rank) => {
                    self.add(rank, part)
                }
                Some(_) => return Err(Broken::unexpected().verdict()),
            }
        }
        Ok(())
    }

    fn add(&mut self, rank: usize, part: Part) {
        self.parts.insert(rank, part);
        if self.parts.len() < self.terms.size || self.failure.is_some() {
            return;
        }
        let (mut bytes, mut parts) = (Vec::new(), Vec::new());
        for message in std::mem::take(&mut self.parts).into_values().map(Message::Part) {
            bytes.extend(message.encode());
            if let Message::Part(part) = message {
                parts.push(part);
            }
        }
        let bytes = Arc::<[u8]>::from(bytes);
        for member in self.members.values_mut() {
            member.line.send_encoded(Arc::clone(&bytes));
            member.owes_receipt = true;
        }
        (self.held, self.receipts_owed) = (Some(parts), self.members.len());
    }

    fn lose(&mut self, token: Token, verdict: &str) {
        // It is told too, in case it was only stopped.
        self.fail(false, format!("rank {} {verdict}", self.members[&token].rank));
        let owed = self.members.remove(&token).is_some_and(|member| member.owes_receipt);
        self.receipts_owed -= usize::from(owed);
    }

    fn fail(&mut self, timed_out: bool, text: String) {
        if self.failure.is_none() {
            self.stop_listening();
            let message = Message::Failed { timed_out, text: wire::plain(&text) };
            self.members.values_mut().for_each(|member| member.line.send(&message));
            self.failure = Some((timed_out, text));
        }
    }

    /// Tells this rank what the others now know.
    fn settle(&mut self) {
        if self.receipts_owed == 0 {
            if let Some(parts) = self.held.take() {
                self.outcomes.gathered(parts);
            }
            if let Some((timed_out, text)) = &self.failure {
                self.outcomes.failed(*timed_out, text);
            }
        }
    }

    fn give_up_waiting(&mut self) {
        let missing = name_ranks((0..self.terms.size).filter(|&rank| !self.arrived[rank]));
        let hint = self.obstacle.take();
        let hint = hint.as_deref().unwrap_or("check the launch, or raise WEFT_JOIN_TIMEOUT");
        self.fail(
            true,
            format!("{missing} did not join within {:?}: {hint}", self.terms.join_timeout),
        );
    }
}

impl Role for Root {
    fn start(&mut self, registry: &Registry) -> io::Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        registry.register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)
    }

    fn on_ready(&mut self, registry: &Registry, token: Token) {
        if token == LISTENER {
            self.accept(registry);
        } else if let Some(stranger) = self.strangers.remove(&token) {
            self.greet(token, stranger);
        }
        if let Err(verdict) = self.serve(token) {
            self.lose(token, &verdict);
        }
        self.settle();
    }

    fn on_part(&mut self, part: Part) {
        self.add(0, part);
        self.settle();
    }

    fn tick(&mut self, registry: &Registry, stalled: bool) -> Duration {
        // An accept that failed for want of descriptors brings no second event.
        self.accept(registry);
        while let Some(oldest) = self.strangers.first_entry()
            && oldest.get().since.elapsed() > GREETING_TIME
        {
            let stranger = oldest.remove();
            tracing::warn!(remote = %stranger.remote, "the group's root dropped a silent connection");
        }
        if self.listener.is_some() && self.terms.time_left().is_none() {
            self.give_up_waiting();
        }
        let (mut pause, mut silent) = (LONGEST_PAUSE, Vec::new());
        for (&token, Member { line, .. }) in &mut self.members {
            if stalled {
                line.heard = Instant::now();
            }
            line.keep_alive();
            pause = pause.min(line.beat);
            silent.extend((line.heard.elapsed() > self.terms.timeout).then_some(token));
        }
        for token in silent {
            self.lose(token, &self.terms.silence());
        }
        self.settle();
        pause
    }

    fn leave(&mut self) {
        self.fail(false, "rank 0 has left the group".to_owned());
    }
}
