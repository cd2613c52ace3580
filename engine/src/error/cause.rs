//! What an error points to. It is one word, so that a result fits in a register and a completion in
//! two cache lines, and errors that steady traffic can meet neither allocate nor count references.

use std::borrow::Cow;
use std::ptr::NonNull;
use std::sync::Arc;

use super::ErrorKind;

pub(crate) struct Cause {
    pub(super) kind: ErrorKind,
    /// Borrowed in a static, and owned in an `Arc`.
    text: Cow<'static, str>,
}

impl Cause {
    pub(crate) const fn fixed(kind: ErrorKind, text: &'static str) -> Self {
        Self { kind, text: Cow::Borrowed(text) }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }
}

/// A `&'static Cause`, or an `Arc<Cause>`.
pub(super) struct Handle(NonNull<Cause>);

// SAFETY: both of the things that it stands for are `Send` and `Sync`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    #[inline]
    pub(super) fn fixed(cause: &'static Cause) -> Self {
        assert!(matches!(cause.text, Cow::Borrowed(_)));
        Self(cause.into())
    }

    pub(super) fn counted(kind: ErrorKind, text: String) -> Self {
        let cause = Arc::into_raw(Arc::new(Cause { kind, text: Cow::Owned(text) }));
        Self(NonNull::new(cause.cast_mut()).expect("an Arc's pointer is never null"))
    }

    #[inline]
    pub(super) fn get(&self) -> &Cause {
        // SAFETY: the cause is static, or this handle holds a count of it.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn is_counted(&self) -> bool {
        matches!(self.get().text, Cow::Owned(_))
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        if self.is_counted() {
            // SAFETY: the pointer came from `Arc::into_raw`, and this handle holds a count.
            unsafe { Arc::increment_strong_count(self.0.as_ptr()) };
        }
        Self(self.0)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted() {
            // SAFETY: as above, and the count is given up once.
            unsafe { Arc::decrement_strong_count(self.0.as_ptr()) };
        }
    }
}
