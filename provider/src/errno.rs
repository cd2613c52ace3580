//! libfabric's error numbers. A number cannot name a cause, so the log does.

use std::fmt::Display;

use weftline::{Error, ErrorKind, Refused};

use crate::sys;

/// A positive fabric errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

pub type Outcome<T = ()> = Result<T, Errno>;

impl Errno {
    pub const ACCESS: Self = Self(libc::EACCES);
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const AVAILABLE: Self = Self(sys::FI_EAVAIL as i32);
    pub const BAD_FLAGS: Self = Self(sys::FI_EBADFLAGS as i32);
    pub const BAD_STATE: Self = Self(sys::FI_EOPBADSTATE as i32);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const CANCELLED: Self = Self(libc::ECANCELED);
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const NO_AV: Self = Self(sys::FI_ENOAV as i32);
    pub const NO_CQ: Self = Self(sys::FI_ENOCQ as i32);
    pub const NO_DATA: Self = Self(libc::ENODATA);
    pub const NO_KEY: Self = Self(sys::FI_ENOKEY as i32);
    pub const NO_MESSAGE: Self = Self(libc::ENOMSG);
    pub const NO_OPTION: Self = Self(libc::ENOPROTOOPT);
    pub const NOT_ALLOWED: Self = Self(libc::EOPNOTSUPP);
    pub const OTHER: Self = Self(sys::FI_EOTHER as i32);
    pub const TIMED_OUT: Self = Self(libc::ETIMEDOUT);
    pub const TOO_LONG: Self = Self(libc::EMSGSIZE);
    pub const TOO_SMALL: Self = Self(sys::FI_ETOOSMALL as i32);
    pub const TRUNCATED: Self = Self(sys::FI_ETRUNC as i32);
    pub const UNSUPPORTED: Self = Self(libc::ENOSYS);

    pub fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Full => Self::AGAIN,
            ErrorKind::NotSent => Self(libc::EHOSTUNREACH),
            ErrorKind::OutcomeUnknown => Self(libc::ECONNABORTED),
            ErrorKind::PeerLost => Self(libc::ECONNRESET),
            ErrorKind::Truncated => Self::TRUNCATED,
            ErrorKind::Cancelled => Self::CANCELLED,
            ErrorKind::Access => Self::ACCESS,
            ErrorKind::Invalid => Self::INVALID,
            ErrorKind::Unsupported => Self::UNSUPPORTED,
            ErrorKind::Resources => Self(libc::ENOMEM),
            ErrorKind::TimedOut => Self::TIMED_OUT,
            _ => Self(libc::EIO),
        }
    }

    /// Whether a sound program meets it in the usual course of things, and its entry says all there is to say.
    pub fn is_routine(self) -> bool {
        [Self::NO_MESSAGE, Self::CANCELLED, Self::TRUNCATED].contains(&self)
    }

    /// Logs the cause, and fails.
    #[cold]
    pub fn because<T>(self, cause: impl Display) -> Outcome<T> {
        tracing::warn!("{cause}");
        Err(self)
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        if error.kind() != ErrorKind::Full {
            tracing::warn!("{error}");
        }
        Self::of(&error)
    }
}

impl From<Refused> for Errno {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        tracing::warn!("cannot make or use a descriptor to wait on: {error}; check ulimit -n");
        Self(error.raw_os_error())
    }
}

/// Refuses the flags of `call` that are not among `known`.
#[inline]
pub fn check_flags(call: &str, flags: u64, known: u64) -> Outcome {
    match flags & !known {
        0 => Ok(()),
        rest => Errno::BAD_FLAGS.because(format_args!("{call} does not take the flags {rest:#x}")),
    }
}
