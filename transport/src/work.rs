//! Transfers of lent memory.

/// A range of local memory.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// Its first byte.
    pub start: *mut u8,
    /// Its length in bytes, above zero.
    pub len: usize,
    /// The NIC's local key, if the memory is registered. A native transport copies a segment
    /// without one, which must then be at most [`MAX_LEN`](crate::frame::MAX_LEN) long.
    pub key: Option<u32>,
}

// SAFETY: a segment only describes memory. Whoever posts it answers for the accesses.
unsafe impl Send for Segment {}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer's NIC knows it.
    pub address: u64,
    /// The NIC's remote key.
    pub key: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), key: self.key }
    }
}

/// What to do with a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Fill it from the peer's memory.
    Read(Remote),
    /// Copy it to the peer's memory. It finishes when the peer's host has the bytes.
    Write(Remote),
    /// Append it to the link's outgoing bulk stream. It finishes when the memory may be reused.
    Push,
    /// Fill it from the link's incoming bulk stream.
    Pull,
}

/// One transfer.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// What to do.
    pub action: Action,
    /// The local memory.
    pub segment: Segment,
    /// The caller's name for it.
    pub token: u32,
}

/// How work ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every byte moved.
    Done,
    /// Some bytes may have moved. No more will.
    Failed,
    /// It failed, and the wire could not be made to let go: the memory must be leaked.
    Stuck,
}
