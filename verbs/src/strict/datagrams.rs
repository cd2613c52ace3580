//! UD queue pairs: their states, their address handles, and what befalls their packets.
//!
//! A send succeeds once it has left. Nothing tells the sender that its packet was dropped.

use std::ffi::c_int;
use std::net::Ipv6Addr;

use super::connect::{MOST_24_BITS, check_address};
use super::queues::FIRST_NUMBER;
use super::state::{Answer, Id, State, require};
use super::table::{Made, Object};
use super::wire::{Attempt, Request};
use crate::sys::{self, *};

/// The bytes that a receive gets before the payload.
const HEADER: usize = 40;
/// The two transport headers of a datagram, and its checksum.
const TRANSPORT_LEN: usize = 12 + 8 + 4;
const NEXT_IS_UDP: u8 = 17;
const NEXT_IS_TRANSPORT: u8 = 0x1b;
/// The most steps for which a packet is held.
const MOST_DELAY: u32 = 64;
/// A request whose Q_Key has this bit is sent with its queue pair's own.
const OWN_KEY: u32 = 1 << 31;

pub(super) struct AddressHandle {
    pub(super) domain: Id,
    pub(super) path: AhAttr,
}

/// Where a datagram is from, and where it goes.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    handle: Id,
    path: AhAttr,
    device: usize,
    source: u32,
    /// The sender's LID, on InfiniBand. On RoCE a completion's is garbage.
    lid: Option<u16>,
    destination: u32,
    key: u32,
}

impl Envelope {
    /// Fills in what only a datagram's receive reports.
    pub(super) fn stamp(&self, completion: &mut Wc) {
        completion.src_qp = self.source;
        completion.slid = self.lid.unwrap_or(completion.slid);
        if self.path.is_global != 0 {
            completion.wc_flags |= WC_GRH;
        }
    }
}

#[derive(Clone)]
pub(super) struct Packet {
    envelope: Envelope,
    opcode: u32,
    immediate: u32,
    payload: Vec<u8>,
}

pub(super) extern "C" fn create_ah(pd: &Object<sys::Pd>, path: &AhAttr) -> Made<sys::Ah> {
    pd.make("create_ah", |state| {
        let context = state.domains.get(pd.id)?.context;
        let device = state.contexts.get(context)?.device;
        check_address(&state.nics[device], device, path)?;
        state.domains.hold(pd.id);
        let id = state.address_handles.add(AddressHandle { domain: pd.id, path: *path });
        Ok(pd.child(id, sys::Ah::default()))
    })
}

pub(super) extern "C" fn destroy_ah(ah: &Object<sys::Ah>) -> c_int {
    ah.call("destroy_ah", |state| {
        let names = |request: &Request| request.envelope.is_some_and(|it| it.handle == ah.id);
        require!(
            !state.busy.iter().any(|&id| state.pairs[id].requests.iter().any(names)),
            "a send that has not completed names it"
        );
        state.address_handles.remove(ah.id).map(|handle| state.domains.let_go(handle.domain))
    })
}

impl State {
    pub(super) fn modify_datagram_pair(&mut self, id: Id, new: &QpAttr, mask: u32) -> Answer {
        let pair = &mut self.pairs[id];
        let (from, to) = (pair.attr.qp_state, new.qp_state);
        let needed = match (from, to) {
            (QPS_RESET, QPS_INIT) => Some(QP_PKEY_INDEX | QP_PORT | QP_QKEY),
            (QPS_RTR, QPS_RTS) => Some(QP_SQ_PSN),
            (QPS_INIT, QPS_RTR) | (_, QPS_ERR | QPS_RESET) => Some(0),
            _ => None,
        };
        require!(
            needed.is_some_and(|needed| mask == needed | QP_STATE),
            "state {from} does not lead to state {to} with the mask {mask:#x}"
        );
        match to {
            QPS_INIT => {
                require!(new.port_num == 1 && new.pkey_index == 0, "no such port or partition");
                pair.attr.qkey = new.qkey;
            }
            QPS_RTS => {
                require!(new.sq_psn <= MOST_24_BITS, "a sequence number has 24 bits");
            }
            QPS_RESET => {
                pair.requests.clear();
                pair.freed = pair.posted;
                let entries = self.completion_queues[pair.send_cq].entries.iter_mut();
                entries.filter(|entry| entry.pair == id).for_each(|entry| entry.frees = None);
            }
            QPS_ERR => self.break_pair(id, None),
            _ => {}
        }
        self.pairs[id].attr.qp_state = to;
        Ok(())
    }

    /// Checks where a request goes. One on an RC queue pair has no envelope.
    pub(super) fn address(&mut self, id: Id, wr: &SendWr) -> Answer<Option<Envelope>> {
        let pair = self.pairs.get(id)?;
        if !pair.is_datagram {
            return Ok(None);
        }
        require!((WR_SEND..WR_RDMA_READ).contains(&wr.opcode), "a UD queue pair only sends");
        // SAFETY: the member is plain data, and is the one that a send on a UD queue pair fills.
        let UdWr { ah, remote_qpn, remote_qkey } = unsafe { wr.wr.ud };
        require!(!ah.is_null(), "it names no address handle");
        // SAFETY: the handle is one of ours, and those are never freed.
        let handle = unsafe { (*ah.cast::<Object<sys::Ah>>()).id };
        let &mut AddressHandle { domain, path } = self.address_handles.get(handle)?;
        require!(
            self.domains[domain].root == self.domains[pair.domain].root,
            "the address handle is of another protection domain"
        );
        require!(remote_qpn <= MOST_24_BITS, "a queue pair's number has 24 bits");
        let key = if remote_qkey & OWN_KEY == 0 { remote_qkey } else { pair.attr.qkey };
        let (device, source) = (pair.device, pair.number);
        let lid = Some(self.nics[device].lid(device)).filter(|&lid| lid != 0);
        Ok(Some(Envelope { handle, path, device, source, lid, destination: remote_qpn, key }))
    }

    /// Sends a datagram. Only now is its source read.
    pub(super) fn emit(&mut self, id: Id, request: &mut Request, envelope: Envelope) -> Attempt {
        let payload = self.gather(id, request)?;
        let (opcode, immediate) = (request.opcode, request.immediate);
        let (packet, nic) =
            (Packet { envelope, opcode, immediate, payload }, self.nics[envelope.device]);
        let [lost, duplicated, reordered] = [nic.loss, nic.duplication, nic.reordering]
            .map(|percent| self.random() % 100 < percent.into());
        self.counts.datagrams += 1;
        if lost || self.destination(&envelope).is_none() {
            self.counts.datagrams_dropped += 1;
            return Ok(());
        }
        for _ in 0..u8::from(duplicated) + u8::from(reordered) {
            let due = self.steps + 1 + u64::from(self.random() % MOST_DELAY);
            self.delayed.push((due, packet.clone()));
        }
        if !reordered {
            self.arrive(&packet);
        }
        Ok(())
    }

    /// Moves the held packets on by a step.
    pub(super) fn carry_delayed(&mut self) {
        self.activity.carried += u64::from(!self.delayed.is_empty());
        let steps = self.steps;
        for (_, packet) in self.delayed.extract_if(.., |it| it.0 <= steps).collect::<Vec<_>>() {
            self.arrive(&packet);
        }
    }

    /// The queue pair that would take a packet now, if there is one.
    fn destination(&self, envelope: &Envelope) -> Option<Id> {
        let id = envelope.destination.wrapping_sub(FIRST_NUMBER) as Id;
        let pair = self.pairs.find(id)?;
        let takes = pair.is_datagram
            && matches!(pair.attr.qp_state, QPS_RTR | QPS_RTS)
            && pair.attr.qkey == envelope.key
            && self.routes(envelope.device, &envelope.path, pair.device)
            && self.nics[pair.device].active
            && !self.silent.contains(&pair.device);
        takes.then_some(id)
    }

    /// What a receive finds ahead of its payload: a GRH, an IPv6 header, or an IPv4 header in the
    /// second half. Whatever the packet did not carry is garbage.
    fn header(&mut self, envelope: &Envelope, payload_len: usize) -> Vec<u8> {
        let mut bytes = self.random().to_le_bytes().repeat(HEADER / 4);
        let Envelope { device, path: AhAttr { grh, is_global, .. }, .. } = *envelope;
        let source = self.nics[device].gid(device, grh.sgid_index.into());
        let Some((source, kind)) = source.filter(|_| is_global != 0) else { return bytes };
        let (destination, over_udp) = (grh.dgid.raw, kind == GID_TYPE_ROCE_V2);
        let len = payload_len.next_multiple_of(4) + TRANSPORT_LEN + if over_udp { 8 } else { 0 };
        if over_udp && Ipv6Addr::from(source).to_ipv4_mapped().is_some() {
            let [high, low] = (len as u16 + 20).to_be_bytes();
            let fixed = [0x45, 0, high, low, 0, 0, 0x40, 0, grh.hop_limit, NEXT_IS_UDP, 0, 0];
            let mut ip = [&fixed, &source[12..], &destination[12..]].concat();
            let words = ip.chunks(2).map(|it| u32::from(it[0]) << 8 | u32::from(it[1]));
            let checksum = 0xffff - words.sum::<u32>() % 0xffff;
            ip[10..12].copy_from_slice(&(checksum as u16).to_be_bytes());
            bytes[HEADER / 2..].copy_from_slice(&ip);
            return bytes;
        }
        let [high, low] = (len as u16).to_be_bytes();
        let next = if over_udp { NEXT_IS_UDP } else { NEXT_IS_TRANSPORT };
        [&[0x60, 0, 0, 0, high, low, next, grh.hop_limit][..], &source, &destination].concat()
    }

    fn arrive(&mut self, packet: &Packet) {
        let &Packet { envelope, opcode, immediate, ref payload } = packet;
        let fits = |&id: &Id| payload.len() <= self.nics[self.pairs[id].device].mtu as usize;
        let received = self.destination(&envelope).filter(fits).is_some_and(|target| {
            let mut bytes = self.header(&envelope, payload.len());
            bytes.extend(payload);
            let (len, envelope) = (bytes.len() as u32, Some(envelope));
            let request = Request { opcode, immediate, len, envelope, ..Default::default() };
            self.receive(target, &request, &bytes).is_ok()
        });
        self.counts.datagrams_dropped += usize::from(!received);
    }
}
