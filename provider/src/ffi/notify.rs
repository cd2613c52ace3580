//! Notified RMA, as `include/rdma/fi_ext_weftline.h` declares it.

use std::ffi::c_int;

use super::atomic::{self, one};
use super::endpoint::Ep;
use super::handle::{Table, expect};
use super::region::OpenRegion;
use super::rma::{self, Way};
use super::transfer::{Bytes, EpPtr, Opaque};
use super::{entry_points, give};
use crate::errno::Outcome;
use crate::lane::Sort;
use crate::sys::*;

fn counter(ep: &Ep, open: &OpenRegion, index: usize) -> Outcome<weftline::Counter> {
    let _turn = ep.domain.turn();
    ep.lane.progress();
    ep.lane.enter().notifications(open.region.serial, index)
}

pub static OPS: Table<fi_weftline_notify_ops> = Table(fi_weftline_notify_ops {
    size: size_of::<fi_weftline_notify_ops>(),
    set_counters: Some(set_counters),
    count: Some(count),
    reset: Some(reset),
    write: Some(write),
    read: Some(read),
    fetch_atomic: Some(fetch_atomic),
    compare_atomic: Some(compare_atomic),
});

entry_points! {
    fn set_counters(region: *mut fid_mr, count: usize) -> c_int {
        let open = expect::<OpenRegion>(region)?;
        open.domain.set_notifications(&open.region, count)
    }

    fn count(ep: EpPtr, region: *mut fid_mr, index: usize, value: *mut u64) -> c_int {
        give(value, counter(expect(ep)?, expect(region)?, index)?.get())
    }

    fn reset(ep: EpPtr, region: *mut fid_mr, index: usize, value: *mut u64) -> c_int {
        give(value, 0).and_then(|()| give(value, counter(expect(ep)?, expect(region)?, index)?.reset()))
    }

    fn write(ep: EpPtr, msg: *const fi_msg_rma, index: usize, flags: u64) -> isize {
        expect::<Ep>(ep).and_then(|_| rma::start_message(ep, Way::Write, msg, Some(index), flags))
    }

    fn read(ep: EpPtr, msg: *const fi_msg_rma, index: usize, flags: u64) -> isize {
        expect::<Ep>(ep).and_then(|_| rma::start_message(ep, Way::Read, msg, Some(index), flags))
    }

    fn fetch_atomic(ep: EpPtr, msg: *const fi_msg_atomic, result: Opaque, index: usize, flags: u64) -> isize {
        expect::<Ep>(ep)?;
        atomic::start_message(ep, (Sort::Fetch, msg), [&[], &one(result, 1)], Some(index), flags)
    }

    fn compare_atomic(ep: EpPtr, msg: *const fi_msg_atomic, compare: Bytes, result: Opaque, index: usize, flags: u64) -> isize {
        expect::<Ep>(ep)?;
        atomic::start_message(ep, (Sort::Compare, msg), [&one(compare, 1), &one(result, 1)], Some(index), flags)
    }
}
