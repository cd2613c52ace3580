//! A ring of records with one writer and one reader. `docs/wire-format.md` gives the layout.
//!
//! A record starts a cache line with a header that names its position, so the reader waits on the line
//! that brings it the data. A record never wraps: the last of a lap runs on into spare room.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub(crate) const LINE: usize = 64;
pub(crate) const HEADER_LEN: usize = 8;
/// Words that different sides write are two lines apart, since CPUs fetch lines in pairs.
pub(crate) const CONSUMED: usize = 2 * LINE;
pub(crate) const RECORDS: usize = 8 * LINE;

/// Shared 64-bit words, by their offset in bytes.
pub(crate) trait Words {
    /// The bytes of one lap. It is a power of two.
    const LAP: usize;

    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn fence(order: Ordering);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) kind: u8,
    pub(crate) len: usize,
}

#[inline(always)]
fn offset<W: Words>(position: u64) -> usize {
    RECORDS + (position as usize & (W::LAP - 1))
}

/// The top 40 bits of a header. They are never all zero, as new memory is.
#[inline(always)]
fn stamp(position: u64) -> u64 {
    (position / LINE as u64) << 24 | 1 << 63
}

#[inline(always)]
fn span(len: usize) -> u64 {
    ((HEADER_LEN + len + LINE - 1) & !(LINE - 1)) as u64
}

#[derive(Default)]
pub(crate) struct Writer {
    /// Where the next record goes.
    pub(crate) position: u64,
    /// How far the reader was last seen to have got.
    pub(crate) consumed: u64,
    /// Before this, a line may start with an old payload, which could pass for a header.
    dirty_until: u64,
}

impl Writer {
    /// The longest payload that is known to fit. The line after it must be free too.
    #[inline(always)]
    pub(crate) fn room<W: Words>(&self) -> usize {
        (W::LAP - (self.position - self.consumed) as usize).saturating_sub(LINE + HEADER_LEN)
    }

    /// Acquires the release in [`Reader::consume`].
    #[inline]
    pub(crate) fn refresh(&mut self, words: &impl Words) {
        let told = words.load(CONSUMED, Acquire) & !(LINE as u64 - 1);
        self.consumed = told.clamp(self.consumed, self.position);
    }

    /// The offset of the next record's payload.
    #[inline(always)]
    pub(crate) fn payload<W: Words>(&self) -> usize {
        offset::<W>(self.position) + HEADER_LEN
    }

    /// Publishes a record for which there was room. [`Reader::peek`] acquires it.
    #[inline(always)]
    pub(crate) fn publish<W: Words>(&mut self, words: &W, record: Record) {
        let (start, span) = (self.position, span(record.len));
        self.position += span;
        if self.position < self.dirty_until {
            words.store(offset::<W>(self.position), 0, Relaxed);
        }
        if span > LINE as u64 {
            self.dirty_until = self.position + W::LAP as u64;
        }
        let header = stamp(start) | u64::from(record.kind) << 16 | record.len as u64;
        words.store(offset::<W>(start), header, Release);
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    pub(crate) position: u64,
    /// It has skipped a record, and so tells the writer of no more.
    mute: bool,
}

impl Reader {
    /// The next record. Its kind and length are the writer's word, and must be checked.
    #[inline(always)]
    pub(crate) fn peek<W: Words>(&self, words: &W) -> Option<Record> {
        let header = words.load(offset::<W>(self.position), Acquire);
        let record = Record { kind: (header >> 16) as u8, len: usize::from(header as u16) };
        ((header ^ stamp(self.position)) >> 24 == 0).then_some(record)
    }

    /// The offset of the next record's payload.
    #[inline(always)]
    pub(crate) fn payload<W: Words>(&self) -> usize {
        offset::<W>(self.position) + HEADER_LEN
    }

    /// Gives the next record's room back to the writer.
    #[inline(always)]
    pub(crate) fn consume(&mut self, words: &impl Words, record: Record) {
        self.position += span(record.len);
        if !self.mute {
            words.store(CONSUMED, self.position, Release);
        }
    }

    /// Passes the next record, which the writer is never to take for read.
    pub(crate) fn skip(&mut self, record: Record) {
        (self.position, self.mute) = (self.position + span(record.len), true);
    }
}
