//! A flush or an event depends on what came before it, and on nothing that came after.

use crate::harness::*;

suite! {
    also_on_mapped_windows,
    every_fabric: [
        an_event_is_not_starved_by_later_messages,
        a_flush_after_a_matched_send_needs_nothing_more_of_the_peer,
    ],
    with_rc: [a_flush_of_writes_does_not_wait_for_a_later_send],
}

fn an_event_is_not_starved_by_later_messages(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).holding_budget(0)).linked();
    // The key is not traded yet, so the write cannot know that it will need credit.
    let (_window, remote) = pair.window(vec![0], Rights::WRITE);
    let write = pair.a.write(remote, 0, vec![1]).immediate(7).post().unwrap();
    let sent = (0..).take_while(|&n| pair.a.inject(pair.to_b, &[]).immediate(n).post().is_ok());
    let sent = sent.count() as u64;

    pair.finish(A, write);
    assert_eq!(pair.until_some("the event comes", |pair| pair.b.take_rx()).immediate, Some(7));
    (0..sent).for_each(|n| assert_eq!(pair.receive(Filter::untagged(), 0).immediate, Some(n)));
}

fn a_flush_after_a_matched_send_needs_nothing_more_of_the_peer(fabric: Fabric) {
    for len in [1, LONG] {
        let mut pair = Pair::new(fabric).linked();
        let send = pair.a.send(pair.to_b, vec![1; len]).level(Level::Match).post().unwrap();
        pair.receive(Filter::untagged(), len);
        pair.finish(A, send);
        let Pair { mut a, b, to_b, .. } = pair;
        drop(b);
        a.until("the link is lost", |a| a.link(to_b).is_err());
        let flush = a.flush(to_b).unwrap();
        assert_eq!(a.finish(0, flush).kind, Kind::Flush);
    }
}

fn a_flush_of_writes_does_not_wait_for_a_later_send(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (window, remote) = pair.window(vec![0], Rights::WRITE);
    pair.a.write(remote, 0, vec![1]).post().unwrap();
    let flush = pair.a.flush(pair.to_b).unwrap();
    pair.a.inject(pair.to_b, &[2]).post().unwrap();
    // The target never polls.
    pair.a.finish(0, flush);
    assert_eq!(contents(window.memory()), [1]);
}
