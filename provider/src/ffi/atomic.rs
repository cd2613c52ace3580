//! `fi_atomic`.

use std::ffi::c_int;

use super::endpoint::Ep;
use super::handle::{Table, own};
use super::rma::access;
use super::transfer::{Bytes, EpPtr, Opaque, TX_FLAGS, Vector, post};
use super::{entry_points, give, needed, slice};
use crate::errno::{Errno, Outcome};
use crate::lane::{Access, Atomic, Sort, Ticket};
use crate::sys::*;

pub fn one(start: Bytes, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: start.cast_mut(), count }]
}

/// `lists` are the operands, the values to compare, and the places for results.
///
/// # Safety
///
/// The contract of the call that they came from.
unsafe fn start(ep: EpPtr, atomic: Atomic, access: Access, mut lists: [&[fi_ioc]; 3]) -> Outcome {
    let width = atomic
        .check()
        .or_else(|errno| errno.because("that atomic is not one that fi_atomicvalid allows"))?;
    if atomic.op == FI_ATOMIC_READ {
        lists[0] = &[];
    }
    // SAFETY: the contract.
    unsafe {
        let [operands, compares, results] = lists.map(|list| {
            Vector::of(list.iter().map(|it| (it.addr, it.count.saturating_mul(width))))
        });
        let vectors = [operands?, compares?, results?];
        post(ep, |state| state.atomic(atomic, access, vectors.each_ref().map(Vector::parts)))
    }
}

/// # Safety
///
/// The contract of `fi_atomicmsg` and its kin.
pub unsafe fn start_message(
    ep: EpPtr,
    (sort, msg): (Sort, *const fi_msg_atomic),
    [compares, results]: [&[fi_ioc]; 2],
    notify: Option<usize>,
    flags: u64,
) -> Outcome {
    // SAFETY: the contract.
    unsafe {
        let msg = needed(msg, "the message")?;
        let [remote] = slice(msg.rma_iov, msg.rma_iov_count)? else {
            return Errno::INVALID.because("give one remote range");
        };
        let access = access(
            msg.addr,
            remote.addr,
            remote.key,
            msg.data,
            Ticket::flagged(msg.context, flags, TX_FLAGS)?,
        );
        let operands =
            if msg.op == FI_ATOMIC_READ { &[] } else { slice(msg.msg_iov, msg.iov_count)? };
        let atomic = Atomic { sort, datatype: msg.datatype, op: msg.op };
        start(ep, atomic, Access { notify, ..access }, [operands, compares, results])
    }
}

pub static OPS: Table<fi_ops_atomic> = Table(fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(readwrite),
    readwritev: Some(readwritev),
    readwritemsg: Some(readwritemsg),
    compwrite: Some(compwrite),
    compwritev: Some(compwritev),
    compwritemsg: Some(compwritemsg),
    writevalid: Some(writevalid),
    readwritevalid: Some(readwritevalid),
    compwritevalid: Some(compwritevalid),
});

entry_points! {
    fn write(ep: EpPtr, buf: Bytes, count: usize, _: Opaque, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Update, datatype, op }, access, [&one(buf, count), &[], &[]])
    }

    fn writev(ep: EpPtr, iov: *const fi_ioc, _: *mut Opaque, count: usize, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Update, datatype, op }, access, [slice(iov, count)?, &[], &[]])
    }

    fn writemsg(ep: EpPtr, msg: *const fi_msg_atomic, flags: u64) -> isize {
        start_message(ep, (Sort::Update, msg), [&[], &[]], None, flags)
    }

    fn inject(ep: EpPtr, buf: Bytes, count: usize, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op) -> isize {
        let access = access(peer, address, key, 0, Ticket::inject(0));
        start(ep, Atomic { sort: Sort::Update, datatype, op }, access, [&one(buf, count), &[], &[]])
    }

    fn readwrite(ep: EpPtr, buf: Bytes, count: usize, _: Opaque, result: Opaque, _: Opaque, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Fetch, datatype, op }, access, [&one(buf, count), &[], &one(result, count)])
    }

    fn readwritev(ep: EpPtr, iov: *const fi_ioc, _: *mut Opaque, count: usize, results: *mut fi_ioc, _: *mut Opaque, result_count: usize, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let operands = if op == FI_ATOMIC_READ { &[] } else { slice(iov, count)? };
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Fetch, datatype, op }, access, [operands, &[], slice(results, result_count)?])
    }

    fn readwritemsg(ep: EpPtr, msg: *const fi_msg_atomic, results: *mut fi_ioc, _: *mut Opaque, result_count: usize, flags: u64) -> isize {
        start_message(ep, (Sort::Fetch, msg), [&[], slice(results, result_count)?], None, flags)
    }

    fn compwrite(ep: EpPtr, buf: Bytes, count: usize, _: Opaque, compare: Bytes, _: Opaque, result: Opaque, _: Opaque, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Compare, datatype, op }, access, [&one(buf, count), &one(compare, count), &one(result, count)])
    }

    fn compwritev(ep: EpPtr, iov: *const fi_ioc, _: *mut Opaque, count: usize, compares: *const fi_ioc, _: *mut Opaque, compare_count: usize, results: *mut fi_ioc, _: *mut Opaque, result_count: usize, peer: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Opaque) -> isize {
        let lists = [slice(iov, count)?, slice(compares, compare_count)?, slice(results, result_count)?];
        let access = access(peer, address, key, 0, Ticket::usual(context, 0));
        start(ep, Atomic { sort: Sort::Compare, datatype, op }, access, lists)
    }

    fn compwritemsg(ep: EpPtr, msg: *const fi_msg_atomic, compares: *const fi_ioc, _: *mut Opaque, compare_count: usize, results: *mut fi_ioc, _: *mut Opaque, result_count: usize, flags: u64) -> isize {
        let lists = [slice(compares, compare_count)?, slice(results, result_count)?];
        start_message(ep, (Sort::Compare, msg), lists, None, flags)
    }

    fn writevalid(_: EpPtr, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        Atomic { sort: Sort::Update, datatype, op }.check().and_then(|_| give(count, Atomic::MOST_NUMBERS))
    }

    fn readwritevalid(ep: EpPtr, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        Atomic { sort: Sort::Fetch, datatype, op }.check().and_then(|_| give(count, own::<Ep>(ep).most_fetched()))
    }

    fn compwritevalid(ep: EpPtr, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        Atomic { sort: Sort::Compare, datatype, op }.check().and_then(|_| give(count, own::<Ep>(ep).most_fetched()))
    }

    pub fn query(_: *mut fid_domain, datatype: fi_datatype, op: fi_op, attr: *mut fi_atomic_attr, flags: u64) -> c_int {
        let sort = match flags {
            0 => Sort::Update,
            FI_FETCH_ATOMIC => Sort::Fetch,
            FI_COMPARE_ATOMIC => Sort::Compare,
            FI_TAGGED => return Err(Errno::UNSUPPORTED),
            _ => return Err(Errno::BAD_FLAGS),
        };
        let size = Atomic { sort, datatype, op }.check()?;
        if attr.is_null() { Ok(()) } else { give(attr, fi_atomic_attr { count: Atomic::MOST_NUMBERS, size }) }
    }
}
