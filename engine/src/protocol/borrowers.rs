//! Finding, and stopping, the operations that hold a scope's slices.

use super::receive::{RX, Stage};
use super::{Protocol, Purpose};
use crate::Request;
use crate::wires::Wires;

impl Protocol {
    /// A payload is with its operation, with its receive or with a transport. A receive in line has a buffer.
    pub(crate) fn borrowers(&self, wires: &Wires) -> impl Iterator<Item = Request> {
        let ops = self.ops.iter().filter(|(_, op)| op.payload.is_borrowed());
        let receives = self.receives.iter().filter(|(_, it)| it.payload.is_borrowed());
        let holders = ops
            .map(|(index, _)| Purpose::Operation(index))
            .chain(receives.map(|(index, _)| Purpose::Receive(index)))
            .chain(wires.borrowed_loans());
        holders.map(|holder| match holder {
            Purpose::Operation(index) => Request::new(index, self.ops[index].serial),
            Purpose::Receive(index) => Request::new(RX | index, self.receives[index].serial),
            Purpose::Serve { .. } | Purpose::Flush { .. } => unreachable!("it has no slice"),
        })
    }

    /// Ends their links. They fail once the transports have let go, which may take some polls.
    pub(crate) fn cut_borrowers(&mut self, wires: &mut Wires) {
        for request in self.borrowers(wires).collect::<Vec<_>>() {
            let op = self.ops.get(request.index()).filter(|op| op.serial == request.serial());
            let link = match self.receive_of(request).map(|receive| &receive.stage) {
                Some(&Stage::Fetching { link, .. }) => Some(link),
                _ => op.map(|op| op.link),
            };
            match link {
                Some(id) => self.lose_link(wires, id, "it held up the end of a scope"),
                None => _ = self.cancel(request),
            }
        }
    }
}
