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
use crate::waiter::{Rest, Waiter};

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

/// `has_news` says whether there is something that the application has not seen.
fn try_to_wait(waiter: &Waiter, has_news: impl FnOnce() -> bool) -> Outcome {
    let _turn = waiter.domain.turn();
    waiter.descriptor().map_err(|_| Errno::INVALID)?;
    // The first answer may only mean that a poll was due.
    let is_quiet = (0..2).any(|_| waiter.arm() == Rest::Sleep);
    if is_quiet && !has_news() { Ok(()) } else { Err(Errno::AGAIN) }
}

/// # Safety
///
/// `handle` must be null or a valid `fid`.
unsafe fn try_to_wait_on(handle: *mut fid) -> Outcome {
    // SAFETY: the caller's promise.
    match unsafe { (find::<Arc<Cq>>(handle), find::<Arc<Counter>>(handle), find::<eq::Eq>(handle)) }
    {
        (Some(cq), ..) => try_to_wait(&cq.waiter, || cq.len() > 0 || cq.listen()()),
        (_, Some(counter), _) => try_to_wait(&counter.waiter, || counter.take_news()),
        (.., Some(eq)) => eq.check_empty(),
        _ => Errno::INVALID.because("fi_trywait takes weftline's queues and counters"),
    }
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
        slice(handles, count.max(0) as usize)?.iter().try_for_each(|&handle| try_to_wait_on(handle))
    }
}
