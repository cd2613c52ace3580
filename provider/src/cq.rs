//! Completion queues. A lane leaves its completions in the engine while the queue has no room for them.

use std::collections::VecDeque;
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::domain::Domain;
use crate::errno::{Errno, Outcome, check_flags};
use crate::gate::Serial;
use crate::sys::*;
use crate::waiter::Waiter;

const LEAST_SIZE: usize = 1 << 14;

pub struct Failure {
    pub errno: Errno,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub text: String,
}

impl Failure {
    pub fn new(errno: Errno, text: impl ToString) -> Box<Self> {
        Box::new(Self { errno, overflow: 0, text: text.to_string() })
    }
}

/// Pointers are kept as numbers, since they only go back to the application.
#[derive(Default)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: Option<fi_addr_t>,
    pub failure: Option<Box<Failure>>,
}

pub struct Cq {
    pub waiter: Waiter,
    entries: Serial<VecDeque<Entry>>,
    size: usize,
    pub format: fi_cq_format,
    pub has_threshold: bool,
    /// How often it has been signalled, and whether no wait has ended for that yet.
    signals: AtomicU32,
    is_signalled: AtomicBool,
    /// The `err_data` of the last error that was read.
    pub last_text: Serial<CString>,
}

impl Cq {
    pub fn new(domain: &Arc<Domain>, attr: &fi_cq_attr) -> Outcome<Self> {
        check_flags("fi_cq_open", attr.flags, FI_AFFINITY)?;
        if attr.format > FI_CQ_FORMAT_TAGGED || attr.wait_cond > FI_CQ_COND_THRESHOLD {
            return Errno::INVALID
                .because("the queue's format or wait_cond is not one of libfabric's");
        }
        Ok(Self {
            waiter: Waiter::new(domain, attr.wait_obj)?,
            entries: Serial::default(),
            size: attr.size.max(LEAST_SIZE),
            format: attr.format,
            has_threshold: attr.wait_cond == FI_CQ_COND_THRESHOLD,
            signals: AtomicU32::new(0),
            is_signalled: AtomicBool::new(false),
            last_text: Serial::default(),
        })
    }

    /// Ends every wait, or the next if there is none.
    pub fn signal(&self) {
        self.is_signalled.store(true, Release);
        self.signals.fetch_add(1, Release);
        self.waiter.wake();
    }

    /// For a wait that starts now: a test of whether a signal has ended it.
    pub fn listen(&self) -> impl Fn() -> bool {
        let before = self.signals.load(Acquire);
        move || {
            let is_new = self.signals.load(Acquire) != before;
            (self.is_signalled.load(Acquire) && self.is_signalled.swap(false, AcqRel)) || is_new
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() < self.size
    }

    pub fn has_failure(&self) -> bool {
        self.entries.borrow().iter().any(|entry| entry.failure.is_some())
    }

    #[inline(always)]
    pub fn push(&self, entry: Entry) {
        self.entries.borrow_mut().push_back(entry);
        self.waiter.stir();
    }

    /// Gives `put` up to `count` entries, as far as the first error.
    #[inline(always)]
    pub fn read(&self, count: usize, mut put: impl FnMut(usize, &Entry)) -> Outcome<usize> {
        let (mut entries, mut taken) = (self.entries.borrow_mut(), 0);
        while let Some(entry) = entries.front().filter(|it| taken < count && it.failure.is_none()) {
            put(taken, entry);
            entries.pop_front();
            taken += 1;
        }
        match entries.front() {
            _ if taken > 0 => Ok(taken),
            None => Err(Errno::AGAIN),
            Some(Entry { failure: Some(_), .. }) => Err(Errno::AVAILABLE),
            Some(_) => Ok(0),
        }
    }

    pub fn take_failure(&self) -> Outcome<Entry> {
        let mut entries = self.entries.borrow_mut();
        let position = entries.iter().position(|entry| entry.failure.is_some());
        position.and_then(|position| entries.remove(position)).ok_or(Errno::AGAIN)
    }
}
