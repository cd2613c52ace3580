//! Finds the host's devices, their ports and their GIDs.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::{created, status};
use crate::sys::{self, Library};

/// The protocol that a GID speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GidKind {
    /// InfiniBand, which routes by LID.
    InfiniBand,
    /// RoCE v1, which does not cross routers.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// Its place in the table, which has holes.
    pub index: u8,
    /// The protocol that it speaks.
    pub kind: GidKind,
    /// Its sixteen bytes.
    pub raw: [u8; 16],
}

impl Gid {
    /// The GID as an IP address, which on RoCE it is.
    pub fn address(&self) -> IpAddr {
        Ipv6Addr::from(self.raw).to_canonical()
    }
}

/// One port of one device.
#[derive(Clone, Debug)]
pub struct Port {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// Whether it is RoCE rather than InfiniBand.
    pub ethernet: bool,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// Its MTU in bytes.
    pub mtu: u32,
    /// Its nominal speed in Mbit/s, or zero if that is not known.
    pub speed_mbps: u32,
    /// Its GIDs.
    pub gids: Vec<Gid>,
    pub(crate) needs_grh: bool,
    pub(crate) max_message_len: u32,
    /// The length of its table of partition keys.
    pub(crate) partitions: u16,
}

/// An open device, closed on drop.
pub(crate) struct Handle {
    pub(crate) library: &'static Library,
    pub(crate) context: *mut sys::Context,
    pub(crate) name: String,
    pub(crate) limits: sys::DeviceAttr,
}

impl Library {
    /// Every port of every device that can be opened.
    pub fn ports(&'static self) -> Result<Vec<Port>, Error> {
        let mut ports = Vec::new();
        for handle in self.open_all()? {
            ports.extend(handle.ports()?);
        }
        Ok(ports)
    }

    /// Opens each device that speaks InfiniBand or RoCE. It fails if none can be opened.
    pub(crate) fn open_all(&'static self) -> Result<Vec<Handle>, Error> {
        #[cfg(any(test, feature = "strict-nic"))]
        crate::strict::about_to_list(self);
        let mut count = 0;
        // SAFETY: `count` is valid for the write.
        let list = match created(unsafe { (self.ibv_get_device_list)(&mut count) }) {
            Ok(list) => list,
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                return Err(Error::NoDevice);
            }
            Err(source) => {
                return Err(Error::Verb {
                    action: "list devices",
                    device: "this host".into(),
                    source,
                });
            }
        };
        let (mut handles, mut failure) = (Vec::new(), Error::NoDevice);
        for index in 0..count as usize {
            // SAFETY: the list has `count` devices, which live until it is freed.
            match unsafe { Handle::open(self, *list.add(index)) } {
                Ok(handle) => handles.push(handle),
                Err(error) => failure = error,
            }
        }
        // SAFETY: open devices outlive their list.
        unsafe { (self.ibv_free_device_list)(list) };
        if handles.is_empty() { Err(failure) } else { Ok(handles) }
    }
}

impl Handle {
    /// # Safety
    ///
    /// `device` must come from a live device list of `library`.
    unsafe fn open(library: &'static Library, device: *mut sys::RawDevice) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the device, whose name ends in a zero.
        let (name, kind) =
            unsafe { (CStr::from_ptr((*device).name.as_ptr()), (*device).transport_type) };
        let name = name.to_string_lossy().into_owned();
        if kind != sys::TRANSPORT_IB {
            return Err(Error::NoPath(format!("{name} is neither InfiniBand nor RoCE; use TCP")));
        }
        // SAFETY: as above.
        let context = created(unsafe { (library.ibv_open_device)(device) }).map_err(|source| {
            Error::Verb { action: "open a context", device: name.clone(), source }
        })?;
        let mut handle = Self { library, context, name, limits: Default::default() };
        // SAFETY: the context is open, and `limits` is valid for the write.
        status(unsafe { (library.ibv_query_device)(context, &mut handle.limits) })
            .map_err(handle.failed("read the limits"))?;
        Ok(handle)
    }

    pub(crate) fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::Verb { action, device: self.name.clone(), source }
    }

    pub(crate) fn ports(&self) -> Result<Vec<Port>, Error> {
        (1..=self.limits.phys_port_cnt).map(|number| self.port(number)).collect()
    }

    pub(crate) fn port(&self, number: u8) -> Result<Port, Error> {
        let mut attr = sys::PortAttr::default();
        // SAFETY: the context is open, and `attr` is valid for the write.
        status(unsafe { (self.library.ibv_query_port)(self.context, number, &mut attr) })
            .map_err(self.failed("query a port"))?;
        let ethernet = attr.link_layer == sys::LINK_LAYER_ETHERNET;
        // An address vector has one byte for the index, so later entries cannot be used.
        let indices = (0..=u8::MAX).take(attr.gid_tbl_len.max(0) as usize);
        Ok(Port {
            device: self.name.clone(),
            number,
            active: attr.state == sys::PORT_ACTIVE,
            ethernet,
            lid: attr.lid,
            mtu: 128 << attr.active_mtu.clamp(1, 5),
            speed_mbps: speed_mbps(attr.active_width, attr.active_speed),
            gids: indices.filter_map(|index| self.gid(number, index, ethernet)).collect(),
            needs_grh: ethernet || attr.flags & sys::QPF_GRH_REQUIRED != 0,
            max_message_len: attr.max_msg_sz,
            partitions: attr.pkey_tbl_len,
        })
    }

    fn gid(&self, port: u8, index: u8, ethernet: bool) -> Option<Gid> {
        let mut entry = sys::GidEntry::default();
        if let Some(query) = self.library._ibv_query_gid_ex {
            let size = size_of_val(&entry);
            // SAFETY: the context is open, and `entry` has the size that we state.
            status(unsafe { query(self.context, port.into(), index.into(), &mut entry, 0, size) })
                .ok()?;
        } else {
            let query = self.library.ibv_query_gid;
            // SAFETY: the context is open, and the GID is valid for the write.
            status(unsafe { query(self.context, port, index.into(), &mut entry.gid) }).ok()?;
            let path =
                format!("/sys/class/infiniband/{}/ports/{port}/gid_attrs/types/{index}", self.name);
            let v2 = std::fs::read_to_string(path).is_ok_and(|kind| kind.trim() == "RoCE v2");
            entry.gid_type = if v2 { sys::GID_TYPE_ROCE_V2 } else { sys::GID_TYPE_ROCE_V1 };
        }
        let kind = match entry.gid_type {
            _ if !ethernet => GidKind::InfiniBand,
            sys::GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        // An empty entry is all zeroes, or a subnet prefix with no interface.
        let raw = entry.gid.raw;
        let prefix_only = raw[8..] == [0; 8] && (raw[..8] == [0; 8] || raw[..2] == [0xfe, 0x80]);
        (!prefix_only).then_some(Gid { index, kind, raw })
    }
}

/// Both arguments have one bit set, as `ibv_devinfo` decodes them.
fn speed_mbps(width: u8, speed: u8) -> u32 {
    let pick =
        |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).copied().unwrap_or(0);
    pick(&[1, 4, 8, 12, 2], width)
        * pick(&[2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000], speed)
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the context holds its device, so all of it is gone.
        unsafe { (self.library.ibv_close_device)(self.context) };
    }
}
