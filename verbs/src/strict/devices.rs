//! The verbs that list, open and query devices, and read their events.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::FromRawFd;
use std::ptr::null_mut;

use super::model::GID_TABLE_LEN;
use super::state::{Answer, Context, Id, Refusal, State, require};
use super::table::{self, LISTING, Made, Object, run};
use super::{Atomics, Network, sys};

const PORT_DOWN: u32 = 1;
const LINK_LAYER_INFINIBAND: u8 = 1;

#[repr(C)]
struct Extended {
    extensions: sys::Extensions,
    context: Object<sys::Context>,
}

pub(super) extern "C" fn fork_init() -> c_int {
    0
}

pub(super) extern "C" fn get_device_list(count: &mut c_int) -> *mut Made<sys::RawDevice> {
    let (network, only) = LISTING.get().expect("the caller has said which network it lists");
    let device = |id| {
        let mut raw = sys::RawDevice { transport_type: sys::TRANSPORT_IB, ..Default::default() };
        let name = Network::device_name(id);
        raw.name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        Box::into_raw(Box::new(Object { raw, network, id, occupied: None }))
    };
    let list = run(network, "get_device_list", |state| {
        if state.nics.is_empty() {
            return Err(Refusal::Errno(libc::ENOSYS));
        }
        let ids = only.map_or(0..state.nics.len(), |id| id..id + 1);
        *count = ids.len() as c_int;
        state.device_lists += 1;
        let list: Vec<_> = ids.map(device).chain([null_mut()]).collect();
        Ok(list.leak().as_mut_ptr())
    });
    list.unwrap_or(null_mut())
}

pub(super) extern "C" fn free_device_list(first: &&Object<sys::RawDevice>) {
    first.network.lock().device_lists -= 1;
}

pub(super) extern "C" fn open_device(device: &Object<sys::RawDevice>) -> Made<sys::Context> {
    device.make("open_device", |state| {
        // SAFETY: it takes no pointer.
        let async_fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if async_fd < 0 {
            return Err(Refusal::Errno(libc::EMFILE));
        }
        // SAFETY: the descriptor is new.
        let bell = unsafe { File::from_raw_fd(async_fd) };
        let id = state.contexts.add(Context { device: device.id, bell, events: VecDeque::new() });
        let abi_compat = if state.nics[device.id].thread_domains { usize::MAX } else { 0 };
        let raw = sys::Context { ops: table::ops(), async_fd, abi_compat, ..Default::default() };
        let context = Object { raw, network: device.network, id, occupied: None };
        let whole = Box::into_raw(Box::new(Extended { extensions: table::extensions(), context }));
        Ok(whole.wrapping_byte_add(std::mem::offset_of!(Extended, context)).cast())
    })
}

pub(super) extern "C" fn close_device(context: &Object<sys::Context>) -> c_int {
    context.call("close_device", |state| {
        state.check_unused(state.contexts.is_held(context.id))?;
        state.contexts.remove(context.id).map(drop)
    })
}

pub(super) extern "C" fn query_device(
    context: &Object<sys::Context>,
    attr: &mut sys::DeviceAttr,
) -> c_int {
    context.call("query_device", |state| {
        let nic = state.nic(context.id)?;
        *attr = sys::DeviceAttr {
            max_mr_size: u64::MAX,
            max_qp: c_int::MAX,
            max_cq: c_int::MAX,
            max_mr: c_int::MAX,
            max_pd: c_int::MAX,
            max_srq: c_int::MAX,
            max_qp_wr: nic.max_qp_wr as _,
            max_cqe: nic.max_cqe as _,
            max_srq_wr: nic.max_srq_wr as _,
            max_sge: nic.max_sge as _,
            max_sge_rd: nic.max_sge as _,
            max_srq_sge: nic.max_sge as _,
            max_qp_rd_atom: nic.max_rd_atomic.into(),
            max_qp_init_rd_atom: nic.max_rd_atomic.into(),
            atomic_cap: (nic.atomics != Atomics::None).into(),
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        };
        Ok(())
    })
}

pub(super) extern "C" fn query_port(
    context: &Object<sys::Context>,
    port: u8,
    attr: &mut sys::PortAttr,
) -> c_int {
    context.call("query_port", |state| {
        require!(port == 1, "there is no port {port}");
        let device = state.contexts.get(context.id)?.device;
        let nic = state.nics[device];
        *attr = sys::PortAttr {
            state: if nic.active { sys::PORT_ACTIVE } else { PORT_DOWN },
            max_mtu: 5,
            active_mtu: nic.mtu_code(),
            gid_tbl_len: GID_TABLE_LEN as _,
            max_msg_sz: nic.max_msg_sz,
            pkey_tbl_len: 1,
            lid: nic.lid(device),
            active_width: 2,
            active_speed: 32,
            link_layer: match nic.infiniband {
                true => LINK_LAYER_INFINIBAND,
                false => sys::LINK_LAYER_ETHERNET,
            },
            ..Default::default()
        };
        Ok(())
    })
}

fn gid(state: &mut State, context: Id, port: u32, index: u32) -> Answer<Option<([u8; 16], u32)>> {
    require!(port == 1 && index < GID_TABLE_LEN, "port {port} has no GID entry {index}");
    let device = state.contexts.get(context)?.device;
    Ok(state.nics[device].gid(device, index))
}

pub(super) extern "C" fn query_gid(
    context: &Object<sys::Context>,
    port: u8,
    index: c_int,
    out: &mut sys::RawGid,
) -> c_int {
    context.call("query_gid", |state| {
        out.raw = gid(state, context.id, port.into(), index as u32)?.unwrap_or_default().0;
        Ok(())
    })
}

pub(super) extern "C" fn query_gid_ex(
    context: &Object<sys::Context>,
    port_num: u32,
    gid_index: u32,
    out: &mut sys::GidEntry,
    flags: u32,
    size: usize,
) -> c_int {
    context.call("query_gid", |state| {
        require!(flags == 0 && size == size_of_val(out), "the flags or the size are wrong");
        let (raw, gid_type) =
            gid(state, context.id, port_num, gid_index)?.ok_or(Refusal::Errno(libc::ENODATA))?;
        let gid = sys::RawGid { raw };
        *out = sys::GidEntry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 };
        Ok(())
    })
}

fn names_no_object(event: u32) -> bool {
    matches!(event, sys::EVENT_PORT_ACTIVE | sys::EVENT_PORT_ERR | sys::EVENT_DEVICE_FATAL)
}

pub(super) extern "C" fn get_async_event(
    context: &Object<sys::Context>,
    out: &mut sys::AsyncEvent,
) -> c_int {
    let errno = context.call("get_async_event", |state| {
        let open = state.contexts.get(context.id)?;
        let Some(&(event_type, element)) = open.events.front() else {
            // SAFETY: it takes no pointer.
            let flags = unsafe { libc::fcntl(context.raw.async_fd, libc::F_GETFL) };
            require!(flags & libc::O_NONBLOCK != 0, "the call would block");
            return Err(Refusal::Errno(libc::EAGAIN));
        };
        let mut first = true;
        open.retain_events(|_| !std::mem::take(&mut first));
        state.unacknowledged.extend((!names_no_object(event_type)).then_some(element));
        *out = sys::AsyncEvent { element: element as _, event_type };
        Ok(())
    });
    -c_int::from(errno != 0)
}

pub(super) extern "C" fn ack_async_event(event: &sys::AsyncEvent) {
    // SAFETY: the element is one of our objects, of the kind that the event's type says.
    let network = unsafe {
        match event.event_type {
            kind if names_no_object(kind) => return,
            sys::EVENT_CQ_ERR => (*event.element.cast::<Object<sys::Cq>>()).network,
            _ => (*event.element.cast::<Object<sys::Qp>>()).network,
        }
    };
    let mut state = network.lock();
    match state.unacknowledged.iter().position(|&element| element == event.element as usize) {
        Some(index) => _ = state.unacknowledged.swap_remove(index),
        None => state.violate("ack_async_event: the event was already acknowledged".into()),
    }
}
