//! The device's asynchronous events. Any thread may read them; each is acknowledged at once.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Device, sys};

/// What events have said about one queue pair, which points here from its `qp_context`.
#[derive(Default)]
pub(crate) struct Signals {
    pub(crate) failed: AtomicBool,
    /// It will take no more buffers from the shared receive queue.
    pub(crate) last_receive: AtomicBool,
}

impl Device {
    /// A descriptor that is readable when [`read_events`](Self::read_events) has work.
    pub fn event_descriptor(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.handle.context).async_fd }
    }

    /// Reads every waiting event, and passes it on to the contexts that it concerns.
    pub fn read_events(&self) {
        let library = self.library();
        let mut event = sys::AsyncEvent::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (library.ibv_get_async_event)(self.handle.context, &mut event) } == 0 {
            self.note(&event);
            // SAFETY: this event has not been acknowledged.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
        }
    }

    fn note(&self, event: &sys::AsyncEvent) {
        // SAFETY: only called for events whose element is a queue pair. Destroying it waits for
        // our acknowledgement, and its signals outlive it.
        let signals =
            || unsafe { &*(*event.element.cast::<sys::Qp>()).qp_context.cast::<Signals>() };
        let device = &self.handle.name;
        match event.event_type {
            sys::EVENT_QP_LAST_WQE_REACHED => {
                signals().last_receive.store(true, Ordering::Release);
                signals().failed.store(true, Ordering::Release);
            }
            sys::EVENT_QP_FATAL | sys::EVENT_QP_REQ_ERR | sys::EVENT_QP_ACCESS_ERR => {
                signals().failed.store(true, Ordering::Release);
            }
            sys::EVENT_CQ_ERR => _ = self.broken.set("a completion queue failed"),
            sys::EVENT_SRQ_ERR => _ = self.broken.set("a shared receive queue failed"),
            sys::EVENT_DEVICE_FATAL => _ = self.broken.set("the RDMA device failed"),
            sys::EVENT_PORT_ERR => return tracing::warn!(device, "an RDMA port went down"),
            sys::EVENT_PORT_ACTIVE => return tracing::info!(device, "an RDMA port came up"),
            _ => return,
        }
        self.alarms.fetch_add(1, Ordering::Release);
    }
}
