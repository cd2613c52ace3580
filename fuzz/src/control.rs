//! Control messages from a peer that has been admitted and has a link, on TCP or on verbs.

use weftline::sim::Forged;

use crate::input::Input;
use crate::messages::{HEARTBEAT, KINDS, TRADED, message, tickets};
use crate::scene::{Scene, play};

/// A message is obeyed or ends its session, and harms nothing else.
pub fn control(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    play(input.one_in(2), false, |scene| {
        let tickets = tickets(scene);
        scene.freeze(!input.one_in(4));
        let mut forged = false;
        while !input.is_empty() && !scene.lost {
            let mut forge = |kind, input: &mut Input, scene: &mut Scene| {
                let bytes = message(kind, input, scene, &tickets);
                let (from, to) = (&scene.rogue.host, &scene.victim.host);
                forged |= scene.sim.forge(from, to, Forged::Control, &bytes);
                scene.poll(16);
            };
            match input.below(8) {
                0 | 1 => scene.act(input),
                // Terms matter only if they were asked for, and are then used.
                2 | 3 => {
                    scene.attach();
                    scene.poll(2);
                    forge(TRADED, input, scene);
                    (0..4).for_each(|_| scene.post_any(input));
                }
                4..=6 => forge(HEARTBEAT + input.below(KINDS.len() - HEARTBEAT), input, scene),
                _ => forge(input.below(KINDS.len()), input, scene),
            }
        }
        scene.settle();
        forged && !scene.lost
    })
}
