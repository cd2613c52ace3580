//! Whether one of our RDMA devices reaches one of a peer's: a probe must cross in both directions.
//!
//! A pair of devices is probed when either end first needs it. The other end joins in when asked.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use weftline_verbs::{Offer, Paths, Probe, Route};

use super::choice::{Stage, on_the_peer};
use super::message::{Message, Reason};
use super::{Control, Network};

const LONGEST_PROBE: Duration = Duration::from_secs(3);
const PROBES_A_TURN: usize = 8;
/// How long a peer that lives may take to reach our probe in its own line.
const TIMEOUTS_IN_LINE: u32 = 8;

/// The indices of our device and of the peer's.
pub(super) type Pair = (u8, u8);
/// A session, and a pair of its devices.
pub(super) type Key = (u64, Pair);

/// The ports of a session's two ends, and what is known of the paths between them.
pub(super) struct Ports {
    pub(super) ours: Vec<Result<Paths, String>>,
    pub(super) theirs: Vec<Result<Paths, String>>,
    /// The address that the kernel routes to the peer from.
    pub(super) source: Option<IpAddr>,
    /// The device of each of the peer's contexts that has one yet, if it has several.
    pub(super) seats: Vec<Option<u8>>,
    pub(super) verdicts: BTreeMap<Pair, Result<Route, String>>,
}

impl Ports {
    pub(super) fn is_one_pair(&self) -> bool {
        self.ours.len() == 1 && self.theirs.len() == 1
    }

    /// Both ends have the same two ports to go by, so both or neither have a route.
    fn route(&self, (ours, theirs): Pair) -> Option<Result<Route, String>> {
        Some(match (self.ours.get(usize::from(ours))?, self.theirs.get(usize::from(theirs))?) {
            (Err(reason), _) | (_, Err(reason)) => Err(reason.clone()),
            (Ok(ours), Ok(theirs)) => ours.route(theirs, self.source).map_err(|it| it.to_string()),
        })
    }
}

pub(super) enum Trial {
    /// Our probe waits for its turn. The peer's may have come.
    Queued(Route, Option<Offer>),
    Running(Box<Running>),
}

pub(super) struct Running {
    probe: Probe,
    connected: bool,
    sent: bool,
    ours_crossed: bool,
    theirs_crossed: bool,
    deadline: Duration,
}

/// The same pair, as the other end names it.
fn turned((ours, theirs): Pair) -> Pair {
    (theirs, ours)
}

impl<N: Network> Control<N> {
    fn ports(&mut self, incarnation: u64) -> Option<&mut Ports> {
        match &mut self.session(incarnation).choice.stage {
            Stage::Probing(ports) => Some(ports),
            _ => None,
        }
    }

    fn running(&mut self, key: Key) -> Option<&mut Running> {
        match self.trials.get_mut(&key)? {
            Trial::Running(trial) => Some(trial),
            Trial::Queued(..) => None,
        }
    }

    pub(super) fn trials_of(&self, incarnation: u64) -> impl Iterator<Item = Key> {
        let all = (incarnation, (0, 0))..=(incarnation, (u8::MAX, u8::MAX));
        self.trials.range(all).map(|(&key, _)| key)
    }

    /// The route between one of our contexts and one of the peer's, or why there is none. If that is not
    /// known yet, the session's links are advanced when it is.
    pub(super) fn route(
        &mut self,
        incarnation: u64,
        local: u16,
        remote: u16,
    ) -> Option<Result<Route, String>> {
        let ours = self.seats[usize::from(local)]?;
        let pair = match &self.sessions[&incarnation].choice.stage {
            Stage::Told(_) | Stage::Mapping(_) => return None,
            Stage::Settled(verdict) => return Some(verdict.clone().map_err(String::from)),
            Stage::Probing(ports) if ports.theirs.len() == 1 => (ours, 0),
            Stage::Probing(ports) => (ours, (*ports.seats.get(usize::from(remote))?)?),
        };
        let known = self.ports(incarnation)?.verdicts.get(&pair).cloned();
        if known.is_none() {
            self.try_pair((incarnation, pair));
        }
        known
    }

    /// Starts to find out about a pair, unless that has been done or there is no such pair.
    pub(super) fn try_pair(&mut self, key @ (incarnation, pair): Key) {
        let ports = self.ports(incarnation).filter(|ports| !ports.verdicts.contains_key(&pair));
        match ports.and_then(|ports| ports.route(pair)).filter(|_| !self.trials.contains_key(&key))
        {
            Some(Ok(route)) => {
                self.trials.insert(key, Trial::Queued(route, None));
                self.probe_turns.ask(key, false);
            }
            Some(Err(reason)) => self.decide(key, Err(reason)),
            None => {}
        }
    }

    /// Making a queue pair takes milliseconds, so only a few are made between two looks at the sockets.
    pub(super) fn start_probes(&mut self) {
        let (mut left, deadline) = (PROBES_A_TURN, self.now + self.timeout() * TIMEOUTS_IN_LINE);
        while left > 0
            && let Some(key @ (incarnation, pair)) = self.probe_turns.next(self.now)
        {
            let (Some(&Trial::Queued(route, theirs)), Ok(devices)) =
                (self.trials.get(&key), &self.shared.devices)
            else {
                self.probe_turns.done(key);
                continue;
            };
            left -= 1;
            match Probe::new(&devices[usize::from(pair.0)], route) {
                Ok(probe) => {
                    self.say(incarnation, &Message::Probe(turned(pair), probe.offer()));
                    let (connected, sent, ours_crossed, theirs_crossed) = Default::default();
                    let trial =
                        Running { probe, connected, sent, ours_crossed, theirs_crossed, deadline };
                    self.trials.insert(key, Trial::Running(Box::new(trial)));
                    theirs.iter().for_each(|theirs| self.on_probe(key, theirs));
                }
                Err(error) => self.fail_probe(key, &error),
            }
        }
    }

    /// It is asked with each heartbeat, since thousands of probes may be waiting on one peer's line.
    pub(super) fn time_unanswered_probes(&mut self, incarnation: u64) {
        let now = self.now;
        for key in self.trials_of(incarnation).collect::<Vec<_>>() {
            if self.running(key).is_some_and(|it| !it.connected && now >= it.deadline) {
                self.give_up_on_verbs(key, "the peer never began its RDMA probe".to_owned());
            }
        }
    }

    pub(super) fn end_probes(&mut self, incarnation: u64) {
        let keys: Vec<_> = self.trials_of(incarnation).collect();
        keys.into_iter().for_each(|key| self.end_probe(key));
    }

    fn end_probe(&mut self, key: Key) {
        self.trials.remove(&key);
        self.probing.remove(&key);
        self.probe_turns.done(key);
    }

    pub(super) fn on_probe(&mut self, key @ (incarnation, pair): Key, offer: &Offer) {
        self.try_pair(key);
        let deadline = self.now + self.timeout();
        match self.trials.get_mut(&key) {
            Some(Trial::Queued(_, theirs @ None)) => {
                *theirs = Some(*offer);
                self.probe_turns.ask(key, true);
            }
            Some(Trial::Running(trial)) if !trial.connected => {
                (trial.connected, trial.deadline) = (true, deadline);
                match trial.probe.connect(offer) {
                    Ok(()) => {
                        self.probing.insert(key);
                        self.say(incarnation, &Message::ProbeConnected(turned(pair)));
                    }
                    Err(error) => self.fail_probe(key, &error),
                }
            }
            _ => {}
        }
    }

    pub(super) fn on_probe_connected(&mut self, key: Key) {
        let deadline = self.now + LONGEST_PROBE.min(self.timeout() / 2);
        let Some(trial) = self.running(key).filter(|it| it.connected && !it.sent) else { return };
        (trial.sent, trial.deadline) = (true, deadline);
        if let Err(error) = trial.probe.send() {
            self.fail_probe(key, &error);
        }
    }

    pub(super) fn on_probe_result(&mut self, key: Key, result: Result<(), Reason>) {
        match result {
            Ok(()) => self.running(key).into_iter().for_each(|it| it.theirs_crossed = true),
            Err(reason) => self.decide(key, Err(on_the_peer(reason))),
        }
    }

    pub(super) fn watch_probes(&mut self) {
        for key @ (incarnation, pair) in self.probing.clone() {
            let (now, patience) = (self.now, self.timeout());
            let trial = self.running(key).expect("the probe is in flight");
            let crossed =
                if trial.sent && !trial.ours_crossed { trial.probe.crossed() } else { Ok(false) };
            match crossed {
                Ok(true) => {
                    (trial.ours_crossed, trial.deadline) = (true, now + patience);
                    self.say(incarnation, &Message::ProbeResult(turned(pair), Ok(())));
                }
                Ok(false) if trial.ours_crossed && trial.theirs_crossed => {
                    let route = trial.probe.route();
                    self.decide(key, Ok(route));
                }
                Ok(false) if now < trial.deadline => {}
                Ok(false) => {
                    let from = trial.probe.route().gid.address();
                    let reason = format!(
                        "an RDMA probe from {from} got no answer; check the path, or name another device"
                    );
                    self.give_up_on_verbs(key, reason);
                }
                Err(error) => self.fail_probe(key, &error),
            }
        }
    }

    fn fail_probe(&mut self, key: Key, error: &impl std::fmt::Display) {
        self.give_up_on_verbs(key, format!("an RDMA probe failed: {error}"));
    }

    fn give_up_on_verbs(&mut self, key @ (incarnation, pair): Key, reason: String) {
        self.say(incarnation, &Message::ProbeResult(turned(pair), Err(Reason::new(&reason))));
        self.decide(key, Err(reason));
    }

    fn decide(&mut self, key @ (incarnation, pair): Key, verdict: Result<Route, String>) {
        self.end_probe(key);
        match self.ports(incarnation).filter(|ports| ports.route(pair).is_some()) {
            Some(ports) if ports.is_one_pair() => self.settle(incarnation, verdict),
            Some(ports) => {
                ports.verdicts.entry(pair).or_insert(verdict);
                self.advance_session_links(incarnation);
            }
            None => {}
        }
    }
}
