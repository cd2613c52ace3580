//! Waiting for a timer or another process, with a sleep between polls.

use std::time::Duration;

use super::{Drive, PATIENCE, Stopwatch, sleep};

const NAP: Duration = Duration::from_millis(2);

pub trait Doze: Drive {
    /// As `until_some`, for what takes long and needs few polls.
    #[track_caller]
    fn doze_until<T>(&mut self, what: &str, mut check: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Stopwatch::start();
        loop {
            for _ in 0..4 {
                self.contexts().for_each(|context| _ = context.poll());
            }
            if let Some(value) = check(self) {
                return value;
            }
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
            sleep(NAP);
        }
    }

    fn doze_for(&mut self, time: Duration) {
        let start = Stopwatch::start();
        self.doze_until("time has passed", |_| (start.elapsed() > time).then_some(()));
    }
}

impl<T: Drive> Doze for T {}
