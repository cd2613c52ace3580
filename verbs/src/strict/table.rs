//! The C objects that the strict NIC hands out, and its table of functions.
//!
//! The verbs are written with references, which have the ABI of the pointers in the table.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::state::{Answer, Id, State};
use super::{Network, channels, connect, datagrams, devices, memory, posting, queues};
use crate::{Library, sys};

/// The verbs that [`Network::fail`] can make fail.
pub const FALLIBLE_VERBS: &[&str] = &[
    "get_device_list",
    "open_device",
    "close_device",
    "query_device",
    "query_port",
    "query_gid",
    "get_async_event",
    "alloc_pd",
    "dealloc_pd",
    "alloc_td",
    "dealloc_td",
    "alloc_parent_domain",
    "reg_mr",
    "reg_dmabuf_mr",
    "dereg_mr",
    "create_comp_channel",
    "create_cq",
    "destroy_cq",
    "create_srq",
    "destroy_srq",
    "create_qp",
    "modify_qp",
    "destroy_qp",
    "post_send",
    "post_srq_recv",
    "poll_cq",
];

/// What a table lists: a network's devices, or one of them.
type View = (Network, Option<usize>);

/// By the address of the table.
static VIEWS: Mutex<BTreeMap<usize, View>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Listing devices has no argument that could name a network.
    pub(super) static LISTING: Cell<Option<View>> = const { Cell::new(None) };
}

pub(super) fn enrol(library: &'static Library, network: Network, device: Option<usize>) {
    let mut views = VIEWS.lock().unwrap_or_else(PoisonError::into_inner);
    views.insert(std::ptr::from_ref(library).addr(), (network, device));
}

/// Says through which table this thread will next list devices.
pub(crate) fn about_to_list(library: &Library) {
    let views = VIEWS.lock().unwrap_or_else(PoisonError::into_inner);
    LISTING.set(views.get(&std::ptr::from_ref(library).addr()).copied());
}

/// A C object, followed by what only we read.
#[repr(C)]
pub(super) struct Object<T> {
    pub(super) raw: T,
    pub(super) network: Network,
    pub(super) id: Id,
    /// Set while a thread is inside the object's thread domain, if it has one.
    pub(super) occupied: Option<&'static AtomicBool>,
}

pub(super) type Made<T> = *mut Object<T>;

impl<T> Object<T> {
    /// Makes an object on the same network, and in the same thread domain.
    pub(super) fn child<U>(&self, id: Id, raw: U) -> Made<U> {
        Box::into_raw(Box::new(Object { raw, network: self.network, id, occupied: self.occupied }))
    }

    /// Runs a verb that returns zero or an `errno`.
    pub(super) fn call(&self, verb: &str, body: impl FnOnce(&mut State) -> Answer) -> c_int {
        run(self.network, verb, body).err().unwrap_or(0)
    }

    /// Runs a verb that returns an object, or null.
    pub(super) fn make<U>(
        &self,
        verb: &str,
        body: impl FnOnce(&mut State) -> Answer<*mut U>,
    ) -> *mut U {
        run(self.network, verb, body).unwrap_or(std::ptr::null_mut())
    }

    /// Runs what a driver would run without a lock.
    pub(super) fn alone<R>(&self, body: impl FnOnce() -> R) -> R {
        let Some(occupied) = self.occupied else { return body() };
        if occupied.swap(true, Ordering::Acquire) {
            self.network.lock().violate("two threads are in one thread domain".into());
        }
        let result = body();
        occupied.store(false, Ordering::Release);
        result
    }
}

/// Runs a verb under the network's lock. A failure sets `errno` too.
pub(super) fn run<R>(
    network: Network,
    verb: &str,
    body: impl FnOnce(&mut State) -> Answer<R>,
) -> Result<R, c_int> {
    let mut state = network.lock();
    let answer = state.admit(verb).and_then(|()| body(&mut state));
    let answer = answer.map_err(|refusal| state.refuse(verb, refusal));
    drop(state);
    // SAFETY: the location is this thread's.
    answer.inspect_err(|&errno| unsafe { *libc::__errno_location() = errno })
}

macro_rules! entry {
    ($function:path) => {{
        #[allow(clippy::missing_transmute_annotations, reason = "the field gives the type")]
        // SAFETY: the function has the entry's signature, but for references in place of pointers.
        // Every object that it is given is one of ours, which starts with the C object.
        let entry = unsafe { std::mem::transmute($function as *const ()) };
        entry
    }};
}

pub(super) fn library() -> Library {
    Library {
        ibv_fork_init: devices::fork_init,
        ibv_get_device_list: entry!(devices::get_device_list),
        ibv_free_device_list: entry!(devices::free_device_list),
        ibv_open_device: entry!(devices::open_device),
        ibv_close_device: entry!(devices::close_device),
        ibv_query_device: entry!(devices::query_device),
        ibv_query_port: entry!(devices::query_port),
        ibv_query_gid: entry!(devices::query_gid),
        ibv_get_async_event: entry!(devices::get_async_event),
        ibv_ack_async_event: entry!(devices::ack_async_event),
        ibv_alloc_pd: entry!(memory::alloc_pd),
        ibv_dealloc_pd: entry!(memory::dealloc_pd),
        ibv_reg_mr: entry!(memory::reg_mr),
        ibv_dereg_mr: entry!(memory::dereg_mr),
        ibv_create_comp_channel: entry!(channels::create),
        ibv_destroy_comp_channel: entry!(channels::destroy),
        ibv_get_cq_event: entry!(channels::get_event),
        ibv_ack_cq_events: entry!(channels::ack_events),
        ibv_create_cq: entry!(queues::create_cq),
        ibv_destroy_cq: entry!(queues::destroy_cq),
        ibv_create_srq: entry!(queues::create_srq),
        ibv_destroy_srq: entry!(queues::destroy_srq),
        ibv_create_qp: entry!(queues::create_qp),
        ibv_modify_qp: entry!(connect::modify_qp),
        ibv_query_qp: entry!(connect::query_qp),
        ibv_destroy_qp: entry!(queues::destroy_qp),
        ibv_create_ah: entry!(datagrams::create_ah),
        ibv_destroy_ah: entry!(datagrams::destroy_ah),
        ibv_wc_status_str: posting::wc_status_str,
        _ibv_query_gid_ex: entry!(devices::query_gid_ex),
        ibv_is_fork_initialized: None,
        ibv_reg_dmabuf_mr: entry!(memory::reg_dmabuf_mr),
    }
}

pub(super) fn ops() -> sys::Ops {
    sys::Ops {
        poll_cq: entry!(posting::poll_cq),
        req_notify_cq: entry!(channels::req_notify_cq),
        post_send: entry!(posting::post_send),
        post_srq_recv: entry!(posting::post_srq_recv),
        ..Default::default()
    }
}

pub(super) fn extensions() -> sys::Extensions {
    sys::Extensions {
        alloc_parent_domain: entry!(memory::alloc_parent_domain),
        alloc_td: entry!(memory::alloc_td),
        dealloc_td: entry!(memory::dealloc_td),
        sz: size_of::<sys::Extensions>() + size_of::<sys::Context>(),
        ..Default::default()
    }
}
