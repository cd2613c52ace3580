//! The application's memory. Making one of these is the promise that it stays valid; using it is safe.

use std::ffi::c_void;
use std::ptr::NonNull;

use foldhash::HashMap;
use weftline::{Buffer, Destination, EAGER_LIMIT, Gather, Memory, Payload, Scatter};

use crate::errno::{Errno, Outcome};
use crate::offer::IOV_LIMIT;
use crate::region::VAST;

/// Some bytes of the application's.
#[derive(Clone, Copy)]
pub struct Span {
    start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: the application lends the bytes to the endpoint, not to a thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// # Safety
    ///
    /// The bytes must be valid, for what the operation does to them, until it ends.
    #[inline(always)]
    pub unsafe fn new(start: *const c_void, len: usize) -> Outcome<Self> {
        match NonNull::new(start.cast_mut().cast()) {
            Some(start) if len < VAST => Ok(Self { start, len }),
            None if len == 0 => Ok(Self::EMPTY),
            _ => Errno::INVALID.because(format_args!("there cannot be {len} bytes at {start:p}")),
        }
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: it is inside.
        Self { start: unsafe { self.start.add(offset) }, len }
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the promise of `new`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub fn write(self, bytes: &[u8]) {
        self.buffer().copy_from_slice(bytes);
    }

    #[inline(always)]
    pub fn buffer(self) -> Buffer {
        // SAFETY: the promise of `new`. The engine writes to a buffer only if it is a destination.
        unsafe { Buffer::from_raw(self.start, self.len) }
    }
}

/// The memory of a region, and how many of its first bytes are left out.
///
/// # Safety
///
/// What peers and operations touch of it must be valid until the region is closed.
pub unsafe fn region(start: *const c_void, len: usize) -> Outcome<(Memory, usize)> {
    if len < VAST {
        // SAFETY: the caller's promise.
        return unsafe { Span::new(start, len) }.map(|span| (Memory::new(span.buffer()), 0));
    }
    // Nothing is mapped in the first page, or in the upper half.
    let first = start.expose_provenance().clamp(4096, isize::MAX as usize);
    let end = start.addr().saturating_add(len).min(isize::MAX as usize);
    let first =
        NonNull::new(std::ptr::with_exposed_provenance_mut(first)).expect("it is past zero");
    // SAFETY: the caller's promise. No slice is ever made of a `Memory`.
    let buffer = unsafe { Buffer::from_raw(first, end - first.addr().get()) };
    Ok((Memory::new(buffer), first.addr().get().saturating_sub(start.addr())))
}

/// The memory of the regions that a lane knows, by their descriptors.
pub type Described = HashMap<usize, Memory>;

/// The local side of an operation.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    spans: &'a [Span],
    /// That of the first. Without `FI_MR_LOCAL`, an application may pass anything.
    descriptor: usize,
    pub len: usize,
}

/// Room for the spans of a vector.
pub type Spans = [Span; IOV_LIMIT];

impl<'a> Parts<'a> {
    #[inline(always)]
    pub fn new(spans: &'a [Span], descriptor: usize) -> Self {
        Self { spans, descriptor, len: spans.iter().map(|span| span.len).sum() }
    }

    #[inline(always)]
    pub fn single(&self) -> Option<Span> {
        match self.spans {
            [] => Some(Span::EMPTY),
            [span] => Some(*span),
            _ => None,
        }
    }

    pub fn spans(&self) -> &'a [Span] {
        self.spans
    }

    pub fn copy_to(&self, mut out: &mut [u8]) {
        for span in self.spans {
            let space;
            (space, out) = out.split_at_mut(span.len);
            space.copy_from_slice(span.bytes());
        }
    }

    /// A long operation would otherwise register its bytes on verbs.
    #[inline(always)]
    fn registered(&self, span: Span, regions: &Described) -> Option<Memory> {
        let memory = (span.len > EAGER_LIMIT).then(|| regions.get(&self.descriptor))??;
        let offset = span.address().checked_sub(memory.as_ptr().addr())?;
        memory.slice(offset..offset + span.len).ok()
    }

    #[inline(always)]
    pub fn payload(&self, regions: &Described) -> Outcome<Payload> {
        match self.single() {
            Some(span) => Ok(self
                .registered(span, regions)
                .map_or_else(|| span.buffer().into(), Payload::from)),
            None => Ok(Gather::new(self.spans.iter().map(|span| span.buffer()))?.into()),
        }
    }

    #[inline(always)]
    pub fn destination(&self, regions: &Described) -> Outcome<Destination> {
        match self.single() {
            Some(span) => Ok(self
                .registered(span, regions)
                .map_or_else(|| span.buffer().into(), Destination::from)),
            None => {
                Ok(Scatter::new(self.spans.iter().map(|span| Memory::new(span.buffer())))?.into())
            }
        }
    }
}
