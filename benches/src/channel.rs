//! The side channel: one plain TCP connection between the client and the server.
//!
//! Each end writes `weft`, a 32-bit version and eight zeros. Then each message is a 32-bit length and that much
//! JSON. Numbers are big-endian. A thread reads the messages, so that waiting for one can time out.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::measure::Row;
use crate::plan::{Plan, Wire};
use crate::worker::{News, Note};

const MAGIC: [u8; 4] = *b"weft";
const VERSION: u32 = 6;
const MAX_MESSAGE_LEN: u32 = 1 << 20;
/// The most characters of a peer's error that are shown.
const MAX_ERROR_LEN: usize = 1000;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A client greets at once. Whatever does not must not keep the next one waiting for long.
const GREETING_PATIENCE: Duration = Duration::from_secs(3);

/// What one side tells the other.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Message {
    /// The client's first: the plan, and its endpoint.
    Hello { plan: Plan, address: String },
    /// The server's answer: its endpoint, and the settings that it has after seeing the plan.
    Welcome { address: String, transport: Wire, timeout: Duration, recv_delay: Option<u64> },
    /// In place of `Hello`: a question from `weft info HOST` or `weft survey HOST`.
    Inquiry(serde_json::Value),
    /// What the server says to that, before it goes back to waiting for a client.
    Answer(serde_json::Value),
    /// Every thread has reached the next barrier, each with a note for its partner.
    Barrier(Vec<Note>),
    /// Some thread has made progress lately.
    Progress,
    /// This side was interrupted, so both should report what they have.
    Cut,
    /// The client's result at one size.
    Row(Row),
    /// The last message of a run that succeeded.
    Done,
    /// The last message of one that did not.
    Failed(String),
}

/// The error for a peer, which it names, that turns out to be perftest.
#[derive(Debug)]
pub struct StockPerftest(String);

impl std::fmt::Display for StockPerftest {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "{} is a stock perftest; add --perftest and its flags here, or run weft there",
            self.0
        )
    }
}

impl std::error::Error for StockPerftest {}

/// What the main thread waits for.
pub enum Event {
    Peer(Result<Message>),
    Worker(usize, News),
}

/// The server's listening socket.
pub struct Listener(Socket);

impl Listener {
    /// Listens on `ip`, or else on every IPv6 and IPv4 address.
    pub fn bind(ip: Option<IpAddr>, port: u16) -> Result<Self> {
        let open = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            Socket::new(Domain::for_address(address), Type::STREAM, None).map(|it| (it, address))
        };
        let opened = match ip {
            Some(ip) => open(ip),
            None => {
                open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))
            }
        };
        let (socket, address) = opened.context("cannot make a socket")?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into()).and_then(|()| socket.listen(16)).map_err(|error| {
            anyhow!("cannot listen on {address}: {error}; choose another port or address")
        })?;
        Ok(Self(socket))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        self.0.local_addr()?.as_socket().context("the listener has no IP address")
    }

    /// Waits for a client, for at most `patience` if there is one. Whatever else connects, such as
    /// a check that the port is open, is turned away.
    pub fn accept(&self, patience: Option<Duration>, timeout: Duration) -> Result<Channel> {
        let (start, greeting) = (Instant::now(), timeout.min(GREETING_PATIENCE));
        loop {
            if let Some(patience) = patience {
                let left = patience.saturating_sub(start.elapsed());
                ensure!(
                    left >= Duration::from_millis(1),
                    "no client came to {} within {patience:?}; start one, or raise --timeout",
                    self.address()?
                );
                self.0.set_read_timeout(Some(left))?;
            }
            match self.0.accept() {
                Ok((socket, _)) => {
                    match Channel::open(socket.into(), "client", timeout, greeting) {
                        Ok(channel) => return Ok(channel),
                        Err(error) if error.is::<StockPerftest>() => return Err(error),
                        Err(error) => tracing::warn!("{error:#}; still waiting for a client"),
                    }
                }
                Err(error) if is_timeout(&error) || error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error).context("cannot accept a client"),
            }
        }
    }
}

/// One end of the side channel.
pub struct Channel {
    stream: TcpStream,
    /// Such as "the server at 192.0.2.7:18515".
    peer: String,
    events: Receiver<Event>,
    sender: SyncSender<Event>,
}

impl Channel {
    /// Connects to a server, and tries again until `timeout` if it is not there yet.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let addresses = (bare, port).to_socket_addrs().map_err(|error| {
            anyhow!("cannot find the host {host:?}: {error}; give a name or an address, and the port with -p")
        })?;
        let addresses: Vec<SocketAddr> = addresses.collect();
        let (end, mut cause) = (Instant::now() + timeout, ErrorKind::AddrNotAvailable.into());
        for address in addresses.iter().cycle() {
            let left = end.saturating_duration_since(Instant::now());
            if left < Duration::from_millis(1) {
                break;
            }
            // An address that swallows packets must leave time for the others.
            match TcpStream::connect_timeout(address, left / addresses.len() as u32) {
                // With nobody listening on loopback, TCP can connect a socket to itself.
                Ok(stream) if stream.local_addr()? == *address => {}
                Ok(stream) => return Self::open(stream, "server", timeout, timeout),
                Err(error) => cause = error,
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        bail!(
            "cannot reach a server at {host} port {port} within {timeout:?}: {cause}; \
             start it there, or raise --timeout"
        )
    }

    fn open(stream: TcpStream, role: &str, timeout: Duration, greeting: Duration) -> Result<Self> {
        let peer = format!("the {role} at {}", canonical(stream.peer_addr()?));
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        greet(&mut Hurried(&stream, Instant::now() + greeting), &peer)?;
        stream.set_read_timeout(None)?;

        let (sender, events) = mpsc::sync_channel(64);
        let (mut reader, inbox, name) = (stream.try_clone()?, sender.clone(), peer.clone());
        std::thread::Builder::new().name("weft-channel".into()).spawn(move || {
            loop {
                let message = read_message(&mut reader, &name);
                let last = matches!(message, Ok(Message::Done) | Err(_));
                if inbox.send(Event::Peer(message)).is_err() || last {
                    break;
                }
            }
        })?;
        Ok(Self { stream, peer, events, sender })
    }

    /// Names the other side, for errors.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// This end's address, with a port for the kernel to pick.
    pub fn local_address(&self) -> Result<SocketAddr> {
        let mut address = canonical(self.stream.local_addr()?);
        address.set_port(0);
        Ok(address)
    }

    /// Lets the workers add their events to the peer's.
    pub fn sender(&self) -> SyncSender<Event> {
        self.sender.clone()
    }

    /// Sends a message. If it cannot, the reason arrives as an event, behind the peer's last words.
    pub fn send(&mut self, message: &Message) {
        let json = serde_json::to_vec(message).expect("every message has a JSON form");
        let frame = [&(json.len() as u32).to_be_bytes()[..], &json].concat();
        if self.stream.write_all(&frame).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// The next event, if one comes in time.
    pub fn event(&self, timeout: Duration) -> Option<Event> {
        self.events.recv_timeout(timeout).ok()
    }

    /// The peer's next message, before there are workers.
    pub fn receive(&self, timeout: Duration) -> Result<Message> {
        match self.event(timeout) {
            Some(Event::Peer(message)) => message,
            _ => bail!("{} was silent for {timeout:?}; check it, or raise --timeout", self.peer),
        }
    }

    /// The error for a message that has no place here.
    pub fn out_of_turn(&self) -> anyhow::Error {
        anyhow!("{} spoke out of turn; run the same weft on both sides", self.peer)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // This ends the reading thread, which a stopped peer would keep for ever.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

fn lost(peer: &str, error: io::Error) -> anyhow::Error {
    match error.kind() {
        _ if is_timeout(&error) => anyhow!("{peer} is silent; check it, or raise --timeout"),
        ErrorKind::UnexpectedEof => anyhow!("{peer} went away before the test was over"),
        _ => anyhow!("{peer} went away before the test was over: {error}"),
    }
}

fn read_word(stream: &mut impl Read, peer: &str) -> Result<[u8; 4]> {
    let mut word = [0; 4];
    stream.read_exact(&mut word).map_err(|error| lost(peer, error))?;
    Ok(word)
}

/// A stream whose reads all end by one deadline, however slowly the bytes trickle in.
struct Hurried<'a>(&'a TcpStream, Instant);

impl Read for Hurried<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.0.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        self.0.read(out)
    }
}

fn greet(stream: &mut Hurried, peer: &str) -> Result<()> {
    // As long as perftest's first record, so that its server answers with its version.
    let greeting = [MAGIC, VERSION.to_be_bytes(), [0; 4], [0; 4]];
    stream.0.write_all(greeting.as_flattened()).map_err(|error| lost(peer, error))?;
    match read_word(stream, peer)? {
        MAGIC => {}
        [b'0'..=b'9', b'.', b'0'..=b'9', _] => bail!(StockPerftest(peer.to_owned())),
        _ => bail!("{peer} is not weft; check the port"),
    }
    let version = u32::from_be_bytes(read_word(stream, peer)?);
    ensure!(
        version == VERSION,
        "{peer} speaks version {version} of weft's protocol, not {VERSION}; \
         run the same weft on both sides"
    );
    stream.read_exact(&mut [0; 8]).map_err(|error| lost(peer, error))
}

/// The next message. The peer's report of a failure is an error too.
fn read_message(stream: &mut impl Read, peer: &str) -> Result<Message> {
    let len = u32::from_be_bytes(read_word(stream, peer)?);
    ensure!(len <= MAX_MESSAGE_LEN, "{peer} sent a message of {len} bytes, which weft never does");
    let mut json = vec![0; len as usize];
    stream.read_exact(&mut json).map_err(|error| lost(peer, error))?;
    match serde_json::from_slice(&json) {
        Ok(Message::Failed(text)) => bail!("{peer} failed: {text:.MAX_ERROR_LEN$}"),
        Ok(message) => Ok(message),
        Err(_) => {
            bail!("{peer} sent a message that makes no sense; run the same weft on both sides")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(bytes: &[u8]) -> String {
        read_message(&mut { bytes }, "the peer").unwrap_err().to_string()
    }

    #[test]
    fn damaged_messages_are_errors_that_name_the_peer() {
        assert!(
            complaint(b"\xff\xff\xff\xff").starts_with("the peer sent a message of 4294967295")
        );
        assert!(complaint(b"\0\0\0\x09\"do").starts_with("the peer went away"));
        assert!(complaint(b"\0\0\0\x02{}").starts_with("the peer sent a message that makes no"));
    }

    #[test]
    fn the_peers_failure_is_passed_on() {
        assert_eq!(complaint(b"\0\0\0\x0f{\"failed\":\"no\"}"), "the peer failed: no");
    }
}
