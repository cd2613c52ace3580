//! The C types and constants of `infiniband/verbs.h`. Fields keep the header's names; those that
//! start with an underscore stand for members that we never touch.

use std::ffi::{c_char, c_int, c_void};

pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;
pub const TRANSPORT_IB: c_int = 0;
pub const QPF_GRH_REQUIRED: u8 = 1;
pub const GID_TYPE_ROCE_V1: u32 = 1;
pub const GID_TYPE_ROCE_V2: u32 = 2;
pub const FORK_UNNEEDED: c_int = 2;

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 2;
pub const ACCESS_REMOTE_READ: u32 = 4;
pub const ACCESS_REMOTE_ATOMIC: u32 = 8;
pub const ATOMIC_NONE: u32 = 0;

pub const QPT_RC: u32 = 2;
pub const QPT_UD: u32 = 4;
pub const QPS_RESET: u32 = 0;
pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;
pub const QPS_ERR: u32 = 6;

pub const QP_STATE: u32 = 1;
pub const QP_ACCESS_FLAGS: u32 = 1 << 3;
pub const QP_PKEY_INDEX: u32 = 1 << 4;
pub const QP_PORT: u32 = 1 << 5;
pub const QP_QKEY: u32 = 1 << 6;
pub const QP_AV: u32 = 1 << 7;
pub const QP_PATH_MTU: u32 = 1 << 8;
pub const QP_TIMEOUT: u32 = 1 << 9;
pub const QP_RETRY_CNT: u32 = 1 << 10;
pub const QP_RNR_RETRY: u32 = 1 << 11;
pub const QP_RQ_PSN: u32 = 1 << 12;
pub const QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
pub const QP_MIN_RNR_TIMER: u32 = 1 << 15;
pub const QP_SQ_PSN: u32 = 1 << 16;
pub const QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
pub const QP_DEST_QPN: u32 = 1 << 20;

pub const WR_RDMA_WRITE: u32 = 0;
pub const WR_RDMA_WRITE_WITH_IMM: u32 = 1;
pub const WR_SEND: u32 = 2;
pub const WR_SEND_WITH_IMM: u32 = 3;
pub const WR_RDMA_READ: u32 = 4;
pub const WR_ATOMIC_CMP_AND_SWP: u32 = 5;
pub const WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
pub const SEND_FENCE: u32 = 1;
pub const SEND_SIGNALED: u32 = 2;
pub const SEND_INLINE: u32 = 8;

pub const WC_SUCCESS: u32 = 0;
pub const WC_WR_FLUSH_ERR: u32 = 5;
pub const WC_RETRY_EXC_ERR: u32 = 12;
pub const WC_RECV: u32 = 128;
pub const WC_RECV_RDMA_WITH_IMM: u32 = 129;
pub const WC_GRH: u32 = 1;
pub const WC_WITH_IMM: u32 = 2;

pub const EVENT_CQ_ERR: u32 = 0;
pub const EVENT_QP_FATAL: u32 = 1;
pub const EVENT_QP_REQ_ERR: u32 = 2;
pub const EVENT_QP_ACCESS_ERR: u32 = 3;
pub const EVENT_DEVICE_FATAL: u32 = 8;
pub const EVENT_PORT_ACTIVE: u32 = 9;
pub const EVENT_PORT_ERR: u32 = 10;
pub const EVENT_SRQ_ERR: u32 = 14;
pub const EVENT_QP_LAST_WQE_REACHED: u32 = 16;

/// Declares structs that are passed by value or filled by the library. All zeroes is their default.
macro_rules! plain {
    ($($(#[$note:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$note])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: every field is an integer, a raw pointer, an optional function or a
                // struct or array of those.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Wr {
    pub rdma: RdmaWr,
    pub atomic: AtomicWr,
    pub ud: UdWr,
}

pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int;
pub type PostSrqRecv = unsafe extern "C" fn(*mut Srq, *mut RecvWr, *mut *mut RecvWr) -> c_int;

plain! {
    /// The start of `ibv_device`.
    RawDevice { _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64] }
    Ops {
        _before_poll: [usize; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut Cq, c_int) -> c_int>,
        _before_srq: [usize; 7],
        post_srq_recv: Option<PostSrqRecv>,
        _before_send: [usize; 4],
        post_send: Option<PostSend>,
        _rest: [usize; 6],
    }
    Context {
        device: *mut RawDevice,
        ops: Ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }
    /// The end of `verbs_context`, which lies just ahead of an extended [`Context`].
    Extensions {
        alloc_parent_domain:
            Option<unsafe extern "C" fn(*mut Context, *mut ParentDomainInitAttr) -> *mut Pd>,
        dealloc_td: Option<unsafe extern "C" fn(*mut c_void) -> c_int>,
        alloc_td: Option<unsafe extern "C" fn(*mut Context, *mut u32) -> *mut c_void>,
        _others: [usize; 21],
        _placeholder: u64,
        sz: usize,
    }
    ParentDomainInitAttr { pd: *mut Pd, td: *mut c_void, comp_mask: u32, _allocators: [usize; 3] }
    Pd { context: *mut Context, handle: u32 }
    CompChannel { context: *mut Context, fd: c_int, refcnt: c_int }
    /// The start of `ibv_cq`.
    Cq { context: *mut Context, channel: *mut c_void, cq_context: *mut c_void, handle: u32, cqe: c_int }
    /// The start of `ibv_srq`.
    Srq { context: *mut Context }
    /// The start of `ibv_qp`.
    Qp {
        context: *mut Context,
        qp_context: *mut c_void,
        _queues: [usize; 4],
        handle: u32,
        qp_num: u32,
    }
    Mr {
        context: *mut Context,
        pd: *mut Pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    DeviceAttr {
        _identity: [u64; 10],
        max_mr_size: u64,
        page_size_cap: u64,
        _vendor: [u32; 3],
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        _other_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _other_objects: [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    PortAttr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        _subnet: [u8; 5],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        _later: [u32; 2],
    }
    #[repr(align(8))]
    RawGid { raw: [u8; 16] }
    GidEntry { gid: RawGid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    AsyncEvent { element: *mut c_void, event_type: u32 }
    GlobalRoute { dgid: RawGid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    AhAttr {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    Ah { context: *mut Context, pd: *mut Pd, handle: u32 }
    SrqAttr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    SrqInitAttr { srq_context: *mut c_void, attr: SrqAttr }
    QpCap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    QpInitAttr {
        qp_context: *mut c_void,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    QpAttr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: QpCap,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    Sge { addr: u64, length: u32, lkey: u32 }
    RdmaWr { remote_addr: u64, rkey: u32 }
    AtomicWr { remote_addr: u64, compare_add: u64, swap: u64, rkey: u32 }
    UdWr { ah: *mut Ah, remote_qpn: u32, remote_qkey: u32 }
    SendWr {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Wr,
        _other_kinds: [u64; 7],
    }
    RecvWr { wr_id: u64, next: *mut RecvWr, sg_list: *mut Sge, num_sge: c_int }
    Wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _pkey_index: u16,
        slid: u16,
        _path: u16,
    }
}
