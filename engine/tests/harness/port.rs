//! A port that stays the test's own while nothing listens on it: on loopback, or on B's simulated host.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::{B, Simulated};

thread_local! {
    /// It is below the ports that a simulated host picks.
    static LAST_SIMULATED: Cell<u16> = const { Cell::new(7000) };
}

/// It refuses connections until an endpoint is told to listen there, and again afterwards.
pub struct Port(SocketAddr, Option<Socket>);

impl Port {
    pub fn reserve() -> Self {
        if let Some(Simulated { hosts, .. }) = Simulated::current() {
            LAST_SIMULATED.set(LAST_SIMULATED.get() + 1);
            return Self((hosts[B].ip(), LAST_SIMULATED.get()).into(), None);
        }
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self(socket.local_addr().unwrap().as_socket().unwrap(), Some(socket))
    }

    pub fn address(&self) -> SocketAddr {
        self.0
    }
}
