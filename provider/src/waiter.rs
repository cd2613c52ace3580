//! What completion queues and counters have in common: the lanes that feed them, and a way to sleep.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};

use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::gate::Serial;
use crate::lane::Lane;
use crate::sys::*;

const SPIN: Duration = Duration::from_micros(50);
const NAP: Duration = Duration::from_micros(200);

/// How a lane may be waited for. The worst is the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    Busy,
    /// It has no descriptor.
    Nap,
    Sleep,
}

struct Bed {
    /// The bell, and each lane's descriptor.
    set: OwnedFd,
    bell: OwnedFd,
}

pub struct Waiter {
    pub domain: Arc<Domain>,
    pub lanes: Serial<Vec<Arc<Lane>>>,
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
        all.unwrap_or(&self.lanes).borrow().iter().for_each(act);
    }

    #[inline(always)]
    pub fn progress(&self) {
        self.each_lane(|lane| lane.progress());
    }

    /// Ends a sleep. It is for a caller that has the domain's turn.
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

    /// Readies the descriptor. What is waited for must be checked after this.
    pub fn arm(&self) -> Rest {
        let Some(bed) = &self.bed else { return Rest::Busy };
        let _ = rustix::io::read(&bed.bell, &mut [0; 8]);
        self.is_armed.store(true, Relaxed);
        fence(SeqCst);
        let mut rest = Rest::Sleep;
        self.each_lane(|lane| rest = rest.min(lane.enter().arm(|it| watch(&bed.set, it).is_ok())));
        rest
    }

    /// Makes progress until `check` has an answer. A negative timeout has no end. Without a descriptor,
    /// it yields: programs wait on counters that have `FI_WAIT_NONE`.
    pub fn wait<T>(
        &self,
        timeout_ms: i32,
        mut check: impl FnMut() -> Option<T>,
    ) -> Outcome<Option<T>> {
        let timeout = timeout_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
        let began = Instant::now();
        loop {
            let turn = self.domain.turn();
            let is_taken = self.is_taken.load(SeqCst);
            if !is_taken {
                self.is_armed.store(false, Relaxed);
            }
            self.progress();
            let (answer, waited) = (check(), began.elapsed());
            if answer.is_some() || waited >= timeout {
                return Ok(answer);
            }
            if waited < SPIN {
                continue;
            }
            if is_taken {
                drop(turn);
                std::thread::sleep(NAP);
                continue;
            }
            let rest = self.arm();
            if let Some(answer) = check() {
                self.progress();
                return Ok(Some(answer));
            }
            self.is_taken.store(true, SeqCst);
            drop(turn);
            let longest = if rest == Rest::Nap { NAP } else { Duration::from_secs(1) };
            match self.bed.as_ref().filter(|_| rest != Rest::Busy) {
                Some(bed) => {
                    let time = longest.min(timeout - waited).try_into().ok();
                    let _ = poll(&mut [PollFd::new(&bed.set, PollFlags::IN)], time.as_ref());
                }
                None => std::thread::yield_now(),
            }
            self.is_taken.store(false, SeqCst);
        }
    }
}
