//! `FI_MULTI_RECV`: messages packed into one buffer.
//!
//! Where a message goes depends on its length, so such a buffer waits here, and takes the messages that the engine
//! is holding. Later untagged receives wait behind it, to keep their order.

use weftline::{Completion, Destination, Filter};

use super::completions::judge;
use super::{Op, Role, State};
use crate::cq::{Entry, Failure};
use crate::errno::{Errno, Outcome};
use crate::sys::*;
use crate::user::{Parts, Span};

const MESSAGES_A_POLL: usize = 256;

pub(super) struct Queued {
    filter: Filter,
    space: Space,
    /// The messages that are on their way into it.
    filling: usize,
    is_retired: bool,
}

enum Space {
    /// What is left of it, and how little that may be.
    Many(Span, usize),
    One(Destination),
}

impl State {
    #[inline(never)]
    pub(super) fn enqueue(
        &mut self,
        mut op: Op,
        filter: Filter,
        parts: Parts,
        flags: u64,
    ) -> Outcome {
        let space = match (flags & FI_MULTI_RECV != 0, parts.single()) {
            (true, Some(span)) => Space::Many(span, self.min_multi_recv.max(1)),
            (true, None) => return Errno::INVALID.because("FI_MULTI_RECV takes a single buffer"),
            (false, _) => Space::One(parts.destination(&self.described)?),
        };
        op.role = Role::Queued(Box::new(Queued { filter, space, filling: 0, is_retired: false }));
        self.queue.push_back(self.ops.insert(op));
        self.feed();
        Ok(())
    }

    fn queued(&mut self, index: usize) -> &mut Queued {
        let Role::Queued(queued) = &mut self.ops[index].role else { unreachable!("it is queued") };
        queued
    }

    /// Whether a held message could be taken now.
    pub(super) fn is_feedable(&mut self) -> bool {
        for position in 0..self.queue.len() {
            let filter = self.queued(self.queue[position]).filter;
            if self.core.context().is_ok_and(|it| !matches!(it.peek(filter), Ok(None))) {
                return true;
            }
            if filter == Filter::untagged() {
                break;
            }
        }
        self.unposted.is_some()
    }

    #[inline(never)]
    pub(super) fn feed(&mut self) {
        let (mut position, mut taken) = (0, 0);
        while taken < MESSAGES_A_POLL
            && self.rx.has_room()
            && let Some(&index) = self.queue.get(position)
        {
            let filter = self.queued(index).filter;
            match self.offer_message(index, position == 0) {
                Ok(true) => taken += 1,
                Ok(false) if filter != Filter::untagged() => position += 1,
                Ok(false) => return,
                Err(error) if Errno::of(&error) == Errno::AGAIN => return,
                Err(error) => {
                    _ = self.withdraw(index, Some(Failure::new(Errno::of(&error), error)))
                }
            }
        }
    }

    /// Returns whether anything has changed.
    fn offer_message(&mut self, index: usize, is_first: bool) -> weftline::Result<bool> {
        let (Ok(context), Op { role: Role::Queued(queued), request, .. }) =
            (self.core.context(), &mut self.ops[index])
        else {
            return Ok(false);
        };
        let (filter, waiting) = (queued.filter, context.peek(queued.filter)?);
        match (&mut queued.space, waiting) {
            (Space::Many(..), None) => return Ok(false),
            (Space::One(_), None) if !is_first => return Ok(false),
            (Space::Many(left, least), Some(message)) => {
                // It takes the oldest message, which is this one, and a longer one is truncated.
                let len = message.len.min(left.len);
                context.recv(filter, left.part(0, len).buffer()).user(index as u64).post()?;
                *left = left.part(len, left.len - len);
                queued.filling += 1;
                if left.len < *least {
                    self.withdraw(index, None);
                }
            }
            (Space::One(buffer), _) => {
                let buffer = std::mem::replace(buffer, Vec::new().into());
                let posted = context.recv(filter, buffer).user(index as u64).post();
                *request = Some(posted.map_err(|refused| refused.error)?);
                self.ops[index].role = Role::Plain;
                self.queue.retain(|&other| other != index);
            }
        }
        Ok(true)
    }

    /// Takes a receive out of the queue. Returns whether it was there.
    pub(super) fn withdraw(&mut self, index: usize, failure: Option<Box<Failure>>) -> bool {
        let Some(position) = self.queue.iter().position(|&other| other == index) else {
            return false;
        };
        self.queue.remove(position);
        let queued = self.queued(index);
        queued.is_retired = true;
        if queued.filling == 0 {
            let release = if let Space::Many(..) = queued.space { FI_MULTI_RECV } else { 0 };
            let Op { context, flags, .. } = self.ops.remove(index);
            self.report(
                Entry { context, flags: flags | release, failure, ..Entry::default() },
                true,
            );
        }
        true
    }

    /// A message has arrived in a buffer of many. `entry` says all but where, and how it ended.
    pub(super) fn on_packed(&mut self, index: usize, mut entry: Entry, done: &Completion) {
        let buffer = done.buffer.as_deref().unwrap_or_default();
        entry.buffer = buffer.as_ptr().expose_provenance();
        judge(&mut entry, &done.result, buffer.len());
        let mut reports = self.ops[index].reports;
        let queued = self.queued(index);
        queued.filling -= 1;
        if queued.is_retired && queued.filling == 0 {
            self.ops.remove(index);
            (entry.flags, reports) = (entry.flags | FI_MULTI_RECV, true);
        }
        self.report(entry, reports);
    }
}
