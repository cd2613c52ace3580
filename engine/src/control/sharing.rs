//! Shared memory's part in setting up: a link's two rings, and mapping a peer's window.

use std::sync::Arc;

use weftline_shm::{Bell, End};

use super::choice::on_the_peer;
use super::links::Setup;
use super::{ContextState, Control, Network};
use crate::mailbox::{Connection, Ticket};
use crate::terms::Terms;
use crate::{Memory, Rights};

impl<N: Network> Control<N> {
    /// A ring for the peer to write to. The error is `None` if memory was never going to be shared.
    pub(super) fn offer_ring(
        &mut self,
        context: u16,
        incarnation: u64,
    ) -> Result<End, Option<String>> {
        let choice = &self.sessions[&incarnation].choice;
        let ContextState::Open(open) = &mut self.contexts[usize::from(context)] else {
            unreachable!("only an open context makes offers");
        };
        if !choice.shares_memory {
            return Err(choice.obstacles.as_ref().and_then(|it| it.shm.clone()));
        }
        let mut make = || {
            let bell = match &open.bell {
                Some(bell) => Arc::clone(bell),
                None => Arc::clone(open.bell.insert(Bell::new(open.node)?)),
            };
            End::new(&bell, open.node, [self.shared.address.incarnation, incarnation])
        };
        make().map_err(|error| Some(error.to_string()))
    }

    /// The connection if both ends have offered a ring, or else why not, if one might have. An error ends
    /// the link, since the other end counts on the rings.
    pub(super) fn connect_rings(
        &mut self,
        ticket: Ticket,
    ) -> Result<Result<Connection, Option<String>>, String> {
        let Setup { ours: Some(ours), theirs: Some(theirs), .. } = self.link(ticket).setup() else {
            unreachable!("both offers are in");
        };
        Ok(match (&ours.ring, &theirs.ring) {
            (Ok(end), Ok(offer)) => {
                Ok(Connection::Shm(end.connect(offer).map_err(|error| error.to_string())?))
            }
            (Err(reason), _) => Err(reason.clone()),
            (_, Err(reason)) => Err(Some(on_the_peer(reason.clone()))),
        })
    }
}

/// The window, if its terms offer it and it can be mapped. Otherwise its context serves every access.
pub(super) fn map_window(terms: &Terms) -> Option<Memory> {
    let (Some(place), [part]) = (terms.place, &terms.parts[..]) else { return None };
    let rights = Rights(terms.rights);
    let writable =
        terms.direct || rights.contains(Rights::WRITE) || rights.contains(Rights::ATOMIC);
    Memory::of_peer(place, part.len, writable)
        .inspect_err(|error| tracing::warn!("a window is served by its context's polls: {error}"))
        .ok()
        .filter(|_| part.offset == 0)
}
