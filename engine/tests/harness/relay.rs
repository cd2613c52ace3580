//! A loopback proxy that passes its streams on a byte at a time.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

pub struct Relay {
    listener: TcpListener,
    server: SocketAddr,
    pairs: Vec<[TcpStream; 2]>,
    /// The bytes that have passed, in both directions.
    pub passed: usize,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { listener, server, pairs: Vec::new(), passed: 0 }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    /// Moves at most one byte each way on each connection.
    pub fn step(&mut self) {
        if let Ok((client, _)) = self.listener.accept() {
            let pair = [client, TcpStream::connect(self.server).unwrap()];
            for stream in &pair {
                stream.set_nodelay(true).unwrap();
                stream.set_nonblocking(true).unwrap();
            }
            self.pairs.push(pair);
        }
        for [client, server] in &self.pairs {
            for (mut from, mut to) in [(client, server), (server, client)] {
                let mut byte = [0];
                if from.peek(&mut byte).is_ok_and(|len| len == 1) && to.write(&byte).is_ok() {
                    from.read_exact(&mut byte).unwrap();
                    self.passed += 1;
                }
            }
        }
    }
}
