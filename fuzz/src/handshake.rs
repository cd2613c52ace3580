//! What a stranger sends to a listener. One that admits anyone goes on to read its control messages.

use crate::input::Input;
use crate::messages::{
    HEARTBEAT, HELLO, KINDS, LANE, LINK, PREAMBLE, PROOF, READY, TRANSPORTS, message, tickets,
};
use crate::scene::{Scene, play};

/// The messages that a stranger starts with.
const OPENINGS: &[&[usize]] = &[
    &[HELLO, PROOF],
    &[HELLO, PROOF, TRANSPORTS],
    &[HELLO, PROOF, TRANSPORTS, LINK],
    &[HELLO, PROOF, TRANSPORTS, LINK, READY],
    &[HELLO],
    &[LANE],
    &[],
];

/// A stranger disturbs nobody, and is admitted only by an endpoint that admits anyone.
pub fn handshake(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let (rdma, admit_anyone) = (input.one_in(2), !input.one_in(4));
    play(rdma, admit_anyone, |scene| {
        let (tickets, from) = (tickets(scene), scene.sim.host());
        let listener = scene.victim.context.endpoint().local_addr();
        let first = next_handle(scene, "first:1");
        for _ in 0..=input.below(3) {
            let mut bytes = if input.one_in(16) { input.bytes(600) } else { PREAMBLE.to_vec() };
            let mut kinds = input.pick(OPENINGS).to_vec();
            for _ in 0..input.below(6) {
                let least = input.pick(&[HEARTBEAT, HEARTBEAT, HEARTBEAT, HELLO]);
                kinds.push(least + input.below(KINDS.len() - least));
            }
            kinds.into_iter().for_each(|kind| bytes.extend(message(kind, input, scene, &tickets)));
            input.damage(&mut bytes);
            scene.sim.stranger(&from, listener, &bytes);
            scene.poll(input.pick(&[32, 0]));
        }
        scene.settle();
        let admitted = next_handle(scene, "last:1") > first + 1;
        assert!(admit_anyone || !admitted, "a stranger was admitted with no proof");
        assert!(admit_anyone || !scene.lost, "a stranger broke another's link");
        from.kill();
        admitted
    })
}

/// The number of a new peer handle, for a name that is never dialled. Admitting a peer uses one up.
fn next_handle(scene: &Scene, name: &str) -> u32 {
    let peer = scene.victim.context.endpoint().insert_host(name).unwrap().to_string();
    peer.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
}
