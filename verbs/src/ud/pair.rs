//! Making, restarting and destroying a UD queue pair.

use std::sync::Arc;

use crate::error::{created, status};
use crate::events::Signals;
use crate::queue_pair::INLINE_SIZES;
use crate::{Error, Queues, sys};

/// Every port's Q_Key. One with the high bit set would need privilege.
pub(super) const QKEY: u32 = 0x5745_4654;

pub(super) struct Pair {
    /// Null once destroyed.
    pub(super) raw: *mut sys::Qp,
    pub(super) number: u32,
    pub(super) inline_len: usize,
    pub(super) signals: Arc<Signals>,
    pub(super) queues: Arc<Queues>,
}

impl Pair {
    pub(super) fn new(queues: Arc<Queues>, depth: usize) -> Result<Self, Error> {
        let (device, signals) = (&queues.device, Arc::<Signals>::default());
        let create = |max_inline_data| {
            let mut init = sys::QpInitAttr {
                qp_context: Arc::as_ptr(&signals).cast_mut().cast(),
                send_cq: queues.cq,
                recv_cq: queues.cq,
                srq: queues.srq,
                cap: sys::QpCap {
                    max_send_wr: depth as u32,
                    max_send_sge: 1,
                    max_inline_data,
                    ..Default::default()
                },
                qp_type: sys::QPT_UD,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are live.
            created(unsafe { (device.library().ibv_create_qp)(queues.pd, &mut init) })
                .map(|raw| (raw, max_inline_data as usize))
        };
        let (raw, inline_len) = INLINE_SIZES[1..]
            .iter()
            .fold(create(INLINE_SIZES[0]), |made, &size| made.or_else(|_| create(size)))
            .map_err(device.handle.failed("make a datagram queue pair"))?;
        // SAFETY: it was just made.
        let number = unsafe { (*raw).qp_num };
        Ok(Self { raw, number, inline_len, signals, queues })
    }

    /// Takes it from the reset state to where it sends and receives.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        self.enter(sys::QPS_INIT)?;
        self.enter(sys::QPS_RTR)?;
        self.enter(sys::QPS_RTS)
    }

    pub(super) fn enter(&mut self, qp_state: u32) -> Result<(), Error> {
        let device = &self.queues.device;
        let port_num = device.port.number;
        let mut attr = sys::QpAttr { qp_state, port_num, qkey: QKEY, ..Default::default() };
        let mask = match qp_state {
            sys::QPS_INIT => sys::QP_STATE | sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_QKEY,
            sys::QPS_RTS => sys::QP_STATE | sys::QP_SQ_PSN,
            _ => sys::QP_STATE,
        };
        // SAFETY: the queue pair is live: only a port that is being dropped destroys it early.
        status(unsafe { (device.library().ibv_modify_qp)(self.raw, &mut attr, mask as _) })
            .map_err(device.handle.failed("start a datagram queue pair"))
    }

    /// Returns whether the queue pair is gone, after which the NIC touches no memory for it.
    pub(super) fn destroy(&mut self) -> bool {
        let destroy = self.queues.device.library().ibv_destroy_qp;
        // SAFETY: the queue pair is live, and is forgotten once destroyed.
        if !self.raw.is_null() && unsafe { destroy(self.raw) } == 0 {
            self.raw = std::ptr::null_mut();
        }
        self.raw.is_null()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if !self.destroy() {
            // Events and completions can still name these.
            std::mem::forget((Arc::clone(&self.signals), Arc::clone(&self.queues)));
        }
    }
}
