//! Trading a window's key for its terms, over a link, whether or not the window's context polls.

use super::links::Link;
use super::message::Message;
use super::{Control, Network};
use crate::mailbox::{Ticket, lock};

/// More than can be read in the turn between a link's `Ready` and the release of its socket.
const MOST_EARLY_TRADES: usize = 4096;

impl<N: Network> Control<N> {
    pub(super) fn trade(&mut self, ticket: Ticket, handle: u64, key: u64) {
        if let Some(Link { incarnation, theirs: Some(theirs), trades, .. }) =
            self.links.get_mut(&ticket)
        {
            *trades += 1;
            let (incarnation, ticket) = (*incarnation, *theirs);
            self.say(incarnation, &Message::Trade { ticket, handle, key });
        }
    }

    pub(super) fn on_trade(&mut self, incarnation: u64, ticket: Ticket, handle: u64, key: u64) {
        let Some(link) = self.link_of(incarnation, ticket) else { return };
        // The other end is up once it has said `Ready`, when we may not have taken our socket yet.
        if !link.opened {
            link.setup().early_trades.push((handle, key));
            if link.setup().early_trades.len() > MOST_EARLY_TRADES || !link.lanes[0].ready {
                self.close_link(ticket, "it traded keys before the link was up");
            }
            return;
        }
        let (context, theirs) = (link.local, link.theirs.expect("it is open"));
        let terms =
            lock(&self.shared.desks[usize::from(context)].windows).get_mut(&key).map(|listing| {
                listing.holders.insert(ticket);
                listing.terms.clone()
            });
        self.say(incarnation, &Message::Traded { ticket: theirs, handle, terms });
    }
}
