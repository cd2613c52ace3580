//! Which kind of queue pair a verbs link gets, and setting up one on UD.
//!
//! An end offers an RC queue pair while its context is under its limit. If both did, the link is RC.
//! Otherwise, if both allow UD, each tells the other of its context's one UD queue pair, which is made
//! when it is first needed. A link that gets neither is on TCP.

use std::sync::Arc;

use weftline_reliable::Path;
use weftline_verbs::{Offer, QueuePair, Route, Ud, UdAddress, UdOffer};

use super::choice::on_the_peer;
use super::links::Setup;
use super::message::{Message, Reason};
use super::{ContextState, Control, Network};
use crate::LinkKind;
use crate::mailbox::{Connection, Mail, Ticket, lock};

/// What one end has offered of verbs.
pub(super) struct Offered {
    pub(super) rc: Result<Box<QueuePair>, String>,
    /// The route, if UD is allowed.
    pub(super) ud: Result<Route, String>,
    /// What the other end has been told of our UD queue pair, once it has been.
    pub(super) told: Option<Result<(), String>>,
}

/// A verbs connection and its route, or why there is none.
pub(super) type Verdict = Result<(Connection, Route), String>;

impl<N: Network> Control<N> {
    /// What a context can offer to a session's peer, over a route that a probe has tried.
    pub(super) fn offer_verbs(
        &mut self,
        context: u16,
        incarnation: u64,
        route: Result<Route, String>,
    ) -> Offered {
        let (settings, session) = (&self.shared.settings, &self.sessions[&incarnation]);
        let ContextState::Open(open) = &mut self.contexts[usize::from(context)] else {
            unreachable!("only an open context makes offers");
        };
        let forbidden = |kind| format!("the endpoint's settings do not allow {kind}");
        let route =
            route.and_then(|route| open.queues.as_ref().map(|_| route).map_err(String::clone));
        let ud = match settings.link_kind {
            Some(LinkKind::Rc) => route.clone().and(Err(forbidden(LinkKind::Ud))),
            _ => route.clone(),
        };
        let reserved = || lock(&self.shared.peers).is_reserved(session.known.identity);
        let rc = route.and_then(|route| match &open.queues {
            Ok(Some(_)) if ud.is_ok() && open.rc_links() >= settings.rc_limit && !reserved() => {
                let text = format!("context {context} has its {} RC links", settings.rc_limit);
                if !std::mem::replace(&mut open.limit_logged, true) {
                    tracing::warn!("{text}, so more are on UD; raise rc_limit, or use reserve_rc");
                }
                Err(text)
            }
            Ok(Some(queues)) => {
                QueuePair::new(queues, route).map(Box::new).map_err(|it| it.to_string())
            }
            _ => Err(forbidden(LinkKind::Rc)),
        });
        Offered { rc, ud, told: None }
    }

    /// Settles a link's kind, once both offers are in. `None` means that the other end owes a message.
    /// An error ends the link, since the other end may count on the kind that has failed here.
    pub(super) fn choose_kind(&mut self, ticket: Ticket) -> Result<Option<Verdict>, String> {
        let link = self.links.get_mut(&ticket).expect("it is being set up");
        let Some(Setup { ours: Some(ours), theirs: Some(theirs), .. }) = link.setup.as_deref_mut()
        else {
            return Ok(None);
        };
        let no_rc = match (&ours.verbs.rc, &theirs.queue_pair) {
            (Ok(_), Ok(offer)) => return connect(&mut ours.verbs, offer).map(|it| Some(Ok(it))),
            (Err(reason), _) => reason.clone(),
            (_, Err(reason)) => on_the_peer(reason.clone()),
        };
        ours.verbs.rc = Err(no_rc.clone());
        let neither = |no_ud: String| match no_ud == no_rc {
            true => Ok(Some(Err(no_ud))),
            false => Ok(Some(Err(format!("{no_rc}, and {no_ud}")))),
        };
        let allowed = theirs.datagrams.clone().map_err(on_the_peer);
        let route = match ours.verbs.ud.clone().and_then(|route| allowed.map(|()| route)) {
            Ok(route) => route,
            Err(reason) => return neither(reason),
        };
        let (peer_ticket, incarnation, context) = (theirs.ticket, link.incarnation, link.local);
        let mut told = ours.verbs.told.clone();
        if told.is_none() {
            let port = self.open_ud(context, &route);
            told = Some(port.clone().map(drop));
            let port = port.map_err(Reason::new);
            self.say(incarnation, &Message::Datagrams { ticket: peer_ticket, port });
        }
        let device = self.device_of(context);
        let setup = self.link(ticket).setup();
        setup.ours.as_mut().expect("it has offered").verbs.told = told.clone();
        match (told, setup.their_port.clone(), &device) {
            (Some(Err(reason)), ..) => neither(reason),
            (_, Some(Err(reason)), _) => neither(on_the_peer(reason)),
            (_, Some(Ok(port)), Ok(device)) => {
                let address = UdAddress::new(device, &route, &port).map_err(|it| it.to_string())?;
                let cookies = [ticket.cookie(), peer_ticket.cookie()];
                let (mtu, receives) = (route.mtu as usize, port.receives().into());
                Ok(Some(Ok((Connection::Ud(Path { address, cookies, mtu, receives }), route))))
            }
            _ => Ok(None),
        }
    }

    /// The context's UD queue pair, which is made and handed to it if it has none.
    fn open_ud(&mut self, context: u16, route: &Route) -> Result<UdOffer, String> {
        let (device, contexts) = (self.device_of(context)?, self.shared.settings.context_count());
        let ContextState::Open(open) = &mut self.contexts[usize::from(context)] else {
            return Err(super::links::CONTEXT_CLOSED.to_owned());
        };
        if let Some(name) = open.ud {
            return Ok(name.offer(route));
        }
        let ud = Ud::open(&device, open.node, contexts).map_err(|error| error.to_string())?;
        let name = *open.ud.insert(ud.name());
        self.tell(context, Mail::Datagrams(Box::new(ud)));
        Ok(name.offer(route))
    }

    pub(super) fn on_datagrams(
        &mut self,
        incarnation: u64,
        ticket: Ticket,
        port: Result<UdOffer, Reason>,
    ) {
        if let Some(link) = self.link_of(incarnation, ticket).filter(|it| it.transport.is_none()) {
            link.setup().their_port.get_or_insert(port);
            self.advance(ticket);
        }
    }
}

fn connect(ours: &mut Offered, offer: &Offer) -> Result<(Connection, Route), String> {
    let mut pair = *std::mem::replace(&mut ours.rc, Err(String::new()))?;
    pair.connect(offer).map_err(|error| error.to_string())?;
    let route = pair.route();
    Ok((Connection::Rc(pair), route))
}

/// What an open context's links share.
pub(super) struct OpenContext {
    /// Its queues for RC, if it has RC, or why it has no verbs.
    queues: Result<Option<Arc<weftline_verbs::Queues>>, String>,
    pub(super) node: Option<usize>,
    pub(super) bell: Option<Arc<weftline_shm::Bell>>,
    ud: Option<weftline_verbs::UdName>,
    limit_logged: bool,
}

impl OpenContext {
    pub(super) fn new(queues: crate::mailbox::Verbs, node: Option<usize>) -> Self {
        Self { queues, node, bell: None, ud: None, limit_logged: false }
    }

    /// How many RC queue pairs it has, on offer, in use or closing.
    fn rc_links(&self) -> usize {
        self.queues.iter().flatten().map(|queues| queues.pairs()).sum()
    }
}
