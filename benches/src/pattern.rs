//! The bytes of `--verify`, which differ with the side, thread, size, iteration and offset; and
//! those of `--touch`, which are as cheap to write and read as bytes can be.

/// The odd constant of SplitMix64.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The patterns that one thread of one side writes, at one size.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    /// `None` between ranks.
    thread: Option<usize>,
    size: usize,
    seed: u64,
    /// Whether it is a plain fill, which is summed and not checked.
    is_plain: bool,
}

impl Pattern {
    pub fn new(from_client: bool, thread: usize, size: usize) -> Self {
        let seed = mix(mix((thread as u64) << 1 | u64::from(from_client)) ^ size as u64);
        Self { thread: Some(thread), size, seed, is_plain: false }
    }

    /// Those that one rank sends to another.
    pub fn between(from: usize, to: usize, size: usize) -> Self {
        let seed = mix(mix(mix(from as u64) ^ to as u64) ^ size as u64);
        Self { thread: None, size, seed, is_plain: false }
    }

    /// Those of `--touch`.
    pub fn plain(size: usize) -> Self {
        Self { thread: None, size, seed: 0, is_plain: true }
    }

    /// Fills `bytes` with the start of the pattern of `iteration`.
    pub fn fill(&self, iteration: u64, bytes: &mut [u8]) {
        if self.is_plain {
            return bytes.fill(iteration as u8);
        }
        let mut words = self.words(iteration);
        let (whole, rest) = bytes.as_chunks_mut();
        whole.iter_mut().for_each(|chunk| *chunk = words());
        rest.copy_from_slice(&words()[..rest.len()]);
    }

    /// The first eight bytes of the pattern of `iteration`, as a number.
    pub fn word(&self, iteration: u64) -> u64 {
        u64::from_ne_bytes(self.words(iteration)())
    }

    /// Checks every byte, and names the first that is wrong. A plain fill is only read.
    pub fn check(&self, iteration: u64, bytes: &[u8]) -> anyhow::Result<()> {
        if self.is_plain {
            std::hint::black_box(sum(bytes));
            return Ok(());
        }
        let mut words = self.words(iteration);
        let (whole, rest) = bytes.as_chunks();
        for (index, chunk) in whole.iter().enumerate() {
            let expected = words();
            if *chunk != expected {
                return self.compare(iteration, index * 8, chunk, expected);
            }
        }
        self.compare(iteration, whole.len() * 8, rest, words())
    }

    fn compare(&self, iteration: u64, at: usize, found: &[u8], due: [u8; 8]) -> anyhow::Result<()> {
        let Some(index) = found.iter().zip(due).position(|(&found, due)| found != due) else {
            return Ok(());
        };
        anyhow::bail!(
            "verification failed on {}iteration {iteration}: byte {} of {} is {:#04x}, \
             not {:#04x}",
            self.thread.map_or(String::new(), |thread| format!("thread {thread}, ")),
            at + index,
            self.size,
            found[index],
            due[index]
        )
    }

    fn words(&self, iteration: u64) -> impl FnMut() -> [u8; 8] {
        let mut state = mix(self.seed ^ iteration);
        move || {
            state = state.wrapping_add(STRIDE);
            (state ^ state >> 32).to_le_bytes()
        }
    }
}

/// The wrapping sum of the whole words, and of the bytes that are left.
fn sum(bytes: &[u8]) -> u64 {
    let (whole, rest) = bytes.as_chunks();
    let words = whole.iter().map(|&chunk| u64::from_ne_bytes(chunk));
    words.chain(rest.iter().map(|&byte| byte.into())).fold(0, u64::wrapping_add)
}

fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(STRIDE);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pattern: Pattern, iteration: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(iteration, &mut bytes);
        bytes
    }

    #[test]
    fn any_flipped_byte_is_caught_and_named() {
        for size in [1, 2, 8, 13, 64, 101] {
            let pattern = Pattern::new(true, 0, size);
            assert!(pattern.check(5, &filled(pattern, 5, size)).is_ok());
            for offset in 0..size {
                let mut bytes = filled(pattern, 5, size);
                bytes[offset] ^= 0x10;
                let text = pattern.check(5, &bytes).unwrap_err().to_string();
                assert!(text.contains(&format!("byte {offset} of {size}")), "{text}");
            }
        }
    }

    #[test]
    fn touching_writes_and_reads_every_byte() {
        assert_eq!(sum(&filled(Pattern::plain(19), 257, 19)), 2 * 0x0101_0101_0101_0101 + 3);
    }

    #[test]
    fn a_stale_pattern_is_caught() {
        let pattern = Pattern::new(true, 0, 4);
        for age in 1..=600 {
            assert!(pattern.check(600, &filled(pattern, 600 - age, 4)).is_err(), "{age}");
        }
    }

    #[test]
    fn another_sides_threads_or_sizes_pattern_is_caught() {
        let pattern = Pattern::new(true, 0, 8);
        for (from_client, thread, size) in [(false, 0, 8), (true, 1, 8), (true, 0, 16)] {
            let other = filled(Pattern::new(from_client, thread, size), 0, 8);
            assert!(pattern.check(0, &other).is_err());
        }
    }

    #[test]
    fn swapped_pages_are_caught() {
        let pattern = Pattern::new(true, 0, 8192);
        let mut bytes = filled(pattern, 0, 8192);
        bytes.rotate_left(4096);
        assert!(pattern.check(0, &bytes).is_err());
    }
}
