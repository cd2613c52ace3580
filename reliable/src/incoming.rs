//! What a link has received and cannot deliver yet, and the memory that waits for bulk data.

use std::collections::VecDeque;

use weftline_transport::{Inbox, LinkId, Outcome, Sink, Work, racy_copy};

use crate::{WINDOW, WORK_PLACES};

/// The most packets that all of a context's links hold. Past it they are dropped, and sent again.
const MOST_HELD: usize = 4096;
/// How many spare buffers a context keeps while it has links.
const BUFFERS_KEPT: usize = 64;

/// The buffers for held packets, which a context's links share.
#[derive(Default)]
pub(crate) struct Shelf {
    spare: Vec<Vec<u8>>,
    in_use: usize,
    /// The fewest that have been spare since the last trimming.
    unneeded: usize,
    /// How long to make its buffers, or zero until it is furnished.
    stock_len: usize,
}

impl Shelf {
    fn copy(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        if self.stock_len > 0 && self.in_use + self.spare.len() == 0 {
            self.stock();
        }
        self.in_use = Some(self.in_use + 1).filter(|&count| count <= MOST_HELD)?;
        let mut copy = self.spare.pop().unwrap_or_default();
        self.unneeded = self.unneeded.min(self.spare.len());
        copy.reserve_exact(bytes.len().max(self.stock_len));
        copy.extend_from_slice(bytes);
        Some(copy)
    }

    fn put_back(&mut self, mut bytes: Vec<u8>) {
        bytes.clear();
        self.in_use -= 1;
        self.spare.push(bytes);
    }

    /// Makes the buffers that it keeps, for packets of `len` bytes, as soon as it has needed any.
    pub(crate) fn furnish(&mut self, len: usize) {
        self.stock_len = self.stock_len.max(len);
        if self.in_use + self.spare.len() > 0 {
            self.stock();
        }
    }

    #[cold]
    fn stock(&mut self) {
        self.spare.resize_with(self.spare.len().max(BUFFERS_KEPT), Vec::new);
        self.spare.reserve(self.in_use);
        self.spare.iter_mut().for_each(|bytes| bytes.reserve_exact(self.stock_len));
    }

    /// Frees the buffers that have lain unused since the last call.
    pub(crate) fn trim(&mut self) {
        self.spare.truncate((self.spare.len() - self.unneeded).max(BUFFERS_KEPT));
        self.unneeded = self.spare.len();
    }
}

#[derive(Default)]
pub(crate) struct Incoming {
    /// From the next sequence number on, each with whether it is bulk data. The last is never `None`.
    held: VecDeque<Option<(bool, Vec<u8>)>>,
    inbox: Inbox,
    pulls: VecDeque<Work>,
}

impl Incoming {
    pub(crate) fn furnish(&mut self) {
        self.held.reserve_exact(WINDOW - self.held.len());
        self.pulls.reserve_exact(WORK_PLACES);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.inbox.is_empty() && self.pulls.is_empty()
    }

    #[inline]
    pub(crate) fn has_holes(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the next packet is here, and waits only for a pull.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.held.front(), Some(Some(_)))
    }

    /// # Safety
    ///
    /// As for `Transport::post`, until the token is reported.
    pub(crate) unsafe fn pull(&mut self, work: Work) {
        self.pulls.push_back(work);
    }

    /// Delivers the next packet, unless it is bulk data that has nowhere to go yet.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        id: LinkId,
        bulk: bool,
        bytes: &[u8],
        sink: &mut impl Sink,
    ) -> Result<bool, String> {
        if !bulk {
            let fed = self.inbox.feed(bytes, &mut { usize::MAX }, |frame| sink.frame(id, frame));
            return fed.map(|_| true).map_err(|error| error.to_string());
        }
        let Some(Work { segment, token, .. }) = self.pulls.front_mut() else { return Ok(false) };
        let left = segment.len.checked_sub(bytes.len()).ok_or("it sent more than it announced")?;
        // SAFETY: the segment is lent to be filled, and has room for the bytes.
        unsafe { racy_copy(segment.start, bytes.as_ptr(), bytes.len()) };
        (segment.start, segment.len) = (segment.start.wrapping_add(bytes.len()), left);
        if left == 0 {
            sink.finished(*token, Outcome::Done);
            self.pulls.pop_front();
        }
        Ok(true)
    }

    /// The next packet has been delivered without being held.
    #[inline]
    pub(crate) fn pass(&mut self) {
        self.held.pop_front();
    }

    /// Keeps the packet that is `ahead` of the next, if there is room.
    pub(crate) fn hold(&mut self, ahead: usize, bulk: bool, bytes: &[u8], shelf: &mut Shelf) {
        if ahead < WINDOW
            && self.held.get(ahead).is_none_or(Option::is_none)
            && let Some(copy) = shelf.copy(bytes)
        {
            self.held.resize_with(self.held.len().max(ahead + 1), || None);
            self.held[ahead] = Some((bulk, copy));
        }
    }

    /// Delivers the held packets whose turn has come, and counts them in `next`.
    pub(crate) fn deliver_held(
        &mut self,
        id: LinkId,
        next: &mut u32,
        shelf: &mut Shelf,
        sink: &mut impl Sink,
    ) -> Result<(), String> {
        while let Some((bulk, bytes)) = self.held.front_mut().and_then(Option::take) {
            let delivered = self.deliver(id, bulk, &bytes, sink);
            if delivered != Ok(true) {
                self.held[0] = Some((bulk, bytes));
                return delivered.map(drop);
            }
            shelf.put_back(bytes);
            self.pass();
            *next = next.wrapping_add(1);
        }
        Ok(())
    }

    /// The bytes of an ack's bits.
    pub(crate) fn bits_len(&self) -> usize {
        self.held.len().div_ceil(8)
    }

    pub(crate) fn write_bits(&self, bits: &mut [u8]) {
        bits.fill(0);
        for (bit, _) in self.held.iter().enumerate().filter(|(_, held)| held.is_some()) {
            bits[bit / 8] |= 1 << (bit % 8);
        }
    }

    /// Gives up all of its work.
    pub(crate) fn fail(self, shelf: &mut Shelf, sink: &mut impl Sink) {
        self.held.into_iter().flatten().for_each(|(_, bytes)| shelf.put_back(bytes));
        self.pulls.iter().for_each(|work| sink.finished(work.token, Outcome::Failed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_that_a_burst_took_are_freed_once_they_lie_unused() {
        let mut shelf = Shelf::default();
        let burst = |shelf: &mut Shelf, most| {
            let held: Vec<_> = (0..most).map_while(|_| shelf.copy(&[7; 100])).collect();
            held.into_iter().for_each(|bytes| shelf.put_back(bytes));
            shelf.trim();
            shelf.spare.len()
        };
        let kept = [2 * MOST_HELD, 300, 300, 0].map(|most| burst(&mut shelf, most));
        assert_eq!(kept, [MOST_HELD, 300, 300, BUFFERS_KEPT]);
    }
}
