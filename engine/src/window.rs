//! Windows: memory that peers may read and write, and the keys and handles that name it.

use std::fmt;
use std::ops::BitOr;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::address::{check_version, from_text, take};
use crate::mailbox::{Desk, Event};
use crate::{Error, ErrorKind, Memory, Result};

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

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Self::READ, "READ"), (Self::WRITE, "WRITE")];
        let held = all.iter().filter(|(right, _)| self.contains(*right));
        f.write_str(&held.map(|(_, name)| *name).collect::<Vec<_>>().join(" | "))
    }
}

/// What an origin gets for a window's key.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) len: u64,
    pub(crate) rights: u8,
    /// The address and remote key of the window's first byte, on verbs.
    pub(crate) native: (u64, u32),
}

impl Terms {
    /// The check that both the origin and the responder make.
    #[inline]
    pub(crate) fn allow(&self, right: Rights, offset: u64, len: u64) -> Result<()> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        if inside && Rights(self.rights).contains(right) {
            return Ok(());
        }
        Err(self.refusal(inside, right, offset, len))
    }

    #[cold]
    fn refusal(&self, inside: bool, right: Rights, offset: u64, len: u64) -> Error {
        let text = match inside {
            true => format!("the window lacks the right {right:?}; its owner must grant it"),
            false => {
                format!("{len} bytes at offset {offset} do not fit in a window of {}", self.len)
            }
        };
        Error::new(ErrorKind::Access, text)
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
    pub(crate) desk: Arc<Desk>,
}

impl Window {
    /// The key to give to peers.
    pub fn key(&self) -> WindowKey {
        self.key
    }

    /// The window's memory.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.desk.events.push(Event::WindowDropped { key: self.key.secret });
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
    /// Its length in bytes.
    pub len: u64,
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
