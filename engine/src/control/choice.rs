//! Which transports reach a peer. Verbs counts only if a probe crosses in both directions.
//!
//! The verdict stands until a link ends or the port changes. The next link then starts a new round.

use std::time::Duration;

use weftline_verbs::{Offer, Paths, Probe, Route};

use super::message::{Message, Reason};
use super::{Control, Network};
use crate::Transport;

const LONGEST_PROBE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Choice {
    round: u32,
    pub(super) stale: bool,
    /// What we told the peer of our port.
    paths: Option<Paths>,
    probe: Option<Trial>,
    /// Each transport's verdict, once it is in.
    pub(super) verbs: Option<Result<Route, String>>,
    pub(super) tcp: Option<Result<(), String>>,
    /// The transport that the log last named.
    pub(super) logged: Option<Transport>,
}

struct Trial {
    probe: Probe,
    connected: bool,
    sent: bool,
    ours_crossed: bool,
    theirs_crossed: bool,
    deadline: Duration,
}

pub(super) fn on_the_peer(reason: Reason) -> String {
    format!("on the peer, {}", reason.0)
}

impl<N: Network> Control<N> {
    fn choice(&mut self, incarnation: u64) -> &mut Choice {
        &mut self.sessions.get_mut(&incarnation).expect("the session is open").choice
    }

    /// Starts a new round if the verdict may be out of date. Returns whether it did.
    pub(super) fn choose_again(&mut self, incarnation: u64) -> bool {
        let has_device = self.shared.device.is_ok();
        let Choice { round, stale, verbs, tcp, .. } = self.choice(incarnation);
        let (again, round) =
            (*stale && has_device && verbs.is_some() && tcp.is_some(), round.wrapping_add(1));
        if again {
            self.offer_transports(incarnation, round);
        }
        again
    }

    pub(super) fn offer_transports(&mut self, incarnation: u64, round: u32) {
        self.probing.remove(&incarnation);
        let device = self.shared.device.clone();
        let paths = device.and_then(|device| device.paths().map_err(|error| error.to_string()));
        let choice = self.choice(incarnation);
        *choice = Choice { round, logged: choice.logged, ..Choice::default() };
        choice.paths = paths.clone().ok();
        choice.verbs = paths.clone().err().map(Err);
        let tcp = self.shared.tcp.clone().map_err(Reason::new);
        self.say(
            incarnation,
            &Message::Transports { round, verbs: paths.map_err(Reason::new), tcp },
        );
    }

    pub(super) fn on_transports(
        &mut self,
        incarnation: u64,
        round: u32,
        verbs: Result<Paths, Reason>,
        tcp: Result<(), Reason>,
    ) -> Result<(), String> {
        if round == self.choice(incarnation).round.wrapping_add(1) {
            self.offer_transports(incarnation, round);
        }
        let (shared, deadline) = (self.shared.clone(), self.now + self.timeout());
        let source = self.sessions[&incarnation].local_ip;
        let choice = self.choice(incarnation);
        let tcp = shared.tcp.clone().and(tcp.map_err(on_the_peer));
        if round != choice.round || choice.tcp.replace(tcp).is_some() {
            return Err("it has started a new session".to_owned());
        }
        match (choice.paths.take(), verbs, &shared.device) {
            (Some(ours), Ok(theirs), Ok(device)) => {
                let made = ours.route(&theirs, source).and_then(|route| Probe::new(device, route));
                match made {
                    Ok(probe) => {
                        let offer = probe.offer();
                        let (connected, sent, ours_crossed, theirs_crossed) = Default::default();
                        choice.probe = Some(Trial {
                            probe,
                            connected,
                            sent,
                            ours_crossed,
                            theirs_crossed,
                            deadline,
                        });
                        self.probing.insert(incarnation);
                        self.say(incarnation, &Message::Probe(offer));
                    }
                    Err(error) => self.give_up_on_verbs(incarnation, error.to_string()),
                }
            }
            (Some(_), Err(reason), _) => self.decide(incarnation, Err(on_the_peer(reason))),
            _ => self.advance_session_links(incarnation),
        }
        Ok(())
    }

    pub(super) fn on_probe(&mut self, incarnation: u64, offer: &Offer) {
        let Some(trial) = self.choice(incarnation).probe.as_mut().filter(|trial| !trial.connected)
        else {
            return;
        };
        trial.connected = true;
        match trial.probe.connect(offer) {
            Ok(()) => self.say(incarnation, &Message::ProbeConnected),
            Err(error) => self.give_up_on_verbs(incarnation, error.to_string()),
        }
    }

    pub(super) fn on_probe_connected(&mut self, incarnation: u64) {
        let deadline = self.now + LONGEST_PROBE.min(self.timeout() / 2);
        let Some(trial) =
            self.choice(incarnation).probe.as_mut().filter(|it| it.connected && !it.sent)
        else {
            return;
        };
        (trial.sent, trial.deadline) = (true, deadline);
        if let Err(error) = trial.probe.send() {
            self.give_up_on_verbs(incarnation, error.to_string());
        }
    }

    pub(super) fn on_probe_result(&mut self, incarnation: u64, result: Result<(), Reason>) {
        match (&mut self.choice(incarnation).probe, result) {
            (Some(trial), Ok(())) => trial.theirs_crossed = true,
            (Some(_), Err(reason)) => self.decide(incarnation, Err(on_the_peer(reason))),
            (None, _) => {}
        }
    }

    pub(super) fn watch_probes(&mut self) {
        for incarnation in self.probing.clone() {
            let (now, patience) = (self.now, self.timeout());
            let trial = self.choice(incarnation).probe.as_mut().expect("the session is probing");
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
                Err(error) => {
                    self.give_up_on_verbs(incarnation, format!("an RDMA probe failed: {error}"))
                }
            }
        }
    }

    fn give_up_on_verbs(&mut self, incarnation: u64, reason: String) {
        self.say(incarnation, &Message::ProbeResult(Err(Reason::new(&reason))));
        self.decide(incarnation, Err(reason));
    }

    fn decide(&mut self, incarnation: u64, verbs: Result<Route, String>) {
        self.probing.remove(&incarnation);
        let choice = self.choice(incarnation);
        (choice.probe, choice.verbs) = (None, Some(verbs));
        self.advance_session_links(incarnation);
    }
}
