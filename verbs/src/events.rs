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

/// Something that has happened to a whole device or its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// The port has gone down.
    PortDown,
    /// The port has come up.
    PortUp,
    /// Nothing on the device works any more, for this reason.
    Failed(&'static str),
}

impl Device {
    /// A descriptor that is readable when [`read_events`](Self::read_events) has work.
    pub fn event_descriptor(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.handle.context).async_fd }
    }

    /// Reads every waiting event, and passes it on to the links that it concerns. Returns those that
    /// concern them all.
    pub fn read_events(&self) -> Vec<DeviceEvent> {
        let mut news = Vec::new();
        let library = self.library();
        let mut event = sys::AsyncEvent::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (library.ibv_get_async_event)(self.handle.context, &mut event) } == 0 {
            news.extend(self.note(&event));
            // SAFETY: this event has not been acknowledged.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
        }
        news
    }

    fn note(&self, event: &sys::AsyncEvent) -> Option<DeviceEvent> {
        // SAFETY: only called for events whose element is a queue pair. Destroying it waits for
        // our acknowledgement, and its signals outlive it.
        let signals =
            || unsafe { &*(*event.element.cast::<sys::Qp>()).qp_context.cast::<Signals>() };
        // The element is a union, whose other member is a port's number.
        let port = || (event.element as usize).to_ne_bytes().first_chunk().copied();
        let is_our_port = || port().map(u32::from_ne_bytes) == Some(self.port.number.into());
        let fail = |reason| self.broken.set(reason).ok().map(|()| DeviceEvent::Failed(reason));
        let news = match event.event_type {
            sys::EVENT_QP_LAST_WQE_REACHED => {
                signals().last_receive.store(true, Ordering::Release);
                signals().failed.store(true, Ordering::Release);
                None
            }
            sys::EVENT_QP_FATAL | sys::EVENT_QP_REQ_ERR | sys::EVENT_QP_ACCESS_ERR => {
                signals().failed.store(true, Ordering::Release);
                None
            }
            sys::EVENT_CQ_ERR => fail("a completion queue failed"),
            sys::EVENT_SRQ_ERR => fail("a shared receive queue failed"),
            sys::EVENT_DEVICE_FATAL => fail("the RDMA device failed"),
            sys::EVENT_PORT_ERR => return is_our_port().then_some(DeviceEvent::PortDown),
            sys::EVENT_PORT_ACTIVE => return is_our_port().then_some(DeviceEvent::PortUp),
            _ => return None,
        };
        self.alarms.fetch_add(1, Ordering::Release);
        news
    }
}
