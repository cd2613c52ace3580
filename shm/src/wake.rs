//! How a reader that sleeps is woken.
//!
//! A reader tells each writer its *wishes*, in a word that is zero while it spins on the ring. Once it has
//! slept it is *drowsy*: from then on a writer fences after each record, and looks whether it is asleep.
//! The reader says so, fences, and looks at its rings once more, so one of the two sees the other.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crate::gate::SHUT;
use crate::ring::Words;

/// The place of the wishes in a ring.
pub(crate) const WISHES: usize = SHUT + 8;
/// One more than the number of the bit to set in the reader's bell, or zero while it watches the ring.
pub(crate) const BELL_BIT: u64 = 0xff;
pub(crate) const DROWSY: u64 = 1 << 8;
/// It waits for the other ring to be read.
pub(crate) const WANTS_ROOM: u64 = 1 << 9;

/// The place in a bell of the word that says that its context is asleep.
pub(crate) const ASLEEP: usize = 8;

/// The sleeper's part. It must then look for records.
pub(crate) fn announce<W: Words>(bell: &W) {
    bell.store(ASLEEP, 1, Release);
    W::fence(SeqCst);
}

/// The other's part, after it has published a record or read one.
pub(crate) fn is_asleep<W: Words>(bell: &W) -> bool {
    W::fence(SeqCst);
    bell.load(ASLEEP, Acquire) != 0
}
