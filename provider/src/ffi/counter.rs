//! `fi_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;

use super::cq::control_wait;
use super::handle::{Object, Table, check_unused, own, publish, table};
use super::{domain, entry_points, guard, needed};
use crate::counter::Counter;
use crate::errno::{Errno, Outcome};
use crate::sys::*;
use crate::waiter::Waiter;

impl Object for Arc<Counter> {
    type Face = fid_cntr;
    const WHAT: &str = "a counter";
    table!(Arc<Counter>);

    fn close(&self) -> Outcome {
        check_unused(self, "the counter")
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(&self.waiter, command, argument) }
    }
}

static OPS: Table<fi_ops_cntr> = Table(fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<false>),
    readerr: Some(read::<true>),
    add: Some(change::<false, true>),
    set: Some(change::<false, false>),
    wait: Some(wait),
    adderr: Some(change::<true, true>),
    seterr: Some(change::<true, false>),
});

unsafe extern "C" fn read<const ERRORS: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the contract.
    let counter = unsafe { own::<Arc<Counter>>(counter) };
    let _: c_int = guard(|| {
        let _turn = counter.waiter.domain.turn();
        counter.waiter.progress();
        Ok(())
    });
    counter.read(ERRORS)
}

unsafe extern "C" fn change<const ERRORS: bool, const ADDS: bool>(
    counter: *mut fid_cntr,
    value: u64,
) -> c_int {
    // SAFETY: the contract.
    let counter = unsafe { own::<Arc<Counter>>(counter) };
    let word = counter.word(ERRORS);
    let _old = if ADDS { word.fetch_add(value, AcqRel) } else { word.swap(value, AcqRel) };
    counter.waiter.wake();
    0
}

entry_points! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_cntr_attr, place: *mut *mut fid_cntr, context: *mut c_void) -> c_int {
        let attr = needed(attr, "the counter's attributes")?;
        if attr.events != FI_CNTR_EVENTS_COMP || attr.flags != 0 {
            return Errno::UNSUPPORTED.because("a counter counts completions, and takes no flags");
        }
        let waiter = Waiter::new(domain::of(domain), attr.wait_obj)?;
        let counter = Arc::new(Counter::new(waiter));
        publish(place, (FI_CLASS_CNTR, context), counter, |fid| fid_cntr { fid, ops: OPS.get() })
    }

    fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
        own::<Arc<Counter>>(counter).wait(threshold, timeout)
    }
}
