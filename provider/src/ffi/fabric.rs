//! The fabric, which only counts what has been opened on it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::handle::{Object, Table, check_unused, find, publish, table};
use super::unsupported::*;
use super::{domain, entry_points, eq, needed, slice, text};
use crate::counter::Counter;
use crate::cq::Cq;
use crate::errno::{Errno, Outcome};
use crate::offer::NAME;
use crate::sys::*;
use crate::waiter::Rest;

#[derive(Clone)]
pub struct Fabric(Arc<()>);

impl Object for Fabric {
    type Face = fid_fabric;
    const WHAT: &str = "a fabric";
    table!(Fabric);

    fn close(&self) -> Outcome {
        check_unused(&self.0, "the fabric")
    }
}

static OPS: Table<fi_ops_fabric> = Table(fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(no4),
    eq_open: Some(eq::open),
    wait_open: Some(no3),
    trywait: Some(trywait),
    domain2: Some(no5),
});

/// # Safety
///
/// Each must be null or a valid `fid`.
unsafe fn try_to_wait(handles: &[*mut fid]) -> Outcome {
    let mut waiters = Vec::new();
    for &handle in handles {
        // SAFETY: the caller's promise.
        match unsafe {
            (find::<Arc<Cq>>(handle), find::<Arc<Counter>>(handle), find::<eq::Eq>(handle))
        } {
            (Some(cq), ..) => waiters.push((&cq.waiter, Some(cq))),
            (_, Some(counter), _) => waiters.push((&counter.waiter, None)),
            (.., Some(eq)) => eq.check_empty()?,
            _ => return Errno::INVALID.because("fi_trywait takes weftline's queues and counters"),
        }
    }
    // Progress on a lane disarms it, so all of that comes first.
    for (waiter, cq) in &waiters {
        let _turn = waiter.domain.turn();
        waiter.descriptor().map_err(|_| Errno::INVALID)?;
        // Progress would count what the caller has not seen, and then let it sleep.
        cq.inspect(|_| waiter.progress());
    }
    waiters.into_iter().try_for_each(|(waiter, cq)| {
        let _turn = waiter.domain.turn();
        let is_quiet = waiter.arm() == Rest::Sleep && cq.is_none_or(|cq| cq.len() == 0);
        if is_quiet { Ok(()) } else { Err(Errno::AGAIN) }
    })
}

entry_points! {
    pub fn open(attr: *mut fi_fabric_attr, place: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
        let attr = needed(attr, "the fabric's attributes")?;
        if text(attr.name).is_some_and(|name| name != NAME) {
            return Errno::NO_DATA.because("the fabric's name must be \"weftline\"");
        }
        let face = |fid| fid_fabric { fid, ops: OPS.get(), api_version: attr.api_version };
        publish(place, (FI_CLASS_FABRIC, context), Fabric(Arc::default()), face)
    }

    fn trywait(_: *mut fid_fabric, handles: *mut *mut fid, count: c_int) -> c_int {
        try_to_wait(slice(handles, count.max(0) as usize)?)
    }
}
