//! Receives that stand until they are cancelled, and take each message into a buffer of a pool.
//!
//! One gets only what no other receive has taken. While it lacks a buffer or a place in the queue, its messages
//! are held as unmatched ones are, and it is *behind* until it has taken all of those, so they keep their order.

use super::Protocol;
use super::receive::{Receive, Stage, UNKEPT, Wanted};
use crate::wires::Wires;
use crate::{Buffer, Completion, Error, Filter, Kind, Pool, Request, Result, Tag};

/// Each unmatched message is compared with all of them.
const MOST: usize = 64;
const CAUGHT_UP_A_POLL: usize = 128;

pub(super) struct Standing {
    pub(super) request: Request,
    pub(super) filter: Filter,
    pool: Pool,
    pub(super) user: u64,
    pub(super) born: u32,
    is_behind: bool,
}

/// Whether some message passes both. Neither names a source.
#[inline]
fn overlap(one: Filter, other: Filter) -> bool {
    match (one.tag, other.tag) {
        (Some(first), Some(second)) => (first.0 ^ second.0) & !(one.ignore | other.ignore) == 0,
        (first, second) => first == second,
    }
}

impl Protocol {
    pub(crate) fn stand(
        &mut self,
        wires: &mut Wires,
        filter: Filter,
        pool: Pool,
        user: u64,
    ) -> Result<Request> {
        self.rx.check_room()?;
        let obstacle = if filter.source.is_some() {
            Some("it takes messages from any source; leave the source out, or use recv".to_owned())
        } else if self.standing.iter().any(|it| overlap(it.filter, filter)) {
            Some("another takes some of the same tags; cancel that one first".to_owned())
        } else {
            (self.standing.len() == MOST).then(|| format!("the context has {MOST}; widen a filter"))
        };
        if let Some(obstacle) = obstacle {
            return Err(Error::invalid(format!("cannot post recv_many: {obstacle}")));
        }
        self.rx.reserve();
        let (request, born) = (Request::new(UNKEPT, self.next_serial()), self.stamp());
        self.standing.push(Standing { request, filter, pool, user, born, is_behind: true });
        self.watch.stay_awake();
        self.catch_up(wires);
        Ok(request)
    }

    pub(super) fn standing_of(&self, request: Request) -> Option<&Standing> {
        self.standing.iter().find(|it| it.request == request)
    }

    /// Returns whether `request` was a standing receive.
    pub(super) fn end_standing(&mut self, request: Request, error: Error) -> bool {
        let Some(position) = self.standing.iter().position(|it| it.request == request) else {
            return false;
        };
        let user = self.standing.remove(position).user;
        self.rx.push(Completion::new(request, user, Kind::Recv, Err(error)));
        true
    }

    #[inline]
    fn buffer_for(&self, position: usize) -> Option<Buffer> {
        self.rx.has_room().then(|| self.standing[position].pool.take())?
    }

    /// Makes a receive for a message that has just come, and returns its index in the slab.
    #[inline]
    pub(super) fn take_standing(&mut self, tag: Option<Tag>) -> Option<u32> {
        let message = Filter { tag, ..Filter::untagged() };
        let position = self.standing.iter().position(|it| overlap(it.filter, message))?;
        let Standing { filter, user, is_behind, .. } = self.standing[position];
        let Some(buffer) = (!is_behind).then(|| self.buffer_for(position)).flatten() else {
            self.standing[position].is_behind = true;
            self.watch.stay_awake();
            return None;
        };
        self.rx.reserve();
        let (serial, born, stage) = (self.next_serial(), self.stamp(), Stage::Posted(filter));
        Some(self.receives.insert_with(|| Receive {
            serial,
            born,
            user,
            payload: buffer.into(),
            stage,
        }))
    }

    pub(super) fn is_behind(&self) -> bool {
        self.standing.iter().any(|it| it.is_behind)
    }

    /// Gives held messages to the standing receives that have buffers again.
    pub(super) fn catch_up(&mut self, wires: &mut Wires) {
        for position in 0..self.standing.len() {
            let Standing { filter, user, is_behind: true, .. } = self.standing[position] else {
                continue;
            };
            for _ in 0..CAUGHT_UP_A_POLL {
                if self.find_held(filter).is_none() {
                    self.standing[position].is_behind = false;
                    break;
                }
                let Some(buffer) = self.buffer_for(position) else { break };
                let posted = self.receive(wires, Wanted::Filter(filter), buffer.into(), user);
                self.active |= posted.is_ok();
            }
        }
    }

    /// Why a standing receive takes no message, if it is for want of something.
    pub(super) fn explain_standing(&self, request: Request) -> Option<&'static str> {
        let standing = self.standing_of(request).filter(|it| it.is_behind)?;
        Some(match standing.pool.available() {
            0 => "its pool has no free buffer; drop those of its completions, or use a larger pool",
            _ => "the rx queue is full; take completions, or raise rx_depth",
        })
    }
}
