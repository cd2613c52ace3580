//! What the provider offers, and how much of it a set of hints is granted.

use crate::sys::*;

pub const NAME: &str = "weftline";
pub const IOV_LIMIT: usize = 4;
pub const INJECT_SIZE: usize = 1024;
pub const TX_SIZE: usize = 4096;
pub const RX_SIZE: usize = 1 << 16;
/// Of each kind, on one scalable endpoint.
pub const MOST_CONTEXTS: usize = 256;
pub const BUFFERED: usize = 64 << 20;
const LONGEST: usize = 1 << 40;
const MANY: usize = 1 << 16;

pub const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGES: u64 = FI_SEND | FI_RECV;
const ACCESSES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub const TX_CAPS: u64 = PRIMARY | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
pub const RX_CAPS: u64 = PRIMARY
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_SOURCE
    | FI_RMA_EVENT;
const DATAGRAM_CAPS: u64 = FI_MSG | MESSAGES | FI_SOURCE | REACH;

pub const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const TX_FLAGS: u64 = LEVELS | FI_COMPLETION | FI_INJECT;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The engine keeps these by itself.
const FREE_ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// These take a fence on each send, and these on each access.
pub const ORDER_OF_SENDS: u64 = FI_ORDER_SAR | FI_ORDER_SAW;
pub const ORDER_OF_ACCESSES: u64 = FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_RAS
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_WAS
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW;

/// The numbers of an `fi_info`. As hints, zero asks for nothing.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub caps: u64,
    pub addr_format: u32,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
}

/// Fills in the modifiers that libfabric says are implied.
pub fn imply(mut caps: u64) -> u64 {
    for (kinds, modifiers) in [(FI_MSG | FI_TAGGED, MESSAGES), (FI_RMA | FI_ATOMIC, ACCESSES)] {
        caps |= if caps & kinds != 0 && caps & modifiers == 0 { modifiers } else { 0 };
    }
    caps
}

/// The share of an endpoint's `caps` that a half gets, if it asks for `own` and could have `all`.
pub fn share(own: u64, caps: u64, all: u64) -> u64 {
    let kinds = if own & PRIMARY == 0 { caps & PRIMARY } else { 0 };
    caps & all & if own == 0 { all } else { imply(own | kinds) }
}

/// Everything that an endpoint can do. `datagram_len` is the longest, if it is for those.
fn most(datagram_len: Option<usize>) -> Terms {
    let pick = |reliable, datagram| if datagram_len.is_some() { datagram } else { reliable };
    let size = |reliable, datagram| if datagram_len.is_some() { datagram } else { reliable };
    let caps: u64 = pick(TX_CAPS | RX_CAPS | REACH, DATAGRAM_CAPS);
    let msg_order = pick(FREE_ORDER | ORDER_OF_SENDS | ORDER_OF_ACCESSES, 0);
    let (iov_limit, contexts): (usize, usize) = (size(IOV_LIMIT, 1), size(MOST_CONTEXTS, 1));
    let (longest, ordered) = (datagram_len.unwrap_or(LONGEST), size(LONGEST, 0));
    let mut terms = Terms { caps, ..Terms::default() };
    let Terms { tx, rx, ep, domain, .. } = &mut terms;
    (tx.caps, tx.msg_order, tx.size, tx.iov_limit) = (caps, msg_order, TX_SIZE, iov_limit);
    tx.op_flags = TX_FLAGS & !pick(0, FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE);
    (tx.inject_size, tx.rma_iov_limit) = (INJECT_SIZE.min(longest), size(1, 0));
    (rx.caps, rx.msg_order, rx.size, rx.iov_limit) = (caps, msg_order, RX_SIZE, iov_limit);
    (rx.op_flags, rx.total_buffered_recv) = (pick(RX_FLAGS, FI_COMPLETION), size(BUFFERED, 0));
    ep.type_ = if datagram_len.is_some() { FI_EP_DGRAM } else { FI_EP_RDM };
    (ep.protocol, ep.protocol_version) = (FI_PROV_SPECIFIC | 0x5746, 1);
    (ep.max_msg_size, ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (longest, contexts, contexts);
    (ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size) =
        (ordered, ordered, ordered);
    ep.mem_tag_format = pick(0xaaaa_aaaa_aaaa_aaaa, 0);
    (domain.threading, domain.resource_mgmt) = (FI_THREAD_SAFE, FI_RM_ENABLED);
    (domain.control_progress, domain.data_progress) = (FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL);
    (domain.av_type, domain.caps, domain.max_err_data) = (FI_AV_UNSPEC, REACH, 1024);
    (domain.mr_key_size, domain.mr_iov_limit, domain.cq_data_size) = (8, 1, size(8, 0));
    (domain.cq_cnt, domain.cntr_cnt, domain.ep_cnt, domain.mr_cnt) = (MANY, MANY, MANY, MANY);
    (domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (MOST_CONTEXTS, MOST_CONTEXTS);
    (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (contexts, contexts);
    terms
}

/// Says which hint asks for more than there is.
fn check(hints: &Terms, most: &Terms) -> Result<(), String> {
    macro_rules! each {
        ($fits:expr, $text:literal, $($($field:ident).+),*) => {$(
            let (asked, limit) = (hints.$($field).+ as u64, most.$($field).+ as u64);
            let fits: fn(u64, u64) -> bool = $fits;
            if !fits(asked, limit) {
                let name = stringify!($($field).+).replace('.', "_attr->").replace("type_", "type");
                return Err(format!($text, name = name, asked = asked, most = limit));
            }
        )*};
    }
    each!(
        |asked, most| asked == 0 || asked == most,
        "{name} is {asked:#x}, and only {most:#x} is offered",
        ep.type_,
        ep.protocol,
        addr_format,
        domain.data_progress
    );
    // A label only says what the traffic is like, and all of it is treated alike.
    each!(
        |asked, most| asked == most || (FI_TC_LABEL..=FI_TC_NETWORK_CTRL).contains(&(asked as u32)),
        "{name} is {asked:#x}, and must be {most} or one of the FI_TC labels",
        tx.tclass,
        domain.tclass
    );
    each!(
        |asked, most| asked & !most == 0,
        "{name} is {asked:#x}, and has bits outside {most:#x}",
        caps,
        tx.caps,
        rx.caps,
        domain.caps,
        tx.op_flags,
        rx.op_flags,
        tx.msg_order,
        rx.msg_order,
        tx.comp_order,
        rx.comp_order
    );
    each!(
        |asked, most| asked <= most,
        "{name} is {asked}, and the most is {most}",
        tx.inject_size,
        tx.size,
        tx.iov_limit,
        tx.rma_iov_limit,
        rx.size,
        rx.iov_limit,
        ep.protocol_version,
        ep.max_msg_size,
        ep.max_order_raw_size,
        ep.max_order_war_size,
        ep.max_order_waw_size,
        ep.tx_ctx_cnt,
        ep.rx_ctx_cnt,
        domain.mr_key_size,
        domain.cq_data_size,
        domain.cq_cnt,
        domain.ep_cnt,
        domain.tx_ctx_cnt,
        domain.rx_ctx_cnt,
        domain.max_ep_tx_ctx,
        domain.max_ep_rx_ctx,
        domain.max_ep_stx_ctx,
        domain.max_ep_srx_ctx,
        domain.cntr_cnt,
        domain.mr_iov_limit,
        domain.mr_cnt
    );
    Ok(())
}

/// What `hints` get, or the one that cannot be met.
pub fn grant(hints: &Terms, version: u32, datagram_len: Option<usize>) -> Result<Terms, String> {
    let mut terms = most(datagram_len);
    check(hints, &terms)?;
    let or = |asked: u64, otherwise: u64| if asked == 0 { otherwise } else { asked };
    // The other secondary capabilities cost something.
    let free = terms.caps & (REACH | FI_FENCE | FI_MULTI_RECV);
    let usual = terms.caps & !(FI_SOURCE | FI_RMA_EVENT);
    let asked = hints.caps | hints.tx.caps | hints.rx.caps;
    let kinds = if asked & PRIMARY == 0 { terms.caps & PRIMARY } else { 0 };
    let caps = imply(or(asked, usual) | kinds) | free;
    let order = terms.tx.msg_order & FREE_ORDER | hints.tx.msg_order | hints.rx.msg_order;
    let Terms { tx, rx, ep, domain, .. } = &mut terms;
    let half = |asked, all| share(asked, caps, all) | free & all;
    (tx.caps, rx.caps) = (half(hints.tx.caps, TX_CAPS), half(hints.rx.caps, RX_CAPS));
    (tx.op_flags, rx.op_flags) = (hints.tx.op_flags, hints.rx.op_flags);
    (tx.msg_order, rx.msg_order) = (order, order);
    (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (hints.ep.tx_ctx_cnt.max(1), hints.ep.rx_ctx_cnt.max(1));
    ep.mem_tag_format = or(hints.ep.mem_tag_format, ep.mem_tag_format);
    let asked = &hints.domain;
    for (granted, asked) in [
        (&mut domain.threading, asked.threading),
        (&mut domain.control_progress, asked.control_progress),
        (&mut domain.resource_mgmt, asked.resource_mgmt),
        (&mut domain.av_type, asked.av_type),
    ] {
        *granted = if asked == 0 { *granted } else { asked };
    }
    domain.mr_mode = match asked.mr_mode as u32 {
        FI_MR_BASIC | FI_MR_SCALABLE => asked.mr_mode,
        _ if version < (1 << 16 | 5) => FI_MR_SCALABLE as i32,
        _ => 0,
    };
    terms.caps = caps;
    Ok(terms)
}
