//! Which transports reach a peer. Shared memory counts only if each end can map the other's, and
//! otherwise verbs only where a [probe](super::probes) crosses.
//!
//! The verdicts stand until a link ends or a port changes. The next link then starts a new round.

use weftline_shm::CardOffer;
use weftline_verbs::{Paths, Route};

use super::message::{Message, Reason, VerbsOffer};
use super::probes::Ports;
use super::{Control, Network};
use crate::Transport;
use crate::devices::MAX_DEVICES;

#[derive(Default)]
pub(super) struct Choice {
    round: u32,
    pub(super) stale: bool,
    pub(super) stage: Stage,
    pub(super) shares_memory: bool,
    pub(super) obstacles: Option<Box<Obstacles>>,
    /// The transport that the log last named.
    pub(super) logged: Option<Transport>,
}

/// Why transports that we have do not reach the peer. Most sessions have none to keep.
#[derive(Default)]
pub(super) struct Obstacles {
    pub(super) tcp: Option<String>,
    pub(super) shm: Option<String>,
}

/// How far the verdicts have come.
pub(super) enum Stage {
    /// We have told the peer this of each of our ports.
    Told(Box<[Result<Paths, String>]>),
    /// We can map the peer's memory, and wait to hear that it can map ours. The ports are for if not.
    Mapping(Box<Ports>),
    /// Where either end has several devices, it stays here.
    Probing(Box<Ports>),
    /// One verdict on verbs holds for every link.
    Settled(Result<Route, Box<str>>),
}

impl Default for Stage {
    fn default() -> Self {
        Self::Told(Box::default())
    }
}

impl Choice {
    /// Whether verbs has been found wanting, for any pair of devices.
    pub(super) fn has_failure(&self) -> bool {
        match &self.stage {
            Stage::Told(_) | Stage::Mapping(_) => false,
            Stage::Probing(ports) => ports.verdicts.values().any(Result::is_err),
            Stage::Settled(verdict) => verdict.is_err(),
        }
    }
}

pub(super) fn on_the_peer(reason: Reason) -> String {
    format!("on the peer, {}", reason.0)
}

impl<N: Network> Control<N> {
    fn choice(&mut self, incarnation: u64) -> &mut Choice {
        &mut self.session(incarnation).choice
    }

    /// Starts a new round if the verdicts may be out of date. Returns whether it did.
    pub(super) fn choose_again(&mut self, incarnation: u64) -> bool {
        let may = self.shared.devices.is_ok() && self.trials_of(incarnation).next().is_none();
        let Choice { round, stale, stage, shares_memory, .. } = self.choice(incarnation);
        let is_done = matches!(stage, Stage::Probing(_) | Stage::Settled(_));
        let (again, round) = (*stale && may && is_done && !*shares_memory, round.wrapping_add(1));
        if again {
            self.offer_transports(incarnation, round);
        }
        again
    }

    pub(super) fn offer_transports(&mut self, incarnation: u64, round: u32) {
        self.end_probes(incarnation);
        let paths: Box<[_]> = match &self.shared.devices {
            Ok(all) => all.iter().map(|it| it.paths().map_err(|it| it.to_string())).collect(),
            Err(reason) => [Err(reason.clone())].into(),
        };
        let verbs = VerbsOffer {
            ports: paths.iter().map(|it| it.clone().map_err(Reason::new)).collect(),
            seats: if paths.len() > 1 { self.seats.clone() } else { Vec::new() },
        };
        let choice = self.choice(incarnation);
        let stage = Stage::Told(paths);
        *choice = Choice { round, logged: choice.logged, stage, ..Choice::default() };
        let shm = self.shared.shm.as_ref().map(|card| card.offer()).map_err(Reason::new);
        let tcp = self.shared.tcp.clone().map_err(Reason::new);
        let session = self.sessions[&incarnation].number;
        self.say(incarnation, &Message::Transports { session, round, verbs, tcp, shm });
    }

    pub(super) fn on_transports(
        &mut self,
        incarnation: u64,
        round: u32,
        VerbsOffer { ports: theirs, mut seats }: VerbsOffer,
        tcp: Result<(), Reason>,
        shm: Result<CardOffer, Reason>,
    ) -> Result<(), String> {
        let is_beyond = |&seat: &u8| usize::from(seat) >= theirs.len();
        if !(1..=MAX_DEVICES).contains(&theirs.len()) || seats.iter().flatten().any(is_beyond) {
            return Err("its list of RDMA devices is damaged".to_owned());
        }
        if round == self.choice(incarnation).round.wrapping_add(1) {
            self.offer_transports(incarnation, round);
        }
        let (has_tcp, session) = (self.shared.tcp.is_ok(), &self.sessions[&incarnation]);
        let source = self.network.local_address(session.conn()).map(|it| it.ip());
        seats.resize(if theirs.len() > 1 { usize::from(session.contexts()) + 1 } else { 0 }, None);
        let choice = self.choice(incarnation);
        let ours = match &mut choice.stage {
            Stage::Told(ours) if round == choice.round => std::mem::take(ours).into_vec(),
            _ => return Err("it has started a new session".to_owned()),
        };
        if let Some(reason) = tcp.err().filter(|_| has_tcp) {
            choice.obstacles.get_or_insert_default().tcp = Some(on_the_peer(reason));
        }
        let theirs = theirs.into_iter().map(|it| it.map_err(on_the_peer)).collect();
        let ports = Box::new(Ports { ours, theirs, source, seats, verdicts: Default::default() });
        let cards = self.shared.shm.as_ref().ok().zip(shm.ok());
        let Some(mapped) = cards.and_then(|(ours, theirs)| ours.try_peer(&theirs)) else {
            self.try_verbs(incarnation, ports);
            return Ok(());
        };
        self.choice(incarnation).stage = Stage::Mapping(ports);
        self.say(incarnation, &Message::Mapped(mapped.as_ref().map(drop).map_err(Reason::new)));
        if let Err(error) = mapped {
            self.end_mapping(incarnation, Err(error.to_string()));
        }
        Ok(())
    }

    /// One of our contexts has taken a device. Peers need to know which, if there are several.
    pub(super) fn seat(&mut self, context: u16, device: u8) {
        self.seats[usize::from(context)] = Some(device);
        if self.shared.devices.as_ref().is_ok_and(|devices| devices.len() > 1) {
            for incarnation in self.sessions.keys().copied().collect::<Vec<_>>() {
                self.say(incarnation, &Message::Seated { context, device });
            }
        }
    }

    /// While the peer's `Transports` is still to come, that will say the same.
    pub(super) fn on_seated(&mut self, incarnation: u64, context: u16, device: u8) {
        if let Stage::Mapping(ports) | Stage::Probing(ports) = &mut self.choice(incarnation).stage
            && usize::from(device) < ports.theirs.len()
            && let Some(seat) = ports.seats.get_mut(usize::from(context))
        {
            *seat = Some(device);
            self.advance_session_links(incarnation);
        }
    }

    pub(super) fn on_mapped(&mut self, incarnation: u64, result: Result<(), Reason>) {
        self.end_mapping(incarnation, result.map_err(on_the_peer));
    }

    fn end_mapping(&mut self, incarnation: u64, result: Result<(), String>) {
        let choice = self.choice(incarnation);
        let ports = match std::mem::take(&mut choice.stage) {
            Stage::Mapping(ports) => ports,
            other => return choice.stage = other,
        };
        choice.shares_memory = result.is_ok();
        match result {
            Ok(()) => {
                self.settle(incarnation, Err("it was not tried, as memory is shared".to_owned()))
            }
            Err(reason) => {
                choice.obstacles.get_or_insert_default().shm = Some(reason);
                self.try_verbs(incarnation, ports);
            }
        }
    }

    fn try_verbs(&mut self, incarnation: u64, ports: Box<Ports>) {
        if let ([Err(reason)], _) | (_, [Err(reason)]) = (&*ports.ours, &*ports.theirs) {
            return self.settle(incarnation, Err(reason.clone()));
        }
        let is_one_pair = ports.is_one_pair();
        self.choice(incarnation).stage = Stage::Probing(ports);
        match is_one_pair {
            true => self.try_pair((incarnation, (0, 0))),
            false => self.advance_session_links(incarnation),
        }
    }

    pub(super) fn settle(&mut self, incarnation: u64, verbs: Result<Route, String>) {
        self.choice(incarnation).stage = Stage::Settled(verbs.map_err(Box::from));
        self.advance_session_links(incarnation);
    }
}
