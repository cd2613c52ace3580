//! News of peers, links and devices, which no operation has asked for.

use std::collections::VecDeque;
use std::fmt;

use crate::{Error, Peer, Target, Transport};

const MOST_EVENTS: usize = 4096;

/// News from [`Context::take_event`](crate::Context::take_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer that this endpoint has not inserted has linked to this context. It comes before the peer's
    /// first message, and a [`PeerLost`](Self::PeerLost) follows when it leaves.
    #[non_exhaustive]
    PeerJoined {
        /// The handle that its messages carry.
        peer: Peer,
    },
    /// A peer that this context knew of is gone, was removed, or could not be reached. It comes once,
    /// after all that the peer sent has been delivered and all that waited on it has failed.
    #[non_exhaustive]
    PeerLost {
        /// The handle that its messages carry.
        peer: Peer,
        /// Why.
        cause: Error,
    },
    /// A link has ended, other than by a [disconnect](crate::Context::disconnect), and its operations
    /// have failed. If the peer lives, [`connect`](crate::Context::connect) makes another.
    #[non_exhaustive]
    LinkLost {
        /// The context at the other end.
        target: Target,
        /// Why.
        cause: Error,
    },
    /// A link has opened, but not on the best transport that the settings allow.
    #[non_exhaustive]
    FellBack {
        /// The context at the other end.
        target: Target,
        /// What the link is on.
        transport: Transport,
        /// Why the better one was passed over.
        reason: String,
    },
    /// The RDMA port has gone down. Its links are lost unless it soon comes back.
    #[non_exhaustive]
    PortDown {
        /// The device's name.
        device: String,
    },
    /// The RDMA port has come up. New links can use it.
    #[non_exhaustive]
    PortUp {
        /// The device's name.
        device: String,
    },
    /// The RDMA device has failed. Its links are lost, and only a new endpoint can use it again.
    #[non_exhaustive]
    DeviceFailed {
        /// The device's name.
        device: String,
        /// What failed.
        reason: String,
    },
    /// Events were dropped here, because 4,096 had not been taken.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PeerJoined { peer } => write!(f, "{peer} has joined"),
            Self::PeerLost { cause, .. } | Self::LinkLost { cause, .. } => cause.fmt(f),
            Self::FellBack { target, transport, reason } => {
                write!(f, "a link to {} fell back to {transport}: {reason}", target.peer)
            }
            Self::PortDown { device } => write!(f, "the port of {device} is down; check its link"),
            Self::PortUp { device } => write!(f, "the port of {device} is up"),
            Self::DeviceFailed { device, reason } => write!(f, "on {device}, {reason}"),
            Self::Missed { count } => write!(f, "{count} events were dropped; take them sooner"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Events(VecDeque<Event>);

impl Events {
    pub(crate) fn push(&mut self, event: Event) {
        let full = self.0.len() >= MOST_EVENTS;
        match self.0.back_mut() {
            Some(Event::Missed { count }) if full => *count += 1,
            _ if full => self.0.push_back(Event::Missed { count: 1 }),
            _ => self.0.push_back(event),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Event> {
        self.0.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_past_the_bound_are_counted_in_their_place() {
        let (mut events, device) = (Events::default(), String::new);
        (0..MOST_EVENTS + 3).for_each(|_| events.push(Event::PortUp { device: device() }));
        (0..2).for_each(|_| drop(events.take()));
        events.push(Event::PortDown { device: device() });
        let last: Vec<_> = std::iter::from_fn(|| events.take()).skip(MOST_EVENTS - 2).collect();
        assert!(matches!(last[..], [Event::Missed { count: 3 }, Event::PortDown { .. }]));
    }
}
