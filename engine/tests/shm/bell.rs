//! A context with many links leaves the quiet ones to its bell.

use crate::harness::*;

suite! {
    on_shared_memory: [quiet_links_are_woken_by_their_next_message],
}

/// More than a link stays watched for.
const QUIET_POLLS: usize = 10_000;

fn quiet_links_are_woken_by_their_next_message(fabric: Fabric) {
    // Above 64, links share bits of the bell. No sweep comes to hide a bell that was missed.
    const LINKS: usize = 70;
    let patient = |side| fabric.builder(side).timeout(Duration::from_secs(3600));
    let (mut hub, spokes) = (open_one(patient(B)), patient(A).contexts(LINKS).open().unwrap());
    let to_hub = spokes.insert(&hub.endpoint().address()).unwrap();
    let mut all = open_all(&[&spokes]);
    all.iter_mut().for_each(|spoke| spoke.start_connect(to_hub).unwrap());
    all.push(hub);
    for index in 0..LINKS {
        all[index].inject(to_hub, &[]).post().unwrap();
        let recv = all[LINKS].recv(Filter::untagged(), vec![]).post().unwrap();
        all.finish(LINKS, recv);
    }
    hub = all.pop().unwrap();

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
    let to_spoke = hub.endpoint().insert(&spokes.address()).unwrap().context(5);
    let mut both = vec![hub, all.swap_remove(5)];
    let send = both[0].send(to_spoke, pattern(0, MIB)).post().unwrap();
    let recv = both[1].recv(Filter::untagged(), vec![0; MIB]).post().unwrap();
    assert_bytes(both.finish(1, recv).data(), &pattern(0, MIB));
    both.finish(0, send);
}
