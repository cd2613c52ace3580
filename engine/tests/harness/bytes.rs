//! Payloads that show a misplaced byte, in each kind of buffer.

use weftline::{Buffer, Context, Memory, Payload, SharedBuffer};

/// A prime, so that no shift by a power of two goes unseen.
const PERIOD: usize = 4099;

/// Bytes that differ with `seed`, none of them zero.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut state = seed as u64;
    let mut next = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        ((state >> 33) % 255) as u8 + 1
    };
    let block: Vec<u8> = (0..len.min(PERIOD)).map(|_| next()).collect();
    let mut bytes = block.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// As `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_bytes(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {first} of {} is {}, not {}", actual.len(), actual[first], expected[first]);
    }
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

/// Where an operation's bytes live.
#[derive(Clone, Copy, Debug)]
pub enum Backing {
    Vec,
    Pool,
    /// Shared where that is allowed, and on a pool's memory.
    Shared,
}

impl Backing {
    pub fn buffer(self, context: &Context, bytes: &[u8]) -> Buffer {
        if let Self::Vec = self {
            return bytes.to_vec().into();
        }
        let mut buffer = context.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub fn payload(self, context: &Context, bytes: &[u8]) -> Payload {
        let buffer = self.buffer(context, bytes);
        match self {
            Self::Shared => SharedBuffer::new(buffer).into(),
            _ => buffer.into(),
        }
    }
}
