//! The framing of a TCP link's bytes. The simulator moves whole frames, so this is checked apart.

use weftline_transport::Inbox;
use weftline_transport::frame::{BadLength, MAX_LEN, PREFIX_LEN};

use crate::heap;
use crate::input::Input;

/// However a stream is cut, it gives the frames that reading it whole gives, or the same refusal.
pub(crate) fn stream(input: &mut Input) -> bool {
    let mut bytes = Vec::new();
    for _ in 0..input.below(8) {
        let len = input.pick(&[1, 1, 2, 3, 9, 17, 255, 256, 300, 4096, MAX_LEN, MAX_LEN + 1, 0]);
        bytes.extend((len as u16).to_le_bytes());
        bytes.extend((input.byte()..=u8::MAX).cycle().take(len));
    }
    input.damage(&mut bytes);
    let (expected, ending) = read_whole(&bytes);

    let (mut inbox, mut rest, mut seen) = (Inbox::default(), &bytes[..], 0);
    let fed = heap::within(3 * (PREFIX_LEN + MAX_LEN) as isize, || {
        while !rest.is_empty() {
            let len = rest.len().min(input.pick(&[1000, 1, 1, 2, 3, 256, MAX_LEN, usize::MAX]));
            let left = inbox.feed(&rest[..len], &mut (1 + input.below(4)), |frame| {
                assert_eq!(Some(&frame), expected.get(seen));
                seen += 1;
            })?;
            assert!(left < len, "no byte was taken");
            rest = &rest[len - left..];
        }
        Ok(())
    });
    assert_eq!((seen, fed), (expected.len(), ending));
    ending.is_ok()
}

fn read_whole(mut bytes: &[u8]) -> (Vec<&[u8]>, Result<(), BadLength>) {
    let mut frames = Vec::new();
    while let [low, high, rest @ ..] = bytes {
        let len = usize::from(*low) + 256 * usize::from(*high);
        if len == 0 || len > MAX_LEN {
            return (frames, Err(BadLength(len)));
        }
        let Some((frame, rest)) = rest.split_at_checked(len) else { break };
        frames.push(frame);
        bytes = rest;
    }
    (frames, Ok(()))
}
