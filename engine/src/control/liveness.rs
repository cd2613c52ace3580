//! Heartbeats, and the end of a session whose peer is silent.
//!
//! Each session has one place in a queue that is ordered by time, so a tick looks only at those that
//! are due. Hearing from a peer moves nothing: the session is looked at when its old time comes.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::message::{Message, Reason};
use super::{Control, Network, TICK};

const BEATS_A_TIMEOUT: u32 = 4;

/// The time since the endpoint opened, in half the room of a `Duration`.
pub(super) type Nanos = u64;

fn nanos(time: Duration) -> Nanos {
    time.as_nanos() as Nanos
}

pub(super) struct Pulse {
    heard: Nanos,
    next_beat: Nanos,
    /// Its place in the queue.
    due: Nanos,
    their_timeout_ms: u32,
    /// It ends at `next_beat`, since the connection that we send on has gone.
    doomed: bool,
}

impl Pulse {
    pub(super) fn new(now: Duration, their_timeout_ms: u32) -> Self {
        let now = nanos(now);
        Self { heard: now, next_beat: now, due: now, their_timeout_ms, doomed: false }
    }

    pub(super) fn hear(&mut self, now: Duration) {
        self.heard = nanos(now);
    }

    pub(super) fn due(&self) -> Nanos {
        self.due
    }
}

impl<N: Network> Control<N> {
    pub(super) fn doom(&mut self, incarnation: u64, end: Duration) {
        let pulse = &mut self.session(incarnation).pulse;
        if !std::mem::replace(&mut pulse.doomed, true) {
            pulse.next_beat = nanos(end);
            self.schedule(incarnation);
        }
    }

    pub(super) fn schedule(&mut self, incarnation: u64) {
        let timeout = nanos(self.timeout());
        let pulse = &mut self.session(incarnation).pulse;
        let due = pulse.next_beat.min(pulse.heard + timeout + 1);
        let old = std::mem::replace(&mut pulse.due, due);
        self.pulses.remove(&(old, incarnation));
        self.pulses.insert((due, incarnation));
    }

    pub(super) fn time_sessions(&mut self) {
        let (now, timeout) = (nanos(self.now), self.timeout());
        let mut due: Vec<_> = self.pulses.range(..=(now, u64::MAX)).map(|&(_, it)| it).collect();
        if due.is_empty() {
            return;
        }
        due.sort_unstable();
        let polls = self.shared.desks.iter().map(|desk| desk.polls.load(Ordering::Relaxed));
        let beat = Message::Heartbeat { polls: polls.collect() };
        for incarnation in due {
            let pulse = &mut self.session(incarnation).pulse;
            if pulse.doomed && now >= pulse.next_beat {
                self.end_session(incarnation, super::HUNG_UP);
            } else if now > pulse.heard + nanos(timeout) {
                let reason = Reason::new(format!("it heard nothing from us for {timeout:?}"));
                self.say(incarnation, &Message::Goodbye(reason));
                self.end_session(incarnation, &format!("it has been silent for {timeout:?}"));
            } else {
                if now >= pulse.next_beat {
                    let every =
                        Duration::from_millis(pulse.their_timeout_ms.into()) / BEATS_A_TIMEOUT;
                    pulse.next_beat = now + nanos(every.saturating_sub(TICK));
                    self.say(incarnation, &beat);
                }
                self.schedule(incarnation);
                self.time_unanswered_probes(incarnation);
            }
        }
    }
}
