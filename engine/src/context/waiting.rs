//! What a context does while there is nothing to do.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Once};
use std::time::Duration;

use weftline_transport::NAP;

use super::Context;
use crate::patience::Patience;
use crate::sleep::Bed;
use crate::{Error, Result, Waiting, Waker};

impl Context {
    /// Sets how this context waits, in place of the [endpoint's setting](crate::Builder::waiting).
    pub fn set_waiting(&mut self, waiting: Waiting) {
        self.waiting = waiting;
        self.protocol.sleeps |= waiting != Waiting::Spin;
    }

    /// A [`poll`](Self::poll) that waits, as the context's [`Waiting`] says, until something has happened, a
    /// [`Waker`] is used, or `timeout` has passed. It does not wait while a completion is ready, and it may
    /// return early, so call it in a loop. Under [`Waiting::Spin`] it is one poll.
    ///
    /// A peer's plain write into a window may wake nobody: have it notify a counter.
    #[inline]
    pub fn idle(&mut self, timeout: Duration) -> usize {
        if self.waiting == Waiting::Spin || self.ready() > 0 || !self.wires.platform.is_real() {
            return self.poll();
        }
        let mut patience = Patience::new(timeout);
        while !self.doze(&mut patience, Duration::MAX, true) && !patience.is_spent() {}
        self.ready()
    }

    /// An `idle` that sleeps though completions are ready.
    pub(crate) fn idle_past_completions(&mut self) {
        if !self.wires.platform.is_real() {
            self.poll();
            return;
        }
        let mut patience = Patience::new(Duration::MAX);
        while !self.doze(&mut patience, Duration::MAX, true) {
            // Its thread may share a core with one that computes.
            std::thread::yield_now();
        }
    }

    /// Lets another thread end an [`idle`](Self::idle), or a wait after [`arm`](Self::arm).
    pub fn waker(&self) -> Waker {
        Waker(Arc::clone(&self.protocol.desk().alarm))
    }

    /// One descriptor for every transport, to put in your own epoll set. After [`arm`](Self::arm), it
    /// becomes readable when the context needs a poll. Do not read it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.protocol.sleeps = true;
        let bed = self.bed().map_err(|error| {
            Error::resources(format!(
                "cannot make a descriptor to sleep on: {error}; raise ulimit -n"
            ))
        })?;
        Ok(bed.descriptor())
    }

    /// Returns whether you may now wait on the [`descriptor`](Self::descriptor), which needs no timeout.
    /// If not, take the completions, look again at whatever you wait for, and ask again. It polls, and must
    /// be the last call on the context before the wait.
    pub fn arm(&mut self) -> bool {
        if self.ready() > 0 || !self.wires.platform.is_real() {
            self.progress();
            return false;
        }
        self.arm_past_completions(Duration::MAX) == Some(true)
    }

    /// An `arm` for at most `longest`, though completions are ready. `None` means that something has happened.
    pub(crate) fn arm_past_completions(&mut self, longest: Duration) -> Option<bool> {
        if !self.wires.platform.is_real() {
            return Some(false);
        }
        if let Ok(bed) = self.bed() {
            bed.take_signals(false);
        }
        self.try_arm(longest, true)
    }

    /// Waits on the descriptor of a context that is armed.
    pub(crate) fn sleep_armed(&mut self) {
        self.bed.iter_mut().for_each(|bed| bed.take_signals(true));
    }

    /// Spares peers and the kernel the work of waking a context that is awake.
    pub(crate) fn disarm(&mut self) {
        self.protocol.desk().alarm.clear();
        self.wires.disarm();
    }

    /// A `poll` that returns whether anything has happened that a user could be waiting for.
    #[inline]
    pub(crate) fn stir(&mut self) -> bool {
        let stirred = self.stirs(true);
        if !stirred
            && self.ready() == 0
            && self.placement.as_ref().is_some_and(|it| it.is_crowded())
        {
            std::thread::yield_now();
        }
        stirred
    }

    fn bed(&mut self) -> io::Result<&mut Bed> {
        if self.bed.is_none() {
            self.bed = Some(Box::new(Bed::new(&self.protocol.desk().alarm)?));
        }
        Ok(self.bed.as_mut().expect("it was just made"))
    }

    /// One step of a blocking call, which sleeps for at most `longest`.
    #[inline]
    pub(super) fn pause(&mut self, patience: &mut Patience, longest: Duration) {
        match self.waiting == Waiting::Spin || !self.wires.platform.is_real() {
            true => _ = self.poll(),
            false => _ = self.doze(patience, longest, false),
        }
    }

    /// Polls, and then sleeps if it has spun for long enough. Returns whether anything has happened.
    fn doze(&mut self, patience: &mut Patience, longest: Duration, wakeable: bool) -> bool {
        if self.stirs(wakeable) {
            patience.restart_spin(&self.wires.platform);
            return true;
        }
        let spin =
            if let Waiting::SpinThenSleep(spin) = self.waiting { spin } else { Duration::ZERO };
        let Some(left) = patience.left_after_spin(&self.wires.platform, spin) else { return false };
        let verdict = self.try_arm(left.min(longest), wakeable);
        if let (Some(true), Some(bed)) = (verdict, &mut self.bed) {
            bed.take_signals(true);
        }
        self.disarm();
        verdict.is_none() || self.stirs(wakeable)
    }

    /// Polls, and returns whether that has changed anything that a user could be waiting for.
    #[inline]
    fn stirs(&mut self, wakeable: bool) -> bool {
        let before = self.protocol.tally();
        self.progress()
            || self.protocol.tally() != before
            || (wakeable && self.protocol.desk().alarm.take_wake())
    }

    /// Whether it may sleep, or `None` if something has happened.
    fn try_arm(&mut self, longest: Duration, wakeable: bool) -> Option<bool> {
        let before = self.protocol.tally();
        self.submit();
        if let Err(error) = self.bed() {
            complain(&error);
            return (!self.stirs(wakeable) && self.protocol.tally() == before).then_some(false);
        }
        let blocked = self.protocol.is_blocked();
        self.protocol.desk().alarm.set();
        let armed = self.wires.arm(self.bed.as_mut().expect("it was just made"), blocked);
        let stirred = self.stirs(wakeable);
        self.submit();
        if stirred || self.protocol.tally() != before {
            return None;
        }
        let longest = armed.inspect_err(complain).map_or(NAP.min(longest), |()| longest);
        let now = self.wires.now();
        let rest = longest.min(self.protocol.rest(now, blocked)).min(self.wires.rest(now));
        let bed = self.bed.as_mut().expect("it was just made");
        Some(!rest.is_zero() && bed.wake_within(now, rest).inspect_err(complain).is_ok())
    }
}

#[cold]
fn complain(error: &io::Error) {
    static LOGGED: Once = Once::new();
    LOGGED.call_once(|| {
        tracing::warn!("a context polls where it should sleep: {error}; check ulimit -n")
    });
}
