//! The frames of the data path. `docs/wire-format.md` gives their layout.

use weftline_transport::Remote;

use crate::Tag;
use crate::address::take;
use crate::atomic::Spec;

const TAGGED: u8 = 0x20;
const IMMEDIATE: u8 = 0x40;
/// The same two bits, on an access.
const NOTED: u8 = 0x20;
const FETCHES: u8 = 0x40;
/// It asks for an acknowledgement, or is the one `bool` of a frame that cannot.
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
const MESSAGE_WITH_RECEIPT: u8 = 14;
const PING: u8 = 15;
const ATOMIC: u8 = 16;
const NOTIFY: u8 = 17;
const CLOSE: u8 = 18;
const PART: u8 = 19;

/// The first byte of a note has its `Touch` in the low two bits, and then these.
const HAS_COUNTER: u8 = 4;
const HAS_EVENT: u8 = 8;
const HAS_IMMEDIATE: u8 = 16;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Touch {
    Write,
    Read,
    Atomic,
    Fetch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Event {
    pub(super) offset: u64,
    pub(super) immediate: Option<u64>,
}

/// Tells a target that a whole access, of `len` bytes, is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Note {
    pub(super) touch: Touch,
    pub(super) len: u64,
    pub(super) counter: Option<u32>,
    pub(super) event: Option<Event>,
}

/// `op` and `receive` are the names that their own side gave to an operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// A whole message, whose bytes follow. With a `receipt`, its match is answered by `Done`.
    Message {
        header: Header,
        ack: bool,
        receipt: Option<u64>,
    },
    /// The sender has handled the link's first `frames` frames, and gives more holding credit.
    Ack {
        frames: u32,
        credit: u32,
    },
    /// A long message. On a native link it can be read from `source`. If it is sent `ahead`, its
    /// parts follow.
    Announce {
        header: Header,
        op: u64,
        len: u64,
        source: Remote,
        ahead: bool,
    },
    /// The next bytes of a message that is sent ahead follow. With none, the rest will not come.
    Part,
    /// Asks for the first `len` bytes of an announced message, which if `prompt` matched on arrival.
    Pull {
        op: u64,
        receive: u64,
        len: u64,
        prompt: bool,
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
        note: Option<Note>,
    },
    /// A write whose bytes are next in the bulk stream.
    WriteBulk {
        op: u64,
        place: Place,
        len: u64,
        note: Option<Note>,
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
    /// The window's terms have shrunk, or it is closing.
    Revoke {
        key: u64,
        closed: bool,
    },
    /// The origin has no access left under the old terms.
    Released {
        key: u64,
    },
    /// Asks for an `Ack` at once.
    Ping,
    /// The sender gives the link no more operations. Once `drained`, all that it gave are delivered.
    Close {
        drained: bool,
    },
    /// The operands follow. With `op`, it is answered by `ReadData`.
    Atomic {
        place: Place,
        spec: Spec,
        op: Option<u64>,
        ack: bool,
        note: Option<Note>,
    },
    /// A note for an access that had no frame to carry it.
    Notify {
        key: u64,
        note: Note,
        ack: bool,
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
        Some(Self {
            tag: optional(first & TAGGED, bytes, word)?.map(Tag),
            immediate: optional(first & IMMEDIATE, bytes, word)?,
        })
    }
}

/// A [`Frame::Message`] with no immediate data and no receipt, and its payload.
#[derive(Clone, Copy)]
pub(crate) struct PlainMessage<'a> {
    pub(super) tag: Option<Tag>,
    pub(super) ack: bool,
    pub(super) bytes: &'a [u8],
}

impl<'a> PlainMessage<'a> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len() + if self.tag.is_some() { 9 } else { 1 }
    }

    #[inline(always)]
    pub(crate) fn encode(self, space: &mut [u8]) {
        let first = MESSAGE | if self.ack { FLAG } else { 0 };
        let (head, rest) = space.split_at_mut(self.len() - self.bytes.len());
        match self.tag {
            Some(tag) => {
                head[0] = first | TAGGED;
                head[1..].copy_from_slice(&tag.0.to_le_bytes());
            }
            None => head[0] = first,
        }
        weftline_transport::copy_short(rest, self.bytes);
    }

    #[inline(always)]
    pub(super) fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let [first] = take(&mut bytes).filter(|[first]| first & !(TAGGED | FLAG) == MESSAGE)?;
        Some(Self {
            tag: optional(first & TAGGED, &mut bytes, word)?.map(Tag),
            ack: first & FLAG != 0,
            bytes,
        })
    }
}

impl Note {
    #[inline]
    fn emit(self, put: &mut impl FnMut(&[u8])) {
        let immediate = self.event.and_then(|event| event.immediate);
        let flags = self.counter.map_or(0, |_| HAS_COUNTER)
            | self.event.map_or(0, |_| HAS_EVENT)
            | immediate.map_or(0, |_| HAS_IMMEDIATE);
        put(&[self.touch as u8 | flags]);
        put(&self.len.to_le_bytes());
        if let Some(counter) = self.counter {
            put(&counter.to_le_bytes());
        }
        self.event
            .map(|event| event.offset)
            .into_iter()
            .chain(immediate)
            .for_each(|word| put(&word.to_le_bytes()));
    }

    #[inline]
    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let [first] = take(bytes).filter(|&[first]| {
            first < 2 * HAS_IMMEDIATE && first & (HAS_EVENT | HAS_IMMEDIATE) != HAS_IMMEDIATE
        })?;
        let touch =
            [Touch::Write, Touch::Read, Touch::Atomic, Touch::Fetch][usize::from(first & 3)];
        let (len, counter) = (word(bytes)?, optional(first & HAS_COUNTER, bytes, half)?);
        let (offset, immediate) = (
            optional(first & HAS_EVENT, bytes, word)?,
            optional(first & HAS_IMMEDIATE, bytes, word)?,
        );
        Some(Self { touch, len, counter, event: offset.map(|offset| Event { offset, immediate }) })
    }
}

/// A field that is there if `bit` is set.
#[inline(always)]
fn optional<T>(
    bit: u8,
    bytes: &mut &[u8],
    read: impl FnOnce(&mut &[u8]) -> Option<T>,
) -> Option<Option<T>> {
    if bit == 0 { Some(None) } else { read(bytes).map(Some) }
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
        let noted = |note: Option<Note>| note.map_or(0, |_| NOTED);
        let mut words = |first: u8, words: &[u64]| {
            put(&[first]);
            words.iter().for_each(|word| put(&word.to_le_bytes()));
        };
        match *self {
            Self::Message { header, ack, receipt: None } => {
                header.emit(MESSAGE | flag(ack), &mut put)
            }
            Self::Message { header, ack, receipt: Some(op) } => {
                header.emit(MESSAGE_WITH_RECEIPT | flag(ack), &mut put);
                put(&op.to_le_bytes());
            }
            Self::Ack { frames, credit } => {
                words(ACK, &[u64::from(credit) << 32 | u64::from(frames)])
            }
            Self::Announce { header, op, len, source, ahead } => {
                header.emit(ANNOUNCE | flag(ahead), &mut put);
                [op, len, source.address].iter().for_each(|word| put(&word.to_le_bytes()));
                put(&source.key.to_le_bytes());
            }
            Self::Part => words(PART, &[]),
            Self::Pull { op, receive, len, prompt } => {
                words(PULL | flag(prompt), &[op, receive, len])
            }
            Self::Payload { receive } => words(PAYLOAD, &[receive]),
            Self::Done { op, failed } => words(DONE | flag(failed), &[op]),
            Self::Write { place, ack, note } => {
                words(WRITE | flag(ack) | noted(note), &[place.key, place.offset])
            }
            Self::WriteBulk { op, place, len, note } => {
                words(WRITE_BULK | noted(note), &[op, place.key, place.offset, len])
            }
            Self::Read { op, place, len } => words(READ, &[op, place.key, place.offset, len]),
            Self::ReadData { op } => words(READ_DATA, &[op]),
            Self::ReadBulk { op } => words(READ_BULK, &[op]),
            Self::Revoke { key, closed } => words(REVOKE | flag(closed), &[key]),
            Self::Released { key } => words(RELEASED, &[key]),
            Self::Ping => words(PING, &[]),
            Self::Close { drained } => words(CLOSE | flag(drained), &[]),
            Self::Atomic { place, spec, op, ack, note } => {
                let (code, compare) = spec.code();
                words(
                    ATOMIC | flag(ack) | noted(note) | op.map_or(0, |_| FETCHES),
                    &[place.key, place.offset, compare],
                );
                put(&[code]);
                op.into_iter().for_each(|op| put(&op.to_le_bytes()));
            }
            Self::Notify { key, ack, .. } => words(NOTIFY | flag(ack), &[key]),
        }
        if let Self::Write { note: Some(note), .. }
        | Self::WriteBulk { note: Some(note), .. }
        | Self::Atomic { note: Some(note), .. }
        | Self::Notify { note, .. } = *self
        {
            note.emit(&mut put);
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
        self.emit(
            #[inline(always)]
            |piece| {
                space[at..at + piece.len()].copy_from_slice(piece);
                at += piece.len();
            },
        );
        &mut space[at..]
    }

    /// The frame in `bytes`, and its payload.
    #[inline(always)]
    pub(super) fn decode(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let b = &mut bytes;
        let [first] = take(b)?;
        let flag = first & FLAG != 0;
        let note = |bytes: &mut &[u8]| optional(first & NOTED, bytes, Note::decode);
        let frame = match first & KIND {
            kind @ (MESSAGE | MESSAGE_WITH_RECEIPT) => {
                let header = Header::decode(first, b)?;
                Self::Message { header, ack: flag, receipt: optional(kind ^ MESSAGE, b, word)? }
            }
            WRITE => Self::Write { place: place(b)?, ack: flag, note: note(b)? },
            READ_DATA => Self::ReadData { op: word(b)? },
            ACK => Self::Ack { frames: half(b)?, credit: half(b)? },
            ANNOUNCE => Self::Announce {
                header: Header::decode(first, b)?,
                op: word(b)?,
                len: word(b)?,
                source: Remote { address: word(b)?, key: half(b)? },
                ahead: flag,
            },
            PART => Self::Part,
            PULL => Self::Pull { op: word(b)?, receive: word(b)?, len: word(b)?, prompt: flag },
            PAYLOAD => Self::Payload { receive: word(b)? },
            DONE => Self::Done { op: word(b)?, failed: flag },
            WRITE_BULK => {
                Self::WriteBulk { op: word(b)?, place: place(b)?, len: word(b)?, note: note(b)? }
            }
            READ => Self::Read { op: word(b)?, place: place(b)?, len: word(b)? },
            READ_BULK => Self::ReadBulk { op: word(b)? },
            REVOKE => Self::Revoke { key: word(b)?, closed: flag },
            PING => Self::Ping,
            CLOSE => Self::Close { drained: flag },
            ATOMIC => {
                let (place, compare, [code]) = (place(b)?, word(b)?, take(b)?);
                let spec =
                    Spec::from_code(code, compare).filter(|spec| spec.code().1 == compare)?;
                Self::Atomic {
                    place,
                    spec,
                    op: optional(first & FETCHES, b, word)?,
                    ack: flag,
                    note: note(b)?,
                }
            }
            NOTIFY => Self::Notify { key: word(b)?, note: Note::decode(b)?, ack: flag },
            RELEASED => Self::Released { key: word(b)? },
            _ => return None,
        };
        let carries = matches!(
            frame,
            Self::Message { .. }
                | Self::Part
                | Self::Write { .. }
                | Self::ReadData { .. }
                | Self::Atomic { .. }
        );
        (carries || bytes.is_empty()).then_some((frame, bytes))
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
            encoded(Frame::Message { header, ack: true, receipt: None }, b"hi"),
            b"\xa1\x07\0\0\0\0\0\0\0hi"
        );
        assert_eq!(encoded(Frame::Ack { frames: 1, credit: 2 }, b""), b"\x02\x01\0\0\0\x02\0\0\0");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_survive_a_round_trip(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
            if let Some((frame, payload)) = Frame::decode(&bytes) {
                let again = encoded(frame, payload);
                prop_assert_eq!(&again[1..], &bytes[1..]);
                prop_assert_eq!(Frame::decode(&again), Some((frame, payload)));
            }
        }
    }
}
