//! Memory regions. One with remote access is a window on each lane that takes RMA, numbered by its key.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use weftline::{
    Context, EAGER_LIMIT, MAX_COUNTERS, Memory, Request, Rights, Window, WindowOptions,
};

use crate::counter::Counter;
use crate::domain::Domain;
use crate::errno::{Errno, Outcome};
use crate::gate::lock;
use crate::lane::{Lane, State};
use crate::sys::*;

/// No NIC could register this much, so it stands for an address space.
pub const VAST: usize = 1 << 44;
/// Past the engine's timeout, after which a silent peer holds nothing up.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Region {
    /// Its descriptor, and its windows' `user` value. Unlike a key, it is never used again.
    pub serial: usize,
    pub key: u64,
    pub access: u64,
    pub memory: Memory,
    /// What peers call its first byte.
    pub base: u64,
    pub counter: OnceLock<Arc<Counter>>,
    pub notifications: AtomicUsize,
}

impl Region {
    pub fn rights(&self) -> Option<Rights> {
        self.rights_under(self.access)
    }

    /// What peers may do to it through an endpoint with these capabilities.
    pub fn rights_under(&self, caps: u64) -> Option<Rights> {
        let access = self.access & caps;
        match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
            (true, true) => Some(Rights::ALL),
            (true, false) => Some(Rights::READ),
            (false, true) => Some(Rights::WRITE | Rights::ATOMIC),
            (false, false) => None,
        }
    }

    pub fn is_vast(&self) -> bool {
        self.memory.len() >= VAST
    }

    /// Whether its descriptor can spare an operation a registration.
    pub fn is_useful_locally(&self) -> bool {
        self.memory.len() > EAGER_LIMIT && !self.is_vast()
    }

    fn concerns_lanes(&self) -> bool {
        self.rights().is_some() || self.is_useful_locally()
    }

    pub fn open_window(
        &self,
        context: &mut Context,
        rights: Rights,
        events: bool,
    ) -> Outcome<Window> {
        let options = WindowOptions::new(rights).numbered(self.key).user(self.serial as u64);
        let options = options.counters(self.notifications.load(Ordering::Relaxed));
        let options = if events { options.events() } else { options };
        let options = if self.is_vast() { options.unregistered() } else { options };
        if self.base == 0 || self.memory.is_empty() {
            return Ok(context.window(&self.memory, options)?);
        }
        let window = context.dynamic_window(options)?;
        context.add_region(&window, self.base, &self.memory)?;
        Ok(window)
    }
}

/// Starts a change on each lane, and polls them all until no peer is holding one up.
fn change(lanes: &[Arc<Lane>], start: impl Fn(&mut State) -> Outcome<Option<Request>>) -> Outcome {
    let (began, mut pending) = (Instant::now(), Vec::new());
    for lane in lanes {
        pending.extend(start(&mut lane.visit())?.map(|request| (lane, request)));
    }
    while !pending.is_empty() {
        if began.elapsed() > PATIENCE {
            return Errno::BUSY.because("a peer has not let go of the region; keep its memory");
        }
        pending.retain(|(lane, request)| !lane.visit().has_changed(*request));
        std::thread::yield_now();
    }
    Ok(())
}

impl Domain {
    /// Gives the region its serial number.
    pub fn register(&self, region: Region) -> Outcome<Arc<Region>> {
        let mut members = lock(&self.members);
        if region.rights().is_some() && !members.keys.insert(region.key) {
            return Errno::NO_KEY.because(format_args!("the key {} is in use", region.key));
        }
        members.last_serial += 1;
        let region = Arc::new(Region { serial: members.last_serial, ..region });
        if !region.concerns_lanes() {
            return Ok(region);
        }
        members.regions.insert(region.serial, Arc::clone(&region));
        let served = members.lanes.iter().try_for_each(|lane| lane.visit().serve(&region));
        drop(members);
        served.or_else(|errno| self.deregister(&region).and(Err(errno))).map(|()| region)
    }

    /// Returns when no peer can touch the memory.
    pub fn deregister(&self, region: &Region) -> Outcome {
        if region.concerns_lanes() {
            let mut members = lock(&self.members);
            members.regions.remove(&region.serial);
            let lanes = members.lanes.clone();
            drop(members);
            change(&lanes, |state| state.close_region(region.serial))?;
        }
        if region.rights().is_some() {
            lock(&self.members).keys.remove(&region.key);
        }
        Ok(())
    }

    pub fn set_notifications(&self, region: &Region, count: usize) -> Outcome {
        if region.rights().is_none() || count > MAX_COUNTERS {
            let limit =
                format!("a region needs remote access, and has at most {MAX_COUNTERS} counters");
            return Errno::INVALID.because(limit);
        }
        region.notifications.store(count, Ordering::Relaxed);
        change(&self.lanes(), |state| state.resize_counters(region.serial, count))
    }
}
