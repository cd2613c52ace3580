//! The frames of the data path. `docs/wire-format.md` gives their layout.

use weftline_transport::Remote;

use crate::Tag;
use crate::address::take;

const TAGGED: u8 = 0x20;
const IMMEDIATE: u8 = 0x40;
/// On a message or a write it asks for an acknowledgement. On `Done` it reports a failure.
const FLAG: u8 = 0x80;
const KIND: u8 = 0x1f;

const MESSAGE: u8 = 1;
const ACK: u8 = 2;
const ANNOUNCE: u8 = 3;
const PULL: u8 = 4;
const PAYLOAD: u8 = 5;
const DONE: u8 = 6;
const WRITE: u8 = 7;
const WRITE_BULK: u8 = 8;
const READ: u8 = 9;
const READ_DATA: u8 = 10;
const READ_BULK: u8 = 11;
const REVOKE: u8 = 12;
const RELEASED: u8 = 13;

/// What a message carries besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) tag: Option<Tag>,
    pub(crate) immediate: Option<u64>,
}

/// A byte of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) key: u64,
    pub(super) offset: u64,
}

/// `op` and `receive` are the names that their own side gave to an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message, whose bytes follow.
    Message {
        header: Header,
        ack: bool,
    },
    /// The sender has handled the link's first `frames` frames, and gives more holding credit.
    Ack {
        frames: u32,
        credit: u32,
    },
    /// A long message. On a native link it can be read from `source`.
    Announce {
        header: Header,
        op: u64,
        len: u64,
        source: Remote,
    },
    /// Asks for the first `len` bytes of an announced message.
    Pull {
        op: u64,
        receive: u64,
        len: u64,
    },
    /// They are next in the bulk stream.
    Payload {
        receive: u64,
    },
    /// An announced message has been received, or a bulk write has landed.
    Done {
        op: u64,
        failed: bool,
    },
    /// A short write, whose bytes follow.
    Write {
        place: Place,
        ack: bool,
    },
    /// A write whose bytes are next in the bulk stream.
    WriteBulk {
        op: u64,
        place: Place,
        len: u64,
    },
    Read {
        op: u64,
        place: Place,
        len: u64,
    },
    /// The bytes of a short read follow.
    ReadData {
        op: u64,
    },
    /// The bytes of a long read are next in the bulk stream.
    ReadBulk {
        op: u64,
    },
    /// The window is closing.
    Revoke {
        key: u64,
    },
    /// The origin will not touch it again.
    Released {
        key: u64,
    },
}

impl Header {
    #[inline(always)]
    fn emit(self, first: u8, put: &mut impl FnMut(&[u8])) {
        let flags = self.tag.map_or(0, |_| TAGGED) | self.immediate.map_or(0, |_| IMMEDIATE);
        put(&[first | flags]);
        if let Some(tag) = self.tag {
            put(&tag.0.to_le_bytes());
        }
        if let Some(immediate) = self.immediate {
            put(&immediate.to_le_bytes());
        }
    }

    #[inline]
    fn decode(first: u8, bytes: &mut &[u8]) -> Option<Self> {
        let tag = if first & TAGGED == 0 { None } else { Some(Tag(word(bytes)?)) };
        let immediate = if first & IMMEDIATE == 0 { None } else { Some(word(bytes)?) };
        Some(Self { tag, immediate })
    }
}

#[inline]
fn word(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_le_bytes)
}

#[inline]
fn half(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_le_bytes)
}

#[inline]
fn place(bytes: &mut &[u8]) -> Option<Place> {
    Some(Place { key: word(bytes)?, offset: word(bytes)? })
}

impl Frame {
    /// Passes the frame's bytes to `put`, piece by piece. Inlined, it measures or writes a frame
    /// of a known kind with no branch on the kind.
    #[inline(always)]
    fn emit(&self, mut put: impl FnMut(&[u8])) {
        let flag = |set| if set { FLAG } else { 0 };
        let mut words = |first: u8, words: &[u64]| {
            put(&[first]);
            words.iter().for_each(|word| put(&word.to_le_bytes()));
        };
        match *self {
            Self::Message { header, ack } => header.emit(MESSAGE | flag(ack), &mut put),
            Self::Ack { frames, credit } => {
                words(ACK, &[u64::from(credit) << 32 | u64::from(frames)])
            }
            Self::Announce { header, op, len, source } => {
                header.emit(ANNOUNCE, &mut put);
                [op, len, source.address].iter().for_each(|word| put(&word.to_le_bytes()));
                put(&source.key.to_le_bytes());
            }
            Self::Pull { op, receive, len } => words(PULL, &[op, receive, len]),
            Self::Payload { receive } => words(PAYLOAD, &[receive]),
            Self::Done { op, failed } => words(DONE | flag(failed), &[op]),
            Self::Write { place, ack } => words(WRITE | flag(ack), &[place.key, place.offset]),
            Self::WriteBulk { op, place, len } => {
                words(WRITE_BULK, &[op, place.key, place.offset, len])
            }
            Self::Read { op, place, len } => words(READ, &[op, place.key, place.offset, len]),
            Self::ReadData { op } => words(READ_DATA, &[op]),
            Self::ReadBulk { op } => words(READ_BULK, &[op]),
            Self::Revoke { key } => words(REVOKE, &[key]),
            Self::Released { key } => words(RELEASED, &[key]),
        }
    }

    /// Its length, without a payload.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        let mut len = 0;
        self.emit(|piece| len += piece.len());
        len
    }

    /// Writes the frame, and returns the rest of `space`, for its payload.
    #[inline(always)]
    pub(super) fn encode<'a>(&self, space: &'a mut [u8]) -> &'a mut [u8] {
        let mut at = 0;
        self.emit(|piece| {
            space[at..at + piece.len()].copy_from_slice(piece);
            at += piece.len();
        });
        &mut space[at..]
    }

    /// The frame in `bytes`, and its payload.
    #[inline(always)]
    pub(super) fn decode(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let b = &mut bytes;
        let [first] = take(b)?;
        let flag = first & FLAG != 0;
        let frame = match first & KIND {
            MESSAGE => {
                return Some((
                    Self::Message { header: Header::decode(first, b)?, ack: flag },
                    bytes,
                ));
            }
            WRITE => return Some((Self::Write { place: place(b)?, ack: flag }, bytes)),
            READ_DATA => return Some((Self::ReadData { op: word(b)? }, bytes)),
            ACK => Self::Ack { frames: half(b)?, credit: half(b)? },
            ANNOUNCE => Self::Announce {
                header: Header::decode(first, b)?,
                op: word(b)?,
                len: word(b)?,
                source: Remote { address: word(b)?, key: half(b)? },
            },
            PULL => Self::Pull { op: word(b)?, receive: word(b)?, len: word(b)? },
            PAYLOAD => Self::Payload { receive: word(b)? },
            DONE => Self::Done { op: word(b)?, failed: flag },
            WRITE_BULK => Self::WriteBulk { op: word(b)?, place: place(b)?, len: word(b)? },
            READ => Self::Read { op: word(b)?, place: place(b)?, len: word(b)? },
            READ_BULK => Self::ReadBulk { op: word(b)? },
            REVOKE => Self::Revoke { key: word(b)? },
            RELEASED => Self::Released { key: word(b)? },
            _ => return None,
        };
        bytes.is_empty().then_some((frame, bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encoded(frame: Frame, payload: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; frame.len() + payload.len()];
        frame.encode(&mut bytes).copy_from_slice(payload);
        bytes
    }

    #[test]
    fn a_tagged_message_and_an_ack_keep_their_layout() {
        let header = Header { tag: Some(Tag(7)), immediate: None };
        assert_eq!(
            encoded(Frame::Message { header, ack: true }, b"hi"),
            b"\xa1\x07\0\0\0\0\0\0\0hi"
        );
        assert_eq!(encoded(Frame::Ack { frames: 1, credit: 2 }, b""), b"\x02\x01\0\0\0\x02\0\0\0");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_survive_a_round_trip(bytes in prop::collection::vec(any::<u8>(), 0..48)) {
            if let Some((frame, payload)) = Frame::decode(&bytes) {
                let again = encoded(frame, payload);
                prop_assert_eq!(&again[1..], &bytes[1..]);
                prop_assert_eq!(Frame::decode(&again), Some((frame, payload)));
            }
        }
    }
}
