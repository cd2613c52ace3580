//! A group's thread, which keeps its connections alive while the rank computes.

use std::io;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token, Waker};

use super::wire::Part;
use crate::{Error, ErrorKind, Result};

const WAKER: Token = Token(usize::MAX);

/// The root's side of the connections, or another rank's.
pub(super) trait Role: Send + 'static {
    fn start(&mut self, registry: &Registry) -> io::Result<()>;
    fn on_ready(&mut self, registry: &Registry, token: Token);
    /// This rank has entered a collective.
    fn on_part(&mut self, part: Part);
    /// Sends heartbeats and checks deadlines, and returns the time until it should again. If this
    /// process has `stalled`, as when a whole job is suspended, the silence of others means nothing.
    fn tick(&mut self, registry: &Registry, stalled: bool) -> Duration;
    fn leave(&mut self);
}

/// How a role answers its own rank. Nothing is gathered after a failure.
pub(super) struct Outcomes {
    gathered: Sender<Vec<Part>>,
    failure: Arc<OnceLock<Error>>,
}

impl Outcomes {
    pub(super) fn gathered(&self, parts: Vec<Part>) {
        _ = self.gathered.send(parts);
    }

    pub(super) fn failed(&self, timed_out: bool, text: &str) {
        let kind = if timed_out { ErrorKind::TimedOut } else { ErrorKind::PeerLost };
        self.failure.get_or_init(|| Error::new(kind, text));
    }
}

/// The running thread. Dropping it leaves the group.
pub(super) struct GroupThread {
    parts: Option<Sender<Part>>,
    waker: Waker,
    gathered: Receiver<Vec<Part>>,
    failure: Arc<OnceLock<Error>>,
    handle: Option<JoinHandle<()>>,
}

impl GroupThread {
    /// Starts the thread on any of `cpus`, rather than on a pin that it would inherit.
    pub(super) fn start<R: Role>(
        cpus: Vec<usize>,
        timeout: Duration,
        role: impl FnOnce(Outcomes) -> R,
    ) -> Result<Self> {
        let start = || -> io::Result<_> {
            let ((parts, entered), (results, gathered)) = (channel(), channel());
            let (poll, failure) = (Poll::new()?, Arc::default());
            let waker = Waker::new(poll.registry(), WAKER)?;
            let mut role = role(Outcomes { gathered: results, failure: Arc::clone(&failure) });
            role.start(poll.registry())?;
            let thread = std::thread::Builder::new().name("weftline-group".to_owned());
            let handle = Some(thread.spawn(move || {
                _ = weftline_topology::confine_current_thread(&cpus);
                run(role, poll, &entered, timeout);
            })?);
            Ok(Self { parts: Some(parts), waker, gathered, failure, handle })
        };
        start()
            .map_err(|error| Error::resources(format!("cannot start the group's thread: {error}")))
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives this rank's part, and calls `idle` until it has every rank's.
    pub(super) fn exchange(&mut self, part: Part, mut idle: impl FnMut()) -> Result<Vec<Part>> {
        self.check()?;
        _ = self.parts.as_ref().map(|parts| parts.send(part));
        _ = self.waker.wake();
        loop {
            // Read first: a collective that ended before the failure has succeeded.
            let health = self.check();
            match self.gathered.try_recv() {
                Ok(parts) => return Ok(parts),
                Err(TryRecvError::Empty) => health?,
                Err(TryRecvError::Disconnected) => {
                    return Err(Error::new(ErrorKind::Panicked, "the group's thread has panicked"));
                }
            }
            idle();
        }
    }
}

impl Drop for GroupThread {
    fn drop(&mut self) {
        self.parts = None;
        _ = self.waker.wake();
        _ = self.handle.take().map(JoinHandle::join);
    }
}

fn run(mut role: impl Role, mut poll: Poll, entered: &Receiver<Part>, timeout: Duration) {
    let (mut events, mut due) = (Events::with_capacity(1024), Instant::now());
    loop {
        // A signal only ends the wait early.
        _ = poll.poll(&mut events, Some(due.saturating_duration_since(Instant::now())));
        for event in events.iter().filter(|event| event.token() != WAKER) {
            role.on_ready(poll.registry(), event.token());
        }
        match entered.try_recv() {
            Ok(part) => role.on_part(part),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return role.leave(),
        }
        if let Some(late) = Instant::now().checked_duration_since(due) {
            let pause = role.tick(poll.registry(), late > timeout / 4);
            due = Instant::now() + pause.min(timeout / 8);
        }
    }
}
