//! What completion queues and counters have in common: the lanes that feed them, and a way to sleep.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};

use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::gate::Gate;
use crate::lane::Lane;
use crate::sys::*;

const SPIN: Duration = Duration::from_micros(50);
const NAP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// How a lane may be waited for. The worst is the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    Busy,
    /// It has no descriptor.
    Nap,
    Sleep,
}

/// The lanes that a call makes progress on. Any thread may change them, unless it is in a lane.
#[derive(Default)]
pub struct Lanes(Gate<Vec<Arc<Lane>>>);

impl Lanes {
    pub fn add(&self, lane: &Arc<Lane>) {
        let mut lanes = self.0.visit();
        if !lanes.iter().any(|other| Arc::ptr_eq(other, lane)) {
            lanes.push(Arc::clone(lane));
        }
    }

    pub fn remove(&self, lane: &Arc<Lane>) {
        self.0.visit().retain(|other| !Arc::ptr_eq(other, lane));
    }
}

/// What a signal does to a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnSignal {
    End,
    GoOn,
}

struct Bed {
    /// The bell, and each lane's descriptor.
    set: OwnedFd,
    bell: OwnedFd,
}

pub struct Waiter {
    pub domain: Arc<Domain>,
    pub lanes: Lanes,
    /// It counts accesses to a region, which any lane may serve.
    pub needs_all_lanes: AtomicBool,
    pub kind: fi_wait_obj,
    bed: Option<Bed>,
    is_armed: AtomicBool,
    /// A thread is asleep on the bed. Others nap, since arming would take its wake-up.
    is_taken: AtomicBool,
}

fn watch(set: &OwnedFd, descriptor: impl std::os::fd::AsFd) -> rustix::io::Result<()> {
    match epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        added => added,
    }
}

impl Waiter {
    pub fn new(domain: &Arc<Domain>, kind: fi_wait_obj) -> Outcome<Self> {
        let bed = match kind {
            FI_WAIT_NONE | FI_WAIT_YIELD => None,
            FI_WAIT_UNSPEC | FI_WAIT_FD => {
                let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                watch(&set, &bell)?;
                Some(Bed { set, bell })
            }
            _ => return Errno::UNSUPPORTED.because("wait_obj must be NONE, UNSPEC, FD or YIELD"),
        };
        let (lanes, needs_all_lanes, is_armed, is_taken) = Default::default();
        Ok(Self {
            domain: Arc::clone(domain),
            lanes,
            needs_all_lanes,
            kind,
            bed,
            is_armed,
            is_taken,
        })
    }

    pub fn descriptor(&self) -> Outcome<RawFd> {
        self.bed.as_ref().map(|bed| bed.set.as_raw_fd()).ok_or(Errno::NO_DATA)
    }

    #[inline(always)]
    fn each_lane(&self, act: impl FnMut(&Arc<Lane>)) {
        let all = self.domain.all_lanes.as_ref().filter(|_| self.needs_all_lanes.load(Relaxed));
        all.unwrap_or(&self.lanes).0.enter().iter().for_each(act);
    }

    #[inline(always)]
    pub fn progress(&self) {
        self.each_lane(|lane| lane.progress());
    }

    /// Ends a sleep. It is for a caller that has the domain's turn, or is in one of its lanes.
    #[inline(always)]
    pub fn stir(&self) {
        if self.is_armed.load(Relaxed) {
            self.is_armed.store(false, Relaxed);
            self.bed.iter().for_each(|bed| _ = rustix::io::write(&bed.bell, &1_u64.to_ne_bytes()));
        }
    }

    /// The same for any thread, after it has changed what a sleeper checks.
    #[inline]
    pub fn wake(&self) {
        if self.bed.is_some() {
            fence(SeqCst);
            self.stir();
        }
    }

    /// Readies the descriptor, or else makes progress. What is waited for must be checked after this.
    pub fn arm(&self) -> Rest {
        let mut rest = Rest::Busy;
        if let Some(bed) = &self.bed {
            let _ = rustix::io::read(&bed.bell, &mut [0; 8]);
            self.is_armed.store(true, Relaxed);
            fence(SeqCst);
            rest = Rest::Sleep;
            self.each_lane(|lane| {
                rest = rest.min(lane.enter().arm(|it| watch(&bed.set, it).is_ok()))
            });
        }
        if rest != Rest::Sleep {
            self.is_armed.store(false, Relaxed);
            self.progress();
        }
        rest
    }

    /// Makes progress until `check` has an answer. A negative timeout has no end. Without a descriptor,
    /// it yields: programs wait on counters that have `FI_WAIT_NONE`.
    pub fn wait<T>(
        &self,
        timeout_ms: i32,
        on_signal: OnSignal,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
        let (began, mut waited) = (Instant::now(), Duration::ZERO);
        loop {
            let turn = self.domain.turn();
            let rest = if waited < SPIN || self.is_taken.load(SeqCst) {
                self.progress();
                (waited >= SPIN).then_some(Rest::Nap)
            } else {
                Some(self.arm())
            };
            let answer = check();
            waited = began.elapsed();
            if answer.is_some() || waited >= timeout {
                return answer;
            }
            let bed = self.bed.as_ref().filter(|_| rest == Some(Rest::Sleep));
            bed.inspect(|_| self.is_taken.store(true, SeqCst));
            drop(turn);
            let slept = match (bed, rest) {
                (Some(bed), _) => {
                    let time = LONGEST_SLEEP.min(timeout - waited).try_into().ok();
                    let slept = poll(&mut [PollFd::new(&bed.set, PollFlags::IN)], time.as_ref());
                    self.is_taken.store(false, SeqCst);
                    slept
                }
                (_, Some(Rest::Nap)) => poll(&mut [], NAP.try_into().ok().as_ref()),
                (_, Some(_)) => {
                    std::thread::yield_now();
                    continue;
                }
                (_, None) => continue,
            };
            if slept == Err(rustix::io::Errno::INTR) && on_signal == OnSignal::End {
                return None;
            }
        }
    }
}
