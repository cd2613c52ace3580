//! The verbs that post and poll. Posting only checks and queues: `wire` does the work later.

use std::ffi::{c_char, c_int};

use weftline_transport::racy_copy;

use super::state::{Answer, Id, State, require};
use super::table::{Object, run};
use super::wire::{self, Request, Stage};
use super::{Atomics, sys};

/// # Safety
///
/// `list` must have `count` pieces, if that is above zero.
unsafe fn pieces(list: *const sys::Sge, count: c_int, most: u32) -> Answer<Vec<sys::Sge>> {
    require!(count as u32 <= most, "{count} pieces, but the queue's max_sge is {most}");
    // SAFETY: the caller vouches for the list.
    let pieces: Vec<_> = (0..count as usize).map(|index| unsafe { *list.add(index) }).collect();
    require!(pieces.iter().all(|piece| piece.length > 0), "a length of zero means 2 GiB");
    Ok(pieces)
}

/// Takes the requests of a chain up to the first that fails, which it names in `refused`.
fn post_chain<Q, W>(
    queue: &Object<Q>,
    verb: &str,
    (first, refused): (&W, &mut *const W),
    next: impl Fn(&W) -> *mut W,
    take: impl Fn(&mut State, &W) -> Answer,
) -> c_int {
    queue.alone(|| {
        let mut state = queue.network.lock();
        // SAFETY: the caller's chain is valid, and ends in null.
        for wr in std::iter::successors(Some(first), |wr| unsafe { next(wr).as_ref() }) {
            if let Err(refusal) = state.admit(verb).and_then(|()| take(&mut state, wr)) {
                *refused = wr;
                return state.refuse(verb, refusal);
            }
        }
        0
    })
}

pub(super) extern "C" fn post_send(
    qp: &Object<sys::Qp>,
    first: &sys::SendWr,
    refused: &mut *const sys::SendWr,
) -> c_int {
    post_chain(qp, "post_send", (first, refused), |wr| wr.next, |it, wr| it.take_send(qp.id, wr))
}

pub(super) extern "C" fn post_srq_recv(
    srq: &Object<sys::Srq>,
    first: &sys::RecvWr,
    refused: &mut *const sys::RecvWr,
) -> c_int {
    let take = |state: &mut State, wr: &sys::RecvWr| {
        let queue = state.receive_queues.get(srq.id)?;
        require!(queue.receives.len() < queue.limits.max_wr as usize, "the queue is full");
        // SAFETY: the caller's request is valid.
        let pieces = unsafe { pieces(wr.sg_list, wr.num_sge, queue.limits.max_sge) }?;
        queue.receives.push_back((wr.wr_id, pieces));
        Ok(())
    };
    post_chain(srq, "post_srq_recv", (first, refused), |wr| wr.next, take)
}

impl State {
    fn take_send(&mut self, id: Id, wr: &sys::SendWr) -> Answer {
        let due = self.steps + 1 + u64::from(self.random() % 3);
        let envelope = self.address(id, wr)?;
        let pair = self.pairs.get(id)?;
        let (nic, cap) = (&self.nics[pair.device], pair.attr.cap);
        require!(matches!(pair.attr.qp_state, sys::QPS_RTS | sys::QPS_ERR), "it is not connected");
        require!(
            pair.posted - pair.freed < cap.max_send_wr.into(),
            "the send queue is full: a slot is free only once a later completion has been polled"
        );
        require!(wr.opcode <= sys::WR_ATOMIC_FETCH_AND_ADD, "opcode {} is unknown", wr.opcode);
        // SAFETY: the caller's request is valid.
        let pieces = unsafe { pieces(wr.sg_list, wr.num_sge, cap.max_send_sge) }?;
        let len = pieces.iter().map(|piece| u64::from(piece.length)).sum::<u64>();
        require!(len <= nic.max_msg_sz.into(), "{len} bytes are beyond max_msg_sz");
        require!(envelope.is_none() || len <= nic.mtu.into(), "{len} bytes are beyond the MTU");
        let (fetches, is_atomic) = (wr.opcode >= sys::WR_RDMA_READ, wr.opcode > sys::WR_RDMA_READ);
        // SAFETY: both members are plain integers, and the opcode says which was filled.
        let remote = unsafe {
            let sys::RdmaWr { remote_addr, rkey } = wr.wr.rdma;
            let rdma = sys::AtomicWr { remote_addr, rkey, ..Default::default() };
            if is_atomic { wr.wr.atomic } else { rdma }
        };
        require!(!fetches || pair.attr.max_rd_atomic > 0, "max_rd_atomic is zero");
        require!(!is_atomic || nic.atomics != Atomics::None, "the device has no atomics");
        require!(!is_atomic || len == 8, "an atomic has eight bytes");
        let mut inline = None;
        if wr.send_flags & sys::SEND_INLINE != 0 {
            require!(!fetches && len <= cap.max_inline_data.into(), "it cannot go inline");
            let bytes = inline.insert(Vec::new());
            for piece in &pieces {
                let (start, len) = (bytes.len(), piece.length as usize);
                bytes.resize(start + len, 0);
                // SAFETY: an inline piece is the caller's to read during the call.
                unsafe { racy_copy(bytes[start..].as_mut_ptr(), piece.addr as _, len) };
            }
        }
        pair.posted += 1;
        pair.requests.push_back(Request {
            wr_id: wr.wr_id,
            number: pair.posted,
            opcode: wr.opcode,
            signalled: pair.signals_all || wr.send_flags & sys::SEND_SIGNALED != 0,
            fenced: wr.send_flags & sys::SEND_FENCE != 0,
            immediate: wr.imm_data,
            remote,
            len: len as u32,
            pieces,
            inline,
            envelope,
            stage: Stage::Queued,
            due,
            found_no_receive: false,
        });
        self.busy.insert(id);
        self.activity.posts += 1;
        Ok(())
    }
}

pub(super) extern "C" fn poll_cq(cq: &Object<sys::Cq>, room: c_int, out: *mut sys::Wc) -> c_int {
    cq.network.give_way();
    let polled = run(cq.network, "poll_cq", |state| {
        state.step();
        let queue = state.completion_queues.get(cq.id)?;
        if queue.overrun {
            return Ok(-1);
        }
        let count = queue.entries.len().min(room.max(0) as usize);
        for (index, entry) in queue.entries.drain(..count).enumerate() {
            if let Some(number) = entry.frees {
                state.pairs[entry.pair].freed = number;
            }
            // SAFETY: the caller has this much room.
            unsafe { out.add(index).write(entry.completion) };
        }
        Ok(count as c_int)
    });
    polled.unwrap_or(-1)
}

pub(super) extern "C" fn wc_status_str(status: u32) -> *const c_char {
    let text = match status {
        sys::WC_SUCCESS => c"success",
        sys::WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
        sys::WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        wire::LOCAL_LENGTH_ERROR => c"local length error",
        wire::LOCAL_PROTECTION_ERROR => c"local protection error",
        wire::INVALID_REQUEST => c"remote invalid request error",
        wire::REMOTE_ACCESS_ERROR => c"remote access error",
        wire::REMOTE_OPERATION_ERROR => c"remote operation error",
        wire::NOT_READY_ERROR => c"RNR retry counter exceeded",
        _ => c"unknown",
    };
    text.as_ptr()
}
