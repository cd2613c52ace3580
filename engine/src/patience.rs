//! The clock of a blocking call, which spins and looks at the time only now and then.

use std::time::Duration;

use crate::platform::Platform;

const SPINS_A_LOOK: u32 = 256;
/// After this long a waiter offers its core to others between looks.
const YIELD_AFTER: Duration = Duration::from_micros(100);

pub(crate) struct Patience {
    timeout: Duration,
    spins: u32,
    since: Option<Duration>,
}

impl Patience {
    #[inline]
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, spins: 0, since: None }
    }

    /// Whether to try once more. Even a timeout of zero gets one try.
    #[inline]
    pub(crate) fn lasts(&mut self, platform: &Platform) -> bool {
        self.spins = self.spins.wrapping_add(1);
        if self.timeout.is_zero() {
            return self.spins == 1;
        }
        if platform.is_real() && !self.spins.is_multiple_of(SPINS_A_LOOK) {
            return true;
        }
        let now = platform.now();
        let waited = now - *self.since.get_or_insert(now);
        if waited > YIELD_AFTER && platform.is_real() {
            std::thread::yield_now();
        }
        waited < self.timeout
    }
}
