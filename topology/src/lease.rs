//! Leases on CPUs, which keep the processes of one host off each other's cores.
//!
//! A lease is a bound name in the abstract socket namespace, so it needs no file and no permission,
//! and ends with its process however that ends. A CPU has several slots, so that those who must
//! share it can count each other. Leases are advice: nothing fails for want of one. They reach as
//! far as the network namespace, and no data ever crosses the sockets.

use std::io;
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// How many holders of one CPU can be counted.
const SLOTS: usize = 8;

/// A family of lease names.
#[derive(Clone, Debug)]
pub(crate) struct Registry {
    prefix: String,
}

/// One slot of one CPU, held until dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) cpu: usize,
    _socket: UnixDatagram,
}

/// More hold the CPU than were counted.
pub(crate) struct Outnumbered;

impl Registry {
    /// The names that every Weftline process uses.
    pub(crate) fn host() -> Self {
        Self { prefix: "weftline".to_owned() }
    }

    /// Names that nothing else uses.
    #[cfg(test)]
    pub(crate) fn private(name: &str) -> Self {
        Self { prefix: format!("weftline-test/{}/{name}", std::process::id()) }
    }

    /// Takes the lowest free slot of `cpu`, unless all are held or sockets are not to be had.
    pub(crate) fn take(&self, cpu: usize) -> Option<Lease> {
        self.take_behind(cpu, SLOTS).ok().flatten()
    }

    /// The same, but it fails if more than `others` hold the CPU. It then never takes a slot, which
    /// those others could see and mistake for company.
    pub(crate) fn take_behind(
        &self,
        cpu: usize,
        others: usize,
    ) -> Result<Option<Lease>, Outnumbered> {
        for slot in 0..SLOTS {
            if slot > others {
                return Err(Outnumbered);
            }
            match self.address(cpu, slot).and_then(|address| UnixDatagram::bind_addr(&address)) {
                Ok(socket) => {
                    // Nobody reads the socket, so let nothing queue on it. It holds the name anyway.
                    let _ = socket.shutdown(Shutdown::Read);
                    return Ok(Some(Lease { cpu, _socket: socket }));
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => {
                    tracing::debug!(cpu, %error, "cannot lease the CPU; others may choose it too");
                    break;
                }
            }
        }
        Ok(None)
    }

    /// Counts the leases on `cpu`. It connects rather than binds, so it never looks like a holder.
    pub(crate) fn holders(&self, cpu: usize) -> usize {
        let Ok(probe) = UnixDatagram::unbound() else { return 0 };
        let is_held = |&slot: &usize| {
            self.address(cpu, slot).and_then(|address| probe.connect_addr(&address)).is_ok()
        };
        (0..SLOTS).filter(is_held).count()
    }

    fn address(&self, cpu: usize, slot: usize) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("{}/cpu/{cpu}/{slot}", self.prefix))
    }
}
