//! How frames share a packet or a byte stream: each follows its length, as two little-endian bytes.

/// The longest frame: 8 KiB of payload, and room for the protocol's headers.
pub const MAX_LEN: usize = 8192 + 126;

/// The bytes that precede each frame.
pub const PREFIX_LEN: usize = 2;

/// What a link's count of frames starts at. It wraps at once, so that every link shows that it can.
pub const COUNT_START: u32 = u32::MAX - 15;

/// The length in a prefix was zero or above [`MAX_LEN`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadLength(pub usize);

impl std::fmt::Display for BadLength {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the peer sent a frame of {} bytes, outside 1 to {MAX_LEN}", self.0)
    }
}

impl std::error::Error for BadLength {}

/// Writes the prefix at the start of `space`, and returns the `len` bytes after it.
#[inline(always)]
pub fn begin(space: &mut [u8], len: usize) -> &mut [u8] {
    debug_assert!((1..=MAX_LEN).contains(&len));
    let (prefix, frame) = space[..PREFIX_LEN + len].split_at_mut(PREFIX_LEN);
    prefix.copy_from_slice(&(len as u16).to_le_bytes());
    frame
}

/// The length that the prefix at the start of `bytes` gives, once both of its bytes are there.
#[inline]
pub fn announced_len(bytes: &[u8]) -> Result<Option<usize>, BadLength> {
    let Some(prefix) = bytes.first_chunk() else { return Ok(None) };
    match usize::from(u16::from_le_bytes(*prefix)) {
        len @ 1..=MAX_LEN => Ok(Some(len)),
        len => Err(BadLength(len)),
    }
}

/// Hands whole frames in `bytes` to `deliver`, for as long as it asks for more, and returns the rest.
#[inline]
pub fn split(mut bytes: &[u8], mut deliver: impl FnMut(&[u8]) -> bool) -> Result<&[u8], BadLength> {
    while let Some(len) = announced_len(bytes)? {
        let Some((frame, rest)) = bytes[PREFIX_LEN..].split_at_checked(len) else { break };
        bytes = rest;
        if !deliver(frame) {
            break;
        }
    }
    Ok(bytes)
}

/// Hands all the frames in `bytes` to `deliver`. Returns how many, unless they are not all whole.
#[inline(always)]
pub fn split_all(mut bytes: &[u8], mut deliver: impl FnMut(&[u8])) -> Option<usize> {
    let mut count = 0;
    while !bytes.is_empty() {
        let (prefix, rest) = bytes.split_first_chunk()?;
        let len = usize::from(u16::from_le_bytes(*prefix));
        let (frame, rest) = rest.split_at_checked(len).filter(|_| (1..=MAX_LEN).contains(&len))?;
        deliver(frame);
        (bytes, count) = (rest, count + 1);
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn split_delivers_whole_frames_and_returns_the_rest() {
        let mut bytes = [0; 11];
        begin(&mut bytes, 3).copy_from_slice(b"abc");
        begin(&mut bytes[5..], 4).copy_from_slice(b"defg");
        let mut frames = Vec::new();
        let rest = split(&bytes[..9], |frame| {
            frames.push(frame.to_vec());
            true
        })
        .unwrap();
        assert_eq!(frames, [b"abc"]);
        assert_eq!(rest, b"\x04\0de");
    }

    #[test]
    fn empty_and_huge_frames_are_refused() {
        assert_eq!(split(&[0, 0], |_| true), Err(BadLength(0)));
        assert_eq!(split(&[255, 255], |_| true), Err(BadLength(65535)));
    }
}
