//! What an endpoint needs from its host: a listening socket, and the addresses that reach it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};
use socket2::{Domain, Socket, Type};

use crate::platform::Platform;
use crate::{Address, Builder, Error, Result};

/// Listens at `address`. The IPv6 wildcard takes IPv4 too, and only IPv4 on a host without IPv6.
pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = |address: SocketAddr| -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        Ok(socket.into())
    };
    let bound = bind(address).or_else(|error| match error.raw_os_error() {
        Some(libc::EAFNOSUPPORT) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        _ => Err(error),
    });
    bound.map_err(|error| {
        Error::resources(format!(
            "cannot listen on {address}: {error}; choose another address or port"
        ))
    })
}

/// Names this boot's network namespace. It is never zero.
pub(crate) fn namespace() -> u32 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    let (Ok(boot), Ok(network)) = (boot, std::fs::metadata("/proc/thread-self/ns/net")) else {
        return u32::from_le_bytes(Platform::Real.random()) | 1;
    };
    let digest =
        Sha256::new().chain_update(boot).chain_update(network.ino().to_le_bytes()).finalize();
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]) | 1
}

/// Where peers are told to find a socket that is bound to `bound`.
pub(crate) fn advertised(settings: &Builder, bound: SocketAddr) -> SocketAddr {
    match settings.advertise {
        Some(address) if address.port() == 0 => SocketAddr::new(address.ip(), bound.port()),
        address => address.unwrap_or(bound),
    }
}

/// A new address for a listener bound to `bound`, in the namespace `namespace`.
pub(crate) fn new_address(bound: SocketAddr, namespace: u32, platform: &Platform) -> Address {
    let (host, ips) = match bound.ip() {
        ip if ip.is_unspecified() => (namespace, own_ips(ip.is_ipv6())),
        ip => (0, vec![ip.to_canonical()]),
    };
    let incarnation = u64::from_le_bytes(platform.random());
    Address {
        incarnation,
        secret: platform.random(),
        host,
        port: bound.port(),
        ips: Address::fit(ips),
    }
}

/// The addresses by which other hosts may reach this one, the likeliest first.
pub(crate) fn own_ips(with_ipv6: bool) -> Vec<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| {
        let usable = !interface.is_loopback() && !interface.is_link_local();
        usable && (with_ipv6 || interface.ip().is_ipv4())
    });
    // Bridges for containers come last, with the other interfaces that have no hardware.
    let is_virtual =
        |name: &str| !std::path::Path::new(&format!("/sys/class/net/{name}/device")).exists();
    interfaces.sort_by_cached_key(|it| (!it.is_oper_up(), is_virtual(&it.name), it.ip().is_ipv6()));
    let ips: Vec<_> = interfaces.iter().map(if_addrs::Interface::ip).collect();
    if ips.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { ips }
}

/// The name of the network interface that has this address.
pub(crate) fn interface_with(ip: IpAddr) -> Option<String> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    interfaces.into_iter().find(|interface| interface.ip() == ip).map(|interface| interface.name)
}
