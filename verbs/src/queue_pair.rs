//! Making, connecting and destroying an RC queue pair.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use weftline_transport::Remote;

use crate::bare::Key;
use crate::error::status;
use crate::events::Signals;
use crate::queues::NewPair;
use crate::{Error, Queues, Route, sys};

const SEND_DEPTH: i32 = 256;
/// Seven means "for ever" to Soft-RoCE.
const RETRIES: u8 = 6;
/// For ever: credits make it rare, and liveness ends a wait on a dead peer.
const NOT_READY_RETRIES: u8 = 7;
/// 0.64 ms.
const NOT_READY_DELAY: u8 = 12;
const PSN_MASK: u32 = 0xff_ffff;

/// What the other end needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offer {
    number: u32,
    first_psn: u32,
    gid: [u8; 16],
    /// How many reads it can serve at once, and how many it can issue.
    reads_served: u8,
    reads_issued: u8,
    /// The address and key of its beacon.
    beacon: (u64, u32),
}

impl Offer {
    /// The offer of another program, which serves `reads_served` reads and may issue `reads_issued`.
    pub(crate) fn foreign(key: &Key, reads_issued: u8) -> Self {
        let Key { number, first_psn, reads: reads_served, .. } = *key;
        let gid = key.gid.unwrap_or_default();
        Self { number, first_psn, gid, reads_served, reads_issued, beacon: (0, 0) }
    }

    pub(crate) fn first_psn(&self) -> u32 {
        self.first_psn
    }

    /// How many reads it can both serve and issue.
    pub(crate) fn reads(&self) -> u8 {
        self.reads_served.min(self.reads_issued)
    }
}

/// An RC queue pair on a context's [`Queues`].
pub struct QueuePair {
    /// Null once destroyed.
    pub(crate) raw: *mut sys::Qp,
    pub(crate) depth: usize,
    pub(crate) inline_len: usize,
    pub(crate) signals: Arc<Signals>,
    pub(crate) queues: Arc<Queues>,
    /// The other end's beacon, once connected.
    pub(crate) beacon: Remote,
    pub(crate) route: Route,
    offer: Offer,
}

// SAFETY: a queue pair may move between threads, and is used through `&mut self`.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Makes a queue pair that is not yet connected.
    pub fn new(queues: &Arc<Queues>, route: Route) -> Result<Self, Error> {
        let depth = SEND_DEPTH.min(queues.device.handle.limits.max_qp_wr) as u32;
        Self::with(queues, route, depth, None)
    }

    /// The same, with room for `depth` sends. With a Q_Key it is a UD one, and ready at once.
    pub(crate) fn with(
        queues: &Arc<Queues>,
        route: Route,
        depth: u32,
        queue_key: Option<u32>,
    ) -> Result<Self, Error> {
        let device = &queues.device;
        let limits = &device.handle.limits;
        let kind = if queue_key.is_some() { sys::QPT_UD } else { sys::QPT_RC };
        let NewPair { raw, number, inline_len, signals } =
            queues.create_pair(kind, depth).map_err(device.handle.failed("make a queue pair"))?;
        let offer = Offer {
            number,
            first_psn: getrandom::u32().unwrap_or_default() & PSN_MASK,
            gid: route.gid.raw,
            beacon: (queues.beacon.remote().address, queues.beacon.remote().key),
            reads_served: limits.max_qp_rd_atom.clamp(0, 128) as u8,
            reads_issued: limits
                .max_qp_init_rd_atom
                .clamp(0, device.tuning.outstanding_reads.into()) as u8,
        };
        queues.pairs.fetch_add(1, Ordering::Relaxed);
        let queues = Arc::clone(queues);
        let mut pair = Self {
            raw,
            depth: depth as usize,
            inline_len,
            signals,
            queues,
            beacon: Remote::default(),
            route,
            offer,
        };
        let atomics = if route.atomics { sys::ACCESS_REMOTE_ATOMIC } else { 0 };
        let attr = sys::QpAttr {
            qp_state: sys::QPS_INIT,
            port_num: device.port.number,
            pkey_index: device.tuning.partition_index,
            qp_access_flags: sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE | atomics,
            ..Default::default()
        };
        let place = sys::QP_PKEY_INDEX | sys::QP_PORT;
        if let Some(qkey) = queue_key {
            pair.modify(sys::QpAttr { qkey, ..attr }, place | sys::QP_QKEY)?;
            pair.modify(sys::QpAttr { qp_state: sys::QPS_RTR, ..attr }, 0)?;
            pair.modify(sys::QpAttr { qp_state: sys::QPS_RTS, ..attr }, sys::QP_SQ_PSN)?;
        } else {
            pair.modify(attr, place | sys::QP_ACCESS_FLAGS)?;
        }
        Ok(pair)
    }

    /// What to tell the other end.
    pub fn offer(&self) -> Offer {
        self.offer
    }

    /// The route that it was made for.
    pub fn route(&self) -> Route {
        self.route
    }

    pub(crate) fn number(&self) -> u32 {
        self.offer.number
    }

    /// Connects to the other end. Send nothing until it has done the same.
    pub fn connect(&mut self, peer: &Offer) -> Result<(), Error> {
        let route = self.route;
        self.beacon = Remote { address: peer.beacon.0, key: peer.beacon.1 };
        let (tuning, port) = (self.queues.device.tuning, self.queues.device.port.number);
        let gids = route.needs_grh.then_some((route.gid.index, peer.gid));
        let receive = sys::QpAttr {
            qp_state: sys::QPS_RTR,
            path_mtu: route.mtu.ilog2() - 7,
            dest_qp_num: peer.number & PSN_MASK,
            rq_psn: peer.first_psn & PSN_MASK,
            max_dest_rd_atomic: self.offer.reads_served.min(peer.reads_issued),
            min_rnr_timer: NOT_READY_DELAY,
            ah_attr: tuning.path(port, route.remote_lid, gids),
            ..Default::default()
        };
        let path = sys::QP_AV | sys::QP_PATH_MTU | sys::QP_DEST_QPN | sys::QP_RQ_PSN;
        self.modify(receive, path | sys::QP_MAX_DEST_RD_ATOMIC | sys::QP_MIN_RNR_TIMER)?;
        let send = sys::QpAttr {
            qp_state: sys::QPS_RTS,
            sq_psn: self.offer.first_psn,
            timeout: tuning.retry_exponent(),
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: self.offer.reads_issued.min(peer.reads_served),
            ..Default::default()
        };
        let retries = sys::QP_TIMEOUT | sys::QP_RETRY_CNT | sys::QP_RNR_RETRY;
        self.modify(send, retries | sys::QP_SQ_PSN | sys::QP_MAX_QP_RD_ATOMIC)
    }

    /// Stops all traffic. Outstanding requests complete with errors.
    pub(crate) fn fail(&mut self) -> Result<(), Error> {
        self.modify(sys::QpAttr { qp_state: sys::QPS_ERR, ..Default::default() }, 0)
    }

    fn modify(&mut self, mut attr: sys::QpAttr, mask: u32) -> Result<(), Error> {
        let device = &self.queues.device;
        let mask = (mask | sys::QP_STATE) as _;
        // SAFETY: the queue pair is live: only a link that is being dropped destroys it early.
        status(unsafe { (device.library().ibv_modify_qp)(self.raw, &mut attr, mask) })
            .map_err(device.handle.failed("connect a queue pair"))
    }

    /// Returns whether the queue pair is gone, after which the NIC touches no memory for it.
    pub(crate) fn destroy(&mut self) -> bool {
        let destroy = self.queues.device.library().ibv_destroy_qp;
        // SAFETY: the queue pair is live, and is forgotten once destroyed.
        if !self.raw.is_null() && unsafe { destroy(self.raw) } == 0 {
            self.raw = std::ptr::null_mut();
            self.queues.pairs.fetch_sub(1, Ordering::Relaxed);
        }
        self.raw.is_null()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.destroy() {
            // Events and completions can still name these.
            std::mem::forget((Arc::clone(&self.signals), Arc::clone(&self.queues)));
        }
    }
}
