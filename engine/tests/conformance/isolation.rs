//! What one link or one kind of traffic lacks does not hold up another.

use crate::harness::*;

suite! {
    every_fabric: [
        idle_links_leave_the_budget_to_a_link_that_needs_it,
        a_completed_long_write_lands_though_its_origin_is_dropped,
    ],
    with_rc: [native_accesses_pass_messages_that_the_target_has_not_polled],
}

fn idle_links_leave_the_budget_to_a_link_that_needs_it(fabric: Fabric) {
    const BUDGET: usize = MIB;
    let senders = fabric.builder(A).contexts(fabric.scale(24, 6)).open().unwrap();
    let receiver = fabric.builder(B).holding_budget(BUDGET).open().unwrap();
    let to = senders.insert(&receiver.address()).unwrap();
    let mut all = open_all(&[&receiver, &senders]);
    let last = all.len() - 1;
    for at in 1..last {
        for _ in 0..40 {
            let receive = all[0].recv(Tag(1), vec![0; EAGER_LIMIT]).post().unwrap();
            let post = |all: &mut Vec<Context>, it| all[at].send(to, it).tag(Tag(1)).post();
            all.insist(vec![1; EAGER_LIMIT], post);
            all.finish(0, receive);
        }
    }
    // Each of these is accepted, or `insist` gives up.
    for _ in 0..BUDGET / 4 / EAGER_LIMIT {
        all.insist(vec![2; EAGER_LIMIT], |all, it| all[last].send(to, it).tag(Tag(2)).post());
    }
    all.insist(vec![3], |all, it| all[last].send(to, it).tag(Tag(3)).post());
    let receive = all[0].recv(Tag(3), vec![0]).post().unwrap();
    assert_eq!(all.finish(0, receive).data(), [3]);
}

fn a_completed_long_write_lands_though_its_origin_is_dropped(fabric: Fabric) {
    let (mut pair, len) = (Pair::new(fabric), 16 * KIB);
    let (window, remote) = pair.attached(vec![0; len], Rights::WRITE);
    pair.write(remote, 0, pattern(1, len));
    let write = pair.a.write(remote, 0, pattern(2, len)).level(Level::Inject).post().unwrap();
    match fabric.link_kind() {
        // The buffer is what a lost packet is sent again from, so it is held until the target has polled.
        Some(LinkKind::Ud) => pair.finish(A, write),
        // And here the target copies from it.
        None if fabric == Fabric::Shm => pair.finish(A, write),
        _ => pair.a.finish(0, write),
    };
    let Pair { a, mut b, .. } = pair;
    drop(a);
    // Long enough for the control thread to report the loss before the target looks.
    sleep(MOMENT * 6);
    crate::rma::await_contents(&mut b, window.memory(), &pattern(2, len));
}

fn native_accesses_pass_messages_that_the_target_has_not_polled(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let (_window, remote) = pair.attached(vec![9], Rights::READ);
    // More packets than any link has wire credit for.
    for _ in 0..100 {
        pair.a.inject(pair.to_b, &[1]).post().unwrap();
        pair.a.poll();
    }
    let read = pair.a.read(remote, 0, vec![0]).post().unwrap();
    assert_eq!(pair.a.finish(0, read).data(), [9]);
    (0..100).for_each(|_| assert_eq!(pair.receive(Filter::untagged(), 1).data(), [1]));
}
