//! A half's completion queue. An operation reserves its place when it is accepted, so the queue
//! cannot overflow. Events at a target have holding credit instead.

use crate::error::Cause;
use crate::fifo::Fifo;
use crate::{Completion, Error, ErrorKind, Request, Result};

static NO_TX: Cause =
    Cause::fixed(ErrorKind::Invalid, "this context has no tx half; raise tx_contexts");
static NO_RX: Cause =
    Cause::fixed(ErrorKind::Invalid, "this context has no rx half; raise rx_contexts");
static TX_FULL: Cause = Cause::fixed(
    ErrorKind::Full,
    "the tx queue is full; poll and take completions, or raise tx_depth",
);
static RX_FULL: Cause = Cause::fixed(
    ErrorKind::Full,
    "the rx queue is full; poll and take completions, or raise rx_depth",
);

pub(crate) struct Queue {
    completions: Fifo<Completion>,
    /// The places that no operation has reserved.
    free: usize,
    #[cfg(feature = "sim")]
    depth: usize,
    refusal: &'static Cause,
}

impl Queue {
    /// A depth of zero means that the context lacks this half.
    pub(super) fn tx(depth: usize) -> Self {
        Self::new(depth, if depth == 0 { &NO_TX } else { &TX_FULL })
    }

    pub(super) fn rx(depth: usize) -> Self {
        Self::new(depth, if depth == 0 { &NO_RX } else { &RX_FULL })
    }

    fn new(depth: usize, refusal: &'static Cause) -> Self {
        Self {
            completions: Fifo::with_capacity(depth.min(256)),
            free: depth,
            #[cfg(feature = "sim")]
            depth,
            refusal,
        }
    }

    /// The places of operations that have not completed.
    #[cfg(feature = "sim")]
    pub(super) fn reserved(&self) -> usize {
        let completed = self.completions.iter().filter(|done| !done.kind.is_event()).count();
        self.depth.wrapping_sub(self.free + completed)
    }

    /// Fails if the context lacks this half.
    pub(super) fn check_present(&self) -> Result<()> {
        Some(self.refusal()).filter(|error| error.kind() == ErrorKind::Invalid).map_or(Ok(()), Err)
    }

    pub(super) fn refusal(&self) -> Error {
        Error::fixed(self.refusal)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.free > 0
    }

    #[inline]
    pub(super) fn check_room(&self) -> Result<()> {
        if self.free == 0 { Err(self.refusal()) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn reserve(&mut self) {
        self.free -= 1;
    }

    /// Frees the place of an operation that has ended in silence.
    #[inline]
    pub(super) fn release(&mut self) {
        self.free += 1;
    }

    #[inline(always)]
    pub(super) fn push(&mut self, completion: Completion) {
        self.completions.push(completion);
    }

    /// Gives a completion that was taken a place again. There must be room.
    pub(crate) fn put_back(&mut self, completion: Completion) {
        self.reserve();
        self.push(completion);
    }

    #[inline]
    pub(crate) fn ready(&self) -> usize {
        self.completions.len()
    }

    #[inline(always)]
    pub(super) fn next_is_event(&self) -> bool {
        self.completions.front().is_some_and(|done| done.kind.is_event())
    }

    /// The next to be taken is an event, which has no place to give back.
    pub(super) fn expect_event(&mut self) {
        self.free = self.free.wrapping_sub(1);
    }
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<Completion> {
        self.completions.front()?;
        self.free = self.free.wrapping_add(1);
        self.completions.pop()
    }

    pub(crate) fn take_request(&mut self, request: Request) -> Option<Completion> {
        let position = self
            .completions
            .iter()
            .position(|done| done.request == request && !done.kind.is_event())?;
        self.free += 1;
        self.completions.remove(position)
    }
}
