//! Memory that the CPU cannot touch.

use std::io;
use std::os::fd::BorrowedFd;

/// Memory in a GPU or another device, for [`Memory::on_device`](crate::Memory::on_device).
///
/// The engine reaches it only through these calls, from any thread, and with ranges that it has
/// checked. A copy must have finished, and be visible to the device, when the call returns.
pub trait DeviceMemory: Send + Sync + 'static {
    /// Its length in bytes. It is asked once.
    fn size(&self) -> usize;

    /// Copies `bytes` to `offset` in the device.
    fn copy_in(&self, offset: usize, bytes: &[u8]) -> io::Result<()>;

    /// Fills `out` from `offset` in the device.
    fn copy_out(&self, offset: usize, out: &mut [u8]) -> io::Result<()>;

    /// A dma-buf that holds the memory, and the offset in it where the memory starts. A NIC that
    /// can register it then moves the bytes itself. Otherwise they are staged through the host.
    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        None
    }
}
