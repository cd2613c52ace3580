//! What a link writes: frames, gathered into records, and bulk data or its places.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use weftline_transport::frame::{self, COUNT_START, PREFIX_LEN};
use weftline_transport::{Flow, Gauge, LinkId, Outcome, Sink, Work, racy_copy};

use crate::connection::{Connection, READS_PROCESS, View};
use crate::ring::{HEADER_LEN, Record, Words, Writer};
use crate::source::{SPAN_LEN, Span};
use crate::{Place, gate};

pub(crate) const FRAMES: u8 = 1;
pub(crate) const BYTES: u8 = 2;
pub(crate) const SPAN: u8 = 3;

/// A record of frames is published at about this length, so that its reader can start on it.
const GATHERED_LEN: usize = 1024 - HEADER_LEN;
const BYTES_LEN: usize = 8192 - HEADER_LEN;
/// Up to this, two copies through the ring cost less than one by a system call. The end of a longer
/// message goes that way too, so that speed changes gradually with length.
const LONGEST_COPIED: usize = 128 * 1024;
/// A frame waits behind the copies that were asked for before it, so those are kept short and few.
pub(crate) const LONGEST_SPAN: usize = 128 * 1024;
const MOST_UNCOPIED: usize = 3 * LONGEST_SPAN;

pub(crate) struct Outgoing {
    writer: Writer,
    /// The bytes of frames in the record that is not published yet, and how many it may take.
    filled: usize,
    limit: usize,
    /// The frames that have been written, and those that have been submitted.
    frames: u32,
    submitted: u32,
    awaited: bool,
    /// The caller is to hear how many have arrived.
    owes_news: bool,
    /// The other end shut its gate before something was published.
    pub(crate) refused: bool,
    closed: bool,
    /// It is clear only if a poll has nothing to do here.
    busy: bool,
    /// They shrink as they are written.
    pushes: VecDeque<(Work, Option<Place>)>,
    /// For each span that is not known to be copied: its record's end, its length, and a last one's token.
    spans: VecDeque<(u64, usize, Option<u32>)>,
    uncopied: usize,
    gauge: Gauge,
}

impl Outgoing {
    pub(crate) fn new() -> Self {
        Self {
            writer: Writer::default(),
            filled: 0,
            limit: 0,
            frames: COUNT_START,
            submitted: COUNT_START,
            awaited: false,
            owes_news: false,
            refused: false,
            closed: false,
            busy: false,
            pushes: VecDeque::new(),
            spans: VecDeque::new(),
            uncopied: 0,
            gauge: Gauge::default(),
        }
    }

    /// Whether a poll has something to do here.
    #[inline(always)]
    pub(crate) fn is_busy(&self) -> bool {
        self.busy
    }

    /// Whether it has something to do that waits for nothing.
    pub(crate) fn has_news(&self) -> bool {
        self.owes_news
            || self.refused
            || self.spans.front().is_some_and(|it| it.0 <= self.writer.consumed)
    }

    /// Starts to fetch the line that a reply would go in. Any sooner, and the peer's poll would take it back.
    #[inline(always)]
    pub(crate) fn expect_reply(&self, to: &Connection) {
        to.outbound.will_write(self.writer.payload::<View>());
    }

    /// From now on it takes no frames, and drops those that it has not published.
    pub(crate) fn close(&mut self) {
        (self.closed, self.busy, self.filled, self.limit) = (true, true, 0, 0);
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.filled == 0 && self.pushes.is_empty() && self.spans.is_empty()
    }

    #[inline(always)]
    pub(crate) fn frame(
        &mut self,
        to: &Connection,
        len: usize,
        awaited: bool,
    ) -> Option<&mut [u8]> {
        let needed = PREFIX_LEN + len;
        if self.filled + needed > self.limit && !self.open_record(to, needed) {
            return None;
        }
        let start = to.outbound.payload(self.writer.payload::<View>()).wrapping_add(self.filled);
        self.filled += needed;
        self.frames = self.frames.wrapping_add(1);
        self.awaited |= awaited;
        // SAFETY: the bytes are in a record that the reader has not been given. They are only written
        // here, so a peer that writes them too spoils nothing but its own input.
        Some(frame::begin(unsafe { std::slice::from_raw_parts_mut(start, needed) }, len))
    }

    #[inline(never)]
    fn open_record(&mut self, to: &Connection, needed: usize) -> bool {
        assert!(needed <= crate::connection::LONGEST_RECORD);
        self.publish_frames(to);
        let has_room = !self.closed && self.has_room(to, needed);
        if has_room {
            self.limit = self.writer.room::<View>().min(GATHERED_LEN).max(needed);
        }
        has_room
    }

    #[inline]
    fn has_room(&mut self, to: &Connection, len: usize) -> bool {
        if self.writer.room::<View>() < len {
            self.writer.refresh(&to.outbound);
        }
        self.writer.room::<View>() >= len
    }

    #[inline(always)]
    fn publish(&mut self, to: &Connection, kind: u8, len: usize) {
        if gate::is_shut(&to.outbound) {
            (self.refused, self.busy) = (true, true);
        }
        self.writer.publish(&to.outbound, Record { kind, len });
        self.limit = self.writer.room::<View>().min(GATHERED_LEN);
        to.announce_record();
    }

    #[inline(always)]
    fn publish_frames(&mut self, to: &Connection) {
        if self.filled > 0 {
            let len = std::mem::take(&mut self.filled);
            self.publish(to, FRAMES, len);
        }
    }

    #[inline(always)]
    pub(crate) fn submit(&mut self, to: &Connection) {
        self.publish_frames(to);
        if self.awaited | self.busy {
            self.follow_submit(to);
        }
    }

    #[inline(never)]
    fn follow_submit(&mut self, to: &Connection) {
        if std::mem::take(&mut self.awaited) && !self.refused {
            (self.submitted, self.owes_news, self.busy) = (self.frames, true, true);
        }
        self.resume(to);
    }

    /// # Safety
    ///
    /// As for `Transport::post`, until the token is reported. The place must be the segment's.
    pub(crate) unsafe fn push(&mut self, work: Work, place: Option<Place>) {
        self.pushes.push_back((work, place));
        self.busy = true;
    }

    #[inline(never)]
    fn write_pushes(&mut self, to: &Connection) {
        self.publish_frames(to);
        while let Some(&(Work { segment, token, .. }, place)) = self.pushes.front() {
            let by_span = place.is_some()
                || (segment.len > LONGEST_COPIED && to.outbound.load(READS_PROCESS, Relaxed) != 0);
            let len = match (by_span, place) {
                (true, Some(_)) => segment.len.min(LONGEST_SPAN),
                (true, None) => (segment.len - LONGEST_COPIED).min(LONGEST_SPAN),
                (false, _) => segment.len.min(BYTES_LEN),
            };
            let span = Span::new(segment.start, len, place).encode();
            let (kind, from, record_len) = match by_span {
                true => (SPAN, span.as_ptr().cast(), SPAN_LEN),
                false => (BYTES, segment.start.cast_const(), len),
            };
            if self.uncopied >= MOST_UNCOPIED || !self.has_room(to, record_len) {
                return;
            }
            let payload = to.outbound.payload(self.writer.payload::<View>());
            // SAFETY: the record has room, and the bytes are the span's or lie in the lent segment.
            unsafe { racy_copy(payload, from, record_len) };
            self.publish(to, kind, record_len);

            let last = (len == segment.len).then_some(token);
            if by_span {
                self.spans.push_back((self.writer.position, len, last));
                self.uncopied += len;
            } else if last.is_some() {
                self.spans.push_back((0, 0, last));
            }
            let (work, place) = &mut self.pushes[0];
            (work.segment.start, work.segment.len) =
                (segment.start.wrapping_add(len), segment.len - len);
            place.iter_mut().for_each(|place| place.offset += len as u64);
            self.pushes.drain(..usize::from(last.is_some()));
        }
    }

    /// Reports what has got across.
    #[inline]
    pub(crate) fn report(&mut self, id: LinkId, to: &Connection, sink: &mut impl Sink) {
        if std::mem::take(&mut self.owes_news) {
            sink.arrived(id, self.submitted);
        }
        if !self.spans.is_empty() {
            self.writer.refresh(&to.outbound);
        }
        while let Some(&(_, len, token)) =
            self.spans.front().filter(|it| it.0 <= self.writer.consumed)
        {
            self.spans.pop_front();
            self.uncopied -= len;
            token.into_iter().for_each(|token| sink.finished(token, Outcome::Done));
        }
        self.busy =
            self.refused || self.closed || !(self.pushes.is_empty() && self.spans.is_empty());
    }

    /// Writes the bulk data that has been waiting for room.
    #[inline]
    pub(crate) fn resume(&mut self, to: &Connection) {
        if !self.pushes.is_empty() {
            self.write_pushes(to);
        }
    }

    pub(crate) fn flow(&mut self, to: &Connection) -> Flow {
        self.gauge.read(self.writer.position, || {
            self.writer.refresh(&to.outbound);
            self.writer.consumed
        })
    }

    /// Gives up all of its work. Our gate must be shut, so that no copy of it can succeed any more.
    pub(crate) fn fail(&mut self, sink: &mut impl Sink) {
        let written = self.spans.drain(..).filter_map(|(.., token)| token);
        let tokens = written.chain(self.pushes.drain(..).map(|(work, _)| work.token));
        tokens.for_each(|token| sink.finished(token, Outcome::Failed));
    }
}
