//! What a context's queue pairs share: a completion queue, a receive queue and a thread domain.

use std::ffi::c_void;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::beacon::Beacon;
use crate::error::{created, status};
use crate::events::Signals;
use crate::{Device, Error, sys};

/// The largest inline size cannot be queried, so these are tried in turn after the limit.
const INLINE_SIZES: [u32; 4] = [512, 256, 96, 0];

/// A queue pair in the reset state. Its owner must keep `signals` until it has destroyed it.
pub(crate) struct NewPair {
    pub(crate) raw: *mut sys::Qp,
    pub(crate) number: u32,
    pub(crate) inline_len: usize,
    pub(crate) signals: Arc<Signals>,
}

/// One context's queues. The control thread holds them too, but only to make queue pairs.
pub struct Queues {
    pub(crate) cq: *mut sys::Cq,
    channel: *mut sys::CompChannel,
    pub(crate) srq: *mut sys::Srq,
    /// The parent domain of `thread_domain` where the driver has them, else the device's domain.
    pub(crate) pd: *mut sys::Pd,
    thread_domain: *mut c_void,
    pub(crate) poll_cq: sys::PollCq,
    pub(crate) post_send: sys::PostSend,
    pub(crate) post_srq_recv: sys::PostSrqRecv,
    pub(crate) beacon: Beacon,
    pub(crate) pairs: AtomicUsize,
    pub(crate) device: Arc<Device>,
}

// SAFETY: making and destroying queue pairs is thread-safe. Only the `Rc`, `Ud` or `Probe` that
// made the queues posts to them or polls them, through `&mut self`.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Sync for Queues {}

impl Queues {
    pub(crate) fn new(
        device: &Arc<Device>,
        completions: usize,
        receives: usize,
    ) -> Result<Arc<Self>, Error> {
        let (library, handle) = (device.library(), &device.handle);
        // SAFETY: the context is open.
        let ops = unsafe { (*handle.context).ops };
        let (Some(poll_cq), Some(post_send), Some(post_srq_recv)) =
            (ops.poll_cq, ops.post_send, ops.post_srq_recv)
        else {
            return Err(Error::NoPath(format!("{}'s driver lacks RC verbs; use TCP", handle.name)));
        };
        let mut queues = Self {
            cq: null_mut(),
            channel: null_mut(),
            srq: null_mut(),
            pd: device.pd,
            thread_domain: null_mut(),
            poll_cq,
            post_send,
            post_srq_recv,
            beacon: Beacon::new(device)?,
            pairs: AtomicUsize::new(0),
            device: Arc::clone(device),
        };
        queues.enter_thread_domain();
        // SAFETY: the context is open.
        queues.channel = created(unsafe { (library.ibv_create_comp_channel)(handle.context) })
            .map_err(handle.failed("make a completion channel"))?;
        // SAFETY: the channel is live, and owns the descriptor.
        status(unsafe { libc::fcntl((*queues.channel).fd, libc::F_SETFL, libc::O_NONBLOCK) })
            .map_err(handle.failed("watch completions"))?;
        // SAFETY: the context is open, and the channel is live.
        let cq = unsafe {
            (library.ibv_create_cq)(handle.context, completions as _, null_mut(), queues.channel, 0)
        };
        queues.cq = created(cq).map_err(handle.failed("make a completion queue"))?;
        let attr = sys::SrqAttr { max_wr: receives as u32, max_sge: 1, srq_limit: 0 };
        let mut init = sys::SrqInitAttr { srq_context: null_mut(), attr };
        // SAFETY: the domain is live.
        queues.srq = created(unsafe { (library.ibv_create_srq)(queues.pd, &mut init) })
            .map_err(handle.failed("make a shared receive queue"))?;
        Ok(Arc::new(queues))
    }

    /// How many RC queue pairs are on them.
    pub fn pairs(&self) -> usize {
        self.pairs.load(Ordering::Relaxed)
    }

    /// Takes the channel's events, and asks for one at the next completion. Poll once more before
    /// waiting, since a completion that is already in the queue raises none.
    pub(crate) fn arm(&self) -> io::Result<BorrowedFd<'_>> {
        let (library, mut cq, mut cq_context) = (self.device.library(), null_mut(), null_mut());
        // SAFETY: the context, the queue and its channel are live, and the channel's descriptor does not
        // block. Each event is acknowledged once.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel, &mut cq, &mut cq_context) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
            let notify = (*self.device.handle.context).ops.req_notify_cq;
            status(notify.ok_or(io::ErrorKind::Unsupported)?(self.cq, 0))?;
            Ok(BorrowedFd::borrow_raw((*self.channel).fd))
        }
    }

    /// Makes a queue pair on them, with room for `depth` sends.
    pub(crate) fn create_pair(&self, qp_type: u32, depth: u32) -> io::Result<NewPair> {
        let signals = Arc::<Signals>::default();
        let create = |max_inline_data| {
            let mut init = sys::QpInitAttr {
                qp_context: Arc::as_ptr(&signals).cast_mut().cast(),
                send_cq: self.cq,
                recv_cq: self.cq,
                srq: self.srq,
                cap: sys::QpCap {
                    max_send_wr: depth,
                    max_send_sge: 1,
                    max_inline_data,
                    ..Default::default()
                },
                qp_type,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are live.
            created(unsafe { (self.device.library().ibv_create_qp)(self.pd, &mut init) })
                .map(|raw| (raw, max_inline_data as usize))
        };
        let most = self.device.tuning.inline_limit.min(1 << 16) as u32;
        let smaller = INLINE_SIZES.into_iter().filter(|&size| size < most);
        let (raw, inline_len) =
            smaller.fold(create(most), |made, size| made.or_else(|_| create(size)))?;
        // SAFETY: it was just made.
        Ok(NewPair { raw, number: unsafe { (*raw).qp_num }, inline_len, signals })
    }

    fn extensions(&self) -> Option<&sys::Extensions> {
        let context = self.device.handle.context;
        // SAFETY: as `verbs_get_ctx_op` does: an extended context says so, and follows a word
        // that gives the size of the table that ends with it.
        unsafe {
            let needed = size_of::<sys::Extensions>() + size_of::<sys::Context>();
            ((*context).abi_compat == usize::MAX && *context.cast::<usize>().sub(1) >= needed)
                .then(|| &*context.cast::<sys::Extensions>().sub(1))
        }
    }

    /// Lets the driver post without a lock. A driver without thread domains works all the same.
    fn enter_thread_domain(&mut self) {
        let Some(&sys::Extensions {
            alloc_td: Some(alloc_td),
            alloc_parent_domain: Some(alloc_parent_domain),
            ..
        }) = self.extensions()
        else {
            return;
        };
        let context = self.device.handle.context;
        // SAFETY: the context is open, and the attributes are one empty mask.
        self.thread_domain = unsafe { alloc_td(context, &mut 0) };
        if !self.thread_domain.is_null() {
            let (pd, td) = (self.device.pd, self.thread_domain);
            let mut attr = sys::ParentDomainInitAttr { pd, td, ..Default::default() };
            // SAFETY: both domains are live.
            self.pd = created(unsafe { alloc_parent_domain(context, &mut attr) }).unwrap_or(pd);
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        let library = self.device.library();
        let dealloc_td = self.extensions().and_then(|table| table.dealloc_td);
        // SAFETY: each queue pair holds the queues, so none is left. Each object goes before the
        // one that it was made from.
        unsafe {
            if !self.srq.is_null() {
                (library.ibv_destroy_srq)(self.srq);
            }
            if !self.cq.is_null() {
                (library.ibv_destroy_cq)(self.cq);
            }
            if !self.channel.is_null() {
                (library.ibv_destroy_comp_channel)(self.channel);
            }
            if self.pd != self.device.pd {
                (library.ibv_dealloc_pd)(self.pd);
            }
            if let Some(dealloc_td) = dealloc_td.filter(|_| !self.thread_domain.is_null()) {
                dealloc_td(self.thread_domain);
            }
        }
    }
}
