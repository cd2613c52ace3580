//! A domain: its threading level, and the regions that all of its endpoints serve.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::errno::Outcome;
use crate::gate::lock;
use crate::janitor::Janitor;
use crate::lane::Lane;
use crate::region::Region;
use crate::sys::*;
use crate::waiter::Lanes;

#[derive(Default)]
pub struct Members {
    /// Those that are enabled, and not for datagrams.
    pub lanes: Vec<Arc<Lane>>,
    /// By their serial numbers.
    pub regions: HashMap<usize, Arc<Region>>,
    pub last_serial: usize,
    /// Those of the regions with remote access, and of any that are closing.
    pub keys: HashSet<u64>,
}

pub struct Domain {
    /// Under the levels that leave the locking to us.
    lock: Option<Mutex<()>>,
    /// Every lane, where a call on one may make progress on all.
    pub all_lanes: Option<Lanes>,
    /// Keeps apart the calls that set up and close endpoints, which are thread-safe at every level.
    /// They only visit lanes. Take it before `members`.
    pub control: Mutex<()>,
    pub members: Mutex<Members>,
    pub janitor: Janitor,
    pub chooses_keys: bool,
    pub virtual_addresses: bool,
    pub auth_key: Option<Vec<u8>>,
    pub api_version: u32,
}

impl Domain {
    pub fn new(
        attr: &fi_domain_attr,
        auth_key: Option<Vec<u8>>,
        api_version: u32,
    ) -> Outcome<Self> {
        let mode = attr.mr_mode as u32;
        let is_ours = !matches!(attr.threading, FI_THREAD_DOMAIN | FI_THREAD_COMPLETION);
        Ok(Self {
            lock: is_ours.then(Mutex::default),
            all_lanes: (attr.threading != FI_THREAD_COMPLETION).then(Lanes::default),
            control: Mutex::default(),
            members: Mutex::default(),
            janitor: Janitor::start()?,
            chooses_keys: mode == FI_MR_BASIC || mode & FI_MR_PROV_KEY != 0,
            virtual_addresses: mode == FI_MR_BASIC || mode & FI_MR_VIRT_ADDR != 0,
            auth_key,
            api_version,
        })
    }

    /// Whoever holds this may enter lanes and use a `Serial`.
    #[inline(always)]
    pub fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.lock.as_ref().map(lock)
    }

    /// Has an enabled lane serve the regions, now and later.
    pub fn admit(&self, lane: &Arc<Lane>) -> Outcome {
        let mut members = lock(&self.members);
        let mut state = lane.visit();
        members.regions.values().try_for_each(|region| state.serve(region))?;
        drop(state);
        members.lanes.push(Arc::clone(lane));
        self.all_lanes.iter().for_each(|all| all.add(lane));
        members.regions.values().filter_map(|it| it.counter.get()).for_each(|it| it.waiter.wake());
        self.janitor.watch(lane);
        Ok(())
    }

    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        lock(&self.members).lanes.clone()
    }

    pub fn dismiss(&self, lane: &Arc<Lane>) {
        lock(&self.members).lanes.retain(|other| !Arc::ptr_eq(other, lane));
        self.all_lanes.iter().for_each(|all| all.remove(lane));
        self.janitor.forget(lane);
    }
}
