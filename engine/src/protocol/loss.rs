//! What happens when a link or a peer is lost.
//!
//! A link first delivers what it has received. Then what waited on it fails, and then comes the event.
//! A loss is sticky: posts are refused with its cause until the user connects again.

use weftline_transport::LinkId;

use super::Protocol;
use super::disconnect::Closing;
use super::link::State;
use crate::mailbox::{Command, Ticket};
use crate::wires::Wires;
use crate::{Error, ErrorKind, Event, Peer, Result, Target};

/// Bounds the wait for a lost stream's last frames, which are all on this host already.
const MOST_DRAINING_POLLS: usize = 4096;

/// A link that is lost. Whether that was a fault, or the other context's close, is learned later.
pub(super) struct Wreck {
    pub(super) target: Target,
    ticket: Ticket,
    /// The context's serial when it ended.
    serial: u32,
    cause: Error,
    /// It was a fault, and the user has not tried to connect since.
    pub(super) broken: bool,
}

impl Protocol {
    pub(super) fn on_link_refused(&mut self, wires: &mut Wires, target: Target, reason: &str) {
        if let Some(&id) = self.named.get(&target).filter(|&&id| self.links[id].ticket.is_none()) {
            self.lose_link(wires, id, reason);
        }
    }

    /// Ends a link. One that has a transport first delivers what it has received.
    pub(super) fn lose_link(&mut self, wires: &mut Wires, id: LinkId, reason: &str) {
        if !self.links[id].is_ending() {
            self.begin_ending(id, reason);
            match self.links[id].ticket {
                Some(_) => wires.close(self.links[id].wire),
                None => self.on_closed(id, reason),
            }
        }
    }

    /// Takes what lost streams to `target` had received, so that a new link overtakes none of it.
    /// Native links share one completion queue, which keeps that order by itself.
    pub(super) fn drain_forerunners(&mut self, wires: &mut Wires, target: Target) {
        for _ in 0..MOST_DRAINING_POLLS {
            let mut links = self.links_of(target.peer).iter().map(|&id| &self.links[id]);
            if !links.any(|it| it.target == target && it.is_ending() && !it.wire.is_native()) {
                return;
            }
            wires.poll_streams(self);
            self.send_listed(wires, false);
        }
    }

    /// From here on the link takes no posts.
    fn begin_ending(&mut self, id: LinkId, reason: &str) {
        let link = &mut self.links[id];
        let route = self.routes.get_mut(&link.target.peer).expect("a link has a route");
        link.state = State::Ending;
        link.cause = route.lost.clone().unwrap_or_else(|| {
            let (name, place) = (&link.peer_name, link.target.place());
            match link.ticket {
                Some(_) => format!("the link to {place} of {name} is lost: {reason}"),
                None => format!("cannot link to {place} of {name}: {reason}"),
            }
            .into()
        });
        let error = Error::new(ErrorKind::NotSent, &link.cause);
        if route.lost.is_none() && link.names.contains(&link.target) {
            route.lost_links.retain(|(lost, _)| *lost != link.target);
            route.lost_links.push((link.target, error.clone()));
        }
        if let Some(ticket) = link.ticket {
            let (reason, orderly) =
                (reason.to_owned(), link.closing.is_some_and(Closing::is_agreed));
            self.shared.commands.send(Command::CloseLink { ticket, reason, orderly });
        }
        self.unname(id);
        if self.links[id].closing.is_none() {
            self.lose_windows(id, &error);
        }
    }

    pub(crate) fn on_closed(&mut self, id: LinkId, reason: &str) {
        self.active = true;
        if !self.links[id].is_ending() {
            self.begin_ending(id, reason);
        }
        let link = &self.links[id];
        let (target, ticket, closing, broken) =
            (link.target, link.ticket, link.closing, link.broken);
        let (cause, orderly) = (link.cause.to_string(), closing.is_some_and(Closing::is_agreed));
        let name = link.peer_name.clone();
        tracing::debug!("{cause}");
        let error = match orderly {
            true => format!("the link to {name} was closed; attach the window again"),
            false => cause.clone(),
        };
        self.remove_link(id, &Error::new(ErrorKind::NotSent, error));
        let failure = Error::new(ErrorKind::OutcomeUnknown, &cause);
        self.end_disconnects(id, &if orderly { Ok(()) } else { Err(failure) });
        if let Some(ticket) = ticket.filter(|_| !orderly) {
            self.leave_wreck(target, ticket, Error::new(ErrorKind::PeerLost, &cause));
            if broken {
                self.on_link_broken(target.peer, ticket);
            }
        }
        if closing.is_some() {
            self.succeed(
                target,
                orderly.then_some(()).ok_or(Error::new(ErrorKind::NotSent, cause)),
            );
        }
        self.report_if_drained(target.peer);
    }

    /// A closing link has ended. If it lost anything, what was posted after it must not go either.
    fn succeed(&mut self, target: Target, result: Result<()>) {
        // A context's link to itself has two ends, and so does its successor.
        let mut opened = self.links_of(target.peer).to_vec();
        opened.retain(|&id| self.links[id].target == target && self.links[id].state == State::Open);
        for id in opened {
            match &result {
                Ok(()) => self.bring_up(id),
                Err(_) => self.fault(id, "the link before it did not close in order".to_owned()),
            }
        }
        let successor = self.named.get(&target).copied();
        match (successor.map(|id| (id, self.links[id].state)), result) {
            (Some((_, State::Connecting)), Ok(())) => self.ask_for_link(target),
            (waiting @ (None | Some((_, State::Connecting))), Err(error)) => {
                waiting.into_iter().for_each(|(id, _)| self.remove_link(id, &error));
                let route = self.routes.get_mut(&target.peer).expect("the link had a route");
                route.lost_links.retain(|(lost, _)| *lost != target);
                if route.lost.is_none() {
                    route.lost_links.push((target, error));
                }
            }
            _ => {}
        }
    }

    fn leave_wreck(&mut self, target: Target, ticket: Ticket, cause: Error) {
        self.events.push(Event::LinkLost { target, cause: cause.clone() });
        let replaced = self.named.get(&target).is_some_and(|&id| self.links[id].ticket.is_some());
        let route = self.routes.get_mut(&target.peer).expect("the link had a route");
        if !replaced {
            route.wrecks.push(Wreck {
                target,
                ticket,
                serial: self.serials as u32,
                cause,
                broken: false,
            });
        }
    }

    /// What the receives that name a peer were waiting for may have been lost with this link.
    pub(super) fn on_link_broken(&mut self, identity: Peer, ticket: Ticket) {
        if let Some(&id) = self.tickets.get(&ticket) {
            self.links[id].broken = true;
        }
        let mut wrecks =
            self.routes.get_mut(&identity).into_iter().flat_map(|it| it.wrecks.iter_mut());
        if let Some(wreck) = wrecks.find(|wreck| wreck.ticket == ticket) {
            wreck.broken = !self.named.contains_key(&wreck.target);
            let (serial, cause) = (wreck.serial, wreck.cause.clone());
            self.fail_receives_from(identity, serial, &cause);
        }
    }

    /// Fails if nothing more can come from a peer, or a link to it has broken.
    pub(crate) fn check_source(&mut self, peer: Peer) -> Result<()> {
        let (identity, reachable) = self.source(peer);
        let mut wrecks =
            self.routes.get(&identity).into_iter().flat_map(|route| route.wrecks.iter());
        reachable.and(wrecks.find(|it| it.broken).map_or(Ok(()), |it| Err(it.cause.clone())))
    }

    /// Ends whatever depends on a link. `error` is for operations that have not started.
    pub(super) fn remove_link(&mut self, id: LinkId, error: &Error) {
        self.unname(id);
        self.lose_windows(id, error);
        self.fail_ops_and_flushes(id, error);
        self.orphan_messages(id, error);
        let link = self.take_link(id);
        link.account.close(&self.desk.budget);
        if let Some(ticket) = link.ticket {
            self.tickets.remove(&ticket);
            drop(link);
            self.release_windows(id, ticket);
        }
    }

    pub(super) fn on_peer_lost(
        &mut self,
        wires: &mut Wires,
        peer: Peer,
        cause: String,
        forgotten: bool,
    ) {
        let Some(route) = self.routes.get_mut(&peer) else { return };
        route.lost = Some(cause.into());
        route.forgotten |= forgotten;
        route.lost_links.take();
        for id in route.links.clone() {
            self.lose_link(wires, id, "the peer is lost");
        }
        self.report_if_drained(peer);
    }

    /// Fails the receives that wait for a lost peer, once nothing more can come from it.
    fn report_if_drained(&mut self, peer: Peer) {
        let draining = self.links_of(peer).iter().any(|&id| self.links[id].is_ending());
        let untold =
            self.routes.get_mut(&peer).and_then(|route| route.untold.take_if(|_| !draining));
        if let Some((cause, serial)) = untold {
            self.fail_receives_from(peer, serial, &cause);
            self.events.push(Event::PeerLost { peer, cause });
        }
        let Some(route) = self.routes.get_mut(&peer).filter(|route| route.links.is_empty()) else {
            return;
        };
        let Err(cause) = route.check(ErrorKind::PeerLost) else { return };
        let is_identity = route.known.as_ref().is_none_or(|known| known.identity == peer);
        let is_news = !std::mem::replace(&mut route.announced, true) && is_identity;
        route.wrecks.take();
        if route.forgotten {
            self.routes.remove(&peer);
            self.fold_departed();
        }
        self.fail_receives_from(peer, self.serial(), &cause);
        if is_news {
            self.events.push(Event::PeerLost { peer, cause });
        }
    }
}
