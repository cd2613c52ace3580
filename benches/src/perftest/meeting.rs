//! Finds the peer: a client dials until its server is there, and a server waits for one that speaks.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::line::Line;
use crate::args::Args;
use crate::terminal;

const PAUSE: Duration = Duration::from_millis(20);

pub fn dial(host: &str, port: u16, timeout: Duration) -> Result<Line> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let addresses = Vec::from_iter(addresses.map_err(|error| {
        anyhow!("cannot find the host {host:?}: {error}; give a name or an address, and the port with -p")
    })?);
    let (start, mut cause) = (Instant::now(), ErrorKind::AddrNotAvailable.into());
    for address in addresses.iter().cycle().take_while(|_| start.elapsed() < timeout) {
        let share = timeout.saturating_sub(start.elapsed()) / addresses.len() as u32;
        match TcpStream::connect_timeout(address, share.max(PAUSE)) {
            // With nobody listening on loopback, TCP can connect a socket to itself.
            Ok(stream) if stream.local_addr()? == *address => {}
            Ok(stream) => return Line::new(stream, true, timeout),
            Err(error) => cause = error,
        }
        std::thread::sleep(PAUSE);
    }
    bail!(
        "cannot reach a server at {host} port {port} within {timeout:?}: {cause}; \
         start it there, or raise --timeout"
    )
}

pub fn wait(args: &Args) -> Result<Line> {
    let port = args.port();
    let listener = match args.bind {
        Some(ip) => TcpListener::bind((ip, port)),
        None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
    };
    let listener = listener.map_err(|error| {
        anyhow!("cannot listen on port {port}: {error}; choose another port or address")
    })?;
    listener.set_nonblocking(true)?;
    let (address, start) = (listener.local_addr()?, Instant::now());
    terminal::say(format_args!("waiting for a client on {address}"));
    loop {
        match listener.accept() {
            Ok((stream, from)) => match Line::new(stream, false, args.timeout()) {
                Ok(line) if line.is_greeted() => return Ok(line),
                _ => tracing::warn!("{from} said nothing; still waiting for a client"),
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(PAUSE),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(error).context("cannot accept a client"),
        }
        ensure!(
            args.timeout.is_none_or(|patience| start.elapsed() < patience),
            "no client came to {address} within {:?}; start one, or raise --timeout",
            args.timeout()
        );
    }
}
