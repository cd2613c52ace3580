//! How a transport lets its context sleep.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// How often to look at something that no event reports, such as a link that is draining.
pub const NAP: Duration = Duration::from_millis(1);

/// To sleep, a context arms, polls once more, asks how long it may rest, and then waits on the descriptor.
pub trait Sleep {
    /// Asks that whatever happens from now on signal the descriptor, which is always the same one, and is
    /// waited on edge-triggered. There is none while nothing can happen. If a frame is `blocked` for want
    /// of room, then room counts too.
    fn arm(&mut self, blocked: bool) -> io::Result<Option<BorrowedFd<'_>>>;

    /// How long it needs no poll unless the descriptor is signalled. `now` is the clock of the sink.
    fn rest(&mut self, now: Duration) -> Duration;

    /// Spares others the cost of signalling.
    fn disarm(&mut self) {}
}
