//! The UDP socket of a datagram endpoint.
//!
//! Datagrams arrive by multishot receive, so an idle poll makes no system call, and leave by direct
//! non-blocking calls. Without io_uring each poll tries the socket, since epoll would only add a call.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;

use io_uring::types::RecvMsgOut;
use socket2::{Domain, SockRef, Socket, Type};

use crate::ring::Event;
use crate::uring::Uring;
use crate::{Error, Io, IoInfo};

const RECEIVE_BUFFERS: u16 = 64;
const DATAGRAMS_A_POLL: usize = 32;
/// What is asked for. The kernel caps it at `net.core.rmem_max`.
const SOCKET_BUFFER_LEN: usize = 4 << 20;

/// Says how much of each receive buffer is set aside for the sender's address.
pub(crate) struct Shape(pub(crate) libc::msghdr);

// SAFETY: it never changes, and its pointers are null.
unsafe impl Sync for Shape {}

static SHAPE: Shape = {
    // SAFETY: every field is an integer or a pointer.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
    Shape(header)
};

#[allow(clippy::large_enum_variant, reason = "an endpoint has one, and every poll reads it")]
enum Reader {
    Ring { uring: Uring, armed: bool },
    Calls(Box<[u8]>),
}

/// A UDP socket. It works only on the thread that made it.
pub struct Udp {
    reader: Reader,
    socket: UdpSocket,
    is_ipv6: bool,
    info: IoInfo,
}

impl Udp {
    /// The most bytes of a datagram that it is sure to receive.
    pub const MAX_LEN: usize = 8192;

    /// Binds a socket. The IPv6 wildcard takes IPv4 too, and only IPv4 on a host without IPv6.
    pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
        let socket = match Socket::new(Domain::for_address(address), Type::DGRAM, None) {
            Err(error)
                if error.raw_os_error() == Some(libc::EAFNOSUPPORT)
                    && address.ip() == Ipv6Addr::UNSPECIFIED =>
            {
                return Self::bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        };
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_nonblocking(true)?;
        socket.set_recv_buffer_size(SOCKET_BUFFER_LEN)?;
        socket.bind(&address.into())?;
        Ok(socket.into())
    }

    /// Takes over a socket from [`bind`](Self::bind), with its buffers on `node`. Unless one way is
    /// `required`, it uses io_uring if it can.
    pub fn open(
        socket: UdpSocket,
        node: Option<usize>,
        required: Option<Io>,
    ) -> Result<Self, Error> {
        let uring = (required != Some(Io::Epoll)).then(|| Uring::new(node, RECEIVE_BUFFERS));
        let (reader, io, passed_over) = match uring.transpose() {
            Ok(Some(uring)) => (Reader::Ring { uring, armed: false }, Io::IoUring, None),
            Err(error) if required.is_some() => return Err(error),
            other => {
                let reason = other.err().map(|error| error.to_string());
                (Reader::Calls(vec![0; Self::MAX_LEN].into()), Io::Epoll, reason)
            }
        };
        let is_ipv6 = socket.local_addr().is_ok_and(|address| address.is_ipv6());
        Ok(Self { reader, socket, is_ipv6, info: IoInfo { io, passed_over } })
    }

    /// What it runs on, and why.
    pub fn io(&self) -> &IoInfo {
        &self.info
    }

    /// The MTU of the network interface called `name`.
    pub fn mtu_of(&self, name: &str) -> Option<usize> {
        // SAFETY: every field is an integer, a pointer or an array of integers.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let letters = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        letters.zip(name.bytes()).for_each(|(letter, byte)| *letter = byte as _);
        // SAFETY: the name ends in a zero, and a call that succeeds fills in this member.
        unsafe {
            (libc::ioctl(self.socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) == 0)
                .then_some(request.ifr_ifru.ifru_mtu as usize)
        }
    }

    /// How many datagrams the kernel has dropped at the socket, or zero if it does not say.
    pub fn dropped(&self) -> u64 {
        let mut words = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
        let (socket, mut len) = (self.socket.as_raw_fd(), size_of_val(&words) as libc::socklen_t);
        let start = words.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, start, &mut len) };
        words[libc::SK_MEMINFO_DROPS as usize].into()
    }

    /// Gives the kernel a datagram. Returns `false` if it has no room just now.
    #[inline]
    pub fn send(&self, to: SocketAddr, bytes: &[u8]) -> io::Result<bool> {
        let to = match to {
            SocketAddr::V4(to) if self.is_ipv6 => (to.ip().to_ipv6_mapped(), to.port()).into(),
            _ => to,
        };
        match self.socket.send_to(bytes, to) {
            Err(error) if is_passing(&error) => Ok(false),
            sent => sent.map(|_| true),
        }
    }

    /// Passes on at most `most` datagrams: the sender, the bytes that were kept, and the whole length.
    #[inline]
    pub fn receive(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(SocketAddr, &[u8], usize),
    ) -> io::Result<()> {
        let most = most.min(DATAGRAMS_A_POLL);
        match &mut self.reader {
            Reader::Ring { uring, armed } => {
                if !std::mem::replace(armed, true) {
                    uring.receive_datagrams(self.socket.as_raw_fd(), &SHAPE);
                }
                uring.enter(&mut Vec::new())?;
                for _ in 0..most {
                    let Some((_, event)) = uring.peek() else { break };
                    let (outcome, more) = match event {
                        Event::Received { bytes, more } => {
                            if let Ok(message) = RecvMsgOut::parse(bytes, &SHAPE.0)
                                && let Some(from) = sender(message.name_data())
                            {
                                let len = message.incoming_payload_len() as usize;
                                deliver(from, message.payload_data(), len);
                            }
                            (0, more)
                        }
                        Event::Ended(outcome) => (outcome, false),
                    };
                    *armed = more;
                    uring.consume(0);
                    if outcome < 0 && !is_passing(&io::Error::from_raw_os_error(-outcome)) {
                        return Err(io::Error::from_raw_os_error(-outcome));
                    }
                }
            }
            Reader::Calls(buffer) => {
                let socket = SockRef::from(&self.socket);
                for _ in 0..most {
                    // SAFETY: the layouts are the same, and the kernel writes only initialised bytes.
                    let room = unsafe { &mut *(&raw mut **buffer as *mut [MaybeUninit<u8>]) };
                    match socket.recv_from_with_flags(room, libc::MSG_TRUNC) {
                        Ok((len, from)) => {
                            if let Some(from) = from.as_socket() {
                                deliver(from, &buffer[..len.min(buffer.len())], len);
                            }
                        }
                        Err(error) if is_passing(&error) => break,
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Udp {
    fn drop(&mut self) {
        if let Reader::Ring { uring, armed: true } = &mut self.reader {
            uring.cancel_all();
        }
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        || matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ENOMEM))
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
#[inline]
fn sender(name: &[u8]) -> Option<SocketAddr> {
    let (&[a, b, high, low], rest) = name.split_first_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    match u16::from_ne_bytes([a, b]).into() {
        libc::AF_INET => Some((*rest.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => {
            let (&ip, scope) = rest.get(4..)?.split_first_chunk::<16>()?;
            let scope = u32::from_ne_bytes(*scope.first_chunk()?);
            Some(SocketAddrV6::new(ip.into(), port, 0, scope).into())
        }
        _ => None,
    }
}
