//! Recycled byte vectors for unmatched messages and other copies, in sizes that are powers of two.

pub(super) const SMALLEST: usize = 64;
const CLASSES: usize = usize::BITS as usize;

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
        Self { spare: [const { Vec::new() }; CLASSES], allocated: 0, limit: budget.max(1 << 20) }
    }

    /// An empty vector with room for `len` bytes.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        self.spare[class(len)].pop().unwrap_or_else(|| self.allocate(len))
    }

    #[inline]
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut copy = self.take(bytes.len());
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

    /// Takes back what it gave.
    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() > self.limit {
            self.allocated -= bytes.capacity();
            return;
        }
        bytes.clear();
        self.spare[class(bytes.capacity())].push(bytes);
    }
}
