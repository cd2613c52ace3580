//! A half's completion queue. An operation reserves its place when it is accepted, so the queue
//! cannot overflow. Events at a target have holding credit instead.

use std::collections::VecDeque;

use crate::{Completion, Error, ErrorKind, Request, Result};

type Fixed = &'static (ErrorKind, &'static str);

pub(crate) struct Queue {
    completions: VecDeque<Completion>,
    /// The places that no operation has reserved.
    free: usize,
    refusal: Fixed,
}

impl Queue {
    /// A depth of zero means that the context lacks this half.
    pub(super) fn tx(depth: usize) -> Self {
        Self::new(
            depth,
            match depth {
                0 => &(ErrorKind::Invalid, "this context has no tx half; raise tx_contexts"),
                _ => &(
                    ErrorKind::Full,
                    "the tx queue is full; poll and take completions, or raise tx_depth",
                ),
            },
        )
    }

    pub(super) fn rx(depth: usize) -> Self {
        Self::new(
            depth,
            match depth {
                0 => &(ErrorKind::Invalid, "this context has no rx half; raise rx_contexts"),
                _ => &(
                    ErrorKind::Full,
                    "the rx queue is full; poll and take completions, or raise rx_depth",
                ),
            },
        )
    }

    fn new(depth: usize, refusal: Fixed) -> Self {
        Self { completions: VecDeque::with_capacity(depth.min(1024)), free: depth, refusal }
    }

    /// Fails if the context lacks this half.
    pub(super) fn check_present(&self) -> Result<()> {
        if self.refusal.0 == ErrorKind::Invalid { Err(self.refusal()) } else { Ok(()) }
    }

    pub(super) fn refusal(&self) -> Error {
        Error::fixed(self.refusal)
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

    #[inline]
    pub(super) fn push(&mut self, completion: Completion) {
        self.completions.push_back(completion);
    }

    #[inline]
    pub(crate) fn ready(&self) -> usize {
        self.completions.len()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Completion> {
        self.completions.pop_front().inspect(|done| self.free += usize::from(!done.kind.is_event()))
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
