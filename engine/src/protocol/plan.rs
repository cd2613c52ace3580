//! Checks an access against a window's terms, and decides how it will go.

use weftline_transport::Remote;

use super::link::Link;
use super::wire::{Event, Note, Touch};
use crate::atomic::Spec;
use crate::terms::{Part, Terms};
use crate::{EAGER_LIMIT, Error, ErrorKind, Kind, MAX_COUNTERS, Ranges, Rights};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verb {
    Read,
    Write,
    /// The payload holds the operands.
    Atomic {
        spec: Spec,
        fetch: bool,
    },
}

impl Verb {
    /// Whether it completes with a result.
    #[inline]
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic { fetch: true, .. })
    }

    #[inline]
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Write => Kind::Write,
            Self::Read => Kind::Read,
            Self::Atomic { .. } => Kind::Atomic,
        }
    }

    #[inline]
    pub(super) fn right(self) -> Rights {
        self.touch().1
    }

    #[inline]
    fn touch(self) -> (Touch, Rights) {
        match self {
            Self::Read => (Touch::Read, Rights::READ),
            Self::Write => (Touch::Write, Rights::WRITE),
            Self::Atomic { fetch: false, .. } => (Touch::Atomic, Rights::ATOMIC),
            Self::Atomic { fetch: true, .. } => (Touch::Fetch, Rights::ATOMIC),
        }
    }
}

/// What the user asked of a window.
#[derive(Debug)]
pub(crate) struct Access {
    pub(crate) verb: Verb,
    pub(crate) ranges: Ranges,
    pub(crate) notify: Option<u32>,
    pub(crate) immediate: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// The NIC does it.
    Native,
    /// This thread does it, in its mapping of the window.
    Mapped,
    /// One long range, over the bulk stream.
    Bulk,
    /// The target serves it, a frame for each piece.
    Frames,
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) path: Path,
    /// What the target's context must be told once the access is done.
    pub(super) note: Option<Note>,
    /// What the target's NIC must add to a counter then.
    pub(super) bump: Option<(Remote, u64)>,
    /// Whether any of it is in a device.
    pub(super) on_device: bool,
}

pub(super) struct Refusal {
    pub(super) error: Error,
    /// Newer terms might allow it.
    pub(super) provisional: bool,
}

#[cold]
fn refuse<T>(kind: ErrorKind, provisional: bool, text: std::fmt::Arguments) -> Result<T, Refusal> {
    Err(Refusal { error: Error::new(kind, text), provisional })
}

impl Access {
    /// The plan for moving `len` bytes.
    #[inline(always)]
    pub(super) fn plan(
        &self,
        len: usize,
        terms: &Terms,
        mapped: bool,
        link: &Link,
    ) -> Result<Plan, Refusal> {
        let (touch, right) = self.verb.touch();
        if !Rights(terms.rights).contains(right) {
            return refuse(
                ErrorKind::Access,
                false,
                format_args!("the window lacks the right {right:?}; its owner must grant it"),
            );
        }
        let (mut native, mut on_device) = (link.wire.is_native() && len > 0, false);
        for (offset, len) in self.ranges.iter(len) {
            let part = locate(terms, offset, len)?;
            native &= part.native.is_some();
            on_device |= part.on_device;
            if let Verb::Atomic { spec, .. } = self.verb {
                check_atomic(spec, offset, len, part, terms.nic_atomics, link.nic_atomics)?;
                native &= terms.nic_atomics;
            }
        }
        let long = len > EAGER_LIMIT && self.ranges.count() == 1 && touch != Touch::Atomic;
        let path = match native {
            true => Path::Native,
            false if mapped && len > 0 => Path::Mapped,
            false if long && !on_device && !link.wire.is_native() => Path::Bulk,
            false => Path::Frames,
        };
        let (mut counter, mut bump) = (self.notify, None);
        if let Some(index) = counter {
            if index >= terms.counters {
                let (count, possible) = (terms.counters, (index as usize) < MAX_COUNTERS);
                return refuse(
                    ErrorKind::Access,
                    possible,
                    format_args!("there is no counter {index}: the window has {count}"),
                );
            }
            // What the target's CPU serves, it counts too.
            let by_nic = link.nic_atomics && (native || len == 0);
            let amount = if terms.counts_bytes { len as u64 } else { 1 };
            bump = terms.nic_counter(index).filter(|_| by_nic).map(|word| (word, amount));
            counter = counter.filter(|_| bump.is_none());
        }
        let event = (terms.events || self.immediate.is_some())
            .then(|| Event { offset: self.ranges.get(0, len).0, immediate: self.immediate });
        let noted = counter.is_some()
            || event.is_some()
            || terms.counted
            || (bump.is_some() && terms.sleeps);
        let note = noted.then_some(Note { touch, len: len as u64, counter, event });
        // An empty access that only the NIC need hear of must not wait for the target's poll.
        let path = if len == 0 && link.wire.is_native() { Path::Native } else { path };
        Ok(Plan { path, note, bump, on_device })
    }
}

#[inline]
fn locate(terms: &Terms, offset: u64, len: usize) -> Result<&Part, Refusal> {
    match terms.locate(offset, len) {
        Some(part) => Ok(part),
        None if terms.dynamic => refuse(
            ErrorKind::Access,
            true,
            format_args!("{len} bytes at offset {offset} do not lie in one region of the window"),
        ),
        None => refuse(
            ErrorKind::Access,
            false,
            format_args!(
                "{len} bytes at offset {offset} do not fit in a window of {}",
                terms.len()
            ),
        ),
    }
}

#[inline]
fn check_atomic(
    spec: Spec,
    offset: u64,
    len: usize,
    part: &Part,
    nic_domain: bool,
    nic_link: bool,
) -> Result<(), Refusal> {
    let size = spec.size();
    if !(offset - part.offset).wrapping_add(part.skew.into()).is_multiple_of(size as u64) {
        return refuse(
            ErrorKind::Access,
            false,
            format_args!("offset {offset} is not aligned for a number of {size} bytes"),
        );
    }
    let obstacle = match nic_domain {
        true if !spec.suits_a_nic() || len != 8 => {
            "has only add and compare-and-swap, on one 64-bit integer"
        }
        true if !nic_link || part.native.is_none() => {
            "only an RC link between devices with atomics can reach"
        }
        _ => return Ok(()),
    };
    refuse(
        ErrorKind::Unsupported,
        false,
        format_args!(
            "the window's atomics are in the Nic domain, which {obstacle}; use the Cpu domain"
        ),
    )
}
