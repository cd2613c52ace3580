//! Completion channels. An armed queue raises one event, at the next completion that is added to it.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use super::state::{Id, Refusal, State, require};
use super::sys;
use super::table::{Made, Object};

pub(super) struct Channel {
    context: Id,
    /// An eventfd, readable while there are events. Where nobody can sleep, all channels have the same.
    bell: Arc<OwnedFd>,
    /// The queue that each event is about.
    pub(super) events: VecDeque<usize>,
}

impl Channel {
    pub(super) fn raise(&mut self, queue: usize) {
        self.events.push_back(queue);
        // SAFETY: it takes no pointer.
        unsafe { libc::eventfd_write(self.bell.as_raw_fd(), 1) };
    }
}

fn new_bell(state: &mut State) -> Result<Arc<OwnedFd>, Refusal> {
    if let Some(bell) = &state.common_bell {
        return Ok(Arc::clone(bell));
    }
    // SAFETY: it takes no pointer.
    let raw = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
    // SAFETY: the descriptor is new.
    let bell = (raw >= 0).then(|| Arc::new(unsafe { OwnedFd::from_raw_fd(raw) }));
    state.common_bell = bell.clone().filter(|_| !state.has_thread);
    bell.ok_or(Refusal::Errno(libc::EMFILE))
}

pub(super) extern "C" fn create(context: &Object<sys::Context>) -> Made<sys::CompChannel> {
    context.make("create_comp_channel", |state| {
        state.contexts.get(context.id)?;
        let bell = new_bell(state)?;
        let raw = sys::CompChannel { fd: bell.as_raw_fd(), ..Default::default() };
        state.contexts.hold(context.id);
        let channel = Channel { context: context.id, bell, events: VecDeque::new() };
        Ok(context.child(state.channels.add(channel), raw))
    })
}

pub(super) extern "C" fn destroy(channel: &Object<sys::CompChannel>) -> c_int {
    channel.call("destroy_comp_channel", |state| {
        state.check_unused(state.channels.is_held(channel.id))?;
        let context = state.channels.remove(channel.id)?.context;
        state.contexts.let_go(context);
        state.common_bell.take_if(|bell| Arc::strong_count(bell) == 1);
        Ok(())
    })
}

pub(super) extern "C" fn req_notify_cq(cq: &Object<sys::Cq>, solicited_only: c_int) -> c_int {
    cq.call("req_notify_cq", |state| {
        let queue = state.completion_queues.get(cq.id)?;
        require!(solicited_only == 0 && queue.channel.is_some(), "no event could come");
        queue.is_armed = true;
        Ok(())
    })
}

pub(super) extern "C" fn get_event(
    channel: &Object<sys::CompChannel>,
    cq: &mut usize,
    _cq_context: &mut *mut c_void,
) -> c_int {
    let errno = channel.call("get_cq_event", |state| {
        // SAFETY: it takes no pointer.
        let flags = unsafe { libc::fcntl(channel.raw.fd, libc::F_GETFL) };
        require!(flags & libc::O_NONBLOCK != 0, "the call could block");
        let events = &mut state.channels.get(channel.id)?.events;
        *cq = events.pop_front().ok_or(Refusal::Errno(libc::EAGAIN))?;
        if events.is_empty() {
            // SAFETY: the count is valid for the write.
            unsafe { libc::eventfd_read(channel.raw.fd, &mut 0) };
        }
        state.unacknowledged.push(*cq);
        Ok(())
    });
    -c_int::from(errno != 0)
}

pub(super) extern "C" fn ack_events(cq: &Object<sys::Cq>, count: u32) {
    let element = std::ptr::from_ref(cq).addr();
    cq.call("ack_cq_events", |state| {
        for _ in 0..count {
            let index = state.unacknowledged.iter().position(|&it| it == element);
            require!(index.is_some(), "no such event was read");
            index.map(|index| state.unacknowledged.swap_remove(index));
        }
        Ok(())
    });
}
