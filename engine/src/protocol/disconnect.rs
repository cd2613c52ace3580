//! Closing a link in order, so that nothing on it is lost.
//!
//! Each end stops giving the link new posts and says `Close`. When all that it had posted is
//! delivered it says so again, as drained. The link ends once both have. Later posts wait on a
//! successor, which is not made until then, so they overtake nothing.

use weftline_transport::LinkId;

use super::link::State;
use super::receive::UNKEPT;
use super::wire::Frame;
use super::{Protocol, Violation};
use crate::error::Cause;
use crate::wires::Wires;
use crate::{Completion, Error, ErrorKind, Kind, Request, Result, Target};

#[derive(Clone, Copy, Default)]
pub(super) struct Closing {
    since: u32,
    told: bool,
    drained: bool,
    peer_drained: bool,
}

impl Closing {
    /// Whether the link can end with nothing lost.
    pub(super) fn is_agreed(self) -> bool {
        self.drained && self.peer_drained
    }
}

pub(super) struct Disconnect {
    pub(super) request: Request,
    pub(super) link: LinkId,
    pub(super) born: u32,
}

impl Protocol {
    pub(crate) fn disconnect(&mut self, wires: &mut Wires, target: Target) -> Result<Request> {
        static NOT_UP: Cause =
            Cause::fixed(ErrorKind::Full, "the link is still being made; poll and try again");
        self.tx.check_room()?;
        let found = self.find_link(target)?.or_else(|| self.closing_link(self.resolved(target)?));
        // Until the peer is known, a link under another name may turn out to be this one.
        let resolving = |&id: &LinkId| self.links[id].state == State::Resolving;
        if found.is_some_and(|id| self.links[id].ticket.is_none())
            || self.links_of(target.peer).iter().any(resolving)
        {
            return Err(Error::fixed(&NOT_UP));
        }
        self.tx.reserve();
        let request = Request::new(UNKEPT, self.next_serial());
        match found {
            Some(link) => {
                self.disconnects.push(Disconnect { request, link, born: self.stamp() });
                self.begin_closing(link);
                self.send_listed(wires, false);
            }
            None => self.tx.push(Completion::new(request, 0, Kind::Disconnect, Ok(()))),
        }
        Ok(request)
    }

    /// The newest link to a canonical target that is closing, and so holds up its successor.
    pub(super) fn closing_link(&self, target: Target) -> Option<LinkId> {
        let closes =
            |&id: &LinkId| self.links[id].target == target && self.links[id].closing.is_some();
        self.links_of(target.peer).iter().copied().rfind(closes)
    }

    fn begin_closing(&mut self, id: LinkId) {
        let (since, link) = (self.stamp(), &mut self.links[id]);
        if link.closing.is_none() {
            link.closing = Some(Closing { since, ..Closing::default() });
            let text =
                format!("the link to {} was closed; attach the window again", link.peer_name);
            self.unname(id);
            self.retire_windows(id, &Error::new(ErrorKind::NotSent, text));
            // The second end of a context's link to itself was held back, as if it were a successor.
            if self.links[id].state == State::Open {
                self.bring_up(id);
            }
        }
        self.hurry(id);
    }

    pub(super) fn on_close(&mut self, id: LinkId, drained: bool) -> Result<(), Violation> {
        self.begin_closing(id);
        let closing = self.links[id].closing.as_mut().expect("it has just begun");
        match std::mem::replace(&mut closing.peer_drained, drained) {
            true => Err("a second close"),
            false => Ok(()),
        }
    }

    /// Takes a closing link's next step. It is called at every poll until the link ends.
    #[cold]
    pub(super) fn advance_closing(&mut self, wires: &mut Wires, id: LinkId) {
        let link = &mut self.links[id];
        let Some(mut closing) = link.closing else { return };
        let say = |link: &mut super::Link, wires: &mut Wires, drained| {
            link.write(wires, Frame::Close { drained }, 0, true).is_some()
        };
        let is_up = link.state == State::Up;
        closing.told = closing.told || (is_up && say(link, wires, false));
        let idle = link.live == 0 && self.ops.iter().all(|(_, op)| op.link != id);
        if closing.told && !closing.drained && idle {
            let effects = link.effects;
            match link.confirmed.covers(effects) {
                true => closing.drained = say(link, wires, true),
                false => _ = self.probe(wires, id, effects),
            }
        }
        let link = &mut self.links[id];
        link.closing = Some(closing);
        if std::mem::take(&mut link.unsubmitted) {
            wires.submit(link.wire);
        }
        let timeout = self.shared.settings.timeout;
        if closing.is_agreed() && wires.settle(link.wire) {
            self.lose_link(wires, id, "it was closed");
        } else if self.age(closing.since) > timeout {
            let reason =
                format!("closing it took more than {timeout:?}: {}", self.explain_closing(id));
            self.lose_link(wires, id, &reason);
        } else {
            self.list(id);
        }
    }

    pub(super) fn explain_closing(&self, id: LinkId) -> String {
        let link = &self.links[id];
        let mut ops = self.ops.select(|op| op.link == id && !op.reported);
        self.sort_by_age(&mut ops);
        match ops.first() {
            Some(&index) => self.explain(Request::new(index, self.ops[index].serial)),
            None => format!("{} has not finished with the link; is it polling?", link.peer_name),
        }
    }

    pub(super) fn end_disconnects(&mut self, id: LinkId, result: &Result<()>) {
        for Disconnect { request, .. } in self.disconnects.extract_if(.., |it| it.link == id) {
            self.tx.push(Completion::new(request, 0, Kind::Disconnect, result.clone()));
        }
    }

    /// Whether any operation that has begun to move, or has been accepted to be sent, is unfinished.
    pub(crate) fn unfinished(&self) -> Option<Request> {
        let op = self.ops.iter().map(|(index, op)| Request::new(index, op.serial)).next();
        op.or_else(|| self.fetching()).or(self.disconnects.first().map(|it| it.request))
    }

    /// Tells every peer how much of its traffic has been handled, so that its own close can succeed.
    pub(crate) fn acknowledge_all(&mut self) {
        for id in self.links.select(|link| link.state == State::Up) {
            self.links[id].ack_wanted = true;
            self.list(id);
        }
    }
}
