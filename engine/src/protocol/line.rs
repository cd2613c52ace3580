//! The newest receives, which stand in a plain line until something passes one over.
//!
//! Traffic that comes in the order of its receives then hashes nothing. Every receive in the matcher is
//! older than every one in line. One in line has its index in the slab of receives, but no entry there.

use std::cell::Cell;

use weftline_transport::{LinkId, frame};

use super::receive::{ENDED, RX, Receive, Stage};
use super::{PlainMessage, Protocol};
use crate::fifo::Fifo;
use crate::{Buffer, Filter, Peer, Request, Tag, prefetch};

/// It bounds the hashing that one message can cause. No receive is hashed twice.
const LONGEST_LINE: usize = 1 << 17;
/// A receive that leaves from further than this from both ends has those before it hashed, not moved.
const LONGEST_SHIFT: usize = 64;
/// How many places ahead of the receive being hashed the memory for another is fetched.
const HASHING_LEAD: usize = 8;
/// How much of a batch of frames is looked ahead at, in bytes and in lookups.
const FORESEEN_BYTES: usize = 4096;
const FORESEEN_LOOKUPS: usize = 64;

/// It has no enum with a payload, so that the optimiser keeps its fields in registers.
pub(super) struct Lined {
    tag: u64,
    ignore: u64,
    source: Option<Peer>,
    tagged: bool,
    pub(super) request: Request,
    pub(super) born: u32,
    pub(super) user: u64,
    pub(super) buffer: Buffer,
}

impl Lined {
    #[inline(always)]
    pub(super) fn takes(&self, source: Peer, tag: Option<Tag>) -> bool {
        self.tagged == tag.is_some()
            && tag.is_none_or(|tag| (self.tag ^ tag.0) & !self.ignore == 0)
            && self.source.is_none_or(|wanted| wanted == source)
    }

    pub(super) fn filter(&self) -> Filter {
        Filter {
            tag: self.tagged.then_some(Tag(self.tag)),
            ignore: self.ignore,
            source: self.source,
        }
    }
}

/// Finds a request by bisection. `now` counts the serials given out.
fn place_in(
    line: &Fifo<Lined>,
    request: Request,
    now: u64,
    sorted_until: &Cell<u64>,
) -> Option<usize> {
    let age = |request: Request| (now as u32).wrapping_sub(request.serial());
    let is_it = |lined: &Lined| lined.request == request;
    // The line is in the order of age, unless an age has wrapped. None can before the greatest does.
    if now >= sorted_until.get() {
        if !line.iter().is_sorted_by(|one, next| age(one.request) > age(next.request)) {
            return line.iter().position(is_it);
        }
        let greatest = line.front().map_or(0, |it| age(it.request));
        sorted_until.set(now + u64::from(u32::MAX - greatest));
    }
    let position = line.partition_point(|it| age(it.request) > age(request));
    line.get(position).is_some_and(is_it).then_some(position)
}

impl Protocol {
    /// Whether a receive can go straight into line. A source would have to be looked up first.
    #[inline(always)]
    pub(crate) fn can_line_up(&self, filter: &Filter) -> bool {
        filter.source.is_none() && self.unexpected.len() == 0 && self.rx.has_room()
    }

    /// Posts a receive that has room, and that no held message matches.
    #[inline(always)]
    pub(crate) fn line_up(&mut self, filter: Filter, buffer: Buffer, user: u64) -> Request {
        // With nothing to drop if a call below panics, the buffer need not be written to the stack.
        let buffer = std::mem::ManuallyDrop::new(buffer);
        if self.line.len() == LONGEST_LINE {
            self.hash_first();
        }
        self.rx.reserve();
        let request = Request::new(RX | self.receives.reserve(), self.next_serial());
        self.line.push(Lined {
            tag: filter.tag.map_or(0, |tag| tag.0),
            ignore: filter.ignore,
            source: filter.source,
            tagged: filter.tag.is_some(),
            request,
            born: self.stamp(),
            user,
            buffer: std::mem::ManuallyDrop::into_inner(buffer),
        });
        request
    }

    /// Gives a receive that has left the line its entry, and returns its index.
    fn enter_slab(&mut self, lined: Lined) -> u32 {
        let (stage, Lined { request, born, user, buffer, .. }) =
            (Stage::Posted(lined.filter()), lined);
        let (index, serial) = (request.index() - RX, request.serial());
        self.receives.fill(index, Receive { serial, born, user, payload: buffer.into(), stage });
        index
    }

    #[inline(never)]
    fn hash_first(&mut self) {
        if self.posted.is_large()
            && let Some(later) = self.line.get(HASHING_LEAD)
        {
            let index = later.request.index() - RX;
            self.posted.expect_receive(index, later.filter());
            self.receives.prefetch(index);
        }
        if let Some(lined) = self.line.pop() {
            let (filter, index) = (lined.filter(), self.enter_slab(lined));
            self.posted.insert(index, filter);
        }
    }

    /// Moves the whole line into the matcher.
    pub(super) fn hash_line(&mut self) {
        (0..self.line.len()).for_each(|_| self.hash_first());
    }

    /// Takes the oldest receive that a message matches, and returns its index in the slab.
    #[inline]
    pub(super) fn take_posted(&mut self, source: Peer, tag: Option<Tag>) -> Option<u32> {
        if let Some(index) = self.posted.take(source, tag) {
            return Some(index);
        }
        while !self.line.front()?.takes(source, tag) {
            self.hash_first();
        }
        self.line.pop().map(|lined| self.enter_slab(lined))
    }

    /// Fetches what a batch of messages will touch in a large matcher: every slot, then every receive, then
    /// every buffer. The batch then waits for memory about as long as one message would.
    #[inline(never)]
    pub(super) fn foresee(&self, id: LinkId, frames: &[u8]) {
        let Some(source) = self.links.get(id).map(|link| link.target.peer) else { return };
        let (mut found, mut count) = ([0; FORESEEN_LOOKUPS], 0);
        frame::split_all(&frames[..frames.len().min(FORESEEN_BYTES)], |frame| {
            if let Some(PlainMessage { tag, .. }) = PlainMessage::decode(frame)
                && count < FORESEEN_LOOKUPS
            {
                self.posted.expect_message(source, tag, |hash| {
                    if let Some(place) = found.get_mut(count) {
                        (*place, count) = (hash, count + 1);
                    }
                });
            }
        });
        let mut guesses = 0;
        for position in 0..count {
            if let Some(index) = self.posted.guess(found[position]) {
                self.receives.prefetch(index);
                (found[guesses], guesses) = (index, guesses + 1);
            }
        }
        for receive in found[..guesses].iter().filter_map(|&index| self.receives.get(index)) {
            receive.payload.bytes().inspect(|bytes| prefetch::line(bytes.as_ptr()));
        }
    }

    pub(super) fn place_in_line(&self, request: Request) -> Option<usize> {
        (RX..ENDED).contains(&request.index()).then_some(())?;
        place_in(&self.line, request, self.serials, &self.line_sorted_until)
    }

    /// Takes a posted receive out of the line or the matcher. Returns its filter, if it was posted.
    pub(super) fn unpost(&mut self, request: Request) -> Option<Filter> {
        if let Some(mut position) = self.place_in_line(request) {
            if position.min(self.line.len() - position) > LONGEST_SHIFT {
                (0..std::mem::take(&mut position)).for_each(|_| self.hash_first());
            }
            let lined = self.line.remove(position)?;
            let filter = lined.filter();
            self.enter_slab(lined);
            return Some(filter);
        }
        let Stage::Posted(filter) = self.receive_of(request)?.stage else { return None };
        self.posted.remove(request.index() - RX);
        Some(filter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_is_found_in_line_however_often_the_serials_have_wrapped() {
        let (mut line, sorted_until, mut now) = (Fifo::default(), Cell::new(0), 0);
        let gaps = [1, 7, 1 << 31, 3, (1 << 31) - 12, 1, 1, 1 << 32, 5, 3 << 31, 2, 2, 2, 2, 2];
        for (index, gap) in (RX..).zip(gaps) {
            now += gap;
            let (request, buffer) = (Request::new(index, now as u32), vec![].into());
            let (source, tagged) = (None, false);
            line.push(Lined {
                tag: 0,
                ignore: 0,
                source,
                tagged,
                request,
                born: 0,
                user: 0,
                buffer,
            });
            if line.len() > 6 {
                let gone = line.pop().unwrap().request;
                assert_eq!(place_in(&line, gone, now, &sorted_until), None);
            }
            for (position, lined) in line.iter().enumerate() {
                assert_eq!(place_in(&line, lined.request, now, &sorted_until), Some(position));
            }
        }
    }
}
