//! Holds every declaration in `types` against rdma-core's header, at compile time.

use std::mem::offset_of;

use ibverbs_sys as c;

use super::types::*;

/// `==` is a whole struct, `<=` the start of one, and `>=` one with room for later members.
macro_rules! check {
    ($($ours:ident $size:tt $theirs:ident { $($field:ident $(as $other:ident)?),* })*) => {$(
        const _: () = {
            assert!(size_of::<$ours>() $size size_of::<c::$theirs>());
            assert!(align_of::<$ours>() == align_of::<c::$theirs>());
            $(assert!(offset_of!($ours, $field) == check!(@offset $theirs, $field $(, $other)?));)*
        };
    )*};
    (@offset $theirs:ident, $field:ident) => { offset_of!(c::$theirs, $field) };
    (@offset $theirs:ident, $field:ident, $other:ident) => { offset_of!(c::$theirs, $other) };
}

check! {
    RawDevice <= ibv_device { node_type, transport_type, name }
    Ops == ibv_context_ops { poll_cq, req_notify_cq, post_srq_recv, post_send }
    Context == ibv_context { device, ops, cmd_fd, async_fd, num_comp_vectors, mutex, abi_compat }
    ParentDomainInitAttr == ibv_parent_domain_init_attr { pd, td, comp_mask }
    Pd == ibv_pd { context, handle }
    CompChannel == ibv_comp_channel { context, fd, refcnt }
    Cq <= ibv_cq { context, channel, cq_context, handle, cqe }
    Srq <= ibv_srq { context }
    Qp <= ibv_qp { context, qp_context, handle, qp_num }
    Mr == ibv_mr { context, pd, addr, length, handle, lkey, rkey }
    DeviceAttr == ibv_device_attr {
        max_mr_size, page_size_cap, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd,
        max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq,
        max_srq_wr, max_srq_sge, max_pkeys, local_ca_ack_delay, phys_port_cnt
    }
    PortAttr >= ibv_port_attr {
        state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, pkey_tbl_len, lid,
        sm_lid, active_width, active_speed, phys_state, link_layer, flags
    }
    RawGid == ibv_gid { raw }
    GidEntry == ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
    AsyncEvent == ibv_async_event { element, event_type }
    GlobalRoute == ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
    AhAttr == ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    Ah == ibv_ah { context, pd, handle }
    SrqAttr == ibv_srq_attr { max_wr, max_sge, srq_limit }
    SrqInitAttr == ibv_srq_init_attr { srq_context, attr }
    QpCap == ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    QpInitAttr == ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
    QpAttr == ibv_qp_attr {
        qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num,
        qp_access_flags, cap, ah_attr, alt_ah_attr, pkey_index, alt_pkey_index,
        en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer,
        port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout, rate_limit
    }
    Sge == ibv_sge { addr, length, lkey }
    RdmaWr == ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey }
    AtomicWr == ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr, compare_add, swap, rkey }
    UdWr == ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah, remote_qpn, remote_qkey }
    Wr == ibv_send_wr__bindgen_ty_2 { rdma, atomic, ud }
    SendWr == ibv_send_wr {
        wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data as __bindgen_anon_1, wr
    }
    RecvWr == ibv_recv_wr { wr_id, next, sg_list, num_sge }
    // The crate keeps this struct's other fields private.
    Wc == ibv_wc { imm_data, qp_num, src_qp, wc_flags }
}

macro_rules! same {
    ($($ours:ident = $theirs:expr),* $(,)?) => {
        const _: () = { $(assert!($ours as u64 == $theirs as u64);)* };
    };
}

use c::{ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_qp_state as state};
use c::{ibv_wc_status as status, ibv_wr_opcode as opcode};

same! {
    PORT_ACTIVE = c::ibv_port_state::IBV_PORT_ACTIVE,
    LINK_LAYER_ETHERNET = c::IBV_LINK_LAYER_ETHERNET,
    TRANSPORT_IB = c::IBV_TRANSPORT_IB,
    GID_TYPE_ROCE_V1 = c::IBV_GID_TYPE_ROCE_V1,
    GID_TYPE_ROCE_V2 = c::IBV_GID_TYPE_ROCE_V2,
    FORK_UNNEEDED = c::IBV_FORK_UNNEEDED,
    ACCESS_LOCAL_WRITE = access::IBV_ACCESS_LOCAL_WRITE.0,
    ACCESS_REMOTE_WRITE = access::IBV_ACCESS_REMOTE_WRITE.0,
    ACCESS_REMOTE_READ = access::IBV_ACCESS_REMOTE_READ.0,
    ACCESS_REMOTE_ATOMIC = access::IBV_ACCESS_REMOTE_ATOMIC.0,
    ATOMIC_NONE = c::IBV_ATOMIC_NONE,
    QPT_RC = c::ibv_qp_type::IBV_QPT_RC,
    QPT_UD = c::ibv_qp_type::IBV_QPT_UD,
    QPS_RESET = state::IBV_QPS_RESET,
    QPS_INIT = state::IBV_QPS_INIT,
    QPS_RTR = state::IBV_QPS_RTR,
    QPS_RTS = state::IBV_QPS_RTS,
    QPS_ERR = state::IBV_QPS_ERR,
    QP_STATE = mask::IBV_QP_STATE.0,
    QP_ACCESS_FLAGS = mask::IBV_QP_ACCESS_FLAGS.0,
    QP_PKEY_INDEX = mask::IBV_QP_PKEY_INDEX.0,
    QP_PORT = mask::IBV_QP_PORT.0,
    QP_QKEY = mask::IBV_QP_QKEY.0,
    QP_AV = mask::IBV_QP_AV.0,
    QP_PATH_MTU = mask::IBV_QP_PATH_MTU.0,
    QP_TIMEOUT = mask::IBV_QP_TIMEOUT.0,
    QP_RETRY_CNT = mask::IBV_QP_RETRY_CNT.0,
    QP_RNR_RETRY = mask::IBV_QP_RNR_RETRY.0,
    QP_RQ_PSN = mask::IBV_QP_RQ_PSN.0,
    QP_MAX_QP_RD_ATOMIC = mask::IBV_QP_MAX_QP_RD_ATOMIC.0,
    QP_MIN_RNR_TIMER = mask::IBV_QP_MIN_RNR_TIMER.0,
    QP_SQ_PSN = mask::IBV_QP_SQ_PSN.0,
    QP_MAX_DEST_RD_ATOMIC = mask::IBV_QP_MAX_DEST_RD_ATOMIC.0,
    QP_DEST_QPN = mask::IBV_QP_DEST_QPN.0,
    WR_RDMA_WRITE = opcode::IBV_WR_RDMA_WRITE,
    WR_SEND = opcode::IBV_WR_SEND,
    WR_SEND_WITH_IMM = opcode::IBV_WR_SEND_WITH_IMM,
    WR_RDMA_READ = opcode::IBV_WR_RDMA_READ,
    WR_RDMA_WRITE_WITH_IMM = opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
    WR_ATOMIC_CMP_AND_SWP = opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
    WR_ATOMIC_FETCH_AND_ADD = opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
    SEND_FENCE = c::ibv_send_flags::IBV_SEND_FENCE.0,
    SEND_SIGNALED = c::ibv_send_flags::IBV_SEND_SIGNALED.0,
    SEND_INLINE = c::ibv_send_flags::IBV_SEND_INLINE.0,
    WC_SUCCESS = status::IBV_WC_SUCCESS,
    WC_WR_FLUSH_ERR = status::IBV_WC_WR_FLUSH_ERR,
    WC_RETRY_EXC_ERR = status::IBV_WC_RETRY_EXC_ERR,
    WC_RECV = c::ibv_wc_opcode::IBV_WC_RECV,
    WC_RECV_RDMA_WITH_IMM = c::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM,
    WC_GRH = c::ibv_wc_flags::IBV_WC_GRH.0,
    WC_WITH_IMM = c::ibv_wc_flags::IBV_WC_WITH_IMM.0,
    EVENT_CQ_ERR = c::IBV_EVENT_CQ_ERR,
    EVENT_QP_FATAL = c::IBV_EVENT_QP_FATAL,
    EVENT_QP_REQ_ERR = c::IBV_EVENT_QP_REQ_ERR,
    EVENT_QP_ACCESS_ERR = c::IBV_EVENT_QP_ACCESS_ERR,
    EVENT_DEVICE_FATAL = c::IBV_EVENT_DEVICE_FATAL,
    EVENT_PORT_ACTIVE = c::IBV_EVENT_PORT_ACTIVE,
    EVENT_PORT_ERR = c::IBV_EVENT_PORT_ERR,
    EVENT_SRQ_ERR = c::IBV_EVENT_SRQ_ERR,
    EVENT_QP_LAST_WQE_REACHED = c::IBV_EVENT_QP_LAST_WQE_REACHED,
}
