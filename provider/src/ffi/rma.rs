//! `fi_rma`.

use std::ptr::null_mut;

use super::handle::Table;
use super::transfer::{Bytes, EpPtr, Opaque, TX_FLAGS, Vector, post};
use super::{entry_points, needed, slice};
use crate::errno::{Errno, Outcome};
use crate::lane::{Access, Ticket};
use crate::sys::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Read,
    Write,
}

#[inline(always)]
pub fn access(peer: fi_addr_t, address: u64, key: u64, data: u64, ticket: Ticket) -> Access {
    Access { peer, address, key, data, notify: None, ticket }
}

/// # Safety
///
/// `ep` must be an open endpoint or context of ours.
#[inline(always)]
unsafe fn start(ep: EpPtr, way: Way, vector: Vector, access: Access) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        post(ep, |state| match way {
            Way::Read => state.read(access, vector.parts()),
            Way::Write => state.write(access, vector.parts()),
        })
    }
}

/// # Safety
///
/// The contract of `fi_readmsg` or `fi_writemsg`.
#[inline(always)]
pub unsafe fn start_message(
    ep: EpPtr,
    way: Way,
    msg: *const fi_msg_rma,
    notify: Option<usize>,
    flags: u64,
) -> Outcome {
    // SAFETY: the contract.
    unsafe {
        let msg = needed(msg, "the message")?;
        let vector = Vector::many(msg.msg_iov, msg.desc, msg.iov_count)?;
        let remote = match slice(msg.rma_iov, msg.rma_iov_count)? {
            [remote] if remote.len >= vector.parts().len => remote,
            _ => {
                return Errno::INVALID
                    .because("give one remote range, as long as the local buffers");
            }
        };
        let known = if way == Way::Read { TX_FLAGS & !FI_REMOTE_CQ_DATA } else { TX_FLAGS };
        let access = access(
            msg.addr,
            remote.addr,
            remote.key,
            msg.data,
            Ticket::flagged(msg.context, flags, known)?,
        );
        start(ep, way, vector, Access { notify, ..access })
    }
}

pub static OPS: Table<fi_ops_rma> = Table(fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
});

entry_points! {
    fn read(ep: EpPtr, buf: Opaque, len: usize, desc: Opaque, peer: fi_addr_t, address: u64, key: u64, context: Opaque) -> isize {
        start(ep, Way::Read, Vector::one(buf, len, desc)?, access(peer, address, key, 0, Ticket::usual(context, 0)))
    }

    fn readv(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, peer: fi_addr_t, address: u64, key: u64, context: Opaque) -> isize {
        start(ep, Way::Read, Vector::many(iov, desc, count)?, access(peer, address, key, 0, Ticket::usual(context, 0)))
    }

    fn readmsg(ep: EpPtr, msg: *const fi_msg_rma, flags: u64) -> isize {
        start_message(ep, Way::Read, msg, None, flags)
    }

    fn write(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, peer: fi_addr_t, address: u64, key: u64, context: Opaque) -> isize {
        start(ep, Way::Write, Vector::one(buf, len, desc)?, access(peer, address, key, 0, Ticket::usual(context, 0)))
    }

    fn writev(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, peer: fi_addr_t, address: u64, key: u64, context: Opaque) -> isize {
        start(ep, Way::Write, Vector::many(iov, desc, count)?, access(peer, address, key, 0, Ticket::usual(context, 0)))
    }

    fn writemsg(ep: EpPtr, msg: *const fi_msg_rma, flags: u64) -> isize {
        start_message(ep, Way::Write, msg, None, flags)
    }

    fn inject(ep: EpPtr, buf: Bytes, len: usize, peer: fi_addr_t, address: u64, key: u64) -> isize {
        start(ep, Way::Write, Vector::one(buf, len, null_mut())?, access(peer, address, key, 0, Ticket::inject(0)))
    }

    fn writedata(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, data: u64, peer: fi_addr_t, address: u64, key: u64, context: Opaque) -> isize {
        let ticket = Ticket::usual(context, FI_REMOTE_CQ_DATA);
        start(ep, Way::Write, Vector::one(buf, len, desc)?, access(peer, address, key, data, ticket))
    }

    fn injectdata(ep: EpPtr, buf: Bytes, len: usize, data: u64, peer: fi_addr_t, address: u64, key: u64) -> isize {
        let ticket = Ticket::inject(FI_REMOTE_CQ_DATA);
        start(ep, Way::Write, Vector::one(buf, len, null_mut())?, access(peer, address, key, data, ticket))
    }
}
