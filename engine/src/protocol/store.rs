//! Recycled byte vectors for unmatched messages, in sizes that are powers of two.

use crate::EAGER_LIMIT;

const SMALLEST: usize = 64;
const CLASSES: usize = (EAGER_LIMIT / SMALLEST).ilog2() as usize + 1;

/// The memory that holding `len` bytes takes.
#[inline]
pub(super) const fn footprint(len: usize) -> usize {
    if len <= SMALLEST { SMALLEST } else { len.next_power_of_two() }
}

fn class(len: usize) -> usize {
    (footprint(len) / SMALLEST).ilog2() as usize
}

pub(super) struct Store {
    spare: [Vec<Vec<u8>>; CLASSES],
    /// The bytes of every vector, spare or in use.
    allocated: usize,
    /// Spare vectors are freed rather than let `allocated` pass this.
    limit: usize,
}

impl Store {
    pub(super) fn new(budget: usize) -> Self {
        Self { spare: Default::default(), allocated: 0, limit: budget.max(1 << 20) }
    }

    /// A copy of at most [`EAGER_LIMIT`] bytes.
    #[inline]
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut copy =
            self.spare[class(bytes.len())].pop().unwrap_or_else(|| self.allocate(bytes.len()));
        copy.extend_from_slice(bytes);
        copy
    }

    #[cold]
    fn allocate(&mut self, len: usize) -> Vec<u8> {
        self.allocated += footprint(len);
        for spare in &mut self.spare {
            while self.allocated > self.limit
                && let Some(freed) = spare.pop()
            {
                self.allocated -= freed.capacity();
            }
        }
        Vec::with_capacity(footprint(len))
    }

    /// Takes back what [`copy`](Self::copy) gave.
    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Vec<u8>) {
        let class = class(bytes.len());
        bytes.clear();
        self.spare[class].push(bytes);
    }
}
