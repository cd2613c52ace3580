//! A queue pair's states, and whether its packets reach the other end.

use std::ffi::c_int;

use super::queues::FIRST_NUMBER;
use super::state::{Answer, Id, State, require};
use super::table::Object;
use super::{Atomics, Nic};
use crate::sys::{self, *};

pub(super) const MOST_24_BITS: u32 = 0xff_ffff;
const TO_INIT: u32 = QP_PKEY_INDEX | QP_PORT | QP_ACCESS_FLAGS;
const TO_RTR: u32 =
    QP_AV | QP_PATH_MTU | QP_DEST_QPN | QP_RQ_PSN | QP_MAX_DEST_RD_ATOMIC | QP_MIN_RNR_TIMER;
const TO_RTS: u32 = QP_SQ_PSN | QP_TIMEOUT | QP_RETRY_CNT | QP_RNR_RETRY | QP_MAX_QP_RD_ATOMIC;

/// It gives only the state, which is all that may be asked for.
pub(super) extern "C" fn query_qp(
    qp: &Object<sys::Qp>,
    attr: &mut QpAttr,
    mask: u32,
    _: &mut QpInitAttr,
) -> c_int {
    qp.call("query_qp", |state| {
        require!(mask == QP_STATE, "only a queue pair's state is modelled");
        attr.qp_state = state.pairs.get(qp.id)?.attr.qp_state;
        Ok(())
    })
}

pub(super) extern "C" fn modify_qp(qp: &Object<sys::Qp>, new: &QpAttr, mask: u32) -> c_int {
    qp.call("modify_qp", |state| {
        let pair = state.pairs.get(qp.id)?;
        if pair.is_datagram {
            return state.modify_datagram_pair(qp.id, new, mask);
        }
        let (nic, attr) = (state.nics[pair.device], &mut pair.attr);
        let needed = match (attr.qp_state, new.qp_state) {
            (QPS_RESET, QPS_INIT) => Some(TO_INIT),
            (QPS_INIT, QPS_RTR) => Some(TO_RTR),
            (QPS_RTR, QPS_RTS) => Some(TO_RTS),
            (_, QPS_ERR) => Some(0),
            _ => None,
        };
        let (from, to) = (attr.qp_state, new.qp_state);
        require!(
            needed.is_some_and(|needed| mask == needed | QP_STATE),
            "state {from} does not lead to state {to} with the mask {mask:#x}"
        );
        match to {
            QPS_INIT => {
                require!(new.port_num == 1 && new.pkey_index == 0, "no such port or partition");
                require!(
                    new.qp_access_flags & ACCESS_REMOTE_ATOMIC == 0 || nic.atomics != Atomics::None,
                    "the device has no atomics"
                );
                attr.qp_access_flags = new.qp_access_flags;
            }
            QPS_RTR => {
                check_path(&nic, pair.device, new)?;
                let (cap, qp_access_flags) = (attr.cap, attr.qp_access_flags);
                *attr = QpAttr { cap, qp_access_flags, ..*new };
            }
            QPS_RTS => {
                require!(new.sq_psn <= MOST_24_BITS, "a sequence number has 24 bits");
                require!(new.max_rd_atomic <= nic.max_rd_atomic, "max_rd_atomic is too high");
                require!(new.timeout < 32 && new.retry_cnt.max(new.rnr_retry) < 8, "bad retries");
                (attr.sq_psn, attr.max_rd_atomic) = (new.sq_psn, new.max_rd_atomic);
                (attr.timeout, attr.retry_cnt) = (new.timeout, new.retry_cnt);
                attr.rnr_retry = new.rnr_retry;
            }
            _ => {
                state.break_pair(qp.id, None);
                return Ok(());
            }
        }
        attr.qp_state = to;
        Ok(())
    })
}

fn check_path(nic: &Nic, device: usize, new: &QpAttr) -> Answer {
    require!(new.rq_psn.max(new.dest_qp_num) <= MOST_24_BITS, "a number has over 24 bits");
    require!((1..=nic.mtu_code()).contains(&new.path_mtu), "the MTU is beyond the port's");
    require!(new.max_dest_rd_atomic <= nic.max_rd_atomic, "max_dest_rd_atomic is too high");
    require!(new.min_rnr_timer < 32, "the timer is wrong");
    check_address(nic, device, &new.ah_attr)
}

pub(super) fn check_address(nic: &Nic, device: usize, path: &AhAttr) -> Answer {
    let AhAttr { grh, is_global, port_num, dlid, .. } = *path;
    require!(port_num == 1, "the port is wrong");
    require!(!nic.infiniband || dlid != 0, "InfiniBand routes by LID");
    require!(nic.infiniband || is_global != 0, "RoCE needs a global route");
    require!(
        is_global == 0 || (nic.gid(device, grh.sgid_index.into()).is_some() && grh.hop_limit > 0),
        "the GID entry is empty, or the hop limit is zero"
    );
    Ok(())
}

impl State {
    /// The queue pair that takes the packets of `id` and whose answers come back, if there is one.
    /// It is a violation if the two disagree about the path.
    pub(super) fn responder(&self, id: Id) -> Answer<Option<Id>> {
        let ours = &self.pairs[id];
        let other = ours.attr.dest_qp_num.wrapping_sub(FIRST_NUMBER) as Id;
        let Some(theirs) = self.pairs.find(other).filter(|theirs| {
            matches!(theirs.attr.qp_state, QPS_RTR | QPS_RTS)
                && theirs.attr.dest_qp_num == ours.number
                && self.routes(ours.device, &ours.attr.ah_attr, theirs.device)
                && self.routes(theirs.device, &theirs.attr.ah_attr, ours.device)
        }) else {
            return Ok(None);
        };
        let (ours, theirs) = (&ours.attr, &theirs.attr);
        require!(ours.sq_psn == theirs.rq_psn, "the ends disagree on the sequence number");
        require!(ours.sq_psn != 0 || ours.rq_psn != 0, "the sequence numbers are not random");
        require!(ours.path_mtu == theirs.path_mtu, "the ends disagree on the MTU");
        require!(
            ours.max_rd_atomic <= theirs.max_dest_rd_atomic,
            "max_rd_atomic is more than the other end serves"
        );
        Ok(Some(other))
    }

    /// Whether a packet that device `from` sends along `path` gets to `device`.
    pub(super) fn routes(&self, from: usize, path: &AhAttr, device: usize) -> bool {
        let (source, target) = (&self.nics[from], &self.nics[device]);
        let gid = |index: u8| target.gid(device, index.into()).map(|(raw, _)| raw);
        let addressed = if source.infiniband {
            path.dlid == target.lid(device)
                && (path.is_global == 0 || gid(0) == Some(path.grh.dgid.raw))
        } else if device == from {
            // It turns round in the NIC, whatever the switch routes.
            gid(path.grh.sgid_index) == Some(path.grh.dgid.raw)
        } else {
            path.grh.sgid_index == Nic::ROUTED_GID
                && gid(Nic::ROUTED_GID) == Some(path.grh.dgid.raw)
        };
        let cut = self.cuts.contains(&(from.min(device), from.max(device)));
        addressed && source.active && !(self.dropping || cut || self.silent.contains(&from))
    }

    /// Moves a queue pair to the error state. Its requests are flushed by later steps.
    pub(super) fn break_pair(&mut self, id: Id, event: Option<u32>) {
        let pair = &mut self.pairs[id];
        if std::mem::replace(&mut pair.attr.qp_state, QPS_ERR) != QPS_ERR {
            let (context, element) = (pair.context, pair.element);
            for event in event.into_iter().chain([EVENT_QP_LAST_WQE_REACHED]) {
                self.raise(context, event, element);
            }
        }
    }
}
