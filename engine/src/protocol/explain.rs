//! Says what an operation is waiting for, so that a wait never times out without a reason.

use weftline_transport::LinkId;

use super::Protocol;
use super::link::{Link, State};
use super::operation::{Awaits, Op, Task};
use super::receive::{Stage, UNKEPT};
use super::watch::Stall;
use super::windows::Change;
use crate::{Filter, Peer, Request, Tag, Target};

fn describe(tag: Option<Tag>, ignore: u64, source: Option<Peer>) -> String {
    let tag = match (tag, ignore) {
        (None, _) => "no tag".to_owned(),
        (Some(_), u64::MAX) => "any tag".to_owned(),
        (Some(tag), 0) => format!("{tag:?}"),
        (Some(tag), _) => format!("{tag:?} (ignoring {ignore:#x})"),
    };
    source.map_or_else(|| tag.clone(), |source| format!("{tag} from {source}"))
}

impl Link {
    fn explain(&self) -> Option<String> {
        let (name, place) = (&self.peer_name, self.target.place());
        match self.state {
            State::Resolving => Some(format!("{name} has not answered")),
            State::Connecting | State::Open => Some(format!(
                "the link to {place} of {name} is not up; has it opened that context?"
            )),
            State::Up => None,
            State::Ending => Some(self.cause.to_string()),
        }
    }
}

impl Protocol {
    fn op_of(&self, request: Request) -> Option<&Op> {
        self.ops.get(request.index()).filter(|op| op.serial == request.serial() && !op.reported)
    }

    fn change_of(&self, request: Request) -> Option<&Change> {
        self.served
            .values()
            .flat_map(|served| &served.changes)
            .find(|change| change.request == Some(request))
    }

    fn flush_of(&self, request: Request) -> Option<u32> {
        self.flushes
            .iter()
            .find(|(_, flush)| request.index() == UNKEPT && flush.serial == request.serial())
            .map(|(index, _)| index)
    }

    #[inline]
    pub(crate) fn is_pending(&self, request: Request) -> bool {
        match request.index() {
            UNKEPT => {
                self.flush_of(request).is_some()
                    || self.change_of(request).is_some()
                    || self.standing_of(request).is_some()
                    || self.disconnects.iter().any(|it| it.request == request)
            }
            _ => {
                self.op_of(request).is_some()
                    || self.receive_of(request).is_some()
                    || self.place_in_line(request).is_some()
            }
        }
    }

    #[inline]
    pub(crate) fn is_silent(&self, request: Request) -> bool {
        self.op_of(request).is_some_and(|op| op.options.silent)
    }

    pub(crate) fn explain_link(&self, target: Target) -> String {
        let link = self.find_link(target).ok().flatten();
        link.and_then(|id| self.explain_wait_for(id))
            .unwrap_or_else(|| format!("there is no link to {}", target.peer))
    }

    /// Why a link carries nothing, if it does not.
    fn explain_wait_for(&self, id: LinkId) -> Option<String> {
        let link = &self.links[id];
        match self.closing_link(link.target).filter(|_| link.state == State::Connecting) {
            Some(_) => Some(format!("the last link to {} is still closing", link.peer_name)),
            None => link.explain(),
        }
    }

    fn explain_op(&self, op: &Op) -> String {
        let link = &self.links[op.link];
        let name = &link.peer_name;
        let sends = matches!(op.task, Task::Send { .. });
        match (op.awaits, op.task) {
            (Awaits::Start, Task::Send { paid: false, .. }) => {
                format!("{name} has given no credit for the message; is it posting receives?")
            }
            (Awaits::Start, _) if op.options.fence && op.options.is_strict => {
                format!(
                    "its strict fence waits for earlier operations; is {name} posting receives?"
                )
            }
            (Awaits::Start, _) if op.options.fence => {
                format!("its fence waits for earlier operations to reach {name}; is it polling?")
            }
            _ if op.awaits == Awaits::Match || (sends && !op.holds_flushes) => {
                format!("no receive of {name} has taken the message")
            }
            _ if link.stall.as_deref().is_some_and(Stall::is_despite_polls) => {
                format!("{name} polls, but nothing is getting through; check the path")
            }
            _ => format!("{name} has not answered; is its context polling?"),
        }
    }

    /// Why no message has matched `filter`. Finding the `oldest` that is unmatched takes a search.
    pub(super) fn explain_absence(&self, filter: Filter, oldest: bool) -> String {
        let (index, wanted) = (self.index, describe(filter.tag, filter.ignore, filter.source));
        let others =
            match (self.unexpected.len(), oldest.then(|| self.unexpected.oldest()).flatten()) {
                (0, _) => "it has no unmatched message".to_owned(),
                (count, Some((source, tag))) => {
                    let oldest = describe(tag, 0, Some(source));
                    format!("the oldest of its {count} unmatched messages has {oldest}")
                }
                (count, None) => format!("it has {count} unmatched messages"),
            };
        let elsewhere = self.unmatched_elsewhere().next().map(|(context, count)| {
            format!(", and context {context} has {count}: the sender chooses the context")
        });
        let elsewhere = elsewhere.unwrap_or_default();
        format!("no message with {wanted} has reached context {index}; {others}{elsewhere}")
    }

    pub(crate) fn explain(&self, request: Request) -> String {
        if let Some(op) = self.ops.get(request.index()).filter(|op| op.serial == request.serial()) {
            return self.explain_wait_for(op.link).unwrap_or_else(|| self.explain_op(op));
        }
        if let Some(disconnect) = self.disconnects.iter().find(|it| it.request == request) {
            return self.explain_closing(disconnect.link);
        }
        let flush = self.flush_of(request);
        if let Some((_, link)) = self
            .links
            .iter()
            .find(|(_, link)| link.shares.iter().any(|share| Some(share.flush) == flush))
        {
            let name = &link.peer_name;
            return link.explain().unwrap_or_else(|| format!("earlier operations have not been delivered to {name}; is it polling, and receiving long messages?"));
        }
        if self.standing_of(request).is_some() {
            let idle = "it takes messages until it is cancelled";
            return self.explain_standing(request).unwrap_or(idle).to_owned();
        }
        if let Some(filter) = self.filter_of(request) {
            return self.explain_absence(filter, true);
        }
        match (self.receive_of(request).map(|receive| &receive.stage), self.change_of(request)) {
            (Some(Stage::Fetching { link, .. }), _) => {
                format!(
                    "{} has not sent the message's bytes; is it polling?",
                    self.links[*link].peer_name
                )
            }
            (None, Some(change)) => match change.holders.first() {
                Some(&id) => format!(
                    "{} has not let go of the window; is it polling?",
                    self.links[id].peer_name
                ),
                None => "an earlier change to the window has not completed".to_owned(),
            },
            _ => "the operation has ended".to_owned(),
        }
    }
}
