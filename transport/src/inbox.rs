//! Puts frames together again when the stream cuts them.

use crate::frame::{self, BadLength, MAX_LEN, PREFIX_LEN};

/// The start of a frame whose end has not arrived.
#[derive(Default)]
pub struct Inbox {
    partial: Vec<u8>,
}

impl Inbox {
    /// Whether it holds no part of a frame.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.partial.is_empty()
    }

    /// Delivers the frames that `bytes` completes, each out of `budget`. Whole frames are not copied.
    /// Returns how many bytes the budget did not reach, which must be fed again.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        budget: &mut usize,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<usize, BadLength> {
        let mut deliver = |frame: &[u8]| {
            deliver(frame);
            *budget = budget.saturating_sub(1);
            *budget > 0
        };
        while !self.partial.is_empty() && !bytes.is_empty() {
            let wanted = PREFIX_LEN + frame::announced_len(&self.partial)?.unwrap_or(0);
            let (head, rest) = bytes.split_at(bytes.len().min(wanted - self.partial.len()));
            self.partial.extend_from_slice(head);
            bytes = rest;
            if frame::split(&self.partial, &mut deliver)?.is_empty() {
                self.partial.clear();
            }
        }
        let rest = frame::split(bytes, deliver)?;
        if *budget == 0 || rest.is_empty() {
            return Ok(rest.len());
        }
        self.partial.reserve_exact(PREFIX_LEN + MAX_LEN);
        self.partial.extend_from_slice(rest);
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_every_cut_of_the_stream() {
        let frames: Vec<Vec<u8>> = [1, 2, 300, MAX_LEN, 7].map(|len| vec![len as u8; len]).into();
        let mut stream = Vec::new();
        for bytes in &frames {
            stream.extend((bytes.len() as u16).to_le_bytes());
            stream.extend(bytes);
        }
        for step in (1..40).chain([301, 4096, stream.len()]) {
            let (mut inbox, mut seen) = (Inbox::default(), Vec::new());
            for mut piece in stream.chunks(step) {
                while !piece.is_empty() {
                    let left = inbox
                        .feed(piece, &mut (1 + step % 3), |frame| seen.push(frame.to_vec()))
                        .unwrap();
                    piece = &piece[piece.len() - left..];
                }
            }
            assert_eq!(seen, frames, "pieces of {step}");
        }
    }

    #[test]
    fn a_huge_length_cut_in_two_is_refused() {
        let mut inbox = Inbox::default();
        inbox.feed(&[255], &mut 1, |_| ()).unwrap();
        assert_eq!(inbox.feed(&[255], &mut 1, |_| ()), Err(BadLength(65535)));
    }
}
