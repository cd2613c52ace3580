//! From a peer's handle to a link, and what happens when a link or a peer is lost.
//!
//! The first use of a target makes a link at once, for posts to wait on. Once the peer is known,
//! that link may turn out to be one that already exists, and the two are merged. A loss is sticky:
//! posts are refused with its cause until the user connects again.

use std::sync::Arc;

use weftline_transport::LinkId;

use super::Protocol;
use super::credit::Account;
use super::link::{Link, State};
use crate::mailbox::{Command, Known, OpenLink, Ticket, lock};
use crate::peer::BACKGROUND;
use crate::wires::Wires;
use crate::{Error, ErrorKind, LinkInfo, Peer, Result, Target};

/// What this context knows of a peer's handle. Links belong to the route of the peer's identity.
#[derive(Default)]
pub(super) struct Route {
    known: Option<Known>,
    /// Why the peer is lost.
    lost: Option<String>,
    /// The handle has left the address vector, so the route goes with its last link.
    forgotten: bool,
    links: Vec<LinkId>,
    lost_links: Vec<(Target, Error)>,
}

impl Route {
    fn check(&self, kind: ErrorKind) -> Result<()> {
        self.lost.as_ref().map_or(Ok(()), |cause| Err(Error::new(kind, cause)))
    }
}

impl Protocol {
    #[inline(always)]
    pub(super) fn link_for(&mut self, target: Target) -> Result<LinkId> {
        if let Some((last, id)) = self.last
            && last == target
        {
            return Ok(id);
        }
        let id = match self.named.get(&target) {
            Some(&id) => id,
            None => self.make_link(target)?,
        };
        self.last = Some((target, id));
        Ok(id)
    }

    /// The route for a handle. If it is new, the control thread is asked who the peer is.
    fn route(&mut self, peer: Peer, gone: ErrorKind) -> Result<&mut Route> {
        if !self.routes.contains_key(&peer) {
            self.check_handle(peer, gone)?;
            self.shared.commands.send(Command::Resolve { context: self.index, peer });
        }
        Ok(self.routes.entry(peer).or_default())
    }

    fn check_owner(&self, peer: Peer) -> Result<()> {
        if peer.owner != self.shared.address.incarnation as u32 {
            return Err(Error::invalid(format!(
                "{peer} is another endpoint's handle; insert the peer here"
            )));
        }
        Ok(())
    }

    fn check_handle(&self, peer: Peer, gone: ErrorKind) -> Result<()> {
        self.check_owner(peer)?;
        let known = lock(&self.shared.peers).get(peer).is_some();
        known
            .then_some(())
            .ok_or_else(|| Error::new(gone, format!("{peer} has left, or was removed")))
    }

    /// A handle of ours, and its identity as far as that is known.
    pub(super) fn names_of(&self, peer: Peer) -> Result<[Peer; 2]> {
        self.check_owner(peer)?;
        let known = self.routes.get(&peer).and_then(|route| route.known.as_ref());
        Ok([peer, known.map_or(peer, |known| known.identity)])
    }

    pub(super) fn links_of(&self, peer: Peer) -> &[LinkId] {
        self.routes.get(&peer).map_or(&[], |route| &route.links)
    }

    /// The identity that a peer's messages carry, and whether more of them can come.
    #[inline]
    pub(super) fn source(&mut self, peer: Peer) -> (Peer, Result<()>) {
        if let Some(Route { known: Some(known), lost: None, .. }) = self.routes.get(&peer) {
            return (known.identity, Ok(()));
        }
        let (identity, reachable) = match self.route(peer, ErrorKind::PeerLost) {
            Ok(route) => (
                route.known.as_ref().map_or(peer, |it| it.identity),
                route.check(ErrorKind::PeerLost),
            ),
            Err(error) => return (peer, Err(error)),
        };
        let draining = self.routes.get(&identity).is_some_and(|route| !route.links.is_empty());
        (identity, if draining { Ok(()) } else { reachable })
    }

    #[cold]
    fn make_link(&mut self, target: Target) -> Result<LinkId> {
        let route = self.route(target.peer, ErrorKind::NotSent)?;
        route.check(ErrorKind::NotSent)?;
        let id = match route.known.clone() {
            Some(known) => self.link_to(&known, target)?,
            None => {
                self.add_link(Link::new(State::Resolving, target, target.peer.to_string().into()))
            }
        };
        self.name(id, target);
        Ok(id)
    }

    /// The context that `target` means, under the peer's identity.
    fn canonical(&self, known: &Known, target: Target) -> Result<Target> {
        let (name, count) = (&known.name, known.rx_contexts);
        match target.context.or(self.index.checked_rem(count)) {
            Some(context) if context < count || context == BACKGROUND => {
                Ok(Target { peer: known.identity, context: Some(context) })
            }
            Some(context) => {
                Err(Error::invalid(format!("{name} has no rx context {context}: it has {count}")))
            }
            None => Err(Error::invalid(format!("{name} has no rx context to send to"))),
        }
    }

    /// The link that a canonical target has, if it has one and has not lost one.
    fn existing_link(&self, target: Target) -> Result<Option<LinkId>> {
        let mut lost =
            self.routes.get(&target.peer).into_iter().flat_map(|route| &route.lost_links);
        match (self.named.get(&target), lost.find(|(lost, _)| *lost == target)) {
            (None, Some((_, error))) => Err(error.clone()),
            (id, _) => Ok(id.copied()),
        }
    }

    fn link_to(&mut self, known: &Known, target: Target) -> Result<LinkId> {
        let target = self.canonical(known, target)?;
        if let Some(id) = self.existing_link(target)? {
            return Ok(id);
        }
        let id = self.add_link(Link::new(State::Connecting, target, Arc::clone(&known.name)));
        self.name(id, target);
        let remote = target.context.expect("a canonical target names a context");
        self.shared.commands.send(Command::Link {
            context: self.index,
            identity: target.peer,
            remote,
        });
        Ok(id)
    }

    fn add_link(&mut self, link: Link) -> LinkId {
        // A link may first be listed long after it is made, when nothing should allocate.
        for list in [&mut self.listed, &mut self.sending, &mut self.chosen, &mut self.hunger.links]
        {
            list.reserve(self.links.len() + 1);
        }
        self.routes.entry(link.target.peer).or_default().links.push(self.links.next_index());
        self.links.insert(link)
    }

    fn name(&mut self, id: LinkId, name: Target) {
        if self.named.insert(name, id) != Some(id) {
            self.links[id].names.push(name);
        }
    }

    fn unname(&mut self, id: LinkId) {
        self.last = None;
        self.links[id].names.drain(..).for_each(|name| _ = self.named.remove(&name));
    }

    pub(crate) fn connect(&mut self, target: Target) -> Result<()> {
        let route = self.route(target.peer, ErrorKind::NotSent)?;
        let known = route.known.clone();
        if !route.forgotten && route.lost.take().is_some() {
            route.known = None;
            self.shared.commands.send(Command::Resolve { context: self.index, peer: target.peer });
        }
        if let Some(again) = known.and_then(|known| self.canonical(&known, target).ok())
            && let Some(route) = self.routes.get_mut(&again.peer)
        {
            route.lost_links.retain(|(lost, _)| *lost != again);
        }
        self.link_for(target).map(drop)
    }

    pub(super) fn find_link(&self, target: Target) -> Result<Option<&Link>> {
        let id = match (self.named.get(&target), self.routes.get(&target.peer)) {
            (Some(&id), _) => Some(id),
            (None, None) => self.check_handle(target.peer, ErrorKind::NotSent).map(|()| None)?,
            (None, Some(route)) => {
                route.check(ErrorKind::NotSent)?;
                let canonical = route.known.as_ref().map(|known| self.canonical(known, target));
                canonical.transpose()?.map_or(Ok(None), |target| self.existing_link(target))?
            }
        };
        Ok(id.map(|id| &self.links[id]))
    }

    pub(crate) fn link_info(&self, target: Target) -> Result<Option<LinkInfo>> {
        let link = self.find_link(target)?.filter(|link| link.state == State::Up);
        Ok(link.and_then(|link| link.info.as_deref().cloned()))
    }

    pub(super) fn on_resolved(&mut self, peer: Peer, known: &Known) {
        if peer != known.identity {
            self.on_resolved(known.identity, known);
            self.rename_source(peer, known.identity);
        }
        let route = self.routes.entry(peer).or_default();
        route.known = Some(known.clone());
        if route.lost.take().is_some() {
            route.lost_links.clear();
        }
        let mut stand_ins = route.links.clone();
        stand_ins.retain(|&id| self.links[id].state == State::Resolving);
        // A stand-in's name can be the very one that the real link needs.
        stand_ins.iter().for_each(|&id| self.unname(id));
        for id in stand_ins {
            match self.link_to(known, self.links[id].target) {
                Ok(real) => self.merge(id, real),
                Err(error) => self.remove_link(id, &error),
            }
        }
    }

    /// Moves all that waited on a stand-in to the real link, keeping the order of the posts.
    fn merge(&mut self, stand_in: LinkId, real: LinkId) {
        self.name(real, self.links[stand_in].target);
        self.trade_windows(stand_in, real);
        let Link { waiting, unpaid, shares, .. } = self.take_link(stand_in);
        waiting.iter().for_each(|&index| self.ops[index].link = real);
        let mut all: Vec<_> = self.links[real].waiting.iter().chain(&waiting).copied().collect();
        self.sort_by_age(&mut all);
        let link = &mut self.links[real];
        link.waiting = all.into();
        link.unpaid += unpaid;
        link.shares.extend(shares);
        self.recount_flushes(real);
        self.list(real);
    }

    pub(super) fn on_link_open(&mut self, wires: &mut Wires, open: OpenLink) {
        let target = Target { peer: open.peer.identity, context: Some(open.remote) };
        self.on_resolved(target.peer, &open.peer);
        // A context's link to itself has two ends here. Only the first is named, and sends.
        let id = match self.named.get(&target).copied() {
            Some(id) if self.links[id].state == State::Connecting => id,
            taken => {
                let id = self.add_link(Link::new(State::Connecting, target, open.peer.name));
                if taken.is_none()
                    && (open.remote < open.peer.rx_contexts || open.remote == BACKGROUND)
                {
                    self.name(id, target);
                }
                id
            }
        };
        self.tickets.insert(open.ticket, id);
        let link = &mut self.links[id];
        link.wire = wires.attach(id, open.connection);
        (link.state, link.ticket, link.info) =
            (State::Open, Some(open.ticket), Some(open.info.into()));
        (link.credit, link.nic_atomics) = (open.credit as usize, open.nic_atomics);
        link.account = Account::new(open.granted as usize);
    }

    pub(super) fn on_link_ready(&mut self, ticket: Ticket) {
        if let Some(&id) =
            self.tickets.get(&ticket).filter(|&&id| self.links[id].state == State::Open)
        {
            self.links[id].state = State::Up;
            self.trade_windows(id, id);
            self.list(id);
        }
    }

    pub(crate) fn on_needs_bulk_lane(&mut self, id: LinkId) {
        if let Some(ticket) = self.links[id].ticket {
            self.shared.commands.send(Command::BulkLane { ticket });
        }
    }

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

    /// From here on the link takes no posts.
    fn begin_ending(&mut self, id: LinkId, reason: &str) {
        let link = &mut self.links[id];
        let route = self.routes.get_mut(&link.target.peer).expect("a link has a route");
        link.state = State::Ending;
        link.cause = route.lost.clone().unwrap_or_else(|| {
            let (name, context) = (&link.peer_name, link.target.context.unwrap_or_default());
            match link.ticket {
                Some(_) => format!("the link to context {context} of {name} is lost: {reason}"),
                None => format!("cannot link to context {context} of {name}: {reason}"),
            }
        });
        let error = Error::new(ErrorKind::NotSent, &link.cause);
        if route.lost.is_none() && link.names.contains(&link.target) {
            route.lost_links.retain(|(lost, _)| *lost != link.target);
            route.lost_links.push((link.target, error.clone()));
        }
        if let Some(ticket) = link.ticket {
            self.shared.commands.send(Command::CloseLink { ticket, reason: reason.to_owned() });
        }
        self.unname(id);
        self.lose_windows(id, &error);
    }

    pub(crate) fn on_closed(&mut self, id: LinkId, reason: &str) {
        self.active = true;
        if !self.links[id].is_ending() {
            self.begin_ending(id, reason);
        }
        let (link, peer) = (&self.links[id], self.links[id].target.peer);
        tracing::debug!("{}", link.cause);
        self.remove_link(id, &Error::new(ErrorKind::NotSent, &link.cause));
        self.report_if_drained(peer);
    }

    /// Ends whatever depends on a link. `error` is for operations that have not started.
    fn remove_link(&mut self, id: LinkId, error: &Error) {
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

    fn take_link(&mut self, id: LinkId) -> Link {
        let link = self.links.remove(id);
        self.routes
            .get_mut(&link.target.peer)
            .expect("a link has a route")
            .links
            .retain(|&it| it != id);
        link
    }

    pub(super) fn on_peer_lost(
        &mut self,
        wires: &mut Wires,
        peer: Peer,
        cause: String,
        forgotten: bool,
    ) {
        let Some(route) = self.routes.get_mut(&peer) else { return };
        route.lost = Some(cause);
        route.forgotten |= forgotten;
        route.lost_links.clear();
        for id in route.links.clone() {
            self.lose_link(wires, id, "the peer is lost");
        }
        self.report_if_drained(peer);
    }

    /// Fails the receives that wait for a lost peer, once nothing more can come from it.
    fn report_if_drained(&mut self, peer: Peer) {
        let Some(route) = self.routes.get(&peer).filter(|route| route.links.is_empty()) else {
            return;
        };
        if let Err(error) = route.check(ErrorKind::PeerLost) {
            if route.forgotten {
                self.routes.remove(&peer);
            }
            self.fail_receives_from(peer, &error);
        }
    }
}
