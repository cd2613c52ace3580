//! Registered memory.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use weftline_transport::Remote;

use crate::error::created;
use crate::{Device, Error, sys};

/// What the NIC may do to a region, besides reading it for local work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    /// Local reads and receives may fill it.
    pub local_write: bool,
    /// Peers may read it.
    pub remote_read: bool,
    /// Peers may write it.
    pub remote_write: bool,
    /// Peers may use the NIC's atomics on it.
    pub remote_atomic: bool,
}

impl Access {
    fn flags(self) -> libc::c_int {
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        let changes = self.local_write || self.remote_write || self.remote_atomic;
        (flag(changes, sys::ACCESS_LOCAL_WRITE)
            | flag(self.remote_read, sys::ACCESS_REMOTE_READ)
            | flag(self.remote_write, sys::ACCESS_REMOTE_WRITE)
            | flag(self.remote_atomic, sys::ACCESS_REMOTE_ATOMIC)) as _
    }
}

/// A registration, which ends on drop.
pub struct Region {
    /// Null once released.
    raw: *mut sys::Mr,
    local_key: u32,
    remote_key: u32,
    device: Arc<Device>,
}

// SAFETY: a registration may be ended from any thread.
unsafe impl Send for Region {}
// SAFETY: shared access only reads the copied keys.
unsafe impl Sync for Region {}

impl Region {
    /// Registers `len` bytes, above zero, at `start`.
    ///
    /// # Safety
    ///
    /// If `access` lets peers change it, the memory must tolerate writes at any time until
    /// [`release`](Self::release) succeeds.
    pub unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        // SAFETY: the domain is live, and the kernel checks and pins the range.
        let raw =
            unsafe { (device.library().ibv_reg_mr)(device.pd, start.cast(), len, access.flags()) };
        Self::adopt(device, raw, len)
    }

    /// Registers `len` bytes at `offset` in a dma-buf. Their addresses are their offsets.
    pub fn dma_buf(
        device: &Arc<Device>,
        descriptor: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let register = device.library().ibv_reg_dmabuf_mr.ok_or_else(|| {
            Error::Library("it has no ibv_reg_dmabuf_mr, which came in rdma-core 34".to_owned())
        })?;
        // SAFETY: the domain is live, and the kernel keeps the dma-buf for as long as it needs it.
        let raw = unsafe {
            register(device.pd, offset, len, offset, descriptor.as_raw_fd(), access.flags())
        };
        Self::adopt(device, raw, len)
    }

    fn adopt(device: &Arc<Device>, raw: *mut sys::Mr, len: usize) -> Result<Self, Error> {
        let raw = created(raw).map_err(|source| {
            match (source.raw_os_error(), weftline_topology::locked_memory_limit()) {
                (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::LockedMemory {
                    device: device.handle.name.clone(),
                    bytes: len as u64,
                    limit,
                },
                _ => device.handle.failed("register memory")(source),
            }
        })?;
        // SAFETY: it was just made.
        let (local_key, remote_key) = unsafe { ((*raw).lkey, (*raw).rkey) };
        Ok(Self { raw, local_key, remote_key, device: Arc::clone(device) })
    }

    /// The key for local work, if the region belongs to `device`.
    #[inline]
    pub fn key_on(&self, device: &Device) -> Option<u32> {
        std::ptr::eq(&*self.device, device).then_some(self.local_key)
    }

    /// How a peer names the byte of this region at `address`.
    pub fn remote(&self, address: *const u8) -> Remote {
        Remote { address: address as u64, key: self.remote_key }
    }

    /// Ends the registration. If this returns `false`, the NIC may still reach the memory.
    pub fn release(&mut self) -> bool {
        // SAFETY: the registration is live, and is forgotten once it has ended.
        if !self.raw.is_null() && unsafe { (self.device.library().ibv_dereg_mr)(self.raw) } == 0 {
            self.raw = std::ptr::null_mut();
        }
        self.raw.is_null()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.release() {
            tracing::warn!(device = self.device.handle.name, "cannot deregister memory");
        }
    }
}
