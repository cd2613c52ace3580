//! A lane's life. An endpoint has both of its halves. A tx context and an rx context may have one each, and are
//! then made, enabled and closed apart. Each is known here by its capabilities.

use std::time::{Duration, Instant};

use super::{COUNTED, Core, Half, SENDING, State};
use crate::offer::Terms;
use crate::sys::*;

const RECEIVING: u64 = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;
const DIRECTIONS: u64 = SENDING | RECEIVING;
/// How long a context that closes waits for its operations, so that its twin can go on.
const PATIENCE: Duration = Duration::from_secs(1);

impl State {
    pub fn furnish(&mut self, terms: &Terms, caps: u64) {
        self.dormant |= caps;
        if caps & SENDING != 0 {
            (self.tx.flags, self.order) = (terms.tx.op_flags, terms.tx.msg_order);
        }
        if caps & RECEIVING != 0 {
            self.rx.flags = terms.rx.op_flags;
        }
    }

    pub fn is_dormant(&self, caps: u64) -> bool {
        self.caps & caps & DIRECTIONS == 0
    }

    pub fn awaken(&mut self, caps: u64) {
        self.caps |= caps;
    }

    /// Ends operations with no completion, and lets go of what is bound. Returns whether the other half goes on.
    ///
    /// Only closing the context makes the engine let go of a buffer that is in flight.
    pub fn close(&mut self, caps: u64, awaits_twin: bool) -> bool {
        self.rouse();
        let (own, is_bound) =
            (caps & DIRECTIONS, |half: u64| (self.caps | self.dormant) & !caps & half == 0);
        let [has_tx, has_rx] = [SENDING, RECEIVING].map(is_bound);
        for (counter, direction) in self.counters.iter_mut().zip(COUNTED) {
            counter.take_if(|_| if direction & SENDING != 0 { has_tx } else { has_rx });
        }
        if has_tx {
            self.tx = Half::default();
        }
        if has_rx {
            self.rx = Half::default();
        }
        (self.caps, self.dormant) = (self.caps & !own, self.dormant & !own);
        let has_other = awaits_twin || (self.caps | self.dormant) & DIRECTIONS != 0;
        if has_other && self.drain(own) {
            return true;
        }
        if !matches!(std::mem::replace(&mut self.core, Core::Idle), Core::Idle) {
            let [writes, reads, atomics] = self.accesses;
            tracing::info!("closed after {writes} writes, {reads} reads and {atomics} atomics");
        }
        (self.windows, self.described) = Default::default();
        false
    }

    /// Returns whether the operations of these directions could be ended without closing the context. It leaves
    /// the other half's queue alone.
    fn drain(&mut self, directions: u64) -> bool {
        let own = self.ops.iter().filter(|(_, op)| op.flags & directions & FI_RECV != 0);
        for index in Vec::from_iter(own.map(|(index, _)| index)) {
            self.cancel_receive(index);
        }
        let began = Instant::now();
        while self.ops.iter().any(|(_, op)| op.flags & directions != 0) {
            if began.elapsed() > PATIENCE {
                tracing::warn!(
                    "a context was closed with operations in flight, which closes its twin too"
                );
                return false;
            }
            self.core.context().into_iter().for_each(|context| _ = context.poll());
            if directions & SENDING != 0 {
                self.collect_tx();
                self.post_array();
            } else {
                self.collect_rx();
            }
            std::thread::yield_now();
        }
        true
    }
}
