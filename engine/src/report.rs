//! What a context is waiting for, for programs and for people.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::{Envelope, Filter, Kind, LinkKind, Request, Target, Transport};

/// A context's state, from [`Context::report`](crate::Context::report). Print it to see why a
/// program is not moving. Ages are right to about 50 ms.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The context's index.
    pub context: usize,
    /// Its links.
    pub links: Vec<LinkReport>,
    /// Its operations that have not completed, other than receives.
    pub operations: Listed<OperationReport>,
    /// Its receives that have not completed.
    pub receives: Listed<ReceiveReport>,
    /// The messages that have reached it and that no receive has taken.
    pub unmatched: Listed<MessageReport>,
    /// The endpoint's other contexts that hold such messages, and how many each had when it last
    /// polled.
    pub unmatched_elsewhere: Vec<(usize, usize)>,
    /// How many completions have not been taken.
    pub completions: usize,
}

/// How many of something there are, and the oldest of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listed<T> {
    /// How many there are.
    pub count: usize,
    /// Up to sixteen, the oldest first.
    pub oldest: Vec<T>,
}

/// Where a link is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkState {
    /// It is being made, and posts wait for it.
    Connecting,
    /// It carries traffic.
    Up,
    /// One end has disconnected, and both are finishing what they had posted.
    Closing,
    /// It is lost, and is delivering what had already arrived.
    Lost,
}

/// One link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkReport {
    /// The context at the other end.
    pub target: Target,
    /// The peer's handle and address, as errors give them.
    pub peer: String,
    /// Its state.
    pub state: LinkState,
    /// Its transport, once that is chosen.
    pub transport: Option<Transport>,
    /// Its kind, on verbs.
    pub kind: Option<LinkKind>,
    /// The bytes of holding credit that this end may spend.
    pub credit: usize,
    /// Those that the other end has been told it may spend.
    pub granted: usize,
    /// Those that the other end's unmatched messages and events hold here.
    pub held: usize,
    /// How many of this end's operations are on it.
    pub operations: usize,
}

/// An operation that has not completed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperationReport {
    /// What `post` returned.
    pub request: Request,
    /// Its kind.
    pub kind: Kind,
    /// The caller's value.
    pub user: u64,
    /// Where it is going, if that is one context.
    pub target: Option<Target>,
    /// Its length in bytes.
    pub len: usize,
    /// The time since its post.
    pub age: Duration,
    /// What holds it up, and the likely cause.
    pub waits_for: String,
}

/// A receive that has not completed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReceiveReport {
    /// What `post` returned.
    pub request: Request,
    /// The caller's value.
    pub user: u64,
    /// What it takes, or `None` if it has matched a long message that has not come whole.
    pub filter: Option<Filter>,
    /// The time since its post, or since that match.
    pub age: Duration,
    /// What holds it up, and the likely cause.
    pub waits_for: String,
}

/// A message that no receive has taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageReport {
    /// Its source, tag and length.
    pub envelope: Envelope,
    /// Whether it has been [claimed](crate::Context::claim).
    pub claimed: bool,
    /// The time since it arrived.
    pub age: Duration,
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "context {}, with {} completions not taken", self.context, self.completions)?;
        writeln!(f, "links: {}", self.links.len())?;
        self.links.iter().try_for_each(|link| writeln!(f, "  {link}"))?;
        write!(f, "operations: {}receives: {}", self.operations, self.receives)?;
        write!(f, "unmatched messages: {}", self.unmatched)?;
        self.unmatched_elsewhere.iter().try_for_each(|(context, count)| {
            writeln!(f, "unmatched messages on context {context}: {count}")
        })
    }
}

impl<T: Display> Display for Listed<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.count)?;
        self.oldest.iter().try_for_each(|item| writeln!(f, "  {item}"))?;
        match self.count.saturating_sub(self.oldest.len()) {
            0 => Ok(()),
            more => writeln!(f, "  and {more} more"),
        }
    }
}

impl Display for LinkReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { peer, state, credit, granted, held, operations, .. } = self;
        write!(f, "to {} of {peer}: {state:?}", self.target.place())?;
        self.transport.iter().try_for_each(|transport| write!(f, " on {transport}"))?;
        self.kind.iter().try_for_each(|kind| write!(f, " ({kind})"))?;
        write!(f, ", {operations} operations, credit {credit}, granted {granted}, held {held}")
    }
}

impl Display for OperationReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { kind, user, len, age, waits_for, .. } = self;
        write!(f, "{kind:?} ")?;
        if self.target.is_some() && *kind != Kind::Disconnect {
            write!(f, "of {len} bytes (user {user}) ")?;
        }
        write!(f, "has waited {age:.1?}: {waits_for}")
    }
}

impl Display for ReceiveReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Recv (user {}) has waited {:.1?}: {}", self.user, self.age, self.waits_for)
    }
}

impl Display for MessageReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Envelope { source, tag, len, .. } = self.envelope;
        let tag = tag.map_or("no tag".to_owned(), |tag| format!("{tag:?}"));
        let (place, peer, age) = (source.place(), source.peer, self.age);
        write!(
            f,
            "a message of {len} bytes with {tag}, from {place} of {peer}, has waited {age:.1?}"
        )?;
        f.write_str(match self.claimed {
            true => ": it is claimed, and has not been received",
            false => ": no receive on this context takes it",
        })
    }
}
