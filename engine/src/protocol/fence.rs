//! Fences and flushes: knowing that a link's earlier operations have taken effect.
//!
//! An operation that is still alive answers for itself. One that has ended at a low level has left
//! a [`Mark`] on its link: a frame that the target may not have handled, or a native write that its
//! CPU may not see. A ping confirms the first, and a read from the target's NIC the second.

use weftline_transport::{Action, LinkId};

use super::link::State;
use super::outgoing::Step;
use super::receive::UNKEPT;
use super::wire::Frame;
use super::{Protocol, Purpose};
use crate::wires::Wires;
use crate::{Completion, Error, ErrorKind, Kind, Peer, Request, Result};

/// Past this many peers with an unreported loss, the next flush reports it whatever its peer.
const MOST_UNREPORTED: usize = 1024;
/// How many of those may be peers that have been forgotten. A server that never flushes keeps no more.
const MOST_DEPARTED: usize = 8;

/// A point in a link's history.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) frames: u64,
    pub(super) writes: u64,
}

impl Mark {
    #[inline]
    pub(super) fn covers(self, other: Self) -> bool {
        self.frames >= other.frames && self.writes >= other.writes
    }
}

pub(super) struct Flush {
    pub(super) serial: u32,
    pub(super) born: u32,
    /// How many links it still waits for.
    links: usize,
    error: Option<Error>,
}

/// One link's part in a flush.
pub(super) struct Share {
    pub(super) flush: u32,
    serial: u32,
    /// The older operations that are still alive.
    earlier: u32,
    mark: Mark,
}

fn is_older(serial: u32, than: u32) -> bool {
    (serial.wrapping_sub(than) as i32) < 0
}

impl Protocol {
    /// Asks the target to confirm all up to `mark`, unless it has been asked.
    pub(super) fn probe(&mut self, wires: &mut Wires, id: LinkId, mark: Mark) -> Step {
        let link = &mut self.links[id];
        if mark.frames > link.probed.frames.max(link.confirmed.frames)
            && link.write(wires, Frame::Ping, 0, false).is_some()
        {
            link.probed.frames = link.sent;
        }
        if mark.writes > link.probed.writes && wires.can_lend(link.wire) {
            (link.probed.writes, link.unsubmitted) = (link.effects.writes, true);
            wires.signal(
                link.wire,
                Action::Flush(None),
                Purpose::Flush { link: id, writes: link.probed.writes },
            );
        }
        let asked = Mark { frames: link.probed.frames.max(link.confirmed.frames), ..link.probed };
        if asked.covers(mark) { Step::Later } else { Step::NoRoom }
    }

    pub(super) fn on_flushed(&mut self, id: LinkId, writes: u64) {
        self.links[id].confirmed.writes = writes;
        self.wake(id);
    }

    /// Whether the operation that is next on a link may start. If so, it is fenced no more.
    #[inline]
    pub(super) fn pass_fence(&mut self, wires: &mut Wires, id: LinkId, index: u32) -> Step {
        if !self.ops[index].options.fence {
            return Step::Taken;
        }
        let link = &self.links[id];
        // Elsewhere all that follows is led by a frame, and the target handles frames in order.
        let mark = if link.wire.is_direct() { link.effects } else { Mark::default() };
        // Those that are alive and not in the queue, which this one heads unless it is empty, are older.
        let is_held =
            self.ops[index].options.is_strict && link.live as usize > link.waiting.len().max(1);
        if is_held
            || !(link.starved.is_empty() && link.accesses == 0 && link.confirmed.covers(mark))
        {
            return self.probe(wires, id, mark);
        }
        self.ops[index].options.fence = false;
        Step::Taken
    }

    /// Has one loss stand for those of all but the latest peers to be forgotten.
    pub(super) fn fold_departed(&mut self) {
        let is_gone =
            |it: &(Option<Peer>, _)| it.0.is_some_and(|it| !self.routes.contains_key(&it));
        if self.unreported.iter().filter(|it| is_gone(it)).count() > MOST_DEPARTED {
            let oldest = self.unreported.iter().position(is_gone);
            self.departed = oldest.map(|position| self.unreported.remove(position).1);
        }
    }

    pub(crate) fn flush(&mut self, wires: &mut Wires, peer: Option<Peer>) -> Result<Request> {
        self.tx.check_room()?;
        let names = peer.map(|peer| self.names_of(peer)).transpose()?;
        let covered = |other: Peer| names.is_none_or(|names| names.contains(&other));
        let error = self
            .unreported
            .extract_if(.., |(peer, _)| peer.is_none_or(covered))
            .last()
            .map(|(_, error)| error);
        let departed = match peer {
            None => self.departed.take(),
            Some(peer) => self.departed.clone().filter(|_| self.is_forgotten(peer)),
        };
        let error = error.or(departed);
        self.tx.reserve();
        let serial = self.next_serial();
        let flush = self.flushes.insert(Flush { serial, born: self.stamp(), links: 1, error });
        let mut links = std::mem::take(&mut self.chosen);
        match names {
            Some([peer, identity]) => links.extend(
                self.links_of(peer)
                    .iter()
                    .chain(self.links_of(identity).iter().filter(|_| peer != identity)),
            ),
            None => links.extend(self.links.iter().map(|(id, _)| id)),
        }
        for id in links.drain(..) {
            let link = &mut self.links[id];
            if link.live > 0 || !link.confirmed.covers(link.effects) {
                link.shares.push(Share { flush, serial, earlier: link.live, mark: link.effects });
                self.flushes[flush].links += 1;
                self.list(id);
                self.watch_flushes(wires, id);
                self.kick(wires, id, false);
            }
        }
        self.chosen = links;
        self.end_share(flush, None);
        Ok(Request::new(UNKEPT, serial))
    }

    /// An operation no longer holds up flushes: it has ended, or its link's mark stands for it.
    #[inline]
    pub(super) fn stop_holding_flushes(&mut self, index: u32) {
        let op = &mut self.ops[index];
        if !std::mem::take(&mut op.holds_flushes) {
            return;
        }
        let link = &mut self.links[op.link];
        link.live -= 1;
        for share in link.shares.iter_mut().filter(|share| is_older(op.serial, share.serial)) {
            share.earlier -= 1;
            share.mark.frames = share.mark.frames.max(op.mark.frames);
            share.mark.writes = share.mark.writes.max(op.mark.writes);
        }
    }

    /// Operations and flushes have moved to this link from a stand-in.
    pub(super) fn recount_flushes(&mut self, id: LinkId) {
        let holding =
            || self.ops.iter().map(|(_, op)| op).filter(|op| op.link == id && op.holds_flushes);
        let link = &mut self.links[id];
        link.live = holding().count() as u32;
        for share in link.shares.iter_mut() {
            share.earlier = holding().filter(|op| is_older(op.serial, share.serial)).count() as u32;
        }
    }

    /// Probes for the link's flushes, and ends its part in those that are confirmed.
    pub(super) fn watch_flushes(&mut self, wires: &mut Wires, id: LinkId) -> Step {
        let (mut step, mut position) = (Step::Taken, 0);
        while let Some(share) = self.links[id].shares.get(position) {
            let (link, mark) = (&self.links[id], share.mark);
            if share.earlier == 0 && link.confirmed.covers(mark) {
                let share = self.links[id].shares.remove(position);
                self.end_share(share.flush, None);
                continue;
            }
            if link.state == State::Up && self.probe(wires, id, mark) == Step::NoRoom {
                step = Step::NoRoom;
            }
            position += 1;
        }
        step
    }

    fn end_share(&mut self, index: u32, error: Option<&Error>) {
        let flush = &mut self.flushes[index];
        flush.error = flush.error.take().or(error.cloned());
        flush.links -= 1;
        if flush.links == 0 {
            let Flush { serial, error, .. } = self.flushes.remove(index);
            let request = Request::new(UNKEPT, serial);
            self.tx.push(Completion::new(request, 0, Kind::Flush, error.map_or(Ok(()), Err)));
        }
    }

    /// Fails the operations of a link that is gone, and then the flushes that waited for them. If
    /// one that had completed may have been lost, and no flush is waiting, the next one says so.
    pub(super) fn fail_ops_and_flushes(&mut self, id: LinkId, cause: &Error) {
        let link = &mut self.links[id];
        let (shares, confirmed, peer) = (link.shares.take(), link.confirmed, link.target.peer);
        let in_doubt = !confirmed.covers(link.effects)
            || self.ops.iter().any(|(_, op)| op.link == id && op.reported);
        self.fail_ops(id, cause);
        let error = Error::new(
            ErrorKind::OutcomeUnknown,
            format!("{cause}; earlier operations may not have been delivered"),
        );
        let mut told = false;
        for share in shares {
            let failed = share.earlier > 0 || !confirmed.covers(share.mark);
            told |= failed;
            self.end_share(share.flush, failed.then_some(&error));
        }
        if in_doubt && !told {
            self.unreported.retain(|(other, _)| *other != Some(peer));
            let overflows = self.unreported.len() == MOST_UNREPORTED;
            if overflows {
                self.unreported.clear();
            }
            self.unreported.push((Some(peer).filter(|_| !overflows), error));
        }
    }
}
