//! Memory on a chosen NUMA node, on the largest pages to be had.
//!
//! The order is map, bind, touch: a page lands when first touched, by the policy then in force.
//! The kernel does the touching, so that memory it cannot back is an error and not a `SIGBUS`.

use std::ffi::{c_int, c_ulong};
use std::{fmt, fs, io, ptr};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Error, current_node, limits};

const HUGE_PAGE_BITS: u8 = 21;
const HUGE_PAGE_BYTES: usize = 1 << HUGE_PAGE_BITS;
/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

/// The pages behind a [`NodeMemory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// 2 MiB pages from the pool that the administrator reserved.
    Huge,
    /// Aligned and marked for transparent huge pages, which the kernel gives where it has them.
    Transparent,
    /// Pages of the base size.
    Plain,
}

impl fmt::Display for PageKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Huge => "huge pages",
            Self::Transparent => "transparent huge pages",
            Self::Plain => "plain pages",
        })
    }
}

/// Zeroed, page-aligned, resident memory, ready to register. It never moves, and is unmapped on
/// drop. A forked child does not inherit it, so a fork cannot part it from the pages a NIC holds.
#[derive(Debug)]
pub struct NodeMemory {
    map: MmapRaw,
    /// Where the usable part starts in the mapping.
    offset: usize,
    len: usize,
    pages: PageKind,
}

impl NodeMemory {
    /// Allocates `len` bytes on `node`, or by the calling thread's policy, normally its own node.
    ///
    /// The node is a preference. If it is full, has no memory, or may not be asked for, the pages
    /// come from another; [`node_of_address`] tells which.
    pub fn allocate(len: usize, node: Option<usize>) -> Result<Self, Error> {
        // Huge pages are worth up to an eighth more memory.
        let rounded = len.checked_next_multiple_of(HUGE_PAGE_BYTES);
        let rounded = rounded.filter(|&rounded| len > 0 && rounded - len <= len / 8);
        if let Some(rounded) = rounded {
            match map_reserved(rounded, node) {
                Ok(map) => return Ok(Self { map, offset: 0, len, pages: PageKind::Huge }),
                Err(error) => tracing::debug!(len, node, %error, "no reserved huge pages"),
            }
        }
        let span = rounded.unwrap_or(len).max(1);
        check_ceiling(len, span)?;
        Self::map_ordinary(len, span, node).map_err(|cause| Error::Allocate { len, cause })
    }

    /// The same, but it fails unless the node has enough reserved huge pages.
    pub fn on_huge_pages(len: usize, node: Option<usize>) -> Result<Self, Error> {
        let span = len.max(1).checked_next_multiple_of(HUGE_PAGE_BYTES).unwrap_or(usize::MAX);
        let map = map_reserved(span, node).map_err(|cause| Error::HugePages { len, cause })?;
        Ok(Self { map, offset: 0, len, pages: PageKind::Huge })
    }

    /// The same in an empty memfd, which other processes can then map. It has huge pages only where the
    /// host allows them for shared memory.
    pub fn in_file(file: &fs::File, len: usize, node: Option<usize>) -> Result<Self, Error> {
        check_ceiling(len, len)?;
        let map = || {
            file.set_len(len as u64)?;
            let map = MmapOptions::new().len(len).map_raw(file)?;
            map.advise(Advice::DontFork)?;
            if len >= HUGE_PAGE_BYTES {
                let _ = map.advise(Advice::HugePage);
            }
            populate(&map, 0, len, node)?;
            Ok(Self { map, offset: 0, len, pages: PageKind::Plain })
        };
        map().map_err(|cause| Error::Allocate { len, cause })
    }

    /// Makes `span` bytes resident, of which `len` are for the caller.
    fn map_ordinary(len: usize, span: usize, node: Option<usize>) -> io::Result<Self> {
        let transparent = span >= HUGE_PAGE_BYTES && has_transparent_huge_pages();
        let padding = if transparent { HUGE_PAGE_BYTES } else { 0 };
        let map = MmapRaw::from(MmapOptions::new().len(span.saturating_add(padding)).map_anon()?);
        let start = map.as_ptr().addr();
        let offset = start.next_multiple_of(padding.max(1)) - start;
        map.advise(Advice::DontFork)?;
        let pages = if transparent && map.advise_range(Advice::HugePage, offset, span).is_ok() {
            PageKind::Transparent
        } else {
            PageKind::Plain
        };
        populate(&map, offset, span, node)?;
        Ok(Self { map, offset, len, pages })
    }

    /// The first byte. It is valid for reads and writes of [`len`](Self::len) bytes until this is
    /// dropped, and never null. No reference to the bytes is ever made here.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.offset)
    }

    /// The size that was asked for, in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The kind of pages behind it.
    pub fn pages(&self) -> PageKind {
        self.pages
    }
}

/// The node of the page that holds `address`, as the kernel reports it.
///
/// `None` if the page is not resident or the kernel will not say. The address is never read.
pub fn node_of_address(address: *const u8) -> Option<usize> {
    let pages = [address];
    let mut status: c_int = -1;
    let (this_process, count, no_targets, flags) = (0usize, 1usize, ptr::null::<c_int>(), 0usize);
    // SAFETY: `pages` and `status` each hold one entry. Without targets the call moves nothing.
    let result = unsafe {
        let (pages, status) = (pages.as_ptr(), &raw mut status);
        libc::syscall(libc::SYS_move_pages, this_process, count, pages, no_targets, status, flags)
    };
    usize::try_from(status).ok().filter(|_| result == 0)
}

fn check_ceiling(len: usize, span: usize) -> Result<(), Error> {
    let limit = if span >= HUGE_PAGE_BYTES { limits::memory_ceiling() } else { u64::MAX };
    if span as u64 > limit { Err(Error::TooLarge { len, limit }) } else { Ok(()) }
}

/// Makes `span` bytes at `offset` in a new mapping resident.
fn populate(map: &MmapRaw, offset: usize, span: usize, node: Option<usize>) -> io::Result<()> {
    // A strict binding would have the process killed when the node fills.
    bind(map, libc::MPOL_PREFERRED, node);
    match map.advise_range(Advice::PopulateWrite, offset, span) {
        // Linux before 5.14 lacks this advice.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            for at in (offset..offset + span).step_by(4096) {
                // SAFETY: `at` is inside the mapping, which is writable and not yet shared.
                unsafe { map.as_mut_ptr().add(at).write_volatile(0) };
            }
        }
        result => result?,
    }
    Ok(())
}

/// Maps and backs `len` bytes, a whole number of huge pages, from the reserved pool.
fn map_reserved(len: usize, node: Option<usize>) -> io::Result<MmapRaw> {
    let map = MmapRaw::from(MmapOptions::new().len(len).huge(Some(HUGE_PAGE_BITS)).map_anon()?);
    map.advise(Advice::DontFork)?;
    // Strict, because small pages on the right node beat huge pages on the wrong one.
    bind(&map, libc::MPOL_BIND, node);
    map.advise(Advice::PopulateWrite)?;
    // Without a binding, the kernel takes reserved pages from any node that has them.
    let wanted = node.or_else(current_node);
    let mut pages = (0..len).step_by(HUGE_PAGE_BYTES).map(|at| map.as_ptr().wrapping_add(at));
    if pages.any(|page| node_of_address(page).is_some_and(|found| Some(found) != wanted)) {
        return Err(io::Error::other("they are on another node"));
    }
    Ok(map)
}

fn has_transparent_huge_pages() -> bool {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"))
}

/// Sets where the mapping's pages will land. If the kernel refuses, they land near the thread.
fn bind(map: &MmapRaw, mode: c_int, node: Option<usize>) {
    const WORD_BITS: usize = c_ulong::BITS as usize;
    let Some(node) = node else { return };
    let mut mask: [c_ulong; MAX_NODES / WORD_BITS] = [0; MAX_NODES / WORD_BITS];
    let Some(word) = mask.get_mut(node / WORD_BITS) else {
        tracing::info!(node, "there is no such NUMA node; using the nearest memory");
        return;
    };
    *word = 1 << (node % WORD_BITS);
    // SAFETY: the range is a live mapping, whose contents a policy does not change. The kernel
    // reads one bit fewer than it is told, which is the whole of `mask`.
    let result = unsafe {
        let (start, len, mode) = (map.as_ptr(), map.len(), mode as c_ulong);
        libc::syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), MAX_NODES + 1, 0usize)
    };
    if result != 0 {
        let error = io::Error::last_os_error();
        tracing::info!(node, %error, "cannot bind memory to the node; using the nearest memory");
    }
}
