//! Byte patterns, and the buffers that carry them into operations and back.
//!
//! A pattern is a slice of one random table, so making or checking it is one `memcpy` or `memcmp`.
//! What an operation carries has the top bit of each byte set, what it overwrites has it clear, and
//! neither has a zero: every byte shows where it came from.

use std::sync::LazyLock;

use weftline::{Buffer, Destination, EAGER_LIMIT, Memory, Payload, SharedBuffer};

use crate::dice::Dice;
use crate::model::Run;

/// The longest message or access.
pub const LONGEST: usize = 40_000;
pub const POOL_BUFFERS: usize = 4;
const POOL_BUFFER_LEN: usize = 17_000;
const STARTS: usize = 1 << 15;

pub static ZEROS: [u8; 1 << 17] = [0; 1 << 17];
static TABLES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let mut dice = Dice::new(0);
    [0, 0x80].map(|top| (0..STARTS + LONGEST).map(|_| dice.between(1, 127) as u8 | top).collect())
});

/// What a window holds before an access.
pub fn background(name: usize, len: usize) -> &'static [u8] {
    &TABLES[0][name * 61 % STARTS..][..len]
}

/// What a send or a write carries.
pub fn pattern(name: usize, len: usize) -> &'static [u8] {
    &TABLES[1][name * 61 % STARTS..][..len]
}

/// A length, most often a short one, or one next to an inline, MTU, eager or segment limit.
pub fn length(dice: &mut Dice, long_percent: usize) -> usize {
    if dice.percent(long_percent) {
        let any = dice.between(EAGER_LIMIT + 1, LONGEST);
        return dice.pick(&[EAGER_LIMIT + 1, EAGER_LIMIT + 1, 9000, 16_383, 16_384, 16_385, any]);
    }
    match dice.below(10) {
        0 => dice.below(2),
        1 => dice.pick(&[64, 96, 256, 1024, 4096]) + dice.below(3) - 1,
        2 | 3 => EAGER_LIMIT - dice.pick(&[0, 0, 1, 40, 3000]),
        _ => dice.between(2, 130),
    }
}

/// What the model keeps of a buffer that an operation holds.
#[derive(Default)]
pub enum Loan {
    #[default]
    Nothing,
    Owned {
        address: usize,
        len: usize,
    },
    Shared(SharedBuffer),
    Memory(Memory),
}

impl Loan {
    /// Checks that an operation gave back what it was lent, and shows its bytes to `inspect`. Then it
    /// wipes them, so that whatever still reads the buffer delivers wrong ones.
    pub fn redeem(self, returned: Option<Buffer>, inspect: impl FnOnce(&[u8])) {
        let mut buffer = match (self, returned) {
            (Self::Nothing, None) => return,
            (Self::Owned { address, len }, Some(buffer)) => {
                let same = (buffer.as_ptr().addr(), buffer.len()) == (address, len);
                assert!(same, "another buffer came back than the one that was posted");
                buffer
            }
            (Self::Shared(shared), None) => {
                shared.into_buffer().expect("an operation that has ended holds its shared buffer")
            }
            (Self::Memory(memory), None) => {
                memory.into_buffer().expect("an operation that has ended holds its memory")
            }
            (Self::Owned { .. }, None) => panic!("the operation's buffer did not come back"),
            (_, Some(_)) => panic!("a buffer came back that was never given"),
        };
        inspect(&buffer);
        let len = buffer.len();
        buffer.copy_from_slice(&ZEROS[..len]);
    }

    /// The same, for an operation that ended with no completion, and so dropped its own buffer.
    pub fn write_off(self) {
        if !matches!(self, Self::Owned { .. }) {
            self.redeem(None, |_| {});
        }
    }

    fn of(buffer: &Buffer) -> Self {
        Self::Owned { address: buffer.as_ptr().addr(), len: buffer.len() }
    }
}

impl Run {
    fn buffer(&mut self, actor: usize, bytes: &[u8]) -> Buffer {
        if bytes.len() <= POOL_BUFFER_LEN && self.dice.percent(self.world.habits.pool) {
            if self.actors[actor].pool.is_none() {
                let pool = self.context(actor).pool(POOL_BUFFERS, POOL_BUFFER_LEN).unwrap();
                self.actors[actor].pool = Some(pool);
            }
            if let Some(mut buffer) = self.actors[actor].pool.as_ref().and_then(|it| it.take()) {
                self.saw("pool buffer");
                buffer.set_len(bytes.len()).unwrap();
                buffer.copy_from_slice(bytes);
                return buffer;
            }
        }
        bytes.to_vec().into()
    }

    /// `bytes`, in any kind of memory that a send or a write takes.
    pub fn payload(&mut self, actor: usize, bytes: &[u8]) -> (Payload, Loan) {
        let buffer = self.buffer(actor, bytes);
        match self.dice.below(8) {
            0 => {
                self.saw("shared buffer");
                let shared = SharedBuffer::new(buffer);
                ((&shared).into(), Loan::Shared(shared))
            }
            1 => {
                let memory = Memory::new(buffer);
                ((&memory).into(), Loan::Memory(memory))
            }
            _ => {
                let loan = Loan::of(&buffer);
                (buffer.into(), loan)
            }
        }
    }

    /// `len` zeros, in any kind of memory that a receive or a read fills.
    pub fn destination(&mut self, actor: usize, len: usize) -> (Destination, Loan) {
        let buffer = self.buffer(actor, &ZEROS[..len]);
        if self.dice.percent(12) {
            self.saw("memory as a buffer");
            let memory = Memory::new(buffer);
            return ((&memory).into(), Loan::Memory(memory));
        }
        let loan = Loan::of(&buffer);
        (buffer.into(), loan)
    }
}
