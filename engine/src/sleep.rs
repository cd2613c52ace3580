//! What a context sleeps on, and how another thread wakes it.
//!
//! A sleeper says that it is asleep, fences, and looks for work once more. A waker leaves its work, fences,
//! and looks whether the other is asleep. So one of the two sees the other.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

/// What a context's blocking calls, and [`idle`](crate::Context::idle), do while there is nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Waiting {
    /// Keep polling. It has the lowest latency, and takes a whole core.
    #[default]
    Spin,
    /// Sleep in the kernel until something happens.
    Sleep,
    /// Spin until nothing has happened for this long, and then sleep.
    SpinThenSleep(Duration),
}

/// The part of a context that other threads wake it by.
#[derive(Debug, Default)]
pub(crate) struct Alarm {
    asleep: AtomicBool,
    /// A [`Waker`] has been used since the context last said so.
    woken: AtomicBool,
    bell: OnceLock<OwnedFd>,
}

impl Alarm {
    /// Call it after leaving work where a poll will find it.
    pub(crate) fn ring(&self) {
        fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Acquire) {
            // It fails only when the count is full.
            let _ = self.bell.get().map(|bell| rustix::io::write(bell, &1_u64.to_ne_bytes()));
        }
    }

    pub(crate) fn set(&self) {
        self.asleep.store(true, Release);
        fence(SeqCst);
    }

    pub(crate) fn clear(&self) {
        self.asleep.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn take_wake(&self) -> bool {
        self.woken.load(Relaxed) && self.woken.swap(false, Acquire)
    }
}

impl std::task::Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// Wakes a context from any thread. It is from [`Context::waker`](crate::Context::waker).
#[derive(Clone, Debug)]
pub struct Waker(pub(crate) Arc<Alarm>);

impl Waker {
    /// Ends the context's [`idle`](crate::Context::idle), or its wait after [`arm`](crate::Context::arm).
    /// If it is not in one, the next does not sleep. It then sees all that this thread did before.
    pub fn wake(&self) {
        self.0.woken.swap(true, Release);
        self.0.ring();
    }
}

/// An epoll set of everything that can wake a context. It is edge-triggered, so nothing in it need be read.
pub(crate) struct Bed {
    set: OwnedFd,
    members: Vec<RawFd>,
    timer: OwnedFd,
    /// When the timer goes off, or last did.
    due: Duration,
}

impl Bed {
    pub(crate) fn new(alarm: &Alarm) -> io::Result<Self> {
        let (set, members) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::with_capacity(8));
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        add(&set, timer.as_fd())?;
        add(&set, alarm.bell.get_or_init(|| bell).as_fd())?;
        Ok(Self { set, members, timer, due: Duration::ZERO })
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }

    /// Adds a transport's descriptor, unless it is there already.
    pub(crate) fn watch(&mut self, descriptor: BorrowedFd) -> io::Result<()> {
        if !self.members.contains(&descriptor.as_raw_fd()) {
            add(&self.set, descriptor)?;
            self.members.push(descriptor.as_raw_fd());
        }
        Ok(())
    }

    /// Has the timer go off within `rest`. One that is due sooner is left, which spares a system call.
    pub(crate) fn wake_within(&mut self, now: Duration, rest: Duration) -> io::Result<()> {
        if self.due <= now || self.due > now + rest {
            let it_value = Timespec::try_from(rest).map_err(io::Error::other)?;
            let time = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)?;
            self.due = now + rest;
        }
        Ok(())
    }

    /// Takes the signals that have come, and if it `blocks`, waits for one first.
    pub(crate) fn take_signals(&mut self, blocks: bool) {
        let timeout = (!blocks).then(Timespec::default);
        // A signal handler only ends the wait early.
        let _ = epoll::wait(&self.set, &mut [MaybeUninit::uninit(); 8], timeout.as_ref());
    }
}

fn add(set: &OwnedFd, descriptor: BorrowedFd) -> io::Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    Ok(epoll::add(set, descriptor, epoll::EventData::new_u64(0), flags)?)
}
