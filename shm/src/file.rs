//! Memory that another process of the same user can map.
//!
//! It is a memfd, so it has no name in any directory and ends with its last mapping. A peer opens it
//! through `/proc/PID/fd`, where the kernel checks the user. A random token in the file's name shows that
//! the number still means the same file, in the same process.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::process::{Resource, geteuid, getrlimit};
use serde::{Deserialize, Serialize};
use weftline_topology::NodeMemory;

use crate::Error;

/// The last word of a [`Shared`] is set when its owner lets go of it.
const TRAILER_LEN: usize = 8;

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// How a peer finds a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    pub(crate) pid: u32,
    pub(crate) descriptor: u32,
    pub(crate) token: u64,
}

/// A byte of a [`Shared`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The file.
    pub handle: Handle,
    /// The byte's offset in it.
    pub offset: u64,
}

fn name(token: u64) -> String {
    format!("weftline-{token:016x}")
}

/// Opening a device or a pipe has effects, so a descriptor is known by its `link` before it is opened.
fn open_as(path: &str, link: &str, options: &OpenOptions) -> io::Result<fs::File> {
    let found = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    let path = format!("/proc/self/fd/{}", found.as_raw_fd());
    if fs::read_link(&path)?.as_os_str() != link {
        return Err(io::Error::other("that is another process here, or it has let go"));
    }
    if found.metadata()?.uid() != geteuid().as_raw() {
        return Err(io::Error::other("it is another user's"));
    }
    options.open(path)
}

impl Handle {
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.pid, self.descriptor)
    }

    fn link(&self) -> String {
        format!("/memfd:{} (deleted)", name(self.token))
    }

    /// Whether its process lives, and still has it.
    pub(crate) fn is_held(&self) -> bool {
        fs::read_link(self.path()).is_ok_and(|link| link.as_os_str() == self.link().as_str())
    }

    /// A pipe of the same process. It is opened to read too, so that a write can raise no `SIGPIPE`.
    pub(crate) fn open_pipe(&self, descriptor: u64, inode: u64) -> io::Result<fs::File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        open_as(
            &format!("/proc/{}/fd/{descriptor}", self.pid),
            &format!("pipe:[{inode}]"),
            &options,
        )
    }

    fn open(&self, writable: bool) -> io::Result<fs::File> {
        let file =
            open_as(&self.path(), &self.link(), OpenOptions::new().read(true).write(writable))?;
        match fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            true => Ok(file),
            false => Err(io::Error::other("its size is not sealed")),
        }
    }
}

/// While it is open, peers can map its memory.
#[derive(Debug)]
pub(crate) struct File {
    _file: fs::File,
    pub(crate) handle: Handle,
}

impl File {
    /// Unless it is `writable`, the kernel lets no later mapping write to it.
    pub(crate) fn create(
        len: usize,
        node: Option<usize>,
        writable: bool,
    ) -> Result<(NodeMemory, Self), Error> {
        let failed = |error| Error::Create(io::Error::from(error));
        let token = getrandom::u64().expect("Linux has a source of random bytes") | 1;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::File::from(memfd_create(name(token), flags).map_err(failed)?);
        let memory = NodeMemory::in_file(&file, len, node)?;
        let read_only = if writable { SealFlags::empty() } else { SealFlags::FUTURE_WRITE };
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | read_only)
            .map_err(failed)?;
        let handle = Handle { pid: std::process::id(), descriptor: file.as_raw_fd() as u32, token };
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
        Ok((memory, Self { _file: file, handle }))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The memory of a pool or a window. It is zeroed, and is never used again for another.
#[derive(Debug)]
pub struct Shared {
    memory: NodeMemory,
    file: File,
    writable: bool,
}

impl Shared {
    /// Allocates `len` bytes on `node`, which peers may write only if they are `writable`.
    pub fn allocate(len: usize, node: Option<usize>, writable: bool) -> Result<Self, Error> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if OPEN_FILES.load(Ordering::Relaxed) as u64 >= descriptors / 4 {
            return Err(Error::Descriptors);
        }
        let whole = len.saturating_add(2 * TRAILER_LEN - 1) / TRAILER_LEN * TRAILER_LEN;
        let (memory, file) = File::create(whole, node, writable)?;
        Ok(Self { memory, file, writable })
    }

    /// The first byte, which is valid for the length asked for until this is dropped.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// Whether peers may write it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// How a peer names the byte of it at `address`.
    #[inline]
    pub fn place(&self, address: *const u8) -> Place {
        Place { handle: self.file.handle, offset: (address.addr() - self.as_ptr().addr()) as u64 }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the trailer is the aligned end of the memory, and is only used as an atomic.
        let trailer = unsafe { word(self.as_ptr(), self.memory.len() - TRAILER_LEN) };
        trailer.store(1, Ordering::Relaxed);
    }
}

/// # Safety
///
/// The word must be aligned, and stay mapped for as long as the reference is used.
#[inline(always)]
pub(crate) unsafe fn word<'a>(base: *mut u8, offset: usize) -> &'a AtomicU64 {
    // SAFETY: the caller vouches for it.
    unsafe { AtomicU64::from_ptr(base.add(offset).cast()) }
}

/// The whole of a peer's file. The peer may change it at any time.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps it. Writing to it faults unless it is `writable`.
    pub fn open(handle: &Handle, writable: bool) -> Result<Self, Error> {
        let map = || {
            let (file, options) = (handle.open(writable)?, MmapOptions::new());
            let map =
                if writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
            map.advise(Advice::DontFork)?;
            Ok(Self(map))
        };
        map().map_err(|cause| Error::Open { pid: handle.pid, cause })
    }

    /// Maps every page now, rather than at a fault each.
    pub fn populate(&self) {
        let _ = self.0.advise(Advice::PopulateRead);
    }

    /// The start of `len` bytes at `offset`, if they are inside.
    #[inline]
    pub fn locate(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(len)? <= self.0.len()).then(|| self.0.as_mut_ptr().wrapping_add(offset))
    }

    /// Whether the owner of a [`Shared`] has let go of it.
    pub(crate) fn is_abandoned(&self) -> bool {
        let Some(last) = (self.0.len() / TRAILER_LEN).checked_sub(1) else { return true };
        // SAFETY: the word is aligned and inside. A relaxed load is allowed on read-only memory.
        unsafe { word(self.0.as_mut_ptr(), last * TRAILER_LEN) }.load(Ordering::Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(handle: &Handle, writable: bool) -> String {
        Mapping::open(handle, writable).unwrap_err().to_string()
    }

    #[test]
    fn a_pool_is_mapped_only_to_be_read_and_only_while_its_owner_has_it() {
        let pool = Shared::allocate(100, None, false).unwrap();
        let handle = pool.place(pool.as_ptr()).handle;
        assert!(refusal(&handle, true).contains("not permitted"));
        let mapping = Mapping::open(&handle, false).unwrap();
        assert!(mapping.locate(0, 100).is_some() && mapping.locate(u64::MAX, 2).is_none());
        assert!(handle.is_held() && !mapping.is_abandoned());
        drop(pool);
        assert!(!handle.is_held() && mapping.is_abandoned());
    }

    #[test]
    fn a_handle_opens_nothing_but_a_sealed_file_with_its_token() {
        let window = Shared::allocate(8, None, true).unwrap();
        let handle = window.place(window.as_ptr()).handle;
        assert!(refusal(&Handle { token: 7, ..handle }, true).contains("another process"));

        let unsealed = memfd_create(name(7), MemfdFlags::ALLOW_SEALING).unwrap();
        let descriptor = unsealed.as_raw_fd() as u32;
        assert!(refusal(&Handle { descriptor, token: 7, ..handle }, true).contains("not sealed"));
    }
}
