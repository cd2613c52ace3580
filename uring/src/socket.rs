//! What a TCP link asks its sockets, and sets on them.

use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use socket2::Socket;

/// The send buffer for bulk data within a host. The kernel doubles it.
const LOCAL_BUFFER_LEN: usize = 512 << 10;

/// The bytes that a socket has been given and the peer's kernel has not acknowledged.
pub(crate) fn unacknowledged(socket: &Socket) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes.try_into().unwrap_or(0)
}

pub(crate) fn retransmissions(socket: &Socket) -> u64 {
    // SAFETY: it is all integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (start, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, start, &mut len) };
    info.tcpi_total_retrans.into()
}

/// Within a host there is no wire to keep full or to congest. Pacing, as BBR does it, only makes the sender
/// wait, and a buffer that the kernel lets grow only takes the bytes in flight out of the cache.
/// Any other path keeps the host's own settings.
pub(crate) fn tune_for_bulk(socket: &Socket) {
    // The kernel would cut the size down to this limit, and a smaller buffer is slower than its own.
    static IS_ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        let limit = std::fs::read_to_string("/proc/sys/net/core/wmem_max").unwrap_or_default();
        limit.trim().parse().is_ok_and(|limit: usize| limit >= LOCAL_BUFFER_LEN)
    });
    let [here, there] =
        [socket.local_addr(), socket.peer_addr()].map(|it| Some(it.ok()?.as_socket()?.ip()));
    if here.is_none() || here != there {
        return;
    }
    // Where either is refused, the socket is only slower. Reno is the one that every kernel has.
    let _ = socket.set_tcp_congestion(b"reno");
    if *IS_ALLOWED {
        let _ = socket.set_send_buffer_size(LOCAL_BUFFER_LEN);
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    /// The congestion control and the send buffer of a socket from 127.0.0.1, before and after.
    fn tune_towards(host: &str) -> [(Vec<u8>, usize); 2] {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let socket = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let settings = || (socket.tcp_congestion().unwrap(), socket.send_buffer_size().unwrap());
        let before = settings();
        tune_for_bulk(&socket);
        [before, settings()]
    }

    #[test]
    fn only_a_socket_whose_ends_share_an_address_is_tuned() {
        let [_, (congestion, _)] = tune_towards("127.0.0.1");
        assert!(congestion.starts_with(b"reno"), "{congestion:?}");
        let [before, after] = tune_towards("127.0.0.2");
        assert_eq!(before, after);
    }
}
