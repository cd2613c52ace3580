//! The verbs that make and destroy completion queues, receive queues and queue pairs.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use super::memory::Held;
use super::state::{Id, Refusal, State, require};
use super::sys;
use super::table::{Made, Object};
use super::wire::Request;

/// Queue pair numbers start here.
pub(super) const FIRST_NUMBER: u32 = 0x1100;
/// How long destruction waits for an acknowledgement. The real thing waits for ever.
const ACK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Entry {
    pub(super) completion: sys::Wc,
    pub(super) pair: Id,
    /// Polling it frees the send queue up to this request.
    pub(super) frees: Option<u64>,
}

pub(super) struct CompletionQueue {
    pub(super) context: Id,
    element: usize,
    depth: usize,
    pub(super) entries: VecDeque<Entry>,
    pub(super) overrun: bool,
    pub(super) channel: Option<Id>,
    pub(super) is_armed: bool,
}

pub(super) struct ReceiveQueue {
    pub(super) domain: Id,
    pub(super) limits: sys::SrqAttr,
    pub(super) receives: VecDeque<(u64, Vec<sys::Sge>)>,
}

#[derive(Default)]
pub(super) struct Pair {
    pub(super) context: Id,
    pub(super) device: usize,
    pub(super) domain: Id,
    pub(super) number: u32,
    pub(super) element: usize,
    pub(super) send_cq: Id,
    pub(super) recv_cq: Id,
    pub(super) srq: Id,
    pub(super) is_datagram: bool,
    pub(super) signals_all: bool,
    /// Its state, its capacities, and everything that has been set.
    pub(super) attr: sys::QpAttr,
    /// Requests that have not completed.
    pub(super) requests: VecDeque<Request>,
    /// How many requests it has ever taken, and how many have given their slot back.
    pub(super) posted: u64,
    pub(super) freed: u64,
    pub(super) held: Vec<Held>,
    pub(super) unanswered_since: Option<Duration>,
}

impl State {
    pub(super) fn report(&mut self, cq: Id, entry: Entry) {
        let queue = &mut self.completion_queues[cq];
        if queue.entries.len() < queue.depth {
            queue.entries.push_back(entry);
            if let Some(channel) = queue.channel.filter(|_| std::mem::take(&mut queue.is_armed)) {
                self.channels[channel].raise(queue.element);
            }
        } else if !std::mem::replace(&mut queue.overrun, true) {
            let (context, element, depth) = (queue.context, queue.element, queue.depth);
            self.violate(format!("a completion queue of {depth} entries overran"));
            self.raise(context, sys::EVENT_CQ_ERR, element);
        }
    }
}

/// Waits until the events that were read about an object have been acknowledged.
fn retire_events<T>(object: &Object<T>) {
    let (element, start) = (std::ptr::from_ref(object) as usize, Instant::now());
    loop {
        let mut state = object.network.lock();
        if !state.unacknowledged.contains(&element) {
            return;
        }
        if start.elapsed() > ACK_PATIENCE {
            return state.violate("an event was never acknowledged, so destruction hangs".into());
        }
        drop(state);
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(super) extern "C" fn create_cq(
    context: &Object<sys::Context>,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: Option<&Object<sys::CompChannel>>,
    _vector: c_int,
) -> Made<sys::Cq> {
    context.make("create_cq", |state| {
        let most = state.nic(context.id)?.max_cqe;
        require!((1..=most).contains(&(cqe as u32)), "{cqe} entries, but max_cqe is {most}");
        let channel = channel.map(|channel| channel.id);
        if let Some(channel) = channel {
            state.channels.get(channel)?;
            state.channels.hold(channel);
        }
        let raw = sys::Cq { cq_context, cqe, ..Default::default() };
        let made = context.child(state.completion_queues.next_id(), raw);
        state.contexts.hold(context.id);
        state.completion_queues.add(CompletionQueue {
            context: context.id,
            element: made as usize,
            depth: cqe as usize,
            entries: VecDeque::new(),
            overrun: false,
            channel,
            is_armed: false,
        });
        Ok(made)
    })
}

pub(super) extern "C" fn destroy_cq(cq: &Object<sys::Cq>) -> c_int {
    let errno = cq.call("destroy_cq", |state| {
        state.check_unused(state.completion_queues.is_held(cq.id))?;
        let queue = state.completion_queues.remove(cq.id)?;
        state.contexts.let_go(queue.context);
        if let Some(channel) = queue.channel {
            state.channels.let_go(channel);
            state.channels[channel].events.retain(|&element| element != queue.element);
        }
        state.contexts[queue.context].retain_events(|event| event.1 != queue.element);
        Ok(())
    });
    retire_events(cq);
    errno
}

pub(super) extern "C" fn create_srq(
    pd: &Object<sys::Pd>,
    init: &sys::SrqInitAttr,
) -> Made<sys::Srq> {
    pd.make("create_srq", |state| {
        let context = state.domains.get(pd.id)?.context;
        let (nic, limits) = (state.nic(context)?, init.attr);
        require!((1..=nic.max_srq_wr).contains(&limits.max_wr), "it is beyond max_srq_wr");
        require!(limits.max_sge <= nic.max_sge, "it is beyond max_srq_sge");
        let queue = ReceiveQueue { domain: pd.id, limits, receives: VecDeque::new() };
        state.domains.hold(pd.id);
        Ok(pd.child(state.receive_queues.add(queue), sys::Srq::default()))
    })
}

pub(super) extern "C" fn destroy_srq(srq: &Object<sys::Srq>) -> c_int {
    srq.call("destroy_srq", |state| {
        state.check_unused(state.receive_queues.is_held(srq.id))?;
        state.receive_queues.remove(srq.id).map(|queue| state.domains.let_go(queue.domain))
    })
}

/// `ibv_qp_init_attr`.
#[repr(C)]
pub(super) struct Init<'a> {
    qp_context: *mut c_void,
    send_cq: Option<&'a Object<sys::Cq>>,
    recv_cq: Option<&'a Object<sys::Cq>>,
    srq: Option<&'a Object<sys::Srq>>,
    cap: sys::QpCap,
    qp_type: u32,
    sq_sig_all: c_int,
}

const _: () = assert!(size_of::<Init<'_>>() == size_of::<sys::QpInitAttr>());

pub(super) extern "C" fn create_qp(pd: &Object<sys::Pd>, init: &Init<'_>) -> Made<sys::Qp> {
    pd.make("create_qp", |state| {
        let context = state.domains.get(pd.id)?.context;
        let (nic, cap) = (state.nic(context)?, init.cap);
        let (Some(send_cq), Some(recv_cq), Some(srq), sys::QPT_RC | sys::QPT_UD) =
            (init.send_cq, init.recv_cq, init.srq, init.qp_type)
        else {
            return Err(Refusal::Broken("it must be RC or UD, on a shared receive queue".into()));
        };
        state.receive_queues.get(srq.id)?;
        for cq in [send_cq, recv_cq] {
            require!(state.completion_queues.get(cq.id)?.context == context, "a foreign queue");
        }
        require!(cap.max_send_wr <= nic.max_qp_wr, "it is beyond max_qp_wr");
        require!(cap.max_send_sge <= nic.max_sge, "it is beyond max_sge");
        if cap.max_inline_data > nic.max_inline {
            return Err(Refusal::Errno(libc::EINVAL));
        }
        let id = state.pairs.next_id();
        let number = FIRST_NUMBER + id as u32;
        let raw = sys::Qp { qp_context: init.qp_context, qp_num: number, ..Default::default() };
        let made = pd.child(id, raw);
        state.domains.hold(pd.id);
        state.receive_queues.hold(srq.id);
        [send_cq, recv_cq].iter().for_each(|cq| state.completion_queues.hold(cq.id));
        state.pairs.add(Pair {
            context,
            device: state.contexts[context].device,
            domain: pd.id,
            number,
            element: made as usize,
            send_cq: send_cq.id,
            recv_cq: recv_cq.id,
            srq: srq.id,
            is_datagram: init.qp_type == sys::QPT_UD,
            signals_all: init.sq_sig_all != 0,
            attr: sys::QpAttr { cap, ..Default::default() },
            ..Default::default()
        });
        Ok(made)
    })
}

/// The queue pair's completions go with it, receives included.
pub(super) extern "C" fn destroy_qp(qp: &Object<sys::Qp>) -> c_int {
    let errno = qp.call("destroy_qp", |state| {
        state.pairs.get(qp.id)?;
        state.land(qp.id);
        state.busy.remove(&qp.id);
        let pair = state.pairs.remove(qp.id)?;
        state.domains.let_go(pair.domain);
        state.receive_queues.let_go(pair.srq);
        for cq in [pair.send_cq, pair.recv_cq] {
            state.completion_queues.let_go(cq);
            state.completion_queues[cq].entries.retain(|entry| entry.pair != qp.id);
        }
        state.contexts[pair.context].retain_events(|event| event.1 != pair.element);
        Ok(())
    });
    retire_events(qp);
    errno
}
