//! A domain's thread, which polls the lanes that the application has left alone.
//!
//! The engine holds back some posts, and every acknowledgement, until the next poll. A libfabric program may not
//! call again for hours. The janitor only polls the engine: completions wait there for the lane's owner.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::errno::{Errno, Outcome};
use crate::gate::lock;
use crate::lane::Lane;

const HASTY_TICK: Duration = Duration::from_micros(500);
const SLOW_TICK: Duration = Duration::from_millis(10);
/// How long it stays hasty, so that a stream of posts need not keep waking it.
const HASTY_TICKS: u32 = 20;

#[derive(Default)]
struct Rounds {
    lanes: Mutex<Vec<Arc<Lane>>>,
    /// A post has been held back since the last tick.
    is_asked: AtomicBool,
    is_hasty: AtomicBool,
    stop: AtomicBool,
}

pub struct Janitor {
    rounds: Arc<Rounds>,
    thread: Option<JoinHandle<()>>,
}

impl Rounds {
    fn run(&self) {
        let (mut haste, mut lanes) = (0_u32, Vec::new());
        while !self.stop.load(Acquire) {
            haste = if self.is_asked.swap(false, Relaxed) {
                HASTY_TICKS
            } else {
                haste.saturating_sub(1)
            };
            self.is_hasty.store(haste > 0, Relaxed);
            std::thread::park_timeout(if haste > 0 { HASTY_TICK } else { SLOW_TICK });
            lanes.clone_from(&lock(&self.lanes));
            lanes.drain(..).filter(|lane| lane.is_neglected()).for_each(|lane| lane.visit().tend());
        }
    }
}

impl Janitor {
    pub fn start() -> Outcome<Self> {
        let rounds = Arc::new(Rounds::default());
        let (theirs, name) = (Arc::clone(&rounds), "weftline-janitor".to_owned());
        match std::thread::Builder::new().name(name).spawn(move || theirs.run()) {
            Ok(thread) => Ok(Self { rounds, thread: Some(thread) }),
            Err(error) => {
                Errno(libc::ENOMEM).because(format_args!("cannot start a thread: {error}"))
            }
        }
    }

    pub fn watch(&self, lane: &Arc<Lane>) {
        lock(&self.rounds.lanes).push(Arc::clone(lane));
    }

    pub fn forget(&self, lane: &Arc<Lane>) {
        lock(&self.rounds.lanes).retain(|other| !Arc::ptr_eq(other, lane));
    }

    /// A post is being held back. If the thread misses this, its slow tick sends the post.
    #[inline]
    pub fn hurry(&self) {
        if !self.rounds.is_asked.load(Relaxed) {
            self.rounds.is_asked.store(true, Relaxed);
            if !self.rounds.is_hasty.load(Relaxed) {
                self.thread.iter().for_each(|thread| thread.thread().unpark());
            }
        }
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.rounds.stop.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            if thread.join().is_err() {
                tracing::error!("the janitor's thread panicked");
            }
        }
    }
}
