//! Counts of what contexts and links have done, for any thread to read.
//!
//! A context counts in plain words of its own, and now and then posts a copy on its *board*. It never waits
//! for a reader.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::mailbox::{Desk, lock};
use crate::{Endpoint, Target, Transport};

pub(crate) const PERIOD: Duration = Duration::from_millis(200);

/// What has crossed a link, or all of a context's links. Every count only rises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages that have started on their way.
    pub messages_sent: u64,
    /// Their lengths.
    pub bytes_sent: u64,
    /// Messages that have arrived, matched or not. A long one arrives when it is announced.
    pub messages_received: u64,
    /// Their lengths.
    pub bytes_received: u64,
    /// Reads, writes and atomics that this side has posted.
    pub accesses: u64,
    /// Their lengths.
    pub bytes_accessed: u64,
    /// Packets that were sent again, on TCP and UD. A NIC does not count them for each RC link.
    pub retries: u64,
    /// Posts that were refused as full because the receiver had given no credit.
    pub credit_stalls: u64,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent = self.bytes_sent.wrapping_add(len as u64);
    }

    /// `len` is whatever the peer claims.
    #[inline(always)]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
    }

    #[inline(always)]
    pub(crate) fn count_access(&mut self, len: usize) {
        self.accesses += 1;
        self.bytes_accessed = self.bytes_accessed.wrapping_add(len as u64);
    }

    fn counts(&mut self) -> [(&'static str, &mut u64); 8] {
        [
            ("messages_sent", &mut self.messages_sent),
            ("bytes_sent", &mut self.bytes_sent),
            ("messages_received", &mut self.messages_received),
            ("bytes_received", &mut self.bytes_received),
            ("accesses", &mut self.accesses),
            ("bytes_accessed", &mut self.bytes_accessed),
            ("retries", &mut self.retries),
            ("credit_stalls", &mut self.credit_stalls),
        ]
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, mut other: Self) {
        for ((_, sum), (_, count)) in self.counts().into_iter().zip(other.counts()) {
            *sum = sum.wrapping_add(*count);
        }
    }
}

/// The counts of one open link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkStats {
    /// The context at the other end.
    pub target: Target,
    /// What the link is on.
    pub transport: Transport,
    /// What has crossed it.
    pub traffic: Traffic,
    /// Its messages that no receive has taken yet.
    pub unmatched: usize,
}

/// The counts of one context, and of its links.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextStats {
    /// The context's index.
    pub context: usize,
    /// What has crossed its links, those that have ended included.
    pub traffic: Traffic,
    /// The messages that no receive has taken yet.
    pub unmatched: usize,
    /// Its open links.
    pub links: Vec<LinkStats>,
}

#[derive(Default)]
pub(crate) struct Board {
    pub(crate) is_watched: AtomicBool,
    pub(crate) latest: Mutex<ContextStats>,
}

impl Board {
    /// How often its context must poll to keep it fresh.
    pub(crate) fn period(&self) -> Duration {
        if self.is_watched.load(Ordering::Relaxed) { PERIOD } else { Duration::MAX }
    }
}

/// Reads the counts of an endpoint's contexts from any thread. It does not keep the endpoint open.
#[derive(Clone)]
pub struct Monitor(Arc<[Arc<Desk>]>);

impl Endpoint {
    /// A reader of this endpoint's counts. Contexts always count; from this call on, each also publishes its
    /// counts five times a second, as long as it polls or sleeps.
    pub fn monitor(&self) -> Monitor {
        let desks = &self.shared().desks[..self.contexts()];
        for desk in desks {
            desk.board.is_watched.store(true, Ordering::Relaxed);
            desk.alarm.ring();
        }
        Monitor(desks.into())
    }
}

impl Monitor {
    /// What each context last published, in their order. It is all zero until then.
    pub fn read(&self) -> Vec<ContextStats> {
        let latest = self.0.iter().map(|desk| lock(&desk.board.latest).clone());
        latest.enumerate().map(|(context, stats)| ContextStats { context, ..stats }).collect()
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").field("contexts", &self.0.len()).finish_non_exhaustive()
    }
}

#[cfg(feature = "metrics")]
mod export;
