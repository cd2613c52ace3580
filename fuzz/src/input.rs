//! Reads a fuzzer's bytes as choices. Once they run out, each choice is the first and tamest.

use arbitrary::Unstructured;

pub(crate) struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.0.arbitrary().unwrap_or_default()
    }

    pub(crate) fn word(&mut self) -> u64 {
        self.0.arbitrary().unwrap_or_default()
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0.choose_index(bound).unwrap_or_default()
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == chances - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Up to `most` raw bytes.
    pub(crate) fn bytes(&mut self, most: usize) -> Vec<u8> {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default().to_vec()
    }

    /// A length, an offset or a count: mostly small, else next to a power of two, else anything.
    pub(crate) fn number(&mut self) -> u64 {
        match self.below(8) {
            0..=2 => self.below(4) as u64,
            3 | 4 => 8 * u64::from(self.byte()),
            5 => (1_u64 << self.below(64)).wrapping_add_signed(self.pick(&[0, -1, 1, -8])),
            6 => u64::MAX - self.below(16) as u64,
            _ => self.word(),
        }
    }

    /// Now and then changes, inserts or cuts off some of `bytes`.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>) {
        while self.one_in(12) {
            let at = self.below(bytes.len() + 1);
            match self.below(3) {
                0 if at < bytes.len() => bytes[at] ^= self.byte(),
                1 => bytes.truncate(at),
                _ => _ = bytes.splice(at..at, self.bytes(8)),
            }
        }
    }

    /// Fills in one of `forms`: `#` is a number, and `*` a few characters that may cause trouble.
    pub(crate) fn text(&mut self, forms: &[&str]) -> String {
        const ODD: &[&str] = &["a", " ", "\n", "\x1b[2J", "\0", "\u{feff}", "é", "-", ",", ":"];
        let mut bytes = Vec::new();
        for byte in self.pick(forms).bytes() {
            match byte {
                b'#' => bytes.extend(self.number().to_string().bytes()),
                b'*' if self.one_in(4) => bytes.extend(self.bytes(300)),
                b'*' => (0..self.below(4)).for_each(|_| bytes.extend(self.pick(ODD).bytes())),
                _ => bytes.push(byte),
            }
        }
        self.damage(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
