//! Whether a link's traffic is getting through.

/// What has become of a link's traffic since it was last asked about. The worst is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flow {
    /// Nothing is waiting for the peer's host.
    Idle,
    /// The peer's host has taken some, or the wait has only just begun.
    Moving,
    /// It has taken none, which may be because its context does not poll.
    Blocked,
    /// It has taken none, and needs nothing of its context to do so.
    Stuck,
}

/// Turns the counts of what a stream has sent, and what the peer's host has taken, into a [`Flow`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    taken: u64,
    waiting: bool,
}

impl Gauge {
    /// What the peer's host had taken at the last reading.
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// `taken` is called only if something has been sent that was not known to be taken.
    pub fn read(&mut self, sent: u64, taken: impl FnOnce() -> u64) -> Flow {
        if sent == self.taken {
            return Flow::Idle;
        }
        let (before, taken) = (*self, taken());
        *self = Self { taken, waiting: taken != sent };
        if before.waiting && before.taken == taken { Flow::Blocked } else { Flow::Moving }
    }
}
