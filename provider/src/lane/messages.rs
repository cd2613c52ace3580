//! Sends and receives, tagged or not.

use weftline::{Envelope, Filter, Level, SendOp, Tag};

use super::completions::{INJECTED, received};
use super::{Core, ORDERED, Op, Role, State, Ticket, check_inject, level};
use crate::cq::{Entry, Failure};
use crate::errno::{Errno, Outcome};
use crate::offer;
use crate::sys::*;
use crate::user::Parts;

#[derive(Clone, Copy)]
pub struct Send {
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    /// It counts only with `FI_REMOTE_CQ_DATA`.
    pub data: u64,
    pub ticket: Ticket,
}

#[derive(Clone, Copy)]
pub struct Receive {
    pub from: fi_addr_t,
    /// With the bits to ignore.
    pub tag: Option<(u64, u64)>,
    pub ticket: Ticket,
}

#[inline(always)]
fn kind(is_tagged: bool) -> u64 {
    if is_tagged { FI_TAGGED } else { FI_MSG }
}

impl Send {
    #[inline(always)]
    fn dress<'c, T>(&self, op: SendOp<'c, T>, flags: u64) -> SendOp<'c, T> {
        let op = if let Some(tag) = self.tag { op.tag(Tag(tag)) } else { op };
        let op = if flags & FI_REMOTE_CQ_DATA != 0 { op.immediate(self.data) } else { op };
        let op = if flags & ORDERED != 0 { op.fence() } else { op };
        let op = if flags & FI_FENCE != 0 { op.strict_fence() } else { op };
        if flags & FI_MORE != 0 { op.batch() } else { op }
    }
}

impl State {
    #[inline(always)]
    pub fn send(&mut self, send: Send, parts: Parts) -> Outcome {
        let entry_flags = kind(send.tag.is_some()) | FI_SEND;
        self.allow_tx(entry_flags)?;
        let fence = if self.order & offer::ORDER_OF_SENDS != 0 { ORDERED } else { 0 };
        let flags = send.ticket.flags(&self.tx) | fence;
        if let Core::Datagrams(_) = self.core {
            return self.send_datagram(send, parts, flags);
        }
        self.core.context()?;
        let is_unseen = send.ticket.is_mute && self.counter(FI_SEND).is_none();
        let Some(span) = parts.single().filter(|_| is_unseen) else {
            return self.send_recorded(send, parts, flags);
        };
        check_inject(span.len)?;
        let target = self.peers.target(send.to)?;
        let op = self.core.context()?.inject(target, span.bytes()).user(INJECTED | entry_flags);
        send.dress(op, flags).post().map_err(|error| self.refused(target, error))?;
        self.posted(flags);
        Ok(())
    }

    fn send_recorded(&mut self, send: Send, parts: Parts, flags: u64) -> Outcome {
        let target = self.peers.target(send.to)?;
        let payload = if flags & FI_INJECT != 0 {
            self.copy(&parts)?.into()
        } else {
            parts.payload(&self.described)?
        };
        let op = self.core.context()?.send(target, payload).user(self.ops.vacant_key() as u64);
        let op = send.dress(op.level(level(flags, Level::Inject)), flags);
        op.post().map_err(|refused| self.refused(target, refused.error))?;
        let entry_flags = kind(send.tag.is_some()) | FI_SEND;
        self.ops.insert(Op::new(&send.ticket, &self.tx, entry_flags, parts.len));
        self.posted(flags);
        Ok(())
    }

    #[inline(always)]
    fn filter(&self, receive: &Receive) -> Outcome<Filter> {
        let tagged = |(tag, ignore)| Filter::tagged(Tag(tag)).ignoring(ignore);
        let filter = receive.tag.map_or(Filter::untagged(), tagged);
        match self.caps & FI_DIRECTED_RECV != 0 && receive.from != NO_ADDRESS {
            true => Ok(filter.source(self.peers.target(receive.from)?.peer())),
            false => Ok(filter),
        }
    }

    #[inline(always)]
    pub fn receive(&mut self, receive: Receive, parts: Parts) -> Outcome {
        let entry_flags = kind(receive.tag.is_some()) | FI_RECV;
        self.allow(entry_flags)?;
        // The rest of the engine's rx half is kept for closing regions.
        if self.ops.len() >= offer::RX_SIZE + offer::TX_SIZE {
            return Err(Errno::AGAIN);
        }
        let flags = receive.ticket.flags(&self.rx);
        let mut op = Op::new(&receive.ticket, &self.rx, entry_flags, parts.len);
        op.buffer = parts.spans().first().map_or(0, |span| span.address());
        if let Core::Datagrams(_) = self.core {
            return self.receive_datagram(op, parts, flags);
        }
        self.core.context()?;
        let filter = self.filter(&receive)?;
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return self.probe(op, filter, parts, flags);
        }
        if receive.tag.is_none() && (flags & FI_MULTI_RECV != 0 || !self.queue.is_empty()) {
            return self.enqueue(op, filter, parts, flags);
        }
        let post = self.core.context()?.recv(filter, parts.destination(&self.described)?);
        op.request = Some(post.user(self.ops.vacant_key() as u64).post()?);
        self.ops.insert(op);
        Ok(())
    }

    /// A receive with `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.
    #[inline(never)]
    fn probe(&mut self, mut op: Op, filter: Filter, parts: Parts, flags: u64) -> Outcome {
        if !self.rx.has_room() {
            return Err(Errno::AGAIN);
        }
        let claim = match (flags & FI_PEEK != 0, flags & FI_CLAIM != 0, flags & FI_DISCARD != 0) {
            (true, claims, discards) if !(claims && (discards || op.context == 0)) => {
                self.progress();
                let context = self.core.context()?;
                if !(claims || discards) {
                    let envelope = context.peek(filter)?;
                    return self.report_peek(op, envelope);
                }
                if claims && self.claims.contains_key(&op.context) {
                    return Errno::INVALID.because("that context has claimed a message already");
                }
                let claim = context.claim(filter)?;
                let Some(claim) = claim.filter(|_| discards) else {
                    self.claims.extend(claim.map(|claim| (op.context, claim)));
                    return self.report_peek(op, claim.map(|claim| claim.envelope()));
                };
                claim
            }
            (false, true, _) => match self.claims.get(&op.context) {
                Some(&claim) => claim,
                None => return Errno::INVALID.because("no message was claimed with that context"),
            },
            _ => {
                let text = "FI_DISCARD goes with one of FI_PEEK and FI_CLAIM, and FI_CLAIM needs a context";
                return Errno::BAD_FLAGS.because(text);
            }
        };
        let discards = flags & FI_DISCARD != 0;
        let buffer =
            if discards { Vec::new().into() } else { parts.destination(&self.described)? };
        let post = self.core.context()?.recv_claimed(claim, buffer);
        post.user(self.ops.vacant_key() as u64).post()?;
        if flags & FI_PEEK == 0 {
            self.claims.remove(&op.context);
        }
        if discards {
            (op.role, op.buffer) = (Role::Discard, 0);
        }
        self.ops.insert(op);
        Ok(())
    }

    /// A peek takes no message, so no counter hears of it.
    fn report_peek(&mut self, op: Op, envelope: Option<Envelope>) -> Outcome {
        let source = self.source(envelope.map(|it| it.source));
        let Some(cq) = &self.rx.cq else { return Errno::NO_CQ.because("FI_PEEK needs a queue") };
        let entry = Entry { context: op.context, flags: op.flags, ..Entry::default() };
        cq.push(match envelope {
            Some(Envelope { tag, immediate, len, .. }) => {
                received(Entry { len, ..entry }, source, tag, immediate)
            }
            None => Entry { failure: Some(Failure::new(Errno::NO_MESSAGE, "")), ..entry },
        });
        Ok(())
    }
}
