//! What a link has to send, and has sent without an acknowledgement.
//!
//! Frames are kept here, and bulk data stays in its lent memory. Either is copied to the port at each
//! transmission, so a stalled link holds none of the port's buffers.

use std::collections::VecDeque;

use weftline_transport::frame::{self, PREFIX_LEN};
use weftline_transport::{Outcome, Sink, Work, racy_copy};

use crate::pace::Pace;
use crate::packet::Receipt;
use crate::{Micros, WINDOW, WORK_PLACES, is_after};

const MOST_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It is to be sent, for the first time or again.
    Due,
    InFlight,
    /// The peer holds it, and has not delivered it.
    Held,
}

#[derive(Clone, Copy)]
enum Source {
    /// Its place among all the bytes of frames.
    Frames(usize),
    /// With its work's token, if it is the last of it.
    Bulk(*const u8, Option<u32>),
}

pub(crate) struct Flight {
    source: Source,
    pub(crate) len: usize,
    stage: Stage,
    order: u32,
    sent: Micros,
    /// It was taken for lost, and not merely probed for.
    lost: bool,
    pub(crate) was_sent: bool,
}

impl Flight {
    pub(crate) fn is_bulk(&self) -> bool {
        matches!(self.source, Source::Bulk(..))
    }
}

#[derive(Default)]
pub(crate) struct Outgoing {
    /// Frames. Places in it count from `base`: the first `acknowledged` are spent, and those from `cut`
    /// on are in no packet yet.
    bytes: Vec<u8>,
    base: usize,
    acknowledged: usize,
    cut: usize,
    /// Each with the place where the frames before it end. They shrink as they are cut.
    pushes: VecDeque<(Work, usize)>,
    pub(crate) flights: VecDeque<Flight>,
    in_flight: usize,
    due: usize,
    bulk_next: bool,
    /// A timeout lets one packet past the congestion window.
    probing: bool,
}

/// What a receipt has taught.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) delivered: u32,
    pub(crate) moved: bool,
    /// When the packet that it echoes was sent.
    pub(crate) sample: Micros,
}

impl Outgoing {
    pub(crate) fn furnish(&mut self) {
        // Spent bytes are moved out before they outnumber the others.
        self.bytes.reserve_exact((2 * MOST_BYTES).saturating_sub(self.bytes.len()));
        self.flights.reserve_exact(WINDOW - self.flights.len());
        self.pushes.reserve_exact(WORK_PLACES);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.flights.is_empty() && self.pushes.is_empty() && self.cut == self.end()
    }

    #[inline]
    fn end(&self) -> usize {
        self.base + self.bytes.len()
    }

    #[inline]
    pub(crate) fn frame(&mut self, len: usize) -> Option<&mut [u8]> {
        let (needed, spent) = (PREFIX_LEN + len, self.acknowledged - self.base);
        // Moving the rest down is worth it only for a good share of the room.
        if spent == self.bytes.len() || (spent >= MOST_BYTES / 4 && spent >= self.bytes.len() / 2) {
            self.bytes.drain(..spent);
            self.base = self.acknowledged;
        }
        if self.end() - self.acknowledged + needed > MOST_BYTES {
            return None;
        }
        let start = self.bytes.len();
        self.bytes.resize(start + needed, 0);
        Some(frame::begin(&mut self.bytes[start..], len))
    }

    /// # Safety
    ///
    /// As for `Transport::post`, until the token is reported.
    pub(crate) unsafe fn push(&mut self, work: Work) {
        self.pushes.push_back((work, self.end()));
    }

    /// Makes the next packet. Frames and bulk data take turns, but data never passes its frame.
    #[inline]
    fn cut_packet(&mut self, most: usize) -> bool {
        let frames_left = self.end() - self.cut;
        let may_push = |push: &&mut (Work, usize)| push.1 <= self.cut;
        let push = self.pushes.front_mut().filter(may_push);
        let (source, len) = match push.filter(|_| self.bulk_next || frames_left == 0) {
            Some((Work { segment, token, .. }, _)) => {
                let (start, len) = (segment.start, segment.len.min(most));
                (segment.start, segment.len) = (start.wrapping_add(len), segment.len - len);
                let token = (segment.len == 0).then_some(*token);
                self.pushes.drain(..usize::from(token.is_some()));
                (Source::Bulk(start, token), len)
            }
            None if frames_left == 0 => return false,
            None => {
                let (start, len) = (self.cut, frames_left.min(most));
                self.cut += len;
                (Source::Frames(start), len)
            }
        };
        let flight = Flight {
            source,
            len,
            stage: Stage::Due,
            order: 0,
            sent: 0,
            lost: false,
            was_sent: false,
        };
        self.bulk_next = !flight.is_bulk();
        self.flights.push_back(flight);
        self.due += 1;
        true
    }

    /// The place among the flights of the next packet to send, with at most `most` bytes.
    #[inline]
    pub(crate) fn next(&mut self, pace: &Pace, most: usize) -> Option<usize> {
        match self.due {
            _ if !(self.probing || pace.allows(self.in_flight)) => None,
            0 if self.flights.len() == WINDOW => None,
            0 => self.cut_packet(most).then(|| self.flights.len() - 1),
            _ => self.flights.iter().position(|flight| flight.stage == Stage::Due),
        }
    }

    /// Fills `space` from a packet that is due, which is sent as `order`.
    #[inline]
    pub(crate) fn send(&mut self, index: usize, order: u32, space: &mut [u8]) {
        let flight = &mut self.flights[index];
        let space = &mut space[..flight.len];
        match flight.source {
            Source::Frames(at) => {
                space.copy_from_slice(&self.bytes[at - self.base..][..flight.len])
            }
            // SAFETY: the bytes are in a segment that is lent until this flight is acknowledged.
            Source::Bulk(start, _) => unsafe { racy_copy(space.as_mut_ptr(), start, flight.len) },
        }
        (flight.stage, flight.order, flight.sent) = (Stage::InFlight, order, 0);
        flight.was_sent = true;
        (self.due, self.in_flight, self.probing) = (self.due - 1, self.in_flight + 1, false);
    }

    /// Takes in a receipt. `first` is the oldest flight's sequence number, and `held` an ack's bits.
    #[inline]
    pub(crate) fn on_receipt(
        &mut self,
        first: u32,
        receipt: Receipt,
        held: &[u8],
        pace: &mut Pace,
        sink: &mut impl Sink,
    ) -> News {
        let (mut news, delivered) = (News::default(), receipt.next.wrapping_sub(first) as usize);
        // It is older than one that we have had, or is of packets that were never sent.
        if delivered > self.flights.len() {
            return news;
        }
        let (before, mut arrived) = (self.in_flight, 0);
        for (index, flight) in self.flights.iter_mut().enumerate().take(delivered + 8 * held.len())
        {
            let is_held = |bit: usize| held[bit / 8] >> (bit % 8) & 1 == 1;
            if flight.stage == Stage::Held || !index.checked_sub(delivered).is_none_or(is_held) {
                continue;
            }
            match std::mem::replace(&mut flight.stage, Stage::Held) {
                Stage::InFlight => self.in_flight -= 1,
                _ => self.due -= 1,
            }
            if flight.order == receipt.echo {
                news.sample = flight.sent;
            } else if flight.lost && is_after(flight.order, receipt.echo) {
                pace.on_false_loss();
            }
            arrived += 1;
        }
        pace.on_arrival(arrived, before);
        for flight in self.flights.drain(..delivered) {
            match flight.source {
                Source::Frames(at) => self.acknowledged = at + flight.len,
                Source::Bulk(_, Some(token)) => sink.finished(token, Outcome::Done),
                Source::Bulk(_, None) => {}
            }
        }
        self.probing &= self.due > 0;
        News { delivered: delivered as u32, moved: arrived > 0 || delivered > 0, ..news }
    }

    /// Notes the time of new transmissions, and finds the packets that are to be sent again. `echoed` and
    /// `latest` are orders. Returns when to call again.
    pub(crate) fn on_time(
        &mut self,
        now: Micros,
        (echoed, latest): (u32, u32),
        longest: Micros,
        pace: &mut Pace,
    ) -> Option<Micros> {
        let (mut newest, mut next) = (0, Micros::MAX);
        for flight in self.flights.iter_mut().filter(|flight| flight.stage != Stage::Due) {
            flight.sent = if flight.sent == 0 { now } else { flight.sent };
            newest = newest.max(flight.sent);
            if flight.stage == Stage::InFlight && is_after(echoed, flight.order) {
                let overdue = flight.sent + pace.patience().min(longest);
                if overdue > now {
                    next = next.min(overdue);
                    continue;
                }
                pace.on_loss(flight.order, latest);
                (flight.stage, flight.lost) = (Stage::Due, true);
                (self.in_flight, self.due) = (self.in_flight - 1, self.due + 1);
            }
        }
        if newest == 0 || self.probing {
            return None;
        }
        if newest + pace.timeout().min(longest) > now {
            return Some(next.min(newest + pace.timeout().min(longest)));
        }
        // The oldest goes again even if the peer holds it, since what is lost may be the last ack.
        let oldest = self.flights.front_mut()?;
        let stage = std::mem::replace(&mut oldest.stage, Stage::Due);
        self.in_flight -= usize::from(stage == Stage::InFlight);
        self.due += usize::from(stage != Stage::Due);
        self.probing = true;
        pace.on_timeout();
        None
    }

    pub(crate) fn has_due(&self) -> bool {
        self.due > 0
    }

    /// Gives up all of its work.
    pub(crate) fn fail(self, sink: &mut impl Sink) {
        let cut = self.flights.iter().filter_map(|flight| match flight.source {
            Source::Bulk(_, token) => token,
            Source::Frames(_) => None,
        });
        let tokens = cut.chain(self.pushes.iter().map(|(work, _)| work.token));
        tokens.for_each(|token| sink.finished(token, Outcome::Failed));
    }
}
