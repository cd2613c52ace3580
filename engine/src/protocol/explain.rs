//! Says what an operation is waiting for, so that a wait never times out without a reason.

use super::Protocol;
use super::link::{Link, State};
use super::operation::{Awaits, Op, Task};
use super::receive::{Stage, UNKEPT};
use super::responder::Closing;
use crate::{Peer, Request, Tag, Target};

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
        let (name, context) = (&self.peer_name, self.target.context.unwrap_or_default());
        match self.state {
            State::Resolving => Some(format!("{name} has not answered")),
            State::Connecting | State::Open => Some(format!(
                "the link to context {context} of {name} is not up; has it opened that context?"
            )),
            State::Up => None,
            State::Ending => Some(self.cause.clone()),
        }
    }
}

impl Protocol {
    fn op_of(&self, request: Request) -> Option<&Op> {
        self.ops.get(request.index).filter(|op| op.serial == request.serial && !op.reported)
    }

    fn closing_of(&self, request: Request) -> Option<&Closing> {
        let closing = self.served.values().filter_map(|served| served.closing.as_ref());
        closing
            .take_while(|_| request.index == UNKEPT)
            .find(|closing| closing.request == Some(request))
    }

    #[inline]
    pub(crate) fn is_pending(&self, request: Request) -> bool {
        match request.index {
            UNKEPT => self.closing_of(request).is_some(),
            _ => self.op_of(request).is_some() || self.receive_of(request).is_some(),
        }
    }

    pub(crate) fn explain_link(&self, target: Target) -> String {
        let link = self.find_link(target).ok().flatten();
        link.and_then(Link::explain)
            .unwrap_or_else(|| format!("there is no link to {}", target.peer))
    }

    pub(crate) fn explain(&self, request: Request) -> String {
        if let Some(op) = self.op_of(request) {
            let link = &self.links[op.link];
            let name = &link.peer_name;
            return link.explain().unwrap_or_else(|| match (op.awaits, op.task) {
                (Awaits::Start, Task::Send { paid: false, .. }) => {
                    format!("{name} has given no credit for the message; is it posting receives?")
                }
                (Awaits::Match, _) => format!("no receive of {name} has taken the message"),
                _ => format!("{name} has not answered; is its context polling?"),
            });
        }
        match (self.receive_of(request).map(|receive| &receive.stage), self.closing_of(request)) {
            (Some(Stage::Posted(filter)), _) => {
                let (index, wanted) =
                    (self.index, describe(filter.tag, filter.ignore, filter.source));
                let others = match self.unexpected.oldest() {
                    Some((source, tag)) => format!(
                        "the oldest of its {} unmatched messages has {}",
                        self.unexpected.len(),
                        describe(tag, 0, Some(source))
                    ),
                    None => "it has no unmatched message".to_owned(),
                };
                format!("no message with {wanted} has reached context {index}; {others}")
            }
            (Some(Stage::Fetching { link, .. }), _) => {
                format!(
                    "{} has not sent the message's bytes; is it polling?",
                    self.links[*link].peer_name
                )
            }
            (None, Some(closing)) => {
                let name = &self.links[closing.holders[0]].peer_name;
                format!("{name} has not let go of the window; is it polling?")
            }
            (None, None) => "the operation has ended".to_owned(),
        }
    }
}
