//! How one end of a link takes its memory back from the other, which may be stopped at any instruction.
//!
//! The owner shuts the gate in the ring that it reads. A visitor that reads the owner's memory looks at
//! the gate afterwards, and throws its copy away if it is shut. One that may write says so first, and the
//! owner looks for that after shutting.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::ring::{LINE, Words};

pub(crate) const SHUT: usize = 4 * LINE;
pub(crate) const INSIDE: usize = 6 * LINE;

/// The owner's part. Its fence pairs with those in [`enter`] and [`was_open`].
pub(crate) fn shut<W: Words>(words: &W) {
    words.store(SHUT, 1, Relaxed);
    W::fence(SeqCst);
}

/// After [`shut`], whether a visitor may still write. It acquires the release in [`leave`].
pub(crate) fn is_occupied(words: &impl Words) -> bool {
    words.load(INSIDE, Acquire) != 0
}

#[inline(always)]
pub(crate) fn is_shut(words: &impl Words) -> bool {
    words.load(SHUT, Relaxed) != 0
}

/// Whether the owner had not taken back what this thread has just read.
#[inline]
pub(crate) fn was_open<W: Words>(words: &W) -> bool {
    W::fence(Acquire);
    !is_shut(words)
}

/// Returns whether the owner's memory may be used until [`leave`].
#[inline(always)]
pub(crate) fn enter<W: Words>(words: &W) -> bool {
    words.store(INSIDE, 1, Release);
    W::fence(SeqCst);
    let open = !is_shut(words);
    if !open {
        leave(words);
    }
    open
}

#[inline(always)]
pub(crate) fn leave(words: &impl Words) {
    words.store(INSIDE, 0, Release);
}
