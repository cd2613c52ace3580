//! Completion counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::errno::{Errno, Outcome};
use crate::waiter::Waiter;

pub struct Counter {
    pub waiter: Waiter,
    pub count: AtomicU64,
    pub errors: AtomicU64,
}

impl Counter {
    #[inline]
    pub fn record(&self, succeeded: bool) {
        if succeeded { &self.count } else { &self.errors }.fetch_add(1, Release);
        self.waiter.wake();
    }

    pub fn wait(&self, threshold: u64, timeout_ms: i32) -> Outcome {
        let errors = self.errors.load(Acquire);
        let check = || match self.count.load(Acquire) >= threshold {
            true => Some(Ok(())),
            false => (self.errors.load(Acquire) != errors).then_some(Err(Errno::AVAILABLE)),
        };
        self.waiter.wait(timeout_ms, check)?.unwrap_or(Err(Errno::TIMED_OUT))
    }
}
