//! Windows: memory that peers may read and write, and the keys and handles that name it.

use std::fmt;
use std::ops::BitOr;
use std::str::FromStr;
use std::sync::Arc;

use crate::address::{check_version, from_text, take};
use crate::counter::Table;
use crate::mailbox::{Desk, Mail};
use crate::{AtomicDomain, Counter, Error, Memory, Result};

const KEY_VERSION: u8 = 1;
const KEY_PREFIX: &str = "weft-window:";

/// What peers may do to a window. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(pub(crate) u8);

impl Rights {
    /// Peers may read it.
    pub const READ: Self = Self(1);
    /// Peers may write it.
    pub const WRITE: Self = Self(2);
    /// Peers may do atomics on it, fetching ones too.
    pub const ATOMIC: Self = Self(4);
    /// All of these.
    pub const ALL: Self = Self(7);

    /// Whether these rights include all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::ops::BitOrAssign for Rights {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let held = all.iter().filter(|(right, _)| self.contains(*right));
        f.write_str(&held.map(|(_, name)| *name).collect::<Vec<_>>().join(" | "))
    }
}

/// What a notification adds to its counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CounterKind {
    /// One, at the end of the access.
    #[default]
    Accesses,
    /// The access's bytes, for a transfer that arrives in pieces from many origins.
    Bytes,
}

/// Who adds a notification that comes over verbs to its counter. Over TCP the target's context does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NotifyMethod {
    /// The target's context, when it polls. A put is one write with immediate data.
    #[default]
    Poll,
    /// The target's NIC, by an atomic that follows the access. It needs nothing of the target's CPU.
    Nic,
}

/// A new window's settings. Bare [`Rights`] convert to a window with no counters and no events.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct WindowOptions {
    pub(crate) rights: Rights,
    pub(crate) counters: usize,
    pub(crate) counters_hint: usize,
    pub(crate) counter_kind: CounterKind,
    pub(crate) notify_method: NotifyMethod,
    pub(crate) domain: AtomicDomain,
    pub(crate) events: bool,
    pub(crate) count_accesses: bool,
    pub(crate) user: u64,
    pub(crate) direct: bool,
    pub(crate) number: Option<u64>,
    pub(crate) unregistered: bool,
}

impl WindowOptions {
    /// A window with these rights.
    pub fn new(rights: Rights) -> Self {
        let (
            counters,
            counters_hint,
            counter_kind,
            notify_method,
            domain,
            events,
            count_accesses,
            user,
        ) = Default::default();
        Self {
            rights,
            counters,
            counters_hint,
            counter_kind,
            notify_method,
            domain,
            events,
            count_accesses,
            user,
            direct: false,
            number: None,
            unregistered: false,
        }
    }

    /// This many counters for notifications, up to [`MAX_COUNTERS`](crate::MAX_COUNTERS).
    pub fn counters(self, count: usize) -> Self {
        Self { counters: count, ..self }
    }

    /// The most counters that it is likely to need. Growing to that many then allocates and
    /// registers nothing; it can still grow further.
    pub fn counters_hint(self, count: usize) -> Self {
        Self { counters_hint: count, ..self }
    }

    /// What its counters count. For both kinds on the same memory, make two windows.
    pub fn counter_kind(self, kind: CounterKind) -> Self {
        Self { counter_kind: kind, ..self }
    }

    /// Who counts on verbs. `Nic` needs a device that has atomics.
    pub fn notify_method(self, method: NotifyMethod) -> Self {
        Self { notify_method: method, ..self }
    }

    /// Who carries out atomics. `Nic` needs a device that has them.
    pub fn atomics(self, domain: AtomicDomain) -> Self {
        Self { domain, ..self }
    }

    /// Asks for a completion on the rx half after each remote read, write and atomic. Until taken,
    /// they draw on the holding budget as messages do.
    pub fn events(self) -> Self {
        Self { events: true, ..self }
    }

    /// Asks for each of those to be counted, in [`Window::accesses`].
    pub fn count_accesses(self) -> Self {
        Self { count_accesses: true, ..self }
    }

    /// Gives it a key that peers can [work out](WindowKey::numbered), in place of a random one. So any admitted
    /// peer can use it. The context's other windows must have other numbers, until their closes complete.
    pub fn numbered(self, number: u64) -> Self {
        Self { number: Some(number), ..self }
    }

    /// Keeps its memory from the NIC, so that none of it is locked. Its context then serves every access as it
    /// polls, on verbs too. Its atomics must be the CPU's.
    pub fn unregistered(self) -> Self {
        Self { unregistered: true, ..self }
    }

    /// A value of the caller's, returned in every completion about this window.
    pub fn user(self, user: u64) -> Self {
        Self { user, ..self }
    }
}

impl From<Rights> for WindowOptions {
    fn from(rights: Rights) -> Self {
        Self::new(rights)
    }
}

/// Names a window, and lets an admitted peer use it. `Display` and `FromStr` give and take its text
/// form. `Debug` leaves the secret out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WindowKey {
    pub(crate) secret: u64,
    pub(crate) context: u16,
}

impl WindowKey {
    /// The key of the window that rx context `context` has made with [that number](WindowOptions::numbered).
    #[inline]
    pub fn numbered(context: usize, number: u64) -> Self {
        Self { secret: number, context: context.min(crate::MAX_CONTEXTS) as u16 }
    }

    /// The serialised form.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[KEY_VERSION][..], &self.context.to_le_bytes(), &self.secret.to_le_bytes()].concat()
    }

    /// Reads the serialised form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_version("window key", bytes, KEY_VERSION)?;
        let mut rest = &bytes[1..];
        match (take(&mut rest), take(&mut rest), rest) {
            (Some(context), Some(secret), []) => Ok(Self {
                secret: u64::from_le_bytes(secret),
                context: u16::from_le_bytes(context),
            }),
            _ => Err(Error::invalid(format!("a window key has 11 bytes, not {}", bytes.len()))),
        }
    }
}

impl fmt::Display for WindowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{KEY_PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

impl FromStr for WindowKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&from_text("window key", KEY_PREFIX, text)?)
    }
}

impl fmt::Debug for WindowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowKey").field("context", &self.context).finish_non_exhaustive()
    }
}

/// Memory that peers may use. It belongs to the rx context that made it, but any thread may hold it.
///
/// Dropping it starts to close it, as [`close_window`](crate::Context::close_window) does, with no
/// completion.
pub struct Window {
    pub(crate) key: WindowKey,
    pub(crate) memory: Memory,
    pub(crate) counters: Arc<Table>,
    pub(crate) accesses: Option<Counter>,
    pub(crate) desk: Arc<Desk>,
}

impl Window {
    /// The key to give to peers.
    pub fn key(&self) -> WindowKey {
        self.key
    }

    /// The window's memory. A dynamic window's is empty.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// How many counters it has.
    pub fn counters(&self) -> usize {
        self.counters.len()
    }

    /// One of its counters. The handle stays valid when their number changes.
    pub fn counter(&self, index: usize) -> Result<Counter> {
        self.counters.counter(index).ok_or_else(|| {
            Error::invalid(format!(
                "there is no counter {index}: the window has {}",
                self.counters()
            ))
        })
    }

    /// The count of remote accesses, if the window [asked for it](WindowOptions::count_accesses).
    pub fn accesses(&self) -> Option<&Counter> {
        self.accesses.as_ref()
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let (key, counters) = (self.key.secret, Arc::clone(&self.counters));
        self.desk.deliver(Mail::WindowDropped { key, counters });
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("key", &self.key).field("memory", &self.memory).finish()
    }
}

/// A context's handle for a peer's window, from [`attach`](crate::Context::attach).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteWindow {
    pub(crate) index: u32,
    pub(crate) serial: u32,
}

/// What a peer's window allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowInfo {
    /// Its length in bytes, or where the last region of a dynamic one ends.
    pub len: u64,
    /// How many counters it has.
    pub counters: usize,
    /// Its rights.
    pub rights: Rights,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_a_key_keeps_its_layout() {
        let key = WindowKey { secret: 0x0807_0605_0403_0201, context: 3 };
        assert_eq!(key.to_string(), "weft-window:0103000102030405060708");
        assert_eq!(key.to_string().parse::<WindowKey>().unwrap(), key);
        assert!(WindowKey::from_bytes(&key.to_bytes()[..10]).is_err());
        assert_eq!(format!("{key:?}"), "WindowKey { context: 3, .. }");
    }
}
