//! Transfers of lent memory.

use std::ffi::c_void;

/// A range of local memory.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// Its first byte.
    pub start: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// Whether it is in a device, where only a NIC can reach it. It then has a key.
    pub on_device: bool,
    /// The NIC's local key, if the memory is registered. A native transport copies a segment
    /// without one, which must then be at most [`MAX_LEN`](crate::frame::MAX_LEN) long.
    pub key: Option<u32>,
}

impl Segment {
    /// For an action whose result nobody wants.
    pub const NONE: Self =
        Self { start: std::ptr::null_mut(), len: 0, on_device: false, key: None };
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
    /// As `Write`, and then the peer's [`Sink::notified`](crate::Sink::notified) gets the word. It
    /// counts as one of the link's frames.
    WriteNotify(Remote, u32),
    /// Add to the peer's aligned 64-bit word, and fill the segment, if any, with its old value.
    FetchAdd(Remote, u64),
    /// The same, but replace the word with the second value if it equals the first.
    CompareSwap(Remote, u64, u64),
    /// Finish when the peer's CPU can see the link's earlier writes and atomics. For memory in a
    /// device, it names a byte there. It has no segment.
    Flush(Option<Remote>),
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

/// Copies memory that a NIC or another thread may be using. The compiler cannot see into it, so a
/// race is the hardware's, where each byte is an old or a new value, and not undefined behaviour.
/// Rust has no byte-wise atomic `memcpy` yet.
///
/// # Safety
///
/// Both ranges must be valid, and must not overlap.
#[inline(always)]
pub unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    // A word or a flag moves in one store, where `memcpy` would make two and could lose the line between them.
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    {
        macro_rules! copy {
            ($load:literal, $store:literal) => {
                // SAFETY: it reads and writes just the `len` bytes that the caller vouches for.
                return unsafe {
                    std::arch::asm!($load, $store, to = in(reg) to, from = in(reg) from, value = out(reg) _, options(nostack, preserves_flags))
                }
            };
        }
        #[cfg(target_arch = "aarch64")]
        match len {
            1 => copy!("ldrb {value:w}, [{from}]", "strb {value:w}, [{to}]"),
            8 => copy!("ldr {value}, [{from}]", "str {value}, [{to}]"),
            _ => {}
        }
        #[cfg(target_arch = "x86_64")]
        match len {
            1 => copy!("movzx {value:e}, byte ptr [{from}]", "mov [{to}], {value:l}"),
            8 => copy!("mov {value}, [{from}]", "mov [{to}], {value}"),
            _ => {}
        }
    }
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memcpy;
    // SAFETY: the static is initialised, and the caller vouches for the ranges.
    unsafe { std::ptr::read_volatile(&raw const MEMCPY)(to.cast(), from.cast(), len) };
}

/// As `copy_from_slice`, with no call for the shortest messages.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    match from.len() {
        len @ 8..=16 if to.len() == len => {
            to[..8].copy_from_slice(&from[..8]);
            to[len - 8..].copy_from_slice(&from[len - 8..]);
        }
        _ => to.copy_from_slice(from),
    }
}
