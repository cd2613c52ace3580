//! The frames of the data path, as `docs/wire-format.md` lays them out, forged on a live link.

use weftline::sim::Forged;
use weftline_transport::frame::MAX_LEN;

use crate::input::Input;
use crate::scene::{LONG, Scene, WINDOW_LEN, Work, play};
use crate::stream::stream;

/// The fields of each kind of frame, a letter each. [`field`] has the letters.
const KINDS: &[(u8, &str)] = &[
    (1, "TIb"),
    (2, "ac"),
    (3, "TIwlwc"),
    (4, "owl"),
    (5, "o"),
    (6, "o"),
    (7, "klNb"),
    (8, "wkllN"),
    (9, "wkll"),
    (10, "ob"),
    (11, "o"),
    (12, "k"),
    (13, "k"),
    (14, "TIwb"),
    (15, ""),
    (16, "klxINb"),
    (17, "kn"),
    (18, ""),
    (19, "b"),
];

/// The kinds that may come at any time.
const UNASKED: &[u8] = &[1, 3, 7, 8, 9, 12, 14, 15, 16, 17, 19];

/// An operation, and kinds that may answer it. Out of turn, most of them just end the link.
const EXCHANGES: &[(Work, &[u8])] = &[
    (Work::Recv, &[1]),
    (Work::Recv, &[14]),
    (Work::Recv, &[3]),
    (Work::Recv, &[3, 5]),
    (Work::Recv, &[3, 19, 19, 19]),
    (Work::Recv, &[3, 19, 5]),
    (Work::Send, &[2]),
    (Work::Send, &[6]),
    (Work::Send, &[4, 6]),
    (Work::Read, &[10]),
    (Work::Read, &[11]),
    (Work::Read, &[12, 10]),
    (Work::Write, &[2]),
    (Work::Write, &[6]),
    (Work::Atomic, &[10]),
    (Work::Flush, &[2]),
    (Work::End, &[13]),
    (Work::End, &[18, 18]),
];

/// A frame is served or ends its link, and harms nothing else. One input in eight is a byte stream.
pub fn frames(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    if input.one_in(8) {
        return stream(input);
    }
    play(false, false, |scene| {
        scene.freeze(!input.one_in(4));
        let mut forged = false;
        while !input.is_empty() && !scene.lost {
            match input.below(4) {
                0 => scene.act(input),
                1 => forged |= forge(input.pick(UNASKED), input, scene),
                2 if input.one_in(2) => forged |= forge(input.below(32) as u8, input, scene),
                _ => {
                    let (work, answers) = input.pick(EXCHANGES);
                    scene.post(work, input);
                    scene.poll(4);
                    answers.iter().for_each(|&kind| forged |= forge(kind, input, scene));
                }
            }
        }
        scene.settle();
        forged && !scene.lost
    })
}

/// Sends a frame of this kind, now and then many times over. Returns whether there was a link.
fn forge(kind: u8, input: &mut Input, scene: &mut Scene) -> bool {
    let (frame, from, to) = (frame(kind, input, scene), &scene.rogue.host, &scene.victim.host);
    let times = if input.one_in(16) { 40 } else { 1 };
    let sent = (0..times).all(|_| scene.sim.forge(from, to, Forged::Frame, &frame));
    scene.poll(input.pick(&[16, 16, 4, 0]));
    sent
}

fn frame(kind: u8, input: &mut Input, scene: &Scene) -> Vec<u8> {
    let fields = KINDS.iter().find(|it| it.0 == kind).map_or("r", |it| it.1);
    let mut bytes = vec![kind | input.byte() & 0xe0];
    fields.chars().for_each(|letter| field(letter, input, scene, &mut bytes));
    input.damage(&mut bytes);
    bytes.resize(bytes.len().clamp(1, MAX_LEN), 0);
    bytes
}

fn field(letter: char, input: &mut Input, scene: &Scene, bytes: &mut Vec<u8>) {
    let first = bytes[0];
    match letter {
        // A capital is there only if its bit is set.
        'T' | 'N' if first & 0x20 == 0 => {}
        'I' if first & 0x40 == 0 => {}
        'T' | 'I' | 'w' => bytes.extend(input.number().to_le_bytes()),
        'N' | 'n' => note(input, bytes),
        'o' => bytes.extend(scene.name(input).to_le_bytes()),
        'k' => bytes.extend(scene.key(input).to_le_bytes()),
        'l' => bytes.extend(length(input).to_le_bytes()),
        // A count of frames, which starts just short of its wrap, and any other 32 bits.
        'a' => bytes.extend((input.number() as u32).wrapping_sub(16).to_le_bytes()),
        'c' => bytes.extend((input.number() as u32).to_le_bytes()),
        // What an atomic compares with, and its code.
        'x' => {
            let operation = input.below(8) as u8;
            bytes.extend(if operation == 7 { input.number() } else { 0 }.to_le_bytes());
            bytes.push(operation | (input.below(6) as u8) << 4);
        }
        // A payload, and raw bytes.
        'b' => {
            let len = input.pick(&[8, 8, 8, 0, 1, 4, 64, 8192, 8193]);
            bytes.resize(bytes.len() + len, input.byte());
        }
        'r' => bytes.extend(input.bytes(64)),
        _ => unreachable!("there is no field {letter:?}"),
    }
}

/// A length or an offset.
fn length(input: &mut Input) -> u64 {
    let likely = [8, 0, 64, LONG, WINDOW_LEN - 8, WINDOW_LEN];
    if input.one_in(4) { input.number() } else { input.pick(&likely) as u64 }
}

fn note(input: &mut Input, bytes: &mut Vec<u8>) {
    let first = input.below(3) as u8 | input.pick(&[4, 0, 8, 12, 24, 28]);
    bytes.push(first);
    bytes.extend(length(input).to_le_bytes());
    if first & 4 != 0 {
        bytes.extend((input.number() as u32).to_le_bytes());
    }
    for _ in 0..(first >> 3).count_ones() {
        bytes.extend(length(input).to_le_bytes());
    }
}
