//! What a link reads: its records, in order, and the memory that waits for bulk data.

use std::collections::VecDeque;

use weftline_transport::{LinkId, Outcome, Sink, Work, racy_copy};

use crate::connection::{Connection, LONGEST_RECORD, View};
use crate::gate;
use crate::outgoing::{BYTES, FRAMES, LONGEST_SPAN, SPAN};
use crate::ring::{HEADER_LEN, LINE, Reader, Record};
use crate::source::Span;

/// The protocol posts a pull in the poll that delivers its frame, so this is ample.
const MOST_POLLS_WAITING: u8 = 16;
/// What a poll's budget counts one frame as, in bytes of bulk data.
const BYTES_A_FRAME: usize = 4096;
/// The bytes of a span that a poll copies while short traffic shares the context.
const YIELDING_LEN: u32 = 32 * 1024;

/// Where a record is copied before it is parsed.
pub(crate) type Scratch = [u8; LONGEST_RECORD];

#[derive(Default)]
pub(crate) struct Incoming {
    pub(crate) reader: Reader,
    pulls: VecDeque<Work>,
    /// The bytes of the next record's span that earlier polls have copied.
    copied: u32,
    polls_waiting: u8,
    /// Why no more bulk data, or nothing more at all, can be taken.
    pub(crate) fault: Option<String>,
    garbled: bool,
}

impl Incoming {
    /// # Safety
    ///
    /// As for `Transport::post`, until the token is reported.
    pub(crate) unsafe fn pull(&mut self, work: Work) {
        self.pulls.push_back(work);
    }

    #[inline(always)]
    pub(crate) fn peek(&self, from: &Connection) -> Option<Record> {
        self.reader.peek(&from.inbound).filter(|_| !self.garbled)
    }

    #[cold]
    fn garble(&mut self, what: impl std::fmt::Display) -> Option<usize> {
        self.garbled = true;
        self.fault.get_or_insert_with(|| format!("its ring holds {what}"));
        None
    }

    /// Takes the next record, or some of it. Returns what it cost, in frames, unless the link must now wait.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        (id, record): (LinkId, Record),
        from: &mut Connection,
        scratch: &mut Scratch,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        if record.kind != FRAMES || record.len > LONGEST_RECORD {
            return self.take_bulk(record, from, scratch, sink);
        }
        let bytes = self.copy_out(record, from, scratch);
        self.reader.consume(&from.inbound, record);
        match sink.frames(id, bytes) {
            Some(count) => Some(count.max(1)),
            None => self.garble("a frame of the wrong length"),
        }
    }

    #[inline(always)]
    fn copy_out<'s>(
        &self,
        record: Record,
        from: &Connection,
        scratch: &'s mut Scratch,
    ) -> &'s [u8] {
        const WORDS: usize = (LINE - HEADER_LEN) / 8;
        let payload = from.inbound.payload(self.reader.payload::<View>());
        if record.len <= 8 * WORDS {
            for (index, to) in scratch.as_chunks_mut().0[..WORDS].iter_mut().enumerate() {
                // SAFETY: the word is in the record's first line, and is aligned.
                let word = unsafe { crate::file::word(payload, 8 * index) };
                *to = word.load(std::sync::atomic::Ordering::Relaxed).to_ne_bytes();
            }
        } else {
            let to = &mut scratch[..record.len];
            // SAFETY: every payload has room for the longest record, which is the scratch's length.
            unsafe { racy_copy(to.as_mut_ptr(), payload, to.len()) };
        }
        &scratch[..record.len]
    }

    #[inline(never)]
    fn take_bulk(
        &mut self,
        record: Record,
        from: &mut Connection,
        scratch: &mut Scratch,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        let whole = match record.kind {
            _ if record.len > LONGEST_RECORD => return self.garble("a record that is too long"),
            BYTES => None,
            SPAN => match Span::decode(self.copy_out(record, from, scratch)) {
                Some(span) if span.len as usize <= LONGEST_SPAN => Some(span),
                _ => return self.garble("a place that cannot be read"),
            },
            kind => return self.garble(format_args!("a record of kind {kind}")),
        };
        let yields = sink.should_yield();
        let span = whole.map(|it| it.part(self.copied, if yields { YIELDING_LEN } else { it.len }));
        let len = span.map_or(record.len, |span| span.len as usize);
        // The frames behind bulk data that was lost are still good.
        if self.fault.is_none() {
            let Some(Work { segment, token, .. }) = self.pulls.front_mut() else {
                self.polls_waiting += 1;
                let is_late = self.polls_waiting > MOST_POLLS_WAITING;
                return if is_late {
                    self.garble("bulk data that was not announced")
                } else {
                    None
                };
            };
            let Some(left) = segment.len.checked_sub(len) else {
                return self.garble("more bulk data than was announced");
            };
            let payload = from.inbound.payload(self.reader.payload::<View>());
            // SAFETY: the segment is lent to be filled and has room, and the record's length was checked.
            let copied = unsafe {
                match span {
                    Some(span) => from.source.copy(segment.start, span),
                    None => {
                        racy_copy(segment.start, payload, len);
                        Ok(())
                    }
                }
            };
            let is_taken_back = span.is_some() && !gate::was_open(&from.outbound);
            self.fault =
                if is_taken_back { Some("it closed the link".into()) } else { copied.err() };
            (segment.start, segment.len) = (segment.start.wrapping_add(len), left);
            if left == 0 && self.fault.is_none() {
                sink.finished(*token, Outcome::Done);
                self.pulls.pop_front();
            }
        }
        (self.polls_waiting, self.copied) = (0, self.copied + len as u32);
        match self.fault {
            None if whole.is_some_and(|whole| self.copied < whole.len) => return None,
            None => self.reader.consume(&from.inbound, record),
            Some(_) => self.reader.skip(record),
        }
        self.copied = 0;
        Some(1 + len / BYTES_A_FRAME).filter(|_| !(yields && span.is_some()))
    }

    pub(crate) fn fail(&mut self, sink: &mut impl Sink) {
        self.pulls.drain(..).for_each(|work| sink.finished(work.token, Outcome::Failed));
    }
}
