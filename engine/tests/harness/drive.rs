//! Polls several contexts from one thread until something happens.

use std::time::Duration;

use weftline::{Buffer, Completion, Context, Error, LinkInfo, Refused, Request, Target};

use super::{Stopwatch, give_way};

/// How long a test waits for what must happen.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long a test watches for what must not.
pub const MOMENT: Duration = Duration::from_millis(50);

/// Contexts that are polled together. `at` is the position of one of them.
pub trait Drive: Sized {
    fn contexts(&mut self) -> impl Iterator<Item = &mut Context>;

    fn at(&mut self, at: usize) -> &mut Context {
        self.contexts().nth(at).unwrap()
    }

    /// Polls until `check` gives a value.
    #[track_caller]
    fn until_some<T>(&mut self, what: &str, mut check: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Stopwatch::start();
        loop {
            for _ in 0..32 {
                if let Some(value) = check(self) {
                    return value;
                }
                self.contexts().for_each(|context| _ = context.poll());
            }
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
            give_way();
        }
    }

    #[track_caller]
    fn until(&mut self, what: &str, mut check: impl FnMut(&mut Self) -> bool) {
        self.until_some(what, |this| check(this).then_some(()));
    }

    fn poll_for(&mut self, time: Duration) {
        let start = Stopwatch::start();
        self.until("time has passed", |_| start.elapsed() > time);
    }

    /// The completion of an operation, however it ends.
    #[track_caller]
    fn outcome(&mut self, at: usize, request: Request) -> Completion {
        let start = Stopwatch::start();
        let done =
            self.until_some("an operation ends", |this| match this.at(at).take_request(request) {
                // The context can say what the operation is waiting for.
                None if start.elapsed() > PATIENCE / 10 * 9 => {
                    Some(this.at(at).wait(request, Duration::ZERO))
                }
                done => done.map(Ok),
            });
        done.unwrap()
    }

    /// The completion of an operation that must succeed.
    #[track_caller]
    fn finish(&mut self, at: usize, request: Request) -> Completion {
        self.outcome(at, request).ok().unwrap()
    }

    /// The error of an operation that must fail, at its post or afterwards.
    #[track_caller]
    fn failure(&mut self, at: usize, posted: Result<Request, Refused>) -> Error {
        match posted {
            Ok(request) => self.outcome(at, request).result.expect_err("the operation must fail"),
            Err(refused) => refused.error,
        }
    }

    /// Posts again for as long as the answer is "full".
    #[track_caller]
    fn insist<T>(
        &mut self,
        buffer: impl Into<Buffer>,
        mut post: impl FnMut(&mut Self, Buffer) -> Result<T, Refused>,
    ) -> T {
        let mut buffer = Some(buffer.into());
        self.until_some("a post is accepted", |this| match post(this, buffer.take().unwrap()) {
            Ok(accepted) => Some(accepted),
            Err(refused) => {
                assert!(refused.is_full(), "{refused:?}");
                buffer = refused.buffer;
                None
            }
        })
    }

    /// As `Context::connect`, with the other contexts polled too.
    #[track_caller]
    fn link_up(&mut self, at: usize, target: impl Into<Target>) -> Result<LinkInfo, Error> {
        let target = target.into();
        self.at(at).start_connect(target)?;
        self.until_some("a link is up or fails", |this| this.at(at).link(target).transpose())
    }
}

impl Drive for Context {
    fn contexts(&mut self) -> impl Iterator<Item = &mut Context> {
        std::iter::once(self)
    }
}

impl Drive for Vec<Context> {
    fn contexts(&mut self) -> impl Iterator<Item = &mut Context> {
        self.iter_mut()
    }
}
