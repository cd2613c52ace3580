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
    /// As of the last look.
    waited: Duration,
    /// What it had waited when something last happened.
    stirred: Duration,
    is_spent: bool,
}

impl Patience {
    #[inline]
    pub(crate) fn new(timeout: Duration) -> Self {
        let (since, waited, stirred, is_spent) = Default::default();
        Self { timeout, spins: 0, since, waited, stirred, is_spent }
    }

    /// Whether to try once more. Even a timeout of zero gets one try.
    #[inline]
    pub(crate) fn lasts(&mut self, platform: &Platform) -> bool {
        self.spins = self.spins.wrapping_add(1);
        if self.timeout.is_zero() {
            return self.spins == 1;
        }
        if platform.is_real() && !self.spins.is_multiple_of(SPINS_A_LOOK) {
            return !self.is_spent;
        }
        self.look(platform);
        if self.waited > YIELD_AFTER && platform.is_real() {
            std::thread::yield_now();
        }
        !self.is_spent
    }

    fn look(&mut self, platform: &Platform) {
        let now = platform.now();
        self.waited = now - *self.since.get_or_insert(now);
        self.is_spent = self.waited >= self.timeout;
    }

    pub(crate) fn waited(&self) -> Duration {
        self.waited
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.is_spent
    }

    /// Something has happened. A call that has not waited yet need not read the clock for that.
    pub(crate) fn restart_spin(&mut self, platform: &Platform) {
        if self.since.is_some() {
            self.look(platform);
            self.stirred = self.waited;
        }
    }

    /// The time that is left, if there is any, once nothing has happened for `spin`.
    pub(crate) fn left_after_spin(
        &mut self,
        platform: &Platform,
        spin: Duration,
    ) -> Option<Duration> {
        self.look(platform);
        (!self.is_spent && self.waited - self.stirred >= spin).then(|| self.timeout - self.waited)
    }
}
