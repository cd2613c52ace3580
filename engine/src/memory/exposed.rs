//! Memory that a peer's NIC can change. Its registration ends before it can be freed.

use std::sync::Arc;

use weftline_verbs::{Access, Device, Region};

use super::Memory;
use crate::counter::Cell;
use crate::terms::{Native, Part};
use crate::{AtomicDomain, Error, Result, Rights};

fn native(region: &Region, address: *const u8) -> Native {
    let remote = region.remote(address);
    (remote.address, remote.key)
}

/// One region of a window, with a registration of its own so that it can be revoked.
pub(crate) struct Exposed {
    pub(crate) part: Part,
    region: Option<Region>,
    memory: Memory,
}

impl Exposed {
    /// In the `Nic` domain there must be a device.
    pub(crate) fn new(
        offset: u64,
        memory: Memory,
        rights: Rights,
        domain: AtomicDomain,
        device: Option<&Arc<Device>>,
    ) -> Result<Self> {
        let (atomic, on_device) = (rights.contains(Rights::ATOMIC), memory.is_on_device());
        let nic = device
            .filter(|_| domain == AtomicDomain::Nic)
            .map(|device| device.port().device.as_str());
        if atomic {
            memory.join_domain(nic)?;
        }
        let access = Access {
            local_write: false,
            // Only a read of the device itself flushes writes to it.
            remote_read: rights.contains(Rights::READ) || on_device,
            remote_write: rights.contains(Rights::WRITE),
            remote_atomic: atomic && nic.is_some(),
        };
        // SAFETY: `drop` keeps the memory until the NIC has let go.
        let region = device
            .filter(|_| !memory.is_empty())
            .map(|device| unsafe { memory.register(device, access) });
        let region = region.transpose()?.flatten();
        let native = region.as_ref().map(|region| native(region, memory.nic_address()));
        let part = Part {
            offset,
            len: memory.len() as u64,
            native,
            skew: (memory.as_ptr().addr() % 8) as u8,
            on_device,
        };
        Ok(Self { part, region, memory })
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if !self.region.as_mut().is_none_or(Region::release) {
            std::mem::forget(self.memory.clone());
        }
    }
}

/// A chunk of counters that peers' NICs add to.
pub(crate) struct ExposedCounters {
    region: Region,
    cells: Arc<[Cell]>,
}

impl ExposedCounters {
    pub(crate) fn new(cells: &Arc<[Cell]>, device: &Arc<Device>) -> Result<Self> {
        let access = Access { remote_atomic: true, ..Access::default() };
        // SAFETY: the cells are all atomics, and `drop` keeps them until the NIC has let go.
        let region = unsafe {
            Region::new(device, cells.as_ptr().cast_mut().cast(), size_of_val(&**cells), access)
        };
        Ok(Self { region: region.map_err(Error::resources)?, cells: Arc::clone(cells) })
    }

    pub(crate) fn native(&self) -> Native {
        native(&self.region, self.cells.as_ptr().cast())
    }
}

impl Drop for ExposedCounters {
    fn drop(&mut self) {
        if !self.region.release() {
            std::mem::forget(Arc::clone(&self.cells));
        }
    }
}
