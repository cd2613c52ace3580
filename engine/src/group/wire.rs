//! What a rank and the root say to each other, and the connection that carries it.
//! `docs/wire-format.md` gives the layout.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const MAGIC: &[u8; 8] = b"WEFTGRUP";
const VERSION: u16 = 1;
const PREAMBLE_LEN: usize = MAGIC.len() + 2;
/// The longest message before admission.
pub(super) const GREETING_LEN: usize = 512;
/// How long either side waits for the other's next step towards admission.
pub(super) const GREETING_TIME: Duration = Duration::from_secs(5);
/// The most characters that are kept of a text from elsewhere.
const TEXT_LEN: usize = 400;
const READ_LEN: usize = 16 * 1024;

pub(super) type Nonce = [u8; 16];

/// The collective that a part belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Call {
    Join,
    Barrier,
    AllGather,
    Window,
}

impl Call {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Join => "join",
            Self::Barrier => "barrier",
            Self::AllGather => "all_gather",
            Self::Window => "window",
        }
    }
}

/// One rank's share of a collective: its bytes, or why it has none.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) call: Call,
    pub(super) body: Result<Vec<u8>, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Challenge { nonce: Nonce },
    Hello { rank: u32, size: u32, timeout_ms: u32, nonce: Nonce, proof: [u8; 32] },
    Welcome { timeout_ms: u32, proof: [u8; 32] },
    Refused { reason: String },
    Part(Part),
    Received,
    Failed { timed_out: bool, text: String },
    Heartbeat,
    Leaving,
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let body = postcard::to_allocvec(self).expect("a message can always be encoded");
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }
}

/// The longest message between the admitted ranks of a group of `size`.
pub(super) fn longest_message(size: usize) -> usize {
    super::MAX_GATHER / size + 4 * TEXT_LEN + 16
}

/// What a side proves with. `role` keeps one side's proof from serving as the other's.
pub(super) fn proof(key: &[u8], role: &str, nonces: [Nonce; 2], rank: u32) -> Hmac<Sha256> {
    let hmac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    hmac.chain_update(role).chain_update(nonces.concat()).chain_update(rank.to_le_bytes())
}

/// Text from elsewhere, made short and safe to print.
pub(super) fn plain(text: &str) -> String {
    text.chars().take(TEXT_LEN).map(|it| if it.is_control() { '\u{fffd}' } else { it }).collect()
}

/// Why a connection is of no more use.
pub(super) enum Broken {
    Closed,
    /// The other end said what it should not have.
    Garbled(String),
}

impl Broken {
    pub(super) fn unexpected() -> Self {
        Self::Garbled("it sent a message out of turn".to_owned())
    }

    /// The end of a sentence that starts with the rank.
    pub(super) fn verdict(&self) -> String {
        match self {
            Self::Closed => "has died, or exited without leaving the group".to_owned(),
            Self::Garbled(reason) => format!("broke the group's protocol: {reason}"),
        }
    }
}

/// A connection between a rank and the root.
pub(super) struct Line {
    pub(super) socket: TcpStream,
    input: Vec<u8>,
    has_preamble: bool,
    output: VecDeque<Arc<[u8]>>,
    /// How much of the first output has gone.
    written: usize,
    pub(super) heard: Instant,
    spoke: Instant,
    /// How often the other end needs to hear from this one.
    pub(super) beat: Duration,
}

impl Line {
    /// The preamble leaves with the first message.
    pub(super) fn new(socket: TcpStream) -> Self {
        _ = socket.set_nodelay(true);
        let preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let (now, output) = (Instant::now(), [preamble.into()].into());
        let (input, has_preamble, written) = Default::default();
        Self {
            socket,
            input,
            has_preamble,
            output,
            written,
            heard: now,
            spoke: now,
            beat: GREETING_TIME,
        }
    }

    /// Stops it blocking, and has its events reported under `token`.
    pub(super) fn watch(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.socket.set_nonblocking(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, interest)
    }

    /// Notes the other end's timeout.
    pub(super) fn pace(&mut self, timeout_ms: u32) {
        self.beat = Duration::from_millis(timeout_ms.max(100).into()) / 4;
    }

    pub(super) fn send(&mut self, message: &Message) {
        self.send_encoded(message.encode().into());
    }

    pub(super) fn send_encoded(&mut self, bytes: Arc<[u8]>) {
        self.output.push_back(bytes);
        self.spoke = Instant::now();
        self.flush();
    }

    /// Writes what the socket takes. An error is left for a read to find, after the other end's last words.
    pub(super) fn flush(&mut self) {
        while let Some(bytes) = self.output.front() {
            match self.socket.write(&bytes[self.written..]) {
                Ok(len) if self.written + len < bytes.len() => self.written += len,
                Ok(_) => (_, self.written) = (self.output.pop_front(), 0),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    }

    /// Sends a heartbeat if one is due.
    pub(super) fn keep_alive(&mut self) {
        if self.output.is_empty() && self.spoke.elapsed() >= self.beat {
            self.send(&Message::Heartbeat);
        }
    }

    /// The next message, of at most `limit` bytes, or `None` if the socket has no more for now.
    pub(super) fn receive(&mut self, limit: usize) -> Result<Option<Message>, Broken> {
        loop {
            if let Some(message) = self.parse(limit).map_err(Broken::Garbled)? {
                return Ok(Some(message));
            }
            let mut chunk = [0; READ_LEN];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(Broken::Closed),
                Ok(len) => self.input.extend(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(_) => return Err(Broken::Closed),
            }
            self.heard = Instant::now();
        }
    }

    fn parse(&mut self, limit: usize) -> Result<Option<Message>, String> {
        if !self.has_preamble {
            if self.input.iter().zip(MAGIC).any(|(got, wanted)| got != wanted) {
                return Err("it does not speak the protocol of a Weftline group".to_owned());
            }
            let Some(&[.., low, high]) = self.input.first_chunk::<PREAMBLE_LEN>() else {
                return Ok(None);
            };
            let version = u16::from_le_bytes([low, high]);
            if version != VERSION {
                return Err(format!(
                    "its group protocol is version {version}, not {VERSION}, so it needs the same Weftline"
                ));
            }
            self.input.drain(..PREAMBLE_LEN);
            self.has_preamble = true;
        }
        let Some((len, rest)) = self.input.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > limit {
            return Err(format!("it sent a message of {len} bytes, where the most is {limit}"));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(|_| "it sent a damaged message")?;
        self.input.drain(..4 + len);
        self.input.shrink_to(2 * READ_LEN);
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_layout() {
        let part = Message::Part(Part { call: Call::AllGather, body: Ok(vec![7, 8]) });
        assert_eq!(part.encode(), [6, 0, 0, 0, 4, 2, 0, 2, 7, 8]);
        assert_eq!(Message::Leaving.encode(), [1, 0, 0, 0, 8]);
    }
}
