//! System calls that are made only to learn whether this process may make them.

use std::{io, ptr};

fn outcome(result: i64) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Tries `mbind`, which places memory on a node.
pub fn bind_memory() -> io::Result<()> {
    // SAFETY: the range is empty and there is no mask, so no memory is touched.
    outcome(unsafe { libc::syscall(libc::SYS_mbind, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64) })
}

/// Tries `process_vm_readv`, on this process.
pub fn read_a_process() -> io::Result<()> {
    // SAFETY: both lists are empty, so no memory is touched.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), ptr::null(), 0, ptr::null(), 0, 0) };
    outcome(read as i64)
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit64`.
    let known = unsafe { libc::getrlimit64(libc::RLIMIT_NOFILE, &raw mut limit) } == 0;
    known.then_some(limit.rlim_cur)
}
