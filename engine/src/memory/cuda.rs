//! Memory in an NVIDIA GPU, through the CUDA driver, which is loaded at run time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUmemRangeHandleType};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use super::DeviceMemory;
use crate::{Error, ErrorKind, Result};

/// A dma-buf covers whole host pages, and none is larger than this.
const PAGE: u64 = 64 * 1024;

/// Memory in an NVIDIA GPU, for [`Memory::on_device`](crate::Memory::on_device).
///
/// Copies go on a stream of its own, and do not wait for the user's kernels: finish those before
/// you post an operation on their output, or let peers read it.
#[derive(Debug)]
pub struct CudaMemory {
    stream: Arc<CudaStream>,
    address: u64,
    len: usize,
    owned: bool,
    /// With the memory's offset in it.
    dma_buf: Option<(OwnedFd, u64)>,
}

fn failed(action: &str, gpu: usize) -> impl FnOnce(DriverError) -> Error {
    move |error| Error::resources(format!("cannot {action} on GPU {gpu}: {error}"))
}

/// A new stream in the GPU's primary context, which becomes this thread's.
fn open(gpu: usize) -> Result<Arc<CudaStream>> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        let text = "cannot load the CUDA driver (libcuda.so.1); install NVIDIA's driver";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    CudaContext::new(gpu)
        .and_then(|context| context.new_stream())
        .map_err(failed("start CUDA", gpu))
}

impl CudaMemory {
    /// Allocates `len` zeroed bytes on the GPU with this index.
    pub fn allocate(gpu: usize, len: usize) -> Result<Self> {
        let stream = open(gpu)?;
        let padded = len.max(1).checked_next_multiple_of(PAGE as usize).unwrap_or(len);
        // SAFETY: the GPU's context is this thread's.
        let address =
            unsafe { result::malloc_sync(padded) }.map_err(failed("allocate memory", gpu))?;
        let memory = Self::over(stream, address, len, true);
        // SAFETY: the range was just allocated.
        unsafe { result::memset_d8_async(address, 0, padded, memory.stream.cu_stream()) }
            .and_then(|()| memory.stream.synchronize())
            .map_err(failed("clear memory", gpu))?;
        Ok(memory)
    }

    /// Memory that the caller allocated in the primary context of the GPU with this index.
    ///
    /// # Safety
    ///
    /// `len` bytes at `address` must be device memory that stays allocated until this is dropped.
    pub unsafe fn from_raw(gpu: usize, address: u64, len: usize) -> Result<Self> {
        open(gpu).map(|stream| Self::over(stream, address, len, false))
    }

    fn over(stream: Arc<CudaStream>, address: u64, len: usize, owned: bool) -> Self {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        let supported = stream.context().attribute(attribute).is_ok_and(|value| value != 0);
        let dma_buf = supported.then(|| export(address, len)).flatten();
        Self { stream, address, len, owned, dma_buf }
    }

    /// The device address of its first byte, for the user's kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Runs a copy of `len` bytes at `offset`, and waits for it. A plain copy from pageable memory
    /// can return before the bytes have reached the device.
    fn copy(
        &self,
        offset: usize,
        len: usize,
        start: impl FnOnce(u64, sys::CUstream) -> Result<(), DriverError>,
    ) -> io::Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the range is outside the memory",
            ));
        }
        self.stream
            .context()
            .bind_to_thread()
            .and_then(|()| start(self.address + offset as u64, self.stream.cu_stream()))
            .and_then(|()| self.stream.synchronize())
            .map_err(io::Error::other)
    }
}

/// The dma-buf of the pages that hold a range, where the driver gives one.
fn export(address: u64, len: usize) -> Option<(OwnedFd, u64)> {
    // SAFETY: the call has no preconditions.
    let page = u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let (offset, mut descriptor) = (address % page, -1_i32);
    let span = (offset + len as u64).checked_next_multiple_of(page)? as usize;
    let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    // SAFETY: for this kind of handle the driver writes one int, and it checks the range.
    unsafe {
        sys::cuMemGetHandleForAddressRange(
            (&raw mut descriptor).cast(),
            address - offset,
            span,
            kind,
            0,
        )
    }
    .result()
    .ok()?;
    // SAFETY: the driver has just opened the descriptor for us.
    Some((unsafe { OwnedFd::from_raw_fd(descriptor) }, offset))
}

impl DeviceMemory for CudaMemory {
    fn size(&self) -> usize {
        self.len
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: `copy` checks the range, and waits while `bytes` is still borrowed.
        self.copy(offset, bytes.len(), |to, stream| unsafe {
            result::memcpy_htod_async(to, bytes, stream)
        })
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        // SAFETY: as above.
        self.copy(offset, out.len(), |from, stream| unsafe {
            result::memcpy_dtoh_async(out, from, stream)
        })
    }

    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.dma_buf.as_ref().map(|(descriptor, offset)| (descriptor.as_fd(), *offset))
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        self.dma_buf = None;
        if self.owned {
            // SAFETY: we allocated it, and no copy is running.
            let free = |()| unsafe { result::free_sync(self.address) };
            if let Err(error) = self.stream.context().bind_to_thread().and_then(free) {
                tracing::warn!("cannot free GPU memory: {error}");
            }
        }
    }
}
