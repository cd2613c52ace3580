//! The control thread: real sockets and a real clock under the control logic.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use weftline_topology::confine_current_thread;

use super::table::Table;
use super::{ConnId, Control, HUNG_UP, Network, REFUSED};
use crate::endpoint::Shared;
use crate::mailbox::{Bell, Command, Commands, Stream};
use crate::{Error, Peer, Result};

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
const DEVICE: Token = Token(2);
/// What may wait to be sent to a peer that does not read.
const MOST_UNSENT: usize = 64 << 20;
/// How much of one connection's input, or how many new connections, are handled in a turn.
const READ_LEN: usize = 16 * 1024;
const ACCEPTS: usize = 1024;

/// The running thread. Dropping it stops the thread and waits for it.
pub(crate) struct ControlThread {
    commands: Commands,
    handle: Option<JoinHandle<()>>,
}

impl ControlThread {
    /// Starts the thread on any of `cpus`, rather than on a pin that it would inherit.
    pub(crate) fn start(
        listener: TcpListener,
        cpus: &[usize],
        share: impl FnOnce(Commands) -> Shared,
    ) -> Result<(Self, Arc<Shared>)> {
        let start = || -> io::Result<_> {
            let poll = Poll::new()?;
            let commands = Commands::new(Bell::Thread(Waker::new(poll.registry(), WAKER)?));
            let shared = Arc::new(share(commands.clone()));
            let mut listener = mio::net::TcpListener::from_std(listener);
            poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
            for device in shared.devices.iter().flatten() {
                poll.registry().register(
                    &mut SourceFd(&device.event_descriptor()),
                    DEVICE,
                    Interest::READABLE,
                )?;
            }
            let sockets = Sockets {
                registry: poll.registry().try_clone()?,
                commands: commands.clone(),
                all: Table::new(),
                ready: BTreeSet::new(),
            };
            let cpus = cpus.to_vec();
            let control = Control::new(Arc::clone(&shared), sockets);
            let thread = std::thread::Builder::new().name("weftline-control".to_owned());
            let handle = Some(thread.spawn(move || {
                let _ = confine_current_thread(&cpus);
                run(control, poll, &listener);
            })?);
            Ok((Self { commands, handle }, shared))
        };
        start()
            .map_err(|error| Error::resources(format!("cannot start the control thread: {error}")))
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.commands.send(Command::Stop);
        if self.handle.take().is_some_and(|handle| handle.join().is_err()) {
            tracing::error!("the control thread panicked");
        }
    }
}

fn run(mut control: Control<Sockets>, mut poll: Poll, listener: &mio::net::TcpListener) {
    let (start, mut events) = (Instant::now(), Events::with_capacity(1024));
    let (mut wait, mut accepting) = (Duration::ZERO, false);
    let (mut placement, mut next_look) = (None, Duration::ZERO);
    loop {
        // A signal or a stop interrupts the wait. Timers then wait for what has arrived meanwhile.
        let interrupted = poll.poll(&mut events, Some(wait)).is_err();
        control.now = start.elapsed();
        for event in &events {
            match event.token() {
                LISTENER => accepting = true,
                DEVICE => control.read_device_events(),
                Token(id) => _ = control.network.ready.insert(id),
            }
        }
        while let Some(command) = control.network.commands.next() {
            match command {
                Command::Stop => {
                    control.leave("it closed its endpoint");
                    return;
                }
                Command::Placed(placed) => {
                    let _ = confine_current_thread(placed.spare());
                    placement = Some(placed);
                }
                command => control.on_command(command),
            }
        }
        if let Some(placement) = placement.as_ref().filter(|_| control.now >= next_look) {
            placement.refresh();
            next_look = control.now + Duration::from_secs(1);
        }
        accepting = accepting && accept(&mut control, listener);
        for id in std::mem::take(&mut control.network.ready) {
            serve(&mut control, id);
        }
        wait = if interrupted { Duration::ZERO } else { control.tick() };
        if !control.network.ready.is_empty() || (accepting && control.has_room_for_a_stranger()) {
            wait = Duration::ZERO;
        }
    }
}

/// Returns whether connections may still be waiting.
fn accept(control: &mut Control<Sockets>, listener: &mio::net::TcpListener) -> bool {
    for _ in 0..ACCEPTS {
        if !control.has_room_for_a_stranger() {
            break;
        }
        match listener.accept() {
            Ok((stream, remote)) => {
                let id = control.network.add(Ok(stream));
                control.on_accepted(id, remote);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {}", describe(&error));
                control.pause_accepting();
                break;
            }
        }
    }
    true
}

/// Moves one connection's bytes, and tells the control logic what came of it.
fn serve(control: &mut Control<Sockets>, id: ConnId) {
    let Some(socket) = control.network.all.get_mut(id) else { return };
    let (mut bytes, sent) = ([0; READ_LEN], socket.flush());
    // What it said before a failure may explain it, so a failed connection is still read.
    let read = match &mut socket.stream {
        Ok(stream) if !socket.releasing => stream.read(&mut bytes),
        _ => Err(ErrorKind::WouldBlock.into()),
    };
    match (read, sent) {
        (Ok(len @ 1..), _) => {
            control.network.ready.insert(id);
            control.on_bytes(id, &bytes[..len]);
        }
        (_, Err(reason)) => control.drop_conn(id, &reason),
        (Ok(_), _) => control.drop_conn(id, HUNG_UP),
        (Err(error), _) if error.kind() != ErrorKind::WouldBlock => {
            control.drop_conn(id, &describe(&error))
        }
        _ if socket.releasing && socket.unsent.is_empty() => {
            if let Some(stream) = control.network.take(id) {
                control.on_released(id, Stream::Tcp(stream.into()));
            }
        }
        _ => {}
    }
}

fn describe(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => REFUSED.to_owned(),
        Some(libc::ECONNRESET | libc::EPIPE) => HUNG_UP.to_owned(),
        Some(libc::EMFILE) => format!("{error}; raise ulimit -n"),
        _ => error.to_string(),
    }
}

struct Socket {
    stream: Result<TcpStream, String>,
    unsent: Vec<u8>,
    /// A socket reports its error once, so the first is kept.
    failure: Option<String>,
    releasing: bool,
}

impl Socket {
    fn flush(&mut self) -> Result<(), String> {
        let stream = self.stream.as_mut().map_err(|reason| reason.clone())?;
        while !self.unsent.is_empty() && self.failure.is_none() {
            match stream.write(&self.unsent) {
                Ok(len) => _ = self.unsent.drain(..len),
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    self.failure = Some(describe(&error))
                }
                Err(_) if self.unsent.len() > MOST_UNSENT => {
                    self.failure = Some("it does not read".to_owned())
                }
                Err(_) => break,
            }
        }
        if self.unsent.is_empty() {
            self.unsent = Vec::new();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

struct Sockets {
    registry: Registry,
    commands: Commands,
    all: Table<Socket>,
    /// The connections to look at without waiting for an event.
    ready: BTreeSet<ConnId>,
}

impl Sockets {
    fn add(&mut self, stream: io::Result<TcpStream>) -> ConnId {
        let id = self.all.add(|id| {
            let stream = stream.and_then(|mut stream| {
                stream.set_nodelay(true)?;
                self.registry.register(
                    &mut stream,
                    Token(id),
                    Interest::READABLE | Interest::WRITABLE,
                )?;
                Ok(stream)
            });
            let stream = stream.map_err(|error| describe(&error));
            Socket { stream, unsent: Vec::new(), failure: None, releasing: false }
        });
        self.ready.insert(id);
        id
    }

    fn take(&mut self, id: ConnId) -> Option<TcpStream> {
        let mut stream = self.all.remove(id)?.stream.ok()?;
        let _ = self.registry.deregister(&mut stream);
        Some(stream)
    }
}

impl Network for Sockets {
    fn look_up(&mut self, peer: Peer, name: &str) {
        // A lookup can block for many seconds, which would stop the heartbeats.
        let (name, commands) = (name.to_owned(), self.commands.clone());
        let look_up = move || {
            let addresses =
                name.to_socket_addrs().map(Iterator::collect).map_err(|error| error.to_string());
            commands.send(Command::Found { peer, addresses });
        };
        if let Err(error) =
            std::thread::Builder::new().name("weftline-lookup".to_owned()).spawn(look_up)
        {
            self.commands.send(Command::Found { peer, addresses: Err(error.to_string()) });
        }
    }

    fn dial(&mut self, address: SocketAddr) -> ConnId {
        self.add(TcpStream::connect(address))
    }

    fn send(&mut self, conn: ConnId, bytes: &[u8]) {
        if let Some(socket) = self.all.get_mut(conn) {
            socket.unsent.extend_from_slice(bytes);
            self.ready.insert(conn);
        }
    }

    fn close(&mut self, conn: ConnId) {
        let _ = self.all.get_mut(conn).map(Socket::flush);
        // A forked child may hold the descriptor too, so closing it alone would tell nobody.
        let _ = self.take(conn).map(|stream| stream.shutdown(std::net::Shutdown::Write));
    }

    fn release(&mut self, conn: ConnId) {
        if let Some(socket) = self.all.get_mut(conn) {
            socket.releasing = true;
            self.ready.insert(conn);
        }
    }

    fn local_address(&self, conn: ConnId) -> Option<SocketAddr> {
        self.all.get(conn)?.stream.as_ref().ok()?.local_addr().ok()
    }
}
