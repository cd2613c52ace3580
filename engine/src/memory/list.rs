//! Several pieces of memory that one operation treats as if they lay back to back.

use std::fmt;
use std::sync::Arc;

use super::{Memory, Payload};
use crate::{Error, Result};

const MOST_PARTS: usize = 1 << 16;

/// Its parts are on the host, and none is a list.
pub(super) struct List {
    /// Each with the offset at which it ends. None is empty.
    parts: Box<[(Payload, usize)]>,
    /// Every part is a `Memory`, and the list was made to be filled.
    writable: bool,
}

/// The share that one part has of a range.
pub(super) struct Piece<'l> {
    pub(super) part: &'l Payload,
    /// Where it starts in the part, and in the range.
    pub(super) within: usize,
    pub(super) done: usize,
    pub(super) len: usize,
}

impl Piece<'_> {
    pub(super) fn memory(&self) -> &Memory {
        self.part.memory().expect("a destination's parts are memory")
    }
}

impl List {
    fn new(all: impl Iterator<Item = Payload>, writable: bool) -> Result<Arc<Self>> {
        let (mut parts, mut end) = (Vec::with_capacity(all.size_hint().0.min(MOST_PARTS)), 0_usize);
        for (index, part) in all.enumerate() {
            if index == MOST_PARTS {
                let text = format!("a list takes at most {MOST_PARTS} parts; split the operation");
                return Err(Error::invalid(text));
            }
            if part.is_list() || part.memory().is_some_and(Memory::is_on_device) {
                return Err(Error::invalid(format!(
                    "part {index} is a list or is in a device; give it an operation of its own"
                )));
            }
            end = end.checked_add(part.len()).ok_or_else(|| {
                Error::invalid("the parts' lengths overflow; split the operation")
            })?;
            if part.len() > 0 {
                parts.push((part, end));
            }
        }
        Ok(Arc::new(Self { parts: parts.into(), writable }))
    }

    pub(super) fn len(&self) -> usize {
        self.parts.last().map_or(0, |&(_, end)| end)
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    /// The pieces of `len` bytes at `offset`, which must be inside.
    pub(super) fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = Piece<'_>> {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len()));
        let first = self.parts.partition_point(|&(_, end)| end <= offset);
        self.parts[first..].iter().map_while(move |(part, end)| {
            let start = end - part.len();
            let (from, to) = (start.max(offset), (offset + len).min(*end));
            (from < to).then(|| Piece {
                part,
                within: from - start,
                done: from - offset,
                len: to - from,
            })
        })
    }

    pub(super) fn copy_out(&self, offset: usize, out: &mut [u8]) {
        for it in self.pieces(offset, out.len()) {
            it.part.copy_out(it.within, &mut out[it.done..][..it.len]);
        }
    }

    pub(super) fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.pieces(offset, bytes.len())
            .try_for_each(|it| it.memory().write(it.within, &bytes[it.done..][..it.len]))
    }
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("List").field("parts", &self.parts.len()).field("len", &self.len()).finish()
    }
}

/// Parts that a send or a write carries back to back. Clones share the list, so keep it to post again.
///
/// ```
/// use weftline::{Gather, Memory, Payload};
///
/// let body = Memory::new(vec![7; 4096]);
/// let message = Gather::new([Payload::from(b"head".to_vec()), body.slice(0..100)?.into()])?;
/// assert_eq!(message.len(), 104);
/// # Ok::<(), weftline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gather(pub(super) Arc<List>);

impl Gather {
    /// A list of at most 65,536 parts on the host, of any kind but a list. It keeps them until its last
    /// clone and operation have ended: no completion gives one back.
    pub fn new(parts: impl IntoIterator<Item = impl Into<Payload>>) -> Result<Self> {
        List::new(parts.into_iter().map(Into::into), false).map(Self)
    }

    /// The bytes of all of its parts.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Parts that a receive or a read fills in turn. Clones share the list, so keep it to post again.
#[derive(Clone, Debug)]
pub struct Scatter(pub(super) Arc<List>);

impl Scatter {
    /// A list of at most 65,536 parts on the host.
    pub fn new(parts: impl IntoIterator<Item = Memory>) -> Result<Self> {
        List::new(parts.into_iter().map(Into::into), true).map(Self)
    }

    /// The bytes of all of its parts.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
