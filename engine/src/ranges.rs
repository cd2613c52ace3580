//! The parts of a window that one read or write touches.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, Result};

const MOST_RANGES: usize = 1 << 16;

#[derive(Clone, Debug)]
enum Shape {
    Whole { offset: u64 },
    Strided { offset: u64, len: usize, stride: u64, count: usize },
    List(Arc<[Range<u64>]>),
}

/// Where in a window an access goes: one range, a stride or a list of at most 65,536 ranges. The
/// local buffer holds their bytes back to back.
///
/// A bare offset converts to one range, as long as the buffer.
#[derive(Clone, Debug)]
pub struct Ranges(Shape);

impl Ranges {
    /// `count` ranges of `len` bytes. The first is at `offset`, and each starts `stride` bytes after
    /// the start of the one before.
    pub fn strided(offset: u64, len: usize, stride: u64, count: usize) -> Self {
        Self(Shape::Strided { offset, len, stride, count })
    }

    /// These ranges, in this order. Clones share the list, so keep it to post again.
    pub fn list(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self(Shape::List(ranges.into_iter().collect()))
    }

    /// Its offset, if it is one range as long as the buffer.
    #[inline(always)]
    pub(crate) fn offset(&self) -> Option<usize> {
        if let Shape::Whole { offset } = self.0 { offset.try_into().ok() } else { None }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        match &self.0 {
            Shape::Whole { .. } => 1,
            Shape::Strided { count, .. } => *count,
            Shape::List(ranges) => ranges.len(),
        }
    }

    /// The offset and length of one range, for a buffer of `total` bytes that has been
    /// [checked](Self::check). An offset that overflows is one that no window has.
    #[inline]
    pub(crate) fn get(&self, index: usize, total: usize) -> (u64, usize) {
        match self.0 {
            Shape::Whole { offset } => (offset, total),
            Shape::Strided { offset, len, stride, .. } => {
                (offset.saturating_add(stride.saturating_mul(index as u64)), len)
            }
            Shape::List(ref ranges) => {
                (ranges[index].start, (ranges[index].end - ranges[index].start) as usize)
            }
        }
    }

    #[inline]
    pub(crate) fn iter(&self, total: usize) -> impl Iterator<Item = (u64, usize)> {
        (0..self.count()).map(move |index| self.get(index, total))
    }

    /// Checks that the ranges add up to a buffer of `total` bytes.
    #[inline]
    pub(crate) fn check(&self, total: usize) -> Result<()> {
        let sum = match &self.0 {
            Shape::Whole { .. } => return Ok(()),
            _ if !(1..=MOST_RANGES).contains(&self.count()) => {
                let count = self.count();
                return Err(Error::invalid(format!(
                    "an access takes 1 to {MOST_RANGES} ranges, not {count}"
                )));
            }
            Shape::Strided { len, count, .. } => (*len as u64).checked_mul(*count as u64),
            Shape::List(ranges) => ranges
                .iter()
                .try_fold(0_u64, |sum, range| sum.checked_add(range.end.checked_sub(range.start)?)),
        };
        match sum {
            Some(sum) if sum == total as u64 => Ok(()),
            Some(sum) => Err(Error::invalid(format!(
                "the ranges have {sum} bytes but the buffer has {total}"
            ))),
            None => Err(Error::invalid(
                "a range ends before it starts, or the ranges' lengths overflow",
            )),
        }
    }
}

impl From<u64> for Ranges {
    #[inline]
    fn from(offset: u64) -> Self {
        Self(Shape::Whole { offset })
    }
}

impl From<&Ranges> for Ranges {
    #[inline]
    fn from(ranges: &Ranges) -> Self {
        ranges.clone()
    }
}
