//! Writes control messages, field by field, in the encoding of `engine/src/control/message.rs`.

use crate::input::Input;
use crate::scene::{Scene, WINDOW_LEN};

pub(crate) const PREAMBLE: &[u8] = b"WEFTLINE\x01\0";
pub(crate) const HELLO: usize = 0;
pub(crate) const PROOF: usize = 2;
pub(crate) const LANE: usize = 5;
pub(crate) const HEARTBEAT: usize = 6;
pub(crate) const TRANSPORTS: usize = 7;
pub(crate) const LINK: usize = 11;
pub(crate) const READY: usize = 12;
pub(crate) const TRADED: usize = 15;

/// The fields of each message, by its number. [`Writer::fields`] has the letters.
pub(crate) const KINDS: &[&str] = &[
    "g",
    "gw",
    "M?P?P",
    "M?P",
    "s",
    "tf",
    "*u",
    "uo*V*T!.!B",
    "ffQ",
    "ff",
    "ff!.",
    "t?tccu!Qf!.!O",
    "tf",
    "?ttsf",
    "thk",
    "th?W",
    "cc",
    "t!D",
    "!.",
    "cf",
];

/// The tickets that the two ends of a link have given each other, as they are encoded.
pub(crate) fn tickets(scene: &Scene) -> Vec<Vec<u8>> {
    let (rogue, victim) = (&scene.rogue.host, &scene.victim.host);
    let mut found = Vec::new();
    for bytes in [scene.sim.overheard(victim, rogue), scene.sim.overheard(rogue, victim)] {
        let mut rest = bytes.strip_prefix(PREAMBLE).expect("the preamble is up to date");
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((body, after)) = after.split_at_checked(u16::from_le_bytes(*len).into())
        {
            if usize::from(body[0]) == LINK {
                let last = body[1..].iter().position(|&byte| byte < 0x80).unwrap();
                found.push(body[1..last + 2].to_vec());
            }
            rest = after;
        }
    }
    assert!(found.len() >= 2, "a link's two offers were not overheard");
    found
}

/// A message of this kind behind its length, perhaps damaged.
pub(crate) fn message(
    kind: usize,
    input: &mut Input,
    scene: &Scene,
    tickets: &[Vec<u8>],
) -> Vec<u8> {
    let mut writer = Writer { input, scene, tickets, bytes: vec![kind as u8] };
    writer.fields(KINDS[kind]);
    let mut body = writer.bytes;
    input.damage(&mut body);
    let len = if input.one_in(64) { input.number() } else { body.len() as u64 };
    [&(len as u16).to_le_bytes()[..], &body].concat()
}

struct Writer<'a, 'b> {
    input: &'a mut Input<'b>,
    scene: &'a Scene,
    tickets: &'a [Vec<u8>],
    bytes: Vec<u8>,
}

impl Writer<'_, '_> {
    /// `?`, `!` and `*` make the next letter an `Option`, a `Result` and a `Vec`.
    fn fields(&mut self, mut letters: &str) {
        while let Some(first) = letters.chars().next() {
            let (field, rest) = letters.split_at(if "?!*".contains(first) { 2 } else { 1 });
            letters = rest;
            match (first, &field[1..]) {
                ('?', _) if self.input.one_in(3) => self.bytes.push(0),
                ('!', _) if self.input.one_in(3) => self.then(1, "s"),
                ('?', inner) => self.then(1, inner),
                ('!', inner) => self.then(0, inner),
                ('*', inner) => {
                    let count = self.input.pick(&[1, 1, 0, 2, 5]);
                    self.then(count, &inner.repeat(count.into()));
                }
                _ => self.field(first),
            }
        }
    }

    fn then(&mut self, byte: u8, letters: &str) {
        self.bytes.push(byte);
        self.fields(letters);
    }

    fn field(&mut self, letter: char) {
        let input = &mut *self.input;
        let number = match letter {
            // An introduction, a proof, a port's paths, one of its GIDs and a queue pair.
            'M' => return self.fields("wccpu?u"),
            'P' => return self.fields("gg"),
            'A' => return self.fields("*Gpmff"),
            'G' => return self.fields("beg"),
            'Q' => return self.fields("uugbbN"),
            // One of an endpoint's ports, and a context's device.
            'V' => return self.fields("!A"),
            'T' => return self.fields("?f"),
            // A UD queue pair.
            'D' => return self.fields("ugp"),
            // A window's terms, one of its regions, a chunk of its counters, and a place for a NIC.
            'W' => return self.fields("r*Rffffnf*C?p?Sf"),
            'R' => return self.fields("wl?Nbf"),
            'C' => return self.fields("uN"),
            'N' => return self.fields("wu"),
            // An endpoint's trial file, a ring and its bell, a place in a file, and a file.
            'B' => return self.fields("wH"),
            'O' => return self.fields("HH"),
            'S' => return self.fields("Hw"),
            'H' => return self.fields("uuw"),
            '.' => return,
            't' if !input.one_in(8) => {
                return self.bytes.extend(&self.tickets[input.below(self.tickets.len())]);
            }
            's' => {
                let text = input.text(&["*"]);
                self.varint(text.len() as u64);
                return self.bytes.extend(text.bytes());
            }
            // A nonce or a GID, and a byte.
            'g' => {
                let address = match self.scene.rogue.host.ip() {
                    std::net::IpAddr::V4(ip) if !input.one_in(4) => ip.to_ipv6_mapped().octets(),
                    _ => [input.byte(); 16],
                };
                return self.bytes.extend(address);
            }
            'b' => return self.bytes.push(input.number() as u8),
            // A round of choosing transports.
            'o' if !input.one_in(4) => input.below(3) as u64,
            // A flag, a context, a kind of GID, rights, an MTU, a length and a number of counters.
            'f' => input.below(2) as u64,
            'c' => input.pick(&[0, 1, 0, 1, 2, 1024, 65535]),
            'e' => input.pick(&[2, 1, 0]),
            'r' => input.pick(&[7, 7, 0, 1, 127]),
            'm' if !input.one_in(4) => 1024,
            'l' if !input.one_in(2) => WINDOW_LEN as u64,
            'n' if !input.one_in(2) => 2,
            'h' => self.scene.name(input),
            'k' => self.scene.key(input),
            // Any 16, 32 and 64 bits.
            'p' => input.number() & 0xffff,
            'u' | 'm' | 'n' | 'o' => input.number() & 0xffff_ffff,
            'w' | 'l' | 't' => input.number(),
            _ => unreachable!("there is no field {letter:?}"),
        };
        self.varint(number);
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }
}
