//! The messages between control threads. `docs/wire-format.md` describes them.

use serde::{Deserialize, Deserializer, Serialize};
use weftline_verbs::{Offer, Paths, UdOffer};

use super::probes::Pair;
use crate::lazy::Lazy;
use crate::mailbox::Ticket;
use crate::terms::Terms;

const MAGIC: &[u8; 8] = b"WEFTLINE";
/// Covers the control messages and the frames of the data path.
const WIRE_VERSION: u16 = 1;
/// Room for the terms of a window with the most regions.
const MAX_LEN: usize = 48 * 1024;
/// Room for any message of a handshake, so that a stranger can make us hold little.
const MAX_GREETING_LEN: usize = 512;
const MAX_REASON_LEN: usize = 400;

pub(super) type Nonce = [u8; 16];
pub(super) type Mac = [u8; 32];

/// What each direction of a connection starts with.
pub(super) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &WIRE_VERSION.to_le_bytes()].concat()
}

/// Words for the other side's errors and logs. What arrives is cut short and made printable.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Reason(pub(super) String);

impl Reason {
    pub(super) fn new(text: impl ToString) -> Self {
        let printable =
            |c: char| if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() { c } else { '?' };
        let (text, mut room) = (text.to_string(), MAX_REASON_LEN);
        let fits = |c: &char| room.checked_sub(c.len_utf8()).inspect(|&left| room = left).is_some();
        Self(text.chars().map(printable).take_while(fits).collect())
    }
}

impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::new)
    }
}

/// What an endpoint says of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    pub(super) incarnation: u64,
    pub(super) tx_contexts: u16,
    pub(super) rx_contexts: u16,
    pub(super) port: u16,
    pub(super) timeout_ms: u32,
    /// Unless it has a session with the receiver, the number of its newest session with anyone.
    pub(super) stranger_since: Option<u32>,
    /// Whether it will start from the receiver's `lightest`.
    pub(super) spreads: bool,
    /// Its rx context with the fewest such clients.
    pub(super) lightest: u16,
}

/// What an endpoint has of verbs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct VerbsOffer {
    /// One for each device. With no device, there is one that says why.
    pub(super) ports: Vec<Result<Paths, Reason>>,
    /// If there are several, the device of each context that has one yet.
    pub(super) seats: Vec<Option<u8>>,
}

/// One end's part of a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LinkOffer {
    pub(super) ticket: Ticket,
    /// The other end's ticket, if this end had its offer first.
    pub(super) answers: Option<Ticket>,
    pub(super) from: u16,
    pub(super) to: u16,
    pub(super) credit: u32,
    pub(super) queue_pair: Result<Offer, Reason>,
    /// Whether this end has reached the other's listener, and so can open the link's sockets.
    pub(super) can_dial: bool,
    /// Whether the link may be on UD, if it is not on RC.
    pub(super) datagrams: Result<(), Reason>,
    pub(super) ring: Result<weftline_shm::Offer, Reason>,
}

/// A `ticket` is the receiver's, and a `Pair` has the receiver's device first.
/// New messages go at the end: a variant's place is its number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Hello {
        nonce: Nonce,
    },
    Challenge {
        nonce: Nonce,
        incarnation: u64,
    },
    Proof {
        me: Introduction,
        by_secret: Option<Mac>,
        by_key: Option<Mac>,
    },
    Welcome {
        me: Introduction,
        proof: Option<Mac>,
    },
    /// Refuses a handshake, or ends a session.
    Goodbye(Reason),
    /// Makes this connection one of a link's sockets.
    Lane {
        ticket: Ticket,
        bulk: bool,
    },
    /// Each context's count of polls. The background context is last.
    Heartbeat {
        polls: Vec<u32>,
    },
    /// Starts a round of choosing, or answers one.
    Transports {
        /// The sender numbers its sessions.
        session: u32,
        round: u32,
        verbs: VerbsOffer,
        tcp: Result<(), Reason>,
        shm: Result<weftline_shm::CardOffer, Reason>,
    },
    Probe(Pair, Offer),
    ProbeConnected(Pair),
    ProbeResult(Pair, Result<(), Reason>),
    Link(LinkOffer),
    /// This end can receive on the link, or has taken over its bulk socket.
    Ready {
        ticket: Ticket,
        bulk: bool,
    },
    /// `ours` names a link whose other ticket is not known.
    CloseLink {
        ticket: Option<Ticket>,
        ours: Ticket,
        reason: Reason,
        orderly: bool,
    },
    Trade {
        ticket: Ticket,
        handle: u64,
        key: u64,
    },
    Traded {
        ticket: Ticket,
        handle: u64,
        terms: Option<Terms>,
    },
    /// The link between these contexts has ended by a fault, and the sender's context lives.
    Broken {
        from: u16,
        to: u16,
    },
    /// The sender's UD queue pair, for a link that is not on RC.
    Datagrams {
        ticket: Ticket,
        port: Result<UdOffer, Reason>,
    },
    /// Whether the sender could map the receiver's memory, where both have offered it on one host.
    Mapped(Result<(), Reason>),
    /// One of the sender's contexts has opened, on one of its several devices.
    Seated {
        context: u16,
        device: u8,
    },
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let body =
            postcard::to_allocvec(self).expect("a message has nothing that cannot be encoded");
        debug_assert!(body.len() <= MAX_LEN);
        [&(body.len() as u16).to_le_bytes()[..], &body].concat()
    }
}

/// Cuts a connection's bytes into messages.
#[derive(Default)]
pub(super) struct Reader {
    bytes: Lazy<Vec<u8>>,
    greeted: bool,
}

impl Reader {
    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub(super) fn next(&mut self, admitted: bool) -> Result<Option<Message>, String> {
        if !self.greeted {
            if !MAGIC.starts_with(&self.bytes[..self.bytes.len().min(MAGIC.len())]) {
                return Err("it does not speak Weftline's protocol".to_owned());
            }
            let Some(&[.., low, high]) = self.bytes.first_chunk::<10>() else { return Ok(None) };
            let version = u16::from_le_bytes([low, high]);
            if version != WIRE_VERSION {
                return Err(format!(
                    "its wire protocol is version {version} and ours is {WIRE_VERSION}; upgrade the older"
                ));
            }
            self.bytes.drain(..10);
            self.greeted = true;
        }
        let Some((len, rest)) = self.bytes.split_first_chunk() else { return Ok(None) };
        let len = usize::from(u16::from_le_bytes(*len));
        let most = if admitted { MAX_LEN } else { MAX_GREETING_LEN };
        if len > most {
            return Err(format!("it sent a control message of {len} bytes, above {most}"));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let message = postcard::from_bytes(body)
            .map_err(|_| "it sent a control message that cannot be read")?;
        self.bytes.drain(..2 + len);
        self.bytes.release();
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Option<Message>, String> {
        let mut reader = Reader::default();
        reader.feed(bytes);
        reader.next(true)
    }

    #[test]
    fn a_stranger_is_known_by_its_first_byte_and_a_version_by_number() {
        assert!(read(b"G").unwrap_err().contains("does not speak"));
        assert!(read(b"WEFTLINE\x02\0").unwrap_err().contains("version 2 and ours is 1"));
        assert!(read(b"WEFTLINE\x01\0\xff\xff").unwrap_err().contains("65535 bytes"));
    }

    #[test]
    fn a_peers_words_arrive_as_plain_text() {
        let message = Message::Goodbye(Reason("a\x1b[2J\nb\u{202e}".into()));
        let Ok(Some(Message::Goodbye(reason))) = read(&[preamble(), message.encode()].concat())
        else {
            panic!("the message was not read");
        };
        assert_eq!(reason.0, "a?[2J?b?");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_whole_message_is_read_or_refused(kind in 0..21_u8, body in prop::collection::vec(any::<u8>(), 0..100)) {
            let bytes = [preamble(), vec![body.len() as u8 + 1, 0, kind], body].concat();
            prop_assert!(!matches!(read(&bytes), Ok(None)));
        }
    }
}
