//! How the clients that asked to be spread lie over this endpoint's rx contexts.

/// For each rx context, how many contexts of such clients send to it by default.
pub(super) struct Spread(Vec<u32>);

/// A client's contexts go to ours in turn, from the `first`.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    first: u16,
    count: u16,
}

impl Spread {
    pub(super) fn new(rx_contexts: usize) -> Self {
        Self(vec![0; rx_contexts])
    }

    /// Where the next client should start.
    pub(super) fn lightest(&self) -> u16 {
        (0..self.0.len()).min_by_key(|&index| self.0[index]).unwrap_or(0) as u16
    }

    pub(super) fn add(&mut self, count: u16) -> Share {
        let share = Share { first: self.lightest(), count };
        self.change(share, 1);
        share
    }

    pub(super) fn remove(&mut self, share: Share) {
        self.change(share, -1);
    }

    fn change(&mut self, share: Share, by: i32) {
        let places = (0..self.0.len()).cycle().skip(share.first.into());
        for index in places.take(share.count.into()) {
            self.0[index] = self.0[index].wrapping_add_signed(by);
        }
    }
}
