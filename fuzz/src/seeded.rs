//! Runs each body on seeded inputs: random ones, and mutations of the latest that was accepted.
//! `WEFT_TEST_SEED` picks another seed.

use fastrand::Rng;

fn run(target: &str, body: fn(&[u8]) -> bool, cases: usize) {
    let seed = std::env::var("WEFT_TEST_SEED")
        .map_or(1, |seed| seed.parse().expect("WEFT_TEST_SEED must be a number"));
    let (mut rng, mut latest, mut accepted) = (Rng::with_seed(seed), Vec::new(), 0);
    for case in 0..cases {
        let bytes = if case % 3 == 2 { mutate(&mut rng, &latest) } else { fresh(&mut rng) };
        match std::panic::catch_unwind(|| body(&bytes)) {
            Ok(true) => (latest, accepted) = (bytes, accepted + 1),
            Ok(false) => {}
            Err(_) => panic!("{target} failed at case {case} of WEFT_TEST_SEED={seed}: {bytes:?}"),
        }
    }
    // A grammar that has fallen behind its format would be refused at the first byte, and pass.
    assert!(
        (cases / 10..cases * 9 / 10).contains(&accepted),
        "{target} accepted {accepted} of {cases} inputs; bring its grammar up to date"
    );
}

fn fresh(rng: &mut Rng) -> Vec<u8> {
    let most = 16 << rng.u32(..6);
    (0..rng.usize(..most)).map(|_| rng.u8(..)).collect()
}

fn mutate(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(..=bytes.len().min(3)) {
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
    }
    bytes.extend(fresh(rng).iter().take(32));
    bytes
}

#[test]
fn forged_frames_harm_only_their_own_link() {
    run("frames", crate::frames, 600);
}

#[test]
fn forged_control_messages_harm_only_their_own_session() {
    run("control", crate::control, 300);
}

#[test]
fn forged_packets_harm_only_the_link_that_they_name() {
    run("packets", crate::packets, 1000);
}

#[test]
fn forged_records_harm_only_their_own_link() {
    run("rings", crate::rings, 1000);
}

#[test]
fn a_stranger_disturbs_nobody() {
    run("handshake", crate::handshake, 300);
}

#[test]
fn names_are_refused_or_survive_a_round_trip() {
    run("names", crate::names, 4000);
}

#[test]
fn any_host_files_describe_a_consistent_machine() {
    run("host_files", crate::host_files, 2000);
}
