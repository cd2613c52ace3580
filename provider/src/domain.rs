//! A domain: its threading level, and the regions that all of its endpoints serve.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::errno::Outcome;
use crate::gate::{Serial, lock};
use crate::janitor::Janitor;
use crate::lane::Lane;
use crate::region::Region;
use crate::sys::*;

#[derive(Default)]
pub struct Members {
    /// Those that are enabled, and not for datagrams.
    pub lanes: Vec<Arc<Lane>>,
    /// Those with remote access. `None` keeps the key of one that is closing.
    pub regions: HashMap<u64, Option<Arc<Region>>>,
}

pub struct Domain {
    /// Under the levels that leave the locking to us.
    lock: Option<Mutex<()>>,
    /// Every lane, where a call on one may make progress on all.
    pub all_lanes: Option<Serial<Vec<Arc<Lane>>>>,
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
            all_lanes: (attr.threading != FI_THREAD_COMPLETION).then(Serial::default),
            members: Mutex::default(),
            janitor: Janitor::start()?,
            chooses_keys: mode == FI_MR_BASIC || mode & FI_MR_PROV_KEY != 0,
            virtual_addresses: mode == FI_MR_BASIC || mode & FI_MR_VIRT_ADDR != 0,
            auth_key,
            api_version,
        })
    }

    /// Whoever holds this may enter lanes and use a `Serial`. Take it before `members`.
    #[inline(always)]
    pub fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.lock.as_ref().map(lock)
    }

    /// Has an enabled lane serve the regions, now and later.
    pub fn admit(&self, lane: &Arc<Lane>) -> Outcome {
        let mut members = lock(&self.members);
        members.regions.values().flatten().try_for_each(|region| lane.enter().serve(region))?;
        members.lanes.push(Arc::clone(lane));
        self.all_lanes.iter().for_each(|all| all.borrow_mut().push(Arc::clone(lane)));
        self.janitor.watch(lane);
        Ok(())
    }

    pub fn dismiss(&self, lane: &Arc<Lane>) {
        let is_other = |other: &Arc<Lane>| !Arc::ptr_eq(other, lane);
        lock(&self.members).lanes.retain(is_other);
        self.all_lanes.iter().for_each(|all| all.borrow_mut().retain(is_other));
        self.janitor.forget(lane);
    }
}
