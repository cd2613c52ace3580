//! The kinds of payload that no completion gives back: `Bytes`, a scope's slices, and lists.
//!
//! They are one variant of a payload, with their code out of line, so that buffers do not pay for them.

use std::ptr::NonNull;
use std::sync::Arc;

use super::list::List;

pub(super) enum Foreign {
    Frozen(bytes::Bytes),
    /// Nested, so that the whole is no larger than `Bytes`.
    Other(Other),
}

pub(super) enum Other {
    Borrowed(Borrowed),
    List(Arc<List>),
}

/// A slice whose lifetime a scope answers for.
pub(super) struct Borrowed {
    bytes: NonNull<[u8]>,
    writable: bool,
}

// SAFETY: it stands for a `&[u8]` or a `&mut [u8]`.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Foreign {
    /// # Safety
    ///
    /// The bytes must stay borrowed, exclusively if `writable`, for as long as it is used.
    pub(super) unsafe fn borrowed(bytes: NonNull<[u8]>, writable: bool) -> Self {
        Self::Other(Other::Borrowed(Borrowed { bytes, writable }))
    }

    #[inline(never)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Frozen(bytes) => bytes.len(),
            Self::Other(Other::Borrowed(borrowed)) => borrowed.bytes.len(),
            Self::Other(Other::List(list)) => list.len(),
        }
    }

    /// Its first byte, or null for a list. It may be written through only if it is writable.
    pub(super) fn start(&self) -> *mut u8 {
        match self {
            Self::Frozen(bytes) => bytes.as_ptr().cast_mut(),
            Self::Other(Other::Borrowed(borrowed)) => borrowed.bytes.as_ptr().cast(),
            Self::Other(Other::List(_)) => std::ptr::null_mut(),
        }
    }

    /// Its bytes, unless it is a list.
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Frozen(bytes) => Some(bytes),
            // SAFETY: they are still borrowed. While a transport fills them, this is locked away in its loan.
            Self::Other(Other::Borrowed(borrowed)) => Some(unsafe { borrowed.bytes.as_ref() }),
            Self::Other(Other::List(_)) => None,
        }
    }

    pub(super) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let Self::Other(Other::Borrowed(Borrowed { bytes, writable: true })) = self else {
            return None;
        };
        // SAFETY: as above, and the borrow is exclusive.
        Some(unsafe { bytes.as_mut() })
    }

    #[inline]
    pub(super) fn list(&self) -> Option<&List> {
        if let Self::Other(Other::List(list)) = self { Some(list) } else { None }
    }

    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self, Self::Other(Other::Borrowed(_)))
    }

    #[inline(never)]
    pub(super) fn is_writable(&self) -> bool {
        match self {
            Self::Frozen(_) => false,
            Self::Other(Other::Borrowed(borrowed)) => borrowed.writable,
            Self::Other(Other::List(list)) => list.is_writable(),
        }
    }

    #[inline(never)]
    pub(super) fn copy_out(&self, offset: usize, out: &mut [u8]) {
        match self.list() {
            Some(list) => list.copy_out(offset, out),
            None => {
                out.copy_from_slice(&self.bytes().expect("it is no list")[offset..][..out.len()])
            }
        }
    }

    #[inline(never)]
    pub(super) fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> crate::Result<()> {
        if let Some(list) = self.list() {
            return list.copy_in(offset, bytes);
        }
        self.bytes_mut().expect("it is a destination")[offset..][..bytes.len()]
            .copy_from_slice(bytes);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn copy_to(
        &self,
        at: usize,
        window: &super::Memory,
        offset: usize,
        len: usize,
    ) -> crate::Result<()> {
        let Some(list) = self.list() else {
            return window.write(offset, &self.bytes().expect("it is no list")[at..at + len]);
        };
        list.pieces(at, len)
            .try_for_each(|it| it.part.copy_to(it.within, window, offset + it.done, it.len))
    }

    #[inline(never)]
    pub(super) fn copy_from(
        &mut self,
        at: usize,
        window: &super::Memory,
        offset: usize,
        len: usize,
    ) -> crate::Result<()> {
        let Some(list) = self.list() else {
            let bytes = self.bytes_mut().expect("it is a destination");
            return window.read(offset, &mut bytes[at..at + len]);
        };
        list.pieces(at, len)
            .try_for_each(|it| it.memory().copy_from(it.within, window, offset + it.done, it.len))
    }
}
