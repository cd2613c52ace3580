//! What ranks say to each other. All of it is in a message's tag, but for the text of a failure.

use weftline::{Filter, MAX_RANKS, Tag};

/// Numbers wrap at this many bits.
const NUMBER_BITS: u32 = 40;
const WORD_SHIFT: u32 = 56;
const _: () = assert!(MAX_RANKS <= 1 << (WORD_SHIFT - NUMBER_BITS));
const DATA: u64 = 0x40 << WORD_SHIFT;
const WORDS: u64 = 0x50 << WORD_SHIFT;

/// A short message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// The sender has posted this many data messages, and no more will come until it is confirmed.
    Sent,
    /// The receiver has them all.
    Confirmed,
    Ping,
    Pong,
    /// The other rank of a pair may go on.
    Turn,
    /// To rank 0: the sender has reached the meeting.
    Arrived,
    /// From rank 0: all have.
    Go,
    /// The sender is about to exit, for the reason in the message.
    Failed,
}

impl Word {
    const ALL: [Self; 8] = {
        use Word::{Arrived, Confirmed, Failed, Go, Ping, Pong, Sent, Turn};
        [Sent, Confirmed, Ping, Pong, Turn, Arrived, Go, Failed]
    };
    pub const FILTER: Filter = Filter::tagged(Tag(WORDS)).ignoring(u64::MAX >> 4);

    pub fn tag(self, from: usize, number: u64) -> Tag {
        pack(WORDS | (self as u64) << WORD_SHIFT, from, number)
    }

    /// The word of a tag that passed [`FILTER`](Self::FILTER), if it is one.
    pub fn of(tag: Tag) -> Option<Self> {
        Self::ALL.get((tag.0 >> WORD_SHIFT & 0xf) as usize).copied()
    }
}

/// The measured messages.
pub const DATA_FILTER: Filter = Filter::tagged(Tag(DATA)).ignoring(u64::MAX >> 8);

pub fn data_tag(from: usize, number: u64) -> Tag {
    pack(DATA, from, number)
}

/// The sender's rank, and the number.
pub fn unpack(tag: Tag) -> (usize, u64) {
    ((tag.0 >> NUMBER_BITS) as usize % MAX_RANKS, wrap(tag.0))
}

/// A number as a tag carries it.
pub fn wrap(number: u64) -> u64 {
    number % (1 << NUMBER_BITS)
}

fn pack(kind: u64, from: usize, number: u64) -> Tag {
    Tag(kind | (from as u64) << NUMBER_BITS | wrap(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_gives_back_its_word_rank_and_wrapped_number() {
        for word in Word::ALL {
            let tag = word.tag(MAX_RANKS - 1, (1 << NUMBER_BITS) + 5);
            assert_eq!((Word::of(tag), unpack(tag)), (Some(word), (MAX_RANKS - 1, 5)));
        }
    }
}
