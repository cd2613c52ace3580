//! How wakers and handles reach the driver.
//!
//! One word holds the news and whether the driver is parked, so a waker and a parking driver cannot miss
//! each other. The executor is told, and the lock taken, only by the first news after it has parked.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::mailbox::lock;

/// The driver's future must be polled.
pub(super) const WOKEN: u8 = 1;
/// The context or its mailbox has been touched.
pub(super) const NUDGED: u8 = 2;
const PARKED: u8 = 4;

#[derive(Default)]
pub(super) struct Signal {
    word: AtomicU8,
    executor: Mutex<Option<Waker>>,
}

impl Signal {
    fn raise(&self, news: u8) {
        if self.word.fetch_or(news, AcqRel) == PARKED {
            let executor = lock(&self.executor).take();
            executor.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn nudge(&self) {
        self.raise(NUDGED);
    }

    /// Takes the news, and ends a park.
    #[inline]
    pub(super) fn take(&self) -> u8 {
        if self.word.load(Relaxed) == 0 { 0 } else { self.word.swap(0, AcqRel) }
    }

    #[inline]
    pub(super) fn is_woken(&self) -> bool {
        self.word.load(Relaxed) & WOKEN != 0
    }

    /// Has the next news wake `executor`. Returns `false` if there is some already.
    pub(super) fn park(&self, executor: &Waker) -> bool {
        let _old = lock(&self.executor).replace(executor.clone());
        self.word.fetch_or(PARKED, AcqRel) & !PARKED == 0
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise(WOKEN);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.raise(WOKEN);
    }
}
