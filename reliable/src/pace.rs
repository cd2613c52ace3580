//! How fast a link may send: its round trip, its timeouts and its congestion window.

use crate::{Micros, is_after};

/// The window is kept in these parts of a packet.
const WHOLE: u32 = 256;
const FIRST_WINDOW: u32 = 10;
const FIRST_TIMEOUT: Micros = 2000;
const LEAST_TIMEOUT: Micros = 250;
/// Doubling at every timeout would shut a sender out of a queue that the others keep full.
const TRIES_A_DOUBLING: u8 = 4;
/// The most time allowed for reordering, in quarters of a round trip.
const MOST_SLACK: u8 = 8;

pub(crate) struct Pace {
    window: u32,
    threshold: u32,
    most: u32,
    /// Losses up to this order belong to the congestion that last shrank the window.
    recovered: u32,
    /// Smoothed, and zero until it has been measured.
    round_trip: u32,
    deviation: u32,
    /// Timeouts since the last measurement. Every few double the next.
    backoff: u8,
    slack: u8,
}

impl Pace {
    pub(crate) fn new(most_packets: usize, order: u32) -> Self {
        let most = most_packets as u32 * WHOLE;
        let window = most.min(FIRST_WINDOW * WHOLE);
        let (round_trip, deviation, backoff) = Default::default();
        Self {
            window,
            threshold: most,
            most,
            recovered: order,
            round_trip,
            deviation,
            backoff,
            slack: 1,
        }
    }

    #[inline]
    pub(crate) fn allows(&self, in_flight: usize) -> bool {
        in_flight < (self.window / WHOLE) as usize
    }

    /// `count` packets have arrived, of `in_flight`. A window that was not in use does not grow.
    #[inline]
    pub(crate) fn on_arrival(&mut self, count: u32, in_flight: usize) {
        if !self.allows(2 * in_flight) {
            let each =
                if self.window < self.threshold { WHOLE } else { WHOLE * WHOLE / self.window };
            self.window = (self.window + count * each).min(self.most);
        }
    }

    /// The packet sent as `order` is lost, and `latest` is the last that has been sent.
    pub(crate) fn on_loss(&mut self, order: u32, latest: u32) {
        if is_after(order, self.recovered) {
            self.window = (self.window / 2).max(WHOLE);
            (self.threshold, self.recovered) = (self.window, latest);
        }
    }

    /// Keeps `recovered` within reach of orders that wrap.
    pub(crate) fn forget_losses_before(&mut self, order: u32) {
        self.recovered = if is_after(order, self.recovered) { order } else { self.recovered };
    }

    /// A packet that was taken for lost had only been overtaken.
    pub(crate) fn on_false_loss(&mut self) {
        self.slack = (self.slack + 1).min(MOST_SLACK);
    }

    pub(crate) fn on_timeout(&mut self) {
        self.backoff = (self.backoff + 1).min(24 * TRIES_A_DOUBLING);
    }

    pub(crate) fn measure(&mut self, sample: Micros) {
        let sample = sample.clamp(1, 1 << 26) as u32;
        (self.round_trip, self.deviation) = match self.round_trip {
            0 => (sample, sample / 2),
            old => {
                ((7 * old + sample).div_ceil(8), (3 * self.deviation + old.abs_diff(sample)) / 4)
            }
        };
        self.backoff = 0;
    }

    /// How long after the last transmission to probe.
    pub(crate) fn timeout(&self) -> Micros {
        let usual = match Micros::from(self.round_trip) {
            0 => FIRST_TIMEOUT,
            trip => (trip + (4 * Micros::from(self.deviation)).max(trip)).max(LEAST_TIMEOUT),
        };
        usual << (self.backoff / TRIES_A_DOUBLING)
    }

    /// How long after its transmission an overtaken packet is lost.
    pub(crate) fn patience(&self) -> Micros {
        Micros::from(self.round_trip) * (4 + Micros::from(self.slack)) / 4
    }
}
