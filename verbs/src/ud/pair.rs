//! Making, restarting and destroying a UD queue pair.

use std::sync::Arc;

use crate::error::status;
use crate::events::Signals;
use crate::queues::NewPair;
use crate::{Error, Queues, sys};

pub(super) struct Pair {
    /// Null once destroyed.
    pub(super) raw: *mut sys::Qp,
    pub(super) number: u32,
    /// The Q_Key that it sends with, and takes.
    pub(super) key: u32,
    pub(super) inline_len: usize,
    pub(super) signals: Arc<Signals>,
    pub(super) queues: Arc<Queues>,
}

impl Pair {
    pub(super) fn new(queues: Arc<Queues>, depth: usize, key: u32) -> Result<Self, Error> {
        let NewPair { raw, number, inline_len, signals } = queues
            .create_pair(sys::QPT_UD, depth as u32)
            .map_err(queues.device.handle.failed("make a datagram queue pair"))?;
        Ok(Self { raw, number, key, inline_len, signals, queues })
    }

    /// Takes it from the reset state to where it sends and receives.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        self.enter(sys::QPS_INIT)?;
        self.enter(sys::QPS_RTR)?;
        self.enter(sys::QPS_RTS)
    }

    pub(super) fn enter(&mut self, qp_state: u32) -> Result<(), Error> {
        let device = &self.queues.device;
        let (port_num, pkey_index) = (device.port.number, device.tuning.partition_index);
        let mut attr =
            sys::QpAttr { qp_state, port_num, pkey_index, qkey: self.key, ..Default::default() };
        let mask = match qp_state {
            sys::QPS_INIT => sys::QP_STATE | sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_QKEY,
            sys::QPS_RTS => sys::QP_STATE | sys::QP_SQ_PSN,
            _ => sys::QP_STATE,
        };
        // SAFETY: the queue pair is live: only a port that is being dropped destroys it early.
        status(unsafe { (device.library().ibv_modify_qp)(self.raw, &mut attr, mask as _) })
            .map_err(device.handle.failed("start a datagram queue pair"))
    }

    /// Whether the driver says that it can send and receive.
    pub(super) fn is_working(&self) -> bool {
        let (mut attr, mut made_with) = Default::default();
        let query = self.queues.device.library().ibv_query_qp;
        // SAFETY: as in `enter`.
        let code = unsafe { query(self.raw, &mut attr, sys::QP_STATE as _, &mut made_with) };
        code == 0 && attr.qp_state == sys::QPS_RTS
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
