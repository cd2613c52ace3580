//! A link between two contexts, from the first word of it to its end.
//!
//! Both ends do the same. Each sends one offer, when its own context asks or the other's offer
//! comes, so two ends that ask at once simply pair up. [`offers`](super::offers) then settles the
//! transport, and [`lanes`](super::lanes) hands each end to its context.

use std::sync::atomic::Ordering;
use std::time::Duration;

use weftline_verbs::UdOffer;

use super::lanes::Lane;
use super::message::{LinkOffer, Message, Reason};
use super::offers::Ours;
use super::{Control, Network};
use crate::mailbox::{Mail, Stream, Ticket, lock};
use crate::{LinkInfo, Peer, Transport};

pub(super) const CONTEXT_CLOSED: &str = "the context has closed";
const SET_UPS_A_TURN: usize = 8;

#[derive(Default)]
pub(super) struct Link {
    pub(super) incarnation: u64,
    pub(super) local: u16,
    pub(super) remote: u16,
    /// The other end's ticket, once its offer has come.
    pub(super) theirs: Option<Ticket>,
    pub(super) offered: bool,
    /// It is known once both offers are in.
    pub(super) transport: Option<Transport>,
    /// Whether this end opens a TCP link's sockets.
    pub(super) dials: bool,
    /// The socket for frames, and the one for bulk data.
    pub(super) lanes: [Lane; 2],
    /// Whether the context has asked for it, and whether it waits for its turn to be set up.
    asked: bool,
    queued: bool,
    /// Whether the context has been given its end.
    pub(super) opened: bool,
    /// The trades that the other end has not answered.
    pub(super) trades: u32,
    pub(super) setup: Option<Box<Setup>>,
}

/// What a link has only while it, or its second socket, is being set up.
#[derive(Default)]
pub(super) struct Setup {
    pub(super) ours: Option<Ours>,
    pub(super) theirs: Option<LinkOffer>,
    pub(super) their_port: Option<Result<UdOffer, Reason>>,
    pub(super) info: Option<LinkInfo>,
    pub(super) nic_atomics: bool,
    pub(super) streams: [Option<Stream>; 2],
    /// When what the other end owes us is overdue.
    pub(super) deadline: Option<Duration>,
    /// The handles and keys of the trades that came before this end had opened.
    pub(super) early_trades: Vec<(u64, u64)>,
}

impl Link {
    pub(super) fn setup(&mut self) -> &mut Setup {
        self.setup.get_or_insert_default()
    }
}

impl<N: Network> Control<N> {
    pub(super) fn link_of(&mut self, incarnation: u64, ticket: Ticket) -> Option<&mut Link> {
        self.links.get_mut(&ticket).filter(|link| link.incarnation == incarnation)
    }

    pub(super) fn link(&mut self, ticket: Ticket) -> &mut Link {
        self.links.get_mut(&ticket).expect("the link is listed")
    }

    fn add_link(&mut self, incarnation: u64, local: u16, remote: u16) -> Ticket {
        let ticket = Ticket::new(self.shared.platform.random());
        self.session(incarnation).add_link((local, remote), ticket);
        self.links.insert(ticket, Link { incarnation, local, remote, ..Link::default() });
        ticket
    }

    pub(super) fn want_link(&mut self, context: u16, identity: Peer, remote: u16) {
        let incarnation =
            lock(&self.shared.peers).get(identity).and_then(|entry| entry.incarnation());
        let Some(incarnation) = incarnation.filter(|it| self.sessions.contains_key(it)) else {
            let refused =
                Mail::LinkRefused { identity, remote, reason: "the peer is lost".to_owned() };
            return self.tell_after_grace(incarnation.unwrap_or(0), context, refused);
        };
        let session = self.session(incarnation);
        session.add_to_audience(context);
        let ends = (context, remote.min(session.contexts()));
        if session.links_between(ends).next().is_none() {
            let ticket = self.add_link(incarnation, ends.0, ends.1);
            self.advance(ticket);
        }
        for ticket in self.sessions[&incarnation].links_between(ends) {
            self.links.get_mut(&ticket).expect("it is listed").asked = true;
        }
    }

    pub(super) fn on_offer(&mut self, incarnation: u64, offer: LinkOffer) -> Result<(), String> {
        let session = &self.sessions[&incarnation];
        if usize::from(offer.to) >= self.contexts.len() || offer.from > session.contexts() {
            return Err("it asked for a link to a context that does not exist".to_owned());
        }
        // A context's link to itself is two links here, and an offer never pairs with itself.
        let tickets: Vec<_> = session.links_between((offer.to, offer.from)).collect();
        let existing = tickets.iter().copied().find(|&ticket| ticket != offer.ticket);
        let unpaired = existing.filter(|ticket| self.links[ticket].theirs.is_none());
        let ticket = match (offer.answers, unpaired) {
            (None, None) if existing.is_some() || tickets.len() > 1 => {
                return Err("it asked for the same link twice".to_owned());
            }
            (None, None) => self.add_link(incarnation, offer.to, offer.from),
            (answers, Some(ticket)) if answers.is_none_or(|answered| answered == ticket) => ticket,
            (answers, _) => {
                let (ticket, ours) = (Some(offer.ticket), answers.unwrap_or_default());
                let reason = Reason::new("it was withdrawn");
                self.say(incarnation, &Message::CloseLink { ticket, ours, reason, orderly: true });
                return Ok(());
            }
        };
        let link = self.link(ticket);
        link.theirs = Some(offer.ticket);
        link.setup().theirs = Some(offer);
        self.advance(ticket);
        Ok(())
    }

    pub(super) fn advance_links(&mut self, test: impl Fn(&Link) -> bool) {
        let tickets = self.links.iter().filter(|(_, link)| test(link)).map(|(&ticket, _)| ticket);
        tickets.collect::<Vec<_>>().into_iter().for_each(|ticket| self.advance(ticket));
    }

    pub(super) fn advance_session_links(&mut self, incarnation: u64) {
        let tickets: Vec<_> = self.sessions[&incarnation].tickets().collect();
        tickets.into_iter().for_each(|ticket| self.advance(ticket));
    }

    /// Takes every step that a link is ready for. The slow ones wait for their turn.
    pub(super) fn advance(&mut self, ticket: Ticket) {
        match self.links.get_mut(&ticket) {
            Some(Link { transport: Some(_), .. }) => self.finish_lanes(ticket),
            Some(link) if !link.queued => {
                link.queued = true;
                self.setting_up[usize::from(!link.offered)].push_back(ticket);
            }
            _ => {}
        }
    }

    /// Making a queue pair takes milliseconds, so only a few are made between two heartbeats. Links
    /// that have made their offer go first, since the other end is timing them.
    pub(super) fn set_up_links(&mut self) {
        let mut left = SET_UPS_A_TURN;
        while left > 0 {
            let Some(ticket) = self.setting_up.iter_mut().find_map(|queue| queue.pop_front())
            else {
                self.setting_up = Default::default();
                return;
            };
            let Some(link) = self.links.get_mut(&ticket) else { continue };
            (link.queued, left) = (false, left - 1);
            match self.offer(ticket).and_then(|()| self.choose(ticket)) {
                Ok(()) => self.finish_lanes(ticket),
                Err(reason) => self.close_link(ticket, &reason),
            }
        }
    }

    /// Gives the other end the endpoint's timeout for its next step, or says that it owes none.
    pub(super) fn await_peer(&mut self, ticket: Ticket, awaited: bool) {
        let deadline = awaited.then(|| self.now + self.timeout());
        if let Some(old) = std::mem::replace(&mut self.link(ticket).setup().deadline, deadline) {
            self.link_deadlines.remove(&(old, ticket));
        }
        self.link_deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
    }

    pub(super) fn time_links(&mut self) {
        while let Some(&(_, ticket)) = self.link_deadlines.first().filter(|it| it.0 <= self.now) {
            self.link_deadlines.pop_first();
            self.close_link(ticket, &format!("setting it up took more than {:?}", self.timeout()));
        }
    }

    /// Ends a link from this side, for a fault.
    pub(super) fn close_link(&mut self, ticket: Ticket, reason: &str) {
        self.end_link(ticket, reason, false);
    }

    pub(super) fn end_link(&mut self, ticket: Ticket, reason: &str, orderly: bool) {
        if let Some(&Link { incarnation, theirs, .. }) = self.links.get(&ticket) {
            let reason = Reason::new(reason);
            self.say(
                incarnation,
                &Message::CloseLink { ticket: theirs, ours: ticket, reason, orderly },
            );
        }
        self.lose_link(ticket, reason, orderly);
    }

    pub(super) fn on_close_link(
        &mut self,
        incarnation: u64,
        ticket: Option<Ticket>,
        theirs: Ticket,
        reason: &str,
        orderly: bool,
    ) {
        let is_paired = |ours: &Ticket| self.links[ours].theirs == Some(theirs);
        let ticket = ticket.or_else(|| self.sessions[&incarnation].tickets().find(is_paired));
        if let Some(ticket) = ticket.filter(|&ticket| self.link_of(incarnation, ticket).is_some()) {
            self.lose_link(ticket, &format!("on the peer, {reason}"), orderly);
        }
    }

    /// A context's link to itself loses both of its ends together.
    fn lose_link(&mut self, ticket: Ticket, reason: &str, orderly: bool) {
        let Some(&Link { incarnation, local, remote, opened, .. }) = self.links.get(&ticket) else {
            return;
        };
        let closing = self.shared.desks[usize::from(local)].closing.load(Ordering::Acquire);
        let (session, broken) = (self.session(incarnation), !(orderly || closing));
        let (identity, tickets) = (session.known.identity, session.take_links((local, remote)));
        session.choice.stale |= opened || session.choice.has_failure();
        session.wrecks.retain(|&(ends, _)| ends != (local, remote));
        if broken && opened {
            session.wrecks.push(((local, remote), ticket));
        }
        let (to, remote) = (remote, session.name_of(remote));
        if broken {
            self.say(incarnation, &Message::Broken { from: local, to });
        }
        for ticket in tickets {
            let reason = reason.to_owned();
            let link = self.forget_link(ticket).expect("it is listed");
            if link.opened {
                self.tell_after_grace(incarnation, local, Mail::LinkLost { ticket, reason });
            } else if link.asked {
                self.tell_of(incarnation, local, Mail::LinkRefused { identity, remote, reason });
            }
        }
    }

    pub(super) fn forget_link(&mut self, ticket: Ticket) -> Option<Link> {
        let link = self.links.remove(&ticket)?;
        let Some(setup) = &link.setup else { return Some(link) };
        if let Some(deadline) = setup.deadline {
            self.link_deadlines.remove(&(deadline, ticket));
        }
        if let Some(ours) = setup.ours.as_ref().filter(|ours| !link.opened && ours.granted > 0) {
            self.shared.desks[usize::from(link.local)].budget.refund(ours.granted);
        }
        Some(link)
    }
}
