//! What can go wrong, in words that name the remedy.

use std::io;

/// Why verbs cannot be used, or why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// libibverbs is missing or too old.
    #[error("cannot load libibverbs.so.1 ({0}); install rdma-core to use RDMA")]
    Library(String),
    /// The host has no RDMA device.
    #[error("this host has no RDMA device; Soft-RoCE can stand in for one")]
    NoDevice,
    /// No device, port or GID fits the request or the peer.
    #[error("{0}")]
    NoPath(String),
    /// The locked-memory limit is in the way.
    #[error(
        "cannot register {} on {device}: the locked-memory limit is {}; raise it with ulimit -l",
        size(*.bytes), size(*.limit)
    )]
    LockedMemory {
        /// The device's name.
        device: String,
        /// The length of the registration.
        bytes: u64,
        /// The process's limit, in bytes.
        limit: u64,
    },
    /// A verb failed.
    #[error("cannot {action} on {device}: {source}{}", remedy(source))]
    Verb {
        /// What was being done.
        action: &'static str,
        /// The device's name.
        device: String,
        /// The driver's answer.
        source: io::Error,
    },
    /// There was no memory for the queues' buffers.
    #[error(transparent)]
    Memory(#[from] weftline_topology::Error),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ENOMEM) => "; queues count as locked memory, so check ulimit -l",
        Some(libc::EPERM | libc::EACCES | libc::ENOENT) => "; check access to /dev/infiniband",
        Some(libc::ETIMEDOUT | libc::ENETUNREACH) => "; check the route between the two GIDs",
        _ => "",
    }
}

fn size(bytes: u64) -> String {
    match bytes {
        0..1024 => format!("{bytes} bytes"),
        _ if bytes.is_multiple_of(1 << 20) || bytes >= 16 << 20 => {
            format!("{} MiB", bytes.div_ceil(1 << 20))
        }
        _ => format!("{} KiB", bytes.div_ceil(1024)),
    }
}

/// The result of a verb that returns zero, an `errno`, or -1 with `errno` set.
pub(crate) fn status(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The result of a verb that returns an object, or null with `errno` set.
pub(crate) fn created<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_error_names_the_need_the_limit_and_the_remedy() {
        let error = Error::LockedMemory { device: "mlx5_0".into(), bytes: 64 << 20, limit: 65536 };
        assert_eq!(
            error.to_string(),
            "cannot register 64 MiB on mlx5_0: the locked-memory limit is 64 KiB; \
             raise it with ulimit -l"
        );
    }
}
