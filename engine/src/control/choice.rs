//! Which transports reach a peer. Shared memory counts only if each end can map the other's, and
//! otherwise verbs only if a probe crosses in both directions.
//!
//! The verdict stands until a link ends or the port changes. The next link then starts a new round.

use std::time::Duration;

use weftline_shm::CardOffer;
use weftline_verbs::{Offer, Paths, Probe, Route};

use super::message::{Message, Reason};
use super::{Control, Network};
use crate::Transport;

const LONGEST_PROBE: Duration = Duration::from_secs(3);
const PROBES_A_TURN: usize = 8;
/// How long a peer that lives may take to reach our probe in its own line.
const TIMEOUTS_IN_LINE: u32 = 8;

#[derive(Default)]
pub(super) struct Choice {
    round: u32,
    pub(super) stale: bool,
    stage: Option<Box<Stage>>,
    /// The verdict on verbs, once it is in.
    pub(super) verbs: Option<Result<Route, Box<str>>>,
    /// Whether the peer has named its transports.
    pub(super) heard: bool,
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
enum Stage {
    /// We have told the peer this of our port.
    Told(Result<Paths, String>),
    /// We can map the peer's memory, and wait to hear that it can map ours. The route is for if not.
    Mapping(Result<Route, String>),
    /// Our probe waits for its turn. The peer's may have come.
    Queued(Route, Option<Offer>),
    Probing(Trial),
}

struct Trial {
    probe: Probe,
    connected: bool,
    sent: bool,
    ours_crossed: bool,
    theirs_crossed: bool,
    deadline: Duration,
}

impl Choice {
    fn trial(&mut self) -> Option<&mut Trial> {
        match self.stage.as_deref_mut()? {
            Stage::Probing(trial) => Some(trial),
            _ => None,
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

    /// Starts a new round if the verdict may be out of date. Returns whether it did.
    pub(super) fn choose_again(&mut self, incarnation: u64) -> bool {
        let has_device = self.shared.device.is_ok();
        let Choice { round, stale, verbs, shares_memory, .. } = self.choice(incarnation);
        let (again, round) =
            (*stale && has_device && verbs.is_some() && !*shares_memory, round.wrapping_add(1));
        if again {
            self.offer_transports(incarnation, round);
        }
        again
    }

    pub(super) fn offer_transports(&mut self, incarnation: u64, round: u32) {
        self.end_probe(incarnation);
        let device = self.shared.device.clone();
        let paths = device.and_then(|device| device.paths().map_err(|error| error.to_string()));
        let choice = self.choice(incarnation);
        *choice = Choice { round, logged: choice.logged, ..Choice::default() };
        choice.stage = Some(Box::new(Stage::Told(paths.clone())));
        let shm = self.shared.shm.as_ref().map(|card| card.offer()).map_err(Reason::new);
        let tcp = self.shared.tcp.clone().map_err(Reason::new);
        let session = self.sessions[&incarnation].number;
        self.say(
            incarnation,
            &Message::Transports { session, round, verbs: paths.map_err(Reason::new), tcp, shm },
        );
    }

    pub(super) fn on_transports(
        &mut self,
        incarnation: u64,
        round: u32,
        verbs: Result<Paths, Reason>,
        tcp: Result<(), Reason>,
        shm: Result<CardOffer, Reason>,
    ) -> Result<(), String> {
        if round == self.choice(incarnation).round.wrapping_add(1) {
            self.offer_transports(incarnation, round);
        }
        let has_tcp = self.shared.tcp.is_ok();
        let source =
            self.network.local_address(self.sessions[&incarnation].conn()).map(|it| it.ip());
        let choice = self.choice(incarnation);
        let told = choice
            .stage
            .take_if(|stage| round == choice.round && matches!(**stage, Stage::Told(_)));
        let Some(Stage::Told(ours)) = told.map(|stage| *stage) else {
            return Err("it has started a new session".to_owned());
        };
        choice.heard = true;
        if let Some(reason) = tcp.err().filter(|_| has_tcp) {
            choice.obstacles.get_or_insert_default().tcp = Some(on_the_peer(reason));
        }
        let route = ours.and_then(|ours| {
            ours.route(&verbs.map_err(on_the_peer)?, source).map_err(|error| error.to_string())
        });
        let cards = self.shared.shm.as_ref().ok().zip(shm.ok());
        let Some(mapped) = cards.and_then(|(ours, theirs)| ours.try_peer(&theirs)) else {
            self.try_verbs(incarnation, route);
            return Ok(());
        };
        self.choice(incarnation).stage = Some(Box::new(Stage::Mapping(route)));
        self.say(incarnation, &Message::Mapped(mapped.as_ref().map(drop).map_err(Reason::new)));
        if let Err(error) = mapped {
            self.end_mapping(incarnation, Err(error.to_string()));
        }
        Ok(())
    }

    pub(super) fn on_mapped(&mut self, incarnation: u64, result: Result<(), Reason>) {
        self.end_mapping(incarnation, result.map_err(on_the_peer));
    }

    fn end_mapping(&mut self, incarnation: u64, result: Result<(), String>) {
        let choice = self.choice(incarnation);
        let stage = choice.stage.take_if(|stage| matches!(**stage, Stage::Mapping(_)));
        let Some(Stage::Mapping(route)) = stage.map(|stage| *stage) else { return };
        choice.shares_memory = result.is_ok();
        match result {
            Ok(()) => {
                self.decide(incarnation, Err("it was not tried, as memory is shared".to_owned()))
            }
            Err(reason) => {
                choice.obstacles.get_or_insert_default().shm = Some(reason);
                self.try_verbs(incarnation, route);
            }
        }
    }

    /// Both ends have the same two ports to go by, so both or neither have a route.
    fn try_verbs(&mut self, incarnation: u64, route: Result<Route, String>) {
        match route {
            Ok(route) => {
                self.choice(incarnation).stage = Some(Box::new(Stage::Queued(route, None)));
                self.probe_turns.ask(incarnation, false);
            }
            Err(reason) => self.decide(incarnation, Err(reason)),
        }
    }

    /// Making a queue pair takes milliseconds, so only a few are made between two looks at the sockets.
    pub(super) fn start_probes(&mut self) {
        let (mut left, deadline) = (PROBES_A_TURN, self.now + self.timeout() * TIMEOUTS_IN_LINE);
        while left > 0
            && let Some(incarnation) = self.probe_turns.next(self.now)
        {
            let stage =
                self.sessions.get_mut(&incarnation).and_then(|it| it.choice.stage.as_deref_mut());
            let (Some(stage), Ok(device)) = (stage, &self.shared.device) else {
                self.probe_turns.done(incarnation);
                continue;
            };
            let Stage::Queued(route, theirs) = *stage else {
                self.probe_turns.done(incarnation);
                continue;
            };
            left -= 1;
            match Probe::new(device, route) {
                Ok(probe) => {
                    let offer = probe.offer();
                    let (connected, sent, ours_crossed, theirs_crossed) = Default::default();
                    *stage = Stage::Probing(Trial {
                        probe,
                        connected,
                        sent,
                        ours_crossed,
                        theirs_crossed,
                        deadline,
                    });
                    self.say(incarnation, &Message::Probe(offer));
                    theirs.iter().for_each(|theirs| self.on_probe(incarnation, theirs));
                }
                Err(error) => self.fail_probe(incarnation, &error),
            }
        }
    }

    /// It is asked with each heartbeat, since thousands of probes may be waiting on one peer's line.
    pub(super) fn time_unanswered_probe(&mut self, incarnation: u64) {
        let now = self.now;
        if self.choice(incarnation).trial().is_some_and(|it| !it.connected && now >= it.deadline) {
            self.give_up_on_verbs(incarnation, "the peer never began its RDMA probe".to_owned());
        }
    }

    pub(super) fn end_probe(&mut self, incarnation: u64) {
        self.probing.remove(&incarnation);
        self.probe_turns.done(incarnation);
    }

    pub(super) fn on_probe(&mut self, incarnation: u64, offer: &Offer) {
        let deadline = self.now + self.timeout();
        match self.choice(incarnation).stage.as_deref_mut() {
            Some(Stage::Queued(_, theirs @ None)) => {
                *theirs = Some(*offer);
                self.probe_turns.ask(incarnation, true);
            }
            Some(Stage::Probing(trial)) if !trial.connected => {
                (trial.connected, trial.deadline) = (true, deadline);
                match trial.probe.connect(offer) {
                    Ok(()) => {
                        self.probing.insert(incarnation);
                        self.say(incarnation, &Message::ProbeConnected);
                    }
                    Err(error) => self.fail_probe(incarnation, &error),
                }
            }
            _ => {}
        }
    }

    pub(super) fn on_probe_connected(&mut self, incarnation: u64) {
        let deadline = self.now + LONGEST_PROBE.min(self.timeout() / 2);
        let Some(trial) = self.choice(incarnation).trial().filter(|it| it.connected && !it.sent)
        else {
            return;
        };
        (trial.sent, trial.deadline) = (true, deadline);
        if let Err(error) = trial.probe.send() {
            self.fail_probe(incarnation, &error);
        }
    }

    pub(super) fn on_probe_result(&mut self, incarnation: u64, result: Result<(), Reason>) {
        match (self.choice(incarnation).stage.as_deref_mut(), result) {
            (Some(Stage::Probing(trial)), Ok(())) => trial.theirs_crossed = true,
            (Some(Stage::Probing(_) | Stage::Queued(..)), Err(reason)) => {
                self.decide(incarnation, Err(on_the_peer(reason)))
            }
            _ => {}
        }
    }

    pub(super) fn watch_probes(&mut self) {
        for incarnation in self.probing.clone() {
            let (now, patience) = (self.now, self.timeout());
            let trial = self.choice(incarnation).trial().expect("the session is probing");
            let crossed =
                if trial.sent && !trial.ours_crossed { trial.probe.crossed() } else { Ok(false) };
            match crossed {
                Ok(true) => {
                    (trial.ours_crossed, trial.deadline) = (true, now + patience);
                    self.say(incarnation, &Message::ProbeResult(Ok(())));
                }
                Ok(false) if trial.ours_crossed && trial.theirs_crossed => {
                    let route = trial.probe.route();
                    self.decide(incarnation, Ok(route));
                }
                Ok(false) if now < trial.deadline => {}
                Ok(false) => {
                    let from = trial.probe.route().gid.address();
                    let reason = format!(
                        "an RDMA probe from {from} got no answer; check the path, or name another device"
                    );
                    self.give_up_on_verbs(incarnation, reason);
                }
                Err(error) => self.fail_probe(incarnation, &error),
            }
        }
    }

    fn fail_probe(&mut self, incarnation: u64, error: &impl std::fmt::Display) {
        self.give_up_on_verbs(incarnation, format!("an RDMA probe failed: {error}"));
    }

    fn give_up_on_verbs(&mut self, incarnation: u64, reason: String) {
        self.say(incarnation, &Message::ProbeResult(Err(Reason::new(&reason))));
        self.decide(incarnation, Err(reason));
    }

    fn decide(&mut self, incarnation: u64, verbs: Result<Route, String>) {
        self.end_probe(incarnation);
        let choice = self.choice(incarnation);
        (choice.stage, choice.verbs) = (None, Some(verbs.map_err(Box::from)));
        self.advance_session_links(incarnation);
    }
}
