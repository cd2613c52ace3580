//! From a peer's handle to a link.
//!
//! The first use of a target makes a link at once, for posts to wait on. Once the peer is known,
//! that link may turn out to be one that already exists, and the two are merged.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use weftline_transport::LinkId;

use super::Protocol;
use super::credit::Account;
use super::link::{Link, State};
use super::loss::Wreck;
use crate::lazy::Lazy;
use crate::mailbox::{Acquaintance, Command, Known, OpenLink, Ticket, lock};
use crate::peer::BACKGROUND;
use crate::wires::Wires;
use crate::{Error, ErrorKind, Event, LinkInfo, Peer, Result, Target, Transport};

/// What this context knows of a peer's handle. Links belong to the route of the peer's identity.
#[derive(Default)]
pub(super) struct Route {
    pub(super) known: Option<Known>,
    /// Why the peer is lost, and whether the user has been told.
    pub(super) lost: Option<Box<str>>,
    pub(super) announced: bool,
    /// A link to it has opened here.
    linked: bool,
    /// A loss that is over but has not been told, with the serial at which it was over.
    pub(super) untold: Option<(Error, u32)>,
    /// The handle has left the address vector, so the route goes with its last link.
    pub(super) forgotten: bool,
    pub(super) links: SmallVec<[LinkId; 4]>,
    /// The targets to which posts are refused.
    pub(super) lost_links: Lazy<Vec<(Target, Error)>>,
    /// The last link to each of its contexts, if that has been lost and none has opened since.
    pub(super) wrecks: Lazy<Vec<Wreck>>,
}

impl Route {
    /// The peer is lost no more. Returns whether it was.
    fn revive(&mut self, serial: u32) -> bool {
        let Some(cause) = self.lost.take() else { return false };
        if !std::mem::take(&mut self.announced) {
            self.untold = Some((Error::new(ErrorKind::PeerLost, cause), serial));
        }
        true
    }

    pub(super) fn check(&self, kind: ErrorKind) -> Result<()> {
        self.lost.as_ref().map_or(Ok(()), |cause| Err(Error::new(kind, cause)))
    }
}

impl Protocol {
    #[inline(always)]
    pub(super) fn link_for(&mut self, target: Target) -> Result<LinkId> {
        if self.last.0 == target.key() {
            return Ok(self.last.1);
        }
        let id = match self.named.get(&target) {
            Some(&id) => id,
            None => self.make_link(target)?,
        };
        self.last = (target.key(), id);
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

    pub(super) fn is_forgotten(&self, peer: Peer) -> bool {
        !self.routes.contains_key(&peer) && lock(&self.shared.peers).get(peer).is_none()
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
        if let Some(Route { known: Some(known), lost: None, .. }) =
            self.routes.get(&peer).map(Box::as_ref)
        {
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
                self.add_link(Link::new(State::Resolving, target, Acquaintance::unmet(target.peer)))
            }
        };
        self.name(id, target);
        Ok(id)
    }

    /// The context that `target` means, under the peer's identity.
    fn canonical(&self, known: &Known, target: Target) -> Result<Target> {
        let (name, count) = (&known.name, known.rx_contexts);
        match target.context.or((self.index + known.first_context).checked_rem(count)) {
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
            self.routes.get(&target.peer).into_iter().flat_map(|route| route.lost_links.iter());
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
        let id = self.add_link(Link::new(State::Connecting, target, Arc::clone(known)));
        self.name(id, target);
        self.ask_for_link(target);
        Ok(id)
    }

    /// Asks the control thread for a link to a canonical target, unless an older one is closing.
    pub(super) fn ask_for_link(&self, target: Target) {
        let (context, remote) = (self.index, target.context.expect("it is canonical"));
        if self.closing_link(target).is_none() {
            self.shared.commands.send(Command::Link { context, identity: target.peer, remote });
        }
    }

    /// The canonical target, if the peer is known and has that context.
    pub(super) fn resolved(&self, target: Target) -> Option<Target> {
        self.canonical(self.routes.get(&target.peer)?.known.as_ref()?, target).ok()
    }

    /// The count of polls that a canonical target last told of.
    pub(super) fn polls_of(&self, target: Target) -> u32 {
        let known = self.routes.get(&target.peer).and_then(|route| route.known.as_ref());
        let count = known.and_then(|it| it.polls.get(target.context()?).or(it.polls.last()));
        count.map_or(0, |count| count.load(Ordering::Relaxed))
    }

    pub(super) fn take_link(&mut self, id: LinkId) -> Link {
        let link = self.links.remove(id);
        self.census.retire(id, &link);
        let route = self.routes.get_mut(&link.target.peer).expect("a link has a route");
        route.links.retain(|other| *other != id);
        link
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

    pub(super) fn unname(&mut self, id: LinkId) {
        self.last = Default::default();
        self.links[id].names.drain(..).for_each(|name| _ = self.named.remove(&name));
    }

    pub(crate) fn connect(&mut self, target: Target) -> Result<()> {
        let serial = self.serial();
        let route = self.route(target.peer, ErrorKind::NotSent)?;
        let known = route.known.clone();
        if !route.forgotten && route.revive(serial) {
            route.known = None;
            self.shared.commands.send(Command::Resolve { context: self.index, peer: target.peer });
        }
        if let Some(again) = known.and_then(|known| self.canonical(&known, target).ok())
            && let Some(route) = self.routes.get_mut(&again.peer)
        {
            route.lost_links.retain(|(lost, _)| *lost != again);
            route.wrecks.iter_mut().for_each(|wreck| wreck.broken &= wreck.target != again);
        }
        self.link_for(target).map(drop)
    }

    pub(super) fn find_link(&self, target: Target) -> Result<Option<LinkId>> {
        let id = match (self.named.get(&target), self.routes.get(&target.peer)) {
            (Some(&id), _) => Some(id),
            (None, None) => self.check_handle(target.peer, ErrorKind::NotSent).map(|()| None)?,
            (None, Some(route)) => {
                route.check(ErrorKind::NotSent)?;
                let canonical = route.known.as_ref().map(|known| self.canonical(known, target));
                canonical.transpose()?.map_or(Ok(None), |target| self.existing_link(target))?
            }
        };
        Ok(id)
    }

    pub(crate) fn link_info(&self, target: Target) -> Result<Option<LinkInfo>> {
        let link = self.find_link(target)?.map(|id| &self.links[id]);
        let link = link.filter(|link| link.state == State::Up);
        Ok(link.and_then(|link| {
            let rx_contexts = link.peer_name.rx_contexts.into();
            Some(LinkInfo { target: link.target, rx_contexts, ..link.info.as_deref()?.clone() })
        }))
    }

    pub(super) fn on_resolved(&mut self, peer: Peer, known: &Known) {
        if peer != known.identity {
            self.on_resolved(known.identity, known);
            self.rename_source(peer, known.identity);
        }
        let route = self.routes.entry(peer).or_default();
        route.known = Some(known.clone());
        if route.revive(self.serials as u32) {
            route.lost_links.take();
        }
        let mut stand_ins = route.links.clone();
        stand_ins.retain(|id| self.links[*id].state == State::Resolving);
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
        let traffic = std::mem::take(&mut self.links[stand_in].traffic);
        self.links[real].traffic += traffic;
        let Link { waiting, unpaid, mut shares, .. } = self.take_link(stand_in);
        waiting.iter().for_each(|&index| self.ops[index].link = real);
        let mut all: Vec<_> =
            self.links[real].waiting.iter().chain(waiting.iter()).copied().collect();
        self.sort_by_age(&mut all);
        let link = &mut self.links[real];
        if !all.is_empty() {
            *link.waiting = all.into();
        }
        link.unpaid += unpaid;
        shares.take().into_iter().for_each(|share| link.shares.push(share));
        self.recount_flushes(real);
        self.list(real);
    }

    pub(super) fn on_link_open(&mut self, wires: &mut Wires, open: OpenLink) {
        let target = Target { peer: open.peer.identity, context: Some(open.remote) };
        self.drain_forerunners(wires, target);
        self.on_resolved(target.peer, &open.peer);
        // A context's link to itself has two ends here. Only the first is named, and sends.
        // If that one is closing already, the name belongs to its successor.
        let is_mirror = self.closing_link(target).is_some_and(|id| !self.links[id].is_ending());
        let id = match self.named.get(&target).copied() {
            Some(id) if self.links[id].state == State::Connecting && !is_mirror => id,
            taken => {
                let id =
                    self.add_link(Link::new(State::Connecting, target, Arc::clone(&open.peer)));
                if taken.is_none()
                    && !is_mirror
                    && (open.remote < open.peer.rx_contexts || open.remote == BACKGROUND)
                {
                    self.name(id, target);
                }
                id
            }
        };
        self.tickets.insert(open.ticket, id);
        let route = self.routes.get_mut(&target.peer).expect("a link has a route");
        route.wrecks.retain(|wreck| wreck.target != target);
        route.lost_links.retain(|(lost, _)| *lost != target);
        if !std::mem::replace(&mut route.linked, true)
            && lock(&self.shared.peers).get(target.peer).is_none_or(|it| it.spelling.is_none())
        {
            self.events.push(Event::PeerJoined { peer: target.peer });
        }
        let is_allowed = |it: &&(Transport, _)| self.shared.settings.transports.contains(&it.0);
        if let Some((_, reason)) = open.info.passed_over.iter().find(is_allowed) {
            let (transport, reason) = (open.info.transport, reason.clone());
            self.events.push(Event::FellBack { target, transport, reason });
        }
        let info = self.share_info(open.info);
        let link = &mut self.links[id];
        link.wire = wires.attach(id, open.connection);
        (link.state, link.ticket, link.info) = (State::Open, Some(open.ticket), Some(info));
        (link.credit, link.nic_atomics) = (open.credit as usize, open.nic_atomics);
        link.account = Account::open(open.granted as usize, &self.desk.budget);
    }

    /// Most of a context's links differ only in their target, and so can share the rest.
    fn share_info(&mut self, info: LinkInfo) -> Arc<LinkInfo> {
        const MOST_KEPT: usize = 8;
        let is_alike =
            |other: &&Arc<LinkInfo>| ***other == LinkInfo { target: other.target, ..info.clone() };
        self.infos.iter().find(is_alike).cloned().unwrap_or_else(|| {
            self.infos.truncate(MOST_KEPT - 1);
            self.infos.push_front(Arc::new(info));
            Arc::clone(&self.infos[0])
        })
    }

    pub(super) fn on_link_ready(&mut self, ticket: Ticket) {
        if let Some(&id) =
            self.tickets.get(&ticket).filter(|&&id| self.links[id].state == State::Open)
        {
            self.links[id].ready = true;
            self.bring_up(id);
        }
    }

    /// Lets a link's operations start once its other end is ready, and its forerunner has closed.
    pub(super) fn bring_up(&mut self, id: LinkId) {
        let link = &self.links[id];
        if link.ready && (link.closing.is_some() || self.closing_link(link.target).is_none()) {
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
}
