//! A context with many links leaves the quiet ones to its bell.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::harness::*;
use crate::side::mappings;

suite! {
    on_shared_memory: [
        quiet_links_are_woken_by_their_next_message,
        a_bell_that_a_peer_has_wiped_only_delays,
    ],
}

/// More than a link stays watched for.
const QUIET_POLLS: usize = 10_000;

/// A hub, contexts of one endpoint that each have a link to it, and their handle for it.
fn star(fabric: Fabric, links: usize, timeout: Duration) -> (Context, Vec<Context>, Peer) {
    let builder = |side| fabric.builder(side).timeout(timeout);
    let (hub, spokes) = (open_one(builder(B)), builder(A).contexts(links).open().unwrap());
    let to_hub = spokes.insert(&hub.endpoint().address()).unwrap();
    let mut all = open_all(&[&spokes]);
    all.iter_mut().for_each(|spoke| spoke.start_connect(to_hub).unwrap());
    all.push(hub);
    for index in 0..links {
        all[index].inject(to_hub, &[]).post().unwrap();
        let recv = all[links].recv(Filter::untagged(), vec![]).post().unwrap();
        all.finish(links, recv);
    }
    (all.pop().unwrap(), all, to_hub)
}

fn quiet_links_are_woken_by_their_next_message(fabric: Fabric) {
    // Above 64, links share bits of the bell. No sweep comes to hide a bell that was missed.
    const LINKS: usize = 70;
    let (mut hub, mut all, to_hub) = star(fabric, LINKS, Duration::from_secs(3600));
    let everyone: Vec<_> = (0..LINKS).collect();
    for senders in [&[0][..], &[LINKS - 1], &[1, 65], &everyone, &[3]] {
        (0..QUIET_POLLS).for_each(|_| _ = hub.poll());
        for &index in senders {
            all[index].inject(to_hub, &[index as u8]).tag(Tag(index as u64)).post().unwrap();
            all[index].submit();
        }
        // A poll takes up to 64 frames.
        (0..3).for_each(|_| _ = hub.poll());
        for &index in senders {
            let recv = hub.recv(Tag(index as u64), vec![0]).post().unwrap();
            assert_eq!(hub.take_request(recv).expect("the bell was heard").data(), [index as u8]);
        }
    }

    // A link that is left alone still carries what the hub starts.
    (0..QUIET_POLLS).for_each(|_| _ = hub.poll());
    let to_spoke = hub.endpoint().insert(&all[5].endpoint().address()).unwrap().context(5);
    let mut both = vec![hub, all.swap_remove(5)];
    let send = both[0].send(to_spoke, pattern(0, MIB)).post().unwrap();
    let recv = both[1].recv(Filter::untagged(), vec![0; MIB]).post().unwrap();
    assert_bytes(both.finish(1, recv).data(), &pattern(0, MIB));
    both.finish(0, send);
}

fn a_bell_that_a_peer_has_wiped_only_delays(fabric: Fabric) {
    alone(|| {
        let (mut hub, mut spokes, to_hub) = star(fabric, 12, Duration::from_secs(4));
        (0..QUIET_POLLS).for_each(|_| _ = hub.poll());
        for spoke in &mut spokes {
            spoke.inject(to_hub, b"late").post().unwrap();
            spoke.submit();
        }
        // A bell is the only file of less than a ring's length that is mapped here.
        let bells = mappings().into_iter().filter(|(range, _)| range.len() <= 64 * KIB);
        let wipe = |address| {
            // SAFETY: the word starts a writable mapping, which the contexts hold.
            let bell =
                unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address)) };
            bell.swap(0, Ordering::Relaxed)
        };
        assert!(bells.map(|(range, _)| wipe(range.start)).max() > Some(0), "no bell was rung");
        for _ in &spokes {
            let recv = hub.recv(Filter::untagged(), vec![0; 4]).post().unwrap();
            assert_eq!(hub.finish(0, recv).data(), b"late");
        }
    });
}
