//! One end's offer for a link, and the choice of transport that both ends make from the two offers.

use super::kinds::Offered;
use super::links::{CONTEXT_CLOSED, Link, Setup};
use super::message::{LinkOffer, Message, Reason};
use super::{ContextState, Control, Network};
use crate::mailbox::{Connection, MAX_UNREAD, Ticket};
use crate::{LinkInfo, LinkKind, Target, Transport};

pub(super) struct Ours {
    pub(super) granted: u32,
    can_dial: bool,
    pub(super) verbs: Offered,
    tcp: Result<(), String>,
    pub(super) ring: Result<weftline_shm::End, Option<String>>,
}

impl<N: Network> Control<N> {
    pub(super) fn offer(&mut self, ticket: Ticket) -> Result<(), String> {
        let Some(&Link { incarnation, local, remote, theirs, offered: false, .. }) =
            self.links.get(&ticket)
        else {
            return Ok(());
        };
        // A new round needs the peer's answer, which brings us back here.
        if self.choose_again(incarnation) {
            return Ok(());
        }
        let index = usize::from(local);
        match self.contexts[index] {
            ContextState::Closed => return Err(CONTEXT_CLOSED.to_owned()),
            // Its windows' keys exist only once it is open, so this key is stale.
            ContextState::Unopened if index == self.shared.settings.context_count() => {
                return Err("there is no background context, so the window's key is stale".into());
            }
            ContextState::Unopened => return Ok(()),
            ContextState::Open(_) => {}
        }
        let Some(route) = self.route(incarnation, local, remote) else { return Ok(()) };
        let session = &self.sessions[&incarnation];
        let no_tcp = session.choice.obstacles.as_ref().and_then(|it| it.tcp.clone());
        let tcp = self.shared.tcp.clone().and(no_tcp.map_or(Ok(()), Err));
        let desk = &self.shared.desks[index];
        if desk.mail.len() > MAX_UNREAD {
            return Err("the context has not polled for a long time".to_owned());
        }
        let receives = self.shared.settings.has_rx_half(local);
        let granted = if receives { desk.budget.first_grant() } else { Some(0) };
        let granted =
            granted.ok_or("the context is full of unmatched messages from peers that have left")?;
        let can_dial = session.listener.is_some();
        let verbs = self.offer_verbs(local, incarnation, route);
        let ring = self.offer_ring(local, incarnation);
        let offer = LinkOffer {
            ticket,
            answers: theirs,
            from: local,
            to: remote,
            credit: granted,
            queue_pair: verbs.rc.as_ref().map(|pair| pair.offer()).map_err(Reason::new),
            can_dial,
            datagrams: verbs.ud.as_ref().map(drop).map_err(Reason::new),
            ring: ring
                .as_ref()
                .map(|end| end.offer())
                .map_err(|it| Reason::new(it.as_deref().unwrap_or_default())),
        };
        let link = self.link(ticket);
        link.offered = true;
        link.setup().ours = Some(Ours { granted, can_dial, verbs, tcp, ring });
        self.say(incarnation, &Message::Link(offer));
        Ok(())
    }

    pub(super) fn choose(&mut self, ticket: Ticket) -> Result<(), String> {
        let Some(link @ Link { offered: true, theirs: Some(_), transport: None, .. }) =
            self.links.get_mut(&ticket)
        else {
            return Ok(());
        };
        if link.setup().deadline.is_none() {
            self.await_peer(ticket, true);
        }
        let Some(verdict) = self.choose_kind(ticket)? else { return Ok(()) };
        let rings = self.connect_rings(ticket)?;
        let opened = self.device_of(self.links[&ticket].local);
        let link = self.links.get_mut(&ticket).expect("it is being set up");
        let Some(Setup { ours: Some(ours), theirs: Some(theirs), info, nic_atomics, .. }) =
            link.setup.as_deref_mut()
        else {
            unreachable!("both offers are in");
        };
        let session = self.sessions.get_mut(&link.incarnation).expect("the session is open");
        let target =
            Target { peer: session.known.identity, context: Some(session.name_of(link.remote)) };
        let (transport, (kind, passed_over, device, gid_index, mtu)) =
            (Transport::Tcp, Default::default());
        let info = info.insert(LinkInfo {
            target,
            rx_contexts: 0,
            transport,
            kind,
            passed_over,
            device,
            gid_index,
            mtu,
        });
        let no_shm = rings.as_ref().err().cloned().flatten();
        info.passed_over.extend(no_shm.clone().map(|reason| (Transport::Shm, reason)));
        let connection = match (verdict, &ours.tcp, &opened) {
            _ if rings.is_ok() => {
                info.transport = Transport::Shm;
                rings.ok()
            }
            (Ok((connection, route)), _, Ok(device)) => {
                let is_rc = matches!(connection, Connection::Rc(_));
                *nic_atomics = is_rc && route.atomics;
                (info.transport, info.device) =
                    (Transport::Verbs, Some(device.port().device.clone()));
                info.kind = Some(if is_rc { LinkKind::Rc } else { LinkKind::Ud });
                (info.gid_index, info.mtu) = (Some(route.gid.index), Some(route.mtu));
                Some(connection)
            }
            (Err(verbs), Err(tcp), _) => {
                let ours = self.shared.shm.as_ref().err().cloned();
                let shm = no_shm.or(ours).unwrap_or_else(|| {
                    "the peer is on another host, or does not allow it".to_owned()
                });
                return Err(format!(
                    "no transport reaches it: not shared memory ({shm}), nor verbs ({verbs}), nor TCP ({tcp})"
                ));
            }
            (verdict, ..) => {
                info.passed_over.extend(verdict.err().map(|reason| (Transport::Verbs, reason)));
                None
            }
        };
        if session.choice.logged.replace(info.transport) != Some(info.transport) {
            log_choice(&session.known.name, info, opened.is_ok());
        }
        link.dials =
            connection.is_none() && ours.can_dial && (!theirs.can_dial || ticket < theirs.ticket);
        link.transport = Some(info.transport);
        self.await_peer(ticket, true);
        match connection {
            Some(connection) => {
                self.open(ticket, connection);
                self.say_ready(ticket, false);
            }
            None => self.dial_lane(ticket, false),
        }
        Ok(())
    }
}

fn log_choice(peer: &str, info: &LinkInfo, has_device: bool) {
    let chosen = if info.transport == Transport::Tcp {
        "TCP".to_owned()
    } else {
        info.transport.to_string()
    };
    if info.passed_over.is_empty() {
        tracing::info!("{peer} is reached by {chosen}");
    }
    for (better, reason) in &info.passed_over {
        match *better == Transport::Verbs && has_device {
            true => tracing::warn!("{peer} is reached by {chosen}, not {better}: {reason}"),
            false => tracing::info!("{peer} is reached by {chosen}, not {better}: {reason}"),
        }
    }
}
