//! Finding, and stopping, the operations that hold a scope's slices.

use super::receive::{RX, Stage};
use super::{Protocol, Purpose};
use crate::Request;
use crate::wires::Wires;

impl Protocol {
    /// A payload is with its operation, with its receive or with a transport. A receive in line has a buffer.
    pub(crate) fn borrowers(&self, wires: &Wires) -> Vec<Request> {
        let mut ops = self.ops.select(|op| op.payload.is_borrowed());
        let mut receives = self.receives.select(|receive| receive.payload.is_borrowed());
        for purpose in wires.borrowed_loans() {
            match purpose {
                Purpose::Operation(index) => ops.push(index),
                Purpose::Receive(index) => receives.push(index),
                Purpose::Serve { .. } | Purpose::Flush { .. } => unreachable!("it has no slice"),
            }
        }
        let ops = ops.into_iter().map(|index| Request::new(index, self.ops[index].serial));
        let receive = |index| Request::new(RX | index, self.receives[index].serial);
        ops.chain(receives.into_iter().map(receive)).collect()
    }

    /// Ends their links. They fail once the transports have let go, which may take some polls.
    pub(crate) fn cut_borrowers(&mut self, wires: &mut Wires) {
        for request in self.borrowers(wires) {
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
