//! Completion counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::errno::{Errno, Outcome};
use crate::waiter::{OnSignal, Waiter};

pub struct Counter {
    pub waiter: Waiter,
    count: AtomicU64,
    errors: AtomicU64,
    /// What the application was last told of each.
    seen: [AtomicU64; 2],
}

impl Counter {
    pub fn new(waiter: Waiter) -> Self {
        let (count, errors, seen) = Default::default();
        Self { waiter, count, errors, seen }
    }

    #[inline]
    pub fn word(&self, of_errors: bool) -> &AtomicU64 {
        if of_errors { &self.errors } else { &self.count }
    }

    #[inline]
    pub fn read(&self, of_errors: bool) -> u64 {
        let value = self.word(of_errors).load(Acquire);
        self.seen[usize::from(of_errors)].store(value, Relaxed);
        value
    }

    /// Whether it has changed since it was last read, or asked this.
    pub fn take_news(&self) -> bool {
        let has_changed = |it: bool| self.seen[usize::from(it)].load(Relaxed) != self.read(it);
        has_changed(false) | has_changed(true)
    }

    #[inline]
    pub fn record(&self, succeeded: bool) {
        self.word(!succeeded).fetch_add(1, Release);
        self.waiter.wake();
    }

    pub fn wait(&self, threshold: u64, timeout_ms: i32) -> Outcome {
        let errors = self.errors.load(Acquire);
        let check = || match self.count.load(Acquire) >= threshold {
            true => Some(Ok(())),
            false => (self.errors.load(Acquire) != errors).then_some(Err(Errno::AVAILABLE)),
        };
        self.waiter.wait(timeout_ms, OnSignal::GoOn, check).unwrap_or(Err(Errno::TIMED_OUT))
    }
}
