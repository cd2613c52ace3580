//! A peer that overwrites all the memory that it shares: both rings of its link, and both bells.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::harness::*;
use crate::side::{Side, mappings};

suite! {
    on_shared_memory: [a_peer_that_scribbles_harms_no_other_link],
}

/// The layout of a ring, from `docs/wire-format.md`.
const LINE: usize = 64;
const RECORDS: usize = 8 * LINE;

/// Noise alone almost never passes for a record, so with `forge` each line starts with a header that does.
fn scribble(seed: usize, forge: bool) {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    for (range, _) in mappings().into_iter().filter(|(_, writable)| *writable) {
        for address in range.clone().step_by(8) {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            let word = match (address - range.start).checked_sub(RECORDS) {
                Some(position) if forge && position.is_multiple_of(LINE) => {
                    let (kind, len) = (state % 4, [32, 56, state >> 56, state >> 48]);
                    1 << 63 | ((position / LINE) as u64) << 24 | kind << 16 | len[seed / 2 % 4]
                }
                // Small numbers pass for lengths and kinds.
                _ if seed.is_multiple_of(3) => state & 0x0007_0007_0f00_000f,
                _ => state,
            };
            let place = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: the word is in a writable mapping, which stays while its context is not polled.
            unsafe { AtomicU64::from_ptr(place) }.store(word, Ordering::Relaxed);
        }
    }
}

fn a_peer_that_scribbles_harms_no_other_link(fabric: Fabric) {
    let program = Program::new(|parent| {
        let seed: usize = parent.hear();
        let mut side = Side::meet(fabric.builder(B), parent);
        side.context.send(side.peer, vec![1; MIB]).tag(Tag(7)).post().unwrap();
        side.keep_step(parent);
        parent.expect("scribble");
        for round in 0.. {
            scribble(seed + 24 * round, seed % 2 == 1);
            if round == 0 {
                parent.say("scribbled");
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let mut pair = Pair::new(fabric).linked();
    for seed in 0..12 {
        let mut child = program.start();
        child.channel.say(seed);
        child.channel.say(pair.b.endpoint().address());
        let peer = pair.b.endpoint().insert(&child.channel.hear()).unwrap();
        for _ in 0..2 {
            child.channel.say("step");
            pair.until_some("the child catches up", |_| child.channel.try_hear());
        }
        pair.arrival(Filter::tagged(Tag(7)).source(peer));
        let mut pending = vec![
            pair.b.recv(Filter::tagged(Tag(7)).source(peer), vec![0; MIB]).post(),
            pair.b.recv(Filter::untagged().source(peer), vec![0; 8]).post(),
            pair.b.send(peer, vec![1; MIB]).post(),
        ];
        child.channel.say("scribble");
        child.channel.expect("scribbled");

        for len in [8, EAGER_LIMIT, LONG].repeat(4) {
            pending.push(pair.b.send(peer, vec![1; len]).post());
            pair.assert_carries(len);
        }
        assert!(!child.has_ended(), "the scribbler died, with seed {seed}");
        drop(child);
        let ends = pending.into_iter().flatten().map(|request| pair.outcome(B, request).result);
        let errors: Vec<_> = ends.filter_map(Result::err).collect();
        assert!(!errors.is_empty(), "nothing can have matched the long send");
        errors.iter().for_each(assert_lost);
        pair.assert_carries(LONG);
    }
}
