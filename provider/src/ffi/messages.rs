//! `fi_msg` and `fi_tagged`.

use std::ptr::null_mut;

use super::handle::Table;
use super::transfer::{Bytes, EpPtr, Opaque, TX_FLAGS, Vector, post};
use super::{entry_points, needed};
use crate::errno::Outcome;
use crate::lane::{Receive, Send, Ticket};
use crate::offer;
use crate::sys::*;

/// # Safety
///
/// `ep` must be an open endpoint or context of ours, here and below.
#[inline(always)]
unsafe fn tx(
    ep: EpPtr,
    vector: Vector,
    to: fi_addr_t,
    tag: Option<u64>,
    data: u64,
    ticket: Ticket,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { post(ep, |state| state.send(Send { to, tag, data, ticket }, vector.parts())) }
}

/// # Safety
///
/// As above.
#[inline(always)]
unsafe fn rx(
    ep: EpPtr,
    vector: Vector,
    from: fi_addr_t,
    tag: Option<(u64, u64)>,
    ticket: Ticket,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { post(ep, |state| state.receive(Receive { from, tag, ticket }, vector.parts())) }
}

pub static UNTAGGED: Table<fi_ops_msg> = Table(fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
});

pub static TAGGED: Table<fi_ops_tagged> = Table(fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
});

entry_points! {
    fn recv(ep: EpPtr, buf: Opaque, len: usize, desc: Opaque, from: fi_addr_t, context: Opaque) -> isize {
        rx(ep, Vector::one(buf, len, desc)?, from, None, Ticket::usual(context, 0))
    }

    fn recvv(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, from: fi_addr_t, context: Opaque) -> isize {
        rx(ep, Vector::many(iov, desc, count)?, from, None, Ticket::usual(context, 0))
    }

    fn recvmsg(ep: EpPtr, msg: *const fi_msg, flags: u64) -> isize {
        let msg = needed(msg, "the message")?;
        let ticket = Ticket::flagged(msg.context, flags & !FI_TRANSMIT_COMPLETE, offer::RX_FLAGS | FI_MORE)?;
        rx(ep, Vector::many(msg.msg_iov, msg.desc, msg.iov_count)?, msg.addr, None, ticket)
    }

    fn send(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, to: fi_addr_t, context: Opaque) -> isize {
        tx(ep, Vector::one(buf, len, desc)?, to, None, 0, Ticket::usual(context, 0))
    }

    fn sendv(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, to: fi_addr_t, context: Opaque) -> isize {
        tx(ep, Vector::many(iov, desc, count)?, to, None, 0, Ticket::usual(context, 0))
    }

    fn sendmsg(ep: EpPtr, msg: *const fi_msg, flags: u64) -> isize {
        let msg = needed(msg, "the message")?;
        let ticket = Ticket::flagged(msg.context, flags, TX_FLAGS)?;
        tx(ep, Vector::many(msg.msg_iov, msg.desc, msg.iov_count)?, msg.addr, None, msg.data, ticket)
    }

    fn inject(ep: EpPtr, buf: Bytes, len: usize, to: fi_addr_t) -> isize {
        tx(ep, Vector::one(buf, len, null_mut())?, to, None, 0, Ticket::inject(0))
    }

    fn senddata(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, data: u64, to: fi_addr_t, context: Opaque) -> isize {
        tx(ep, Vector::one(buf, len, desc)?, to, None, data, Ticket::usual(context, FI_REMOTE_CQ_DATA))
    }

    fn injectdata(ep: EpPtr, buf: Bytes, len: usize, data: u64, to: fi_addr_t) -> isize {
        tx(ep, Vector::one(buf, len, null_mut())?, to, None, data, Ticket::inject(FI_REMOTE_CQ_DATA))
    }

    fn trecv(ep: EpPtr, buf: Opaque, len: usize, desc: Opaque, from: fi_addr_t, tag: u64, ignore: u64, context: Opaque) -> isize {
        rx(ep, Vector::one(buf, len, desc)?, from, Some((tag, ignore)), Ticket::usual(context, 0))
    }

    fn trecvv(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: Opaque) -> isize {
        rx(ep, Vector::many(iov, desc, count)?, from, Some((tag, ignore)), Ticket::usual(context, 0))
    }

    fn trecvmsg(ep: EpPtr, msg: *const fi_msg_tagged, flags: u64) -> isize {
        let msg = needed(msg, "the message")?;
        let ticket = Ticket::flagged(msg.context, flags, FI_COMPLETION | FI_MORE | FI_PEEK | FI_CLAIM | FI_DISCARD)?;
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { msg.iov_count } else { 0 };
        let from = if flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM { NO_ADDRESS } else { msg.addr };
        rx(ep, Vector::many(msg.msg_iov, msg.desc, count)?, from, Some((msg.tag, msg.ignore)), ticket)
    }

    fn tsend(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, to: fi_addr_t, tag: u64, context: Opaque) -> isize {
        tx(ep, Vector::one(buf, len, desc)?, to, Some(tag), 0, Ticket::usual(context, 0))
    }

    fn tsendv(ep: EpPtr, iov: *const iovec, desc: *mut Opaque, count: usize, to: fi_addr_t, tag: u64, context: Opaque) -> isize {
        tx(ep, Vector::many(iov, desc, count)?, to, Some(tag), 0, Ticket::usual(context, 0))
    }

    fn tsendmsg(ep: EpPtr, msg: *const fi_msg_tagged, flags: u64) -> isize {
        let msg = needed(msg, "the message")?;
        let ticket = Ticket::flagged(msg.context, flags, TX_FLAGS)?;
        tx(ep, Vector::many(msg.msg_iov, msg.desc, msg.iov_count)?, msg.addr, Some(msg.tag), msg.data, ticket)
    }

    fn tinject(ep: EpPtr, buf: Bytes, len: usize, to: fi_addr_t, tag: u64) -> isize {
        tx(ep, Vector::one(buf, len, null_mut())?, to, Some(tag), 0, Ticket::inject(0))
    }

    fn tsenddata(ep: EpPtr, buf: Bytes, len: usize, desc: Opaque, data: u64, to: fi_addr_t, tag: u64, context: Opaque) -> isize {
        tx(ep, Vector::one(buf, len, desc)?, to, Some(tag), data, Ticket::usual(context, FI_REMOTE_CQ_DATA))
    }

    fn tinjectdata(ep: EpPtr, buf: Bytes, len: usize, data: u64, to: fi_addr_t, tag: u64) -> isize {
        tx(ep, Vector::one(buf, len, null_mut())?, to, Some(tag), data, Ticket::inject(FI_REMOTE_CQ_DATA))
    }
}
