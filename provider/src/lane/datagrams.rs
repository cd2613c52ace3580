//! The operations of `FI_EP_DGRAM`.

use weftline::{DatagramCompletion, Level};

use super::completions::judge;
use super::peers::Known;
use super::{Core, Op, Send, State, level};
use crate::av::unknown;
use crate::cq::Entry;
use crate::errno::{Errno, Outcome, check_flags};
use crate::sys::*;
use crate::user::{Parts, Span};

const CALL: &str = "FI_EP_DGRAM";

fn single(parts: &Parts) -> Outcome<Span> {
    parts.single().map_or_else(|| Errno::INVALID.because("the iov_limit of FI_EP_DGRAM is 1"), Ok)
}

impl State {
    /// The engine copies a datagram as it is posted, so `FI_INJECT` needs nothing.
    #[inline(never)]
    pub(super) fn send_datagram(&mut self, send: Send, parts: Parts, flags: u64) -> Outcome {
        let known = FI_COMPLETION | FI_INJECT | FI_MORE | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE;
        check_flags(CALL, flags, known)?;
        let (Core::Datagrams(endpoint), Some(Known::Datagrams(to))) =
            (&mut self.core, self.peers.get(send.to))
        else {
            return unknown(send.to);
        };
        if parts.len > endpoint.max_len() {
            return Errno::TOO_LONG
                .because(format_args!("{} bytes are more than max_msg_size", parts.len));
        }
        let op = endpoint.send(to, single(&parts)?.buffer()).level(level(flags, Level::Inject));
        op.user(self.ops.vacant_key() as u64).post()?;
        self.ops.insert(Op::new(&send.ticket, &self.tx, FI_MSG | FI_SEND, parts.len));
        Ok(())
    }

    #[inline(never)]
    pub(super) fn receive_datagram(&mut self, mut op: Op, parts: Parts, flags: u64) -> Outcome {
        check_flags(CALL, flags, FI_COMPLETION | FI_MORE)?;
        let Core::Datagrams(endpoint) = &mut self.core else {
            unreachable!("the caller has looked")
        };
        let post = endpoint.recv(single(&parts)?.buffer());
        op.request = Some(post.user(self.ops.vacant_key() as u64).post()?);
        self.ops.insert(op);
        Ok(())
    }

    pub(super) fn poll_datagrams(&mut self) {
        if let Core::Datagrams(endpoint) = &mut self.core {
            endpoint.poll();
        }
        while let Core::Datagrams(endpoint) = &mut self.core
            && let Some(done) = (self.rx.has_room().then(|| endpoint.take_rx()).flatten())
                .or_else(|| self.tx.has_room().then(|| endpoint.take_tx())?)
        {
            let DatagramCompletion { user, result, len, source, .. } = done;
            let op = self.ops.remove(user as usize);
            let (context, flags, buffer) = (op.context, op.flags, op.buffer);
            let source = source.and_then(|source| self.peers.source(Known::Datagrams(source)));
            let mut entry = Entry { context, flags, len, buffer, source, ..Entry::default() };
            judge(&mut entry, &result, op.len);
            self.report(entry, op.reports);
        }
    }
}
