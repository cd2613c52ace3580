//! A context says what it is waiting for: when asked, and in the log when it has waited long.

use crate::harness::*;

suite! {
    every_fabric: [
        the_report_shows_a_receive_on_the_wrong_tag,
        the_report_shows_a_receive_on_the_wrong_context,
        contexts_that_all_connect_at_once_have_one_link_a_pair,
    ],
    without_devices: [
        the_report_follows_a_link_through_its_life,
        the_report_shows_credit_and_the_oldest_operations,
        what_is_stuck_is_logged_once_with_its_likely_cause,
    ],
}

fn the_report_shows_a_receive_on_the_wrong_tag(fabric: Fabric) {
    let mut pair = Pair::new(fabric);
    let recv = pair.b.recv(Tag(41), vec![0; 8]).user(5).post().unwrap();
    for tag in [43, 42] {
        pair.send(Tag(tag), vec![1; 3]);
        pair.arrival(Tag(tag));
    }
    let _claim = pair.b.claim(Tag(43)).unwrap().unwrap();

    let report = pair.b.report();
    let [receive] = &report.receives.oldest[..] else { panic!("{report}") };
    assert_eq!((receive.request, receive.user, receive.filter), (recv, 5, Some(Tag(41).into())));
    let held = report.unmatched.oldest.iter();
    let held: Vec<_> = held.map(|it| (it.envelope.source, it.envelope.tag, it.claimed)).collect();
    let source = pair.to_a.context(0);
    assert_eq!(held, [(source, Some(Tag(43)), true), (source, Some(Tag(42)), false)]);
    assert_eq!((report.context, report.receives.count, report.unmatched.count), (0, 1, 2));
    assert_names(&report, &["Tag(41)", "Tag(42)", &pair.to_a.to_string()]);
}

fn the_report_shows_a_receive_on_the_wrong_context(fabric: Fabric) {
    let (receiver, sender) = (fabric.builder(B).contexts(2).open(), fabric.builder(A).open());
    let (receiver, sender) = (receiver.unwrap(), sender.unwrap());
    let to = sender.insert(&receiver.address()).unwrap();
    let mut all = open_all(&[&receiver, &sender]);
    all[1].recv(Tag(1), vec![0]).post().unwrap();
    all[2].inject(to, &[1]).tag(Tag(1)).post().unwrap();

    let report = all.doze_until("the sibling's message is reported", |all| {
        Some(all[1].report()).filter(|report| !report.unmatched_elsewhere.is_empty())
    });
    assert_eq!((report.context, report.receives.count, report.unmatched.count), (1, 1, 0));
    assert_eq!(report.unmatched_elsewhere, [(0, 1)]);
    assert_names(&report, &["Tag(1)", "context 0"]);
    assert_eq!(all[0].report().unmatched.oldest[0].envelope.tag, Some(Tag(1)));

    all[0].recv(Tag(1), vec![0]).post().unwrap();
    all.doze_until("it is no longer reported", |all| {
        all[1].report().unmatched_elsewhere.is_empty().then_some(())
    });
}

#[track_caller]
fn only_link(context: &mut Context) -> (LinkState, Option<Transport>, usize) {
    let report = context.report();
    let [link] = &report.links[..] else { panic!("{report}") };
    (link.state, link.transport, link.operations)
}

fn the_report_follows_a_link_through_its_life(fabric: Fabric) {
    let (mut a, b) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
    assert!(a.report().links.is_empty());
    let peer = a.endpoint().insert(&b.address()).unwrap();
    let send = a.send(peer, vec![1]).post().unwrap();
    a.doze_for(MOMENT);
    assert_eq!(only_link(&mut a), (LinkState::Connecting, None, 1));

    let mut both = vec![a, b.token(0).unwrap().open().unwrap()];
    both.finish(A, send);
    assert_eq!(only_link(&mut both[A]), (LinkState::Up, Some(fabric.transport()), 0));
    let link = &both[A].report().links[0];
    assert_eq!(link.target, peer.context(0));
    assert_names(&link.peer, &[&b.local_addr().to_string()]);

    let request = both[A].disconnect(peer).unwrap();
    assert_eq!(only_link(&mut both[A]).0, LinkState::Closing);
    both.finish(A, request);
    both.link_up(A, peer).unwrap();
    both.pop();
    // A lost link is listed only while it drains.
    both.doze_until("the link is gone", |a| a[A].report().links.is_empty().then_some(()));
}

fn the_report_shows_credit_and_the_oldest_operations(fabric: Fabric) {
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).holding_budget(0)).linked();
    let credit = pair.a.report().links[0].credit;
    assert_eq!((credit > 0, pair.b.report().links[0].granted), (true, credit));
    let sends: Vec<_> = (0..20)
        .map(|user| pair.a.send(pair.to_b, vec![1; 64]).level(Level::Match).user(user).post())
        .map(Result::unwrap)
        .collect();
    pair.until("all have arrived", |pair| pair.b.report().unmatched.count == 20);
    pair.doze_for(MOMENT * 3);

    let (ours, theirs) = (pair.a.report(), pair.b.report());
    assert!(theirs.links[0].held >= 20 * 64, "{theirs}");
    assert_eq!(ours.links[0].credit + theirs.links[0].held, credit, "{ours}{theirs}");
    assert_eq!((ours.operations.count, ours.links[0].operations), (20, 20));
    assert_eq!((ours.operations.oldest.len(), theirs.unmatched.oldest.len()), (16, 16));
    for (index, it) in ours.operations.oldest.iter().enumerate() {
        assert_eq!((it.request, it.kind, it.user), (sends[index], Kind::Send, index as u64));
        assert_eq!((it.target, it.len), (Some(pair.to_b.context(0)), 64));
        assert!(it.age >= MOMENT / 2 && it.age < PATIENCE, "{ours}");
        assert_names(&it.waits_for, &["receive"]);
    }

    sends.iter().for_each(|_| _ = pair.receive(Filter::untagged(), 64));
    pair.until("all have completed", |pair| pair.a.report().completions == 20);
    assert_eq!((pair.a.report().operations.count, pair.b.report().unmatched.count), (0, 0));
}

fn contexts_that_all_connect_at_once_have_one_link_a_pair(fabric: Fabric) {
    let count = fabric.scale(5, 3);
    let mut all: Vec<_> = (0..count).map(|side| open_one(fabric.builder(side))).collect();
    let mut sends = Vec::new();
    for (from, to) in
        (0..count * count).map(|it| (it / count, it % count)).filter(|it| it.0 != it.1)
    {
        let peer = all[from].endpoint().insert(&all[to].endpoint().address()).unwrap();
        sends.push((from, all[from].send(peer, vec![1]).level(Level::Delivery).post().unwrap()));
    }
    sends.into_iter().for_each(|(from, send)| _ = all.finish(from, send));
    for context in &mut all {
        let report = context.report();
        assert_eq!((report.links.len(), report.unmatched.count), (count - 1, count - 1));
        assert!(report.links.iter().all(|link| link.state == LinkState::Up), "{report}");
        assert!(context.take_event().is_none());
    }
}

fn what_is_stuck_is_logged_once_with_its_likely_cause(fabric: Fabric) {
    let timeout = fabric.short_timeout();
    let [a, b] = [A, B].map(|side| fabric.builder(side).timeout(timeout));
    let mut pair = Pair::open(a, b).linked();
    let stuck = |body: &mut dyn FnMut()| {
        let mut lines = warnings_during(body);
        lines.retain(|line| line.contains("has waited"));
        lines
    };
    // A receive that nothing has matched is only idle.
    pair.recv(Tag(41), LONG);
    let send = pair.send(Tag(42), vec![1; LONG]);
    pair.arrival(Tag(42));

    let mut lines = Vec::new();
    Vec::<Context>::new().doze_until("both sides have warned", |_| {
        lines.extend(stuck(&mut || pair.doze_for(MOMENT)));
        (lines.len() >= 2).then_some(())
    });
    lines.extend(stuck(&mut || pair.doze_for(timeout * 3 / 4)));
    assert_eq!(lines.len(), 2, "{lines:#?}");
    lines.iter().for_each(|line| assert_names(line, &["receive"]));
    assert!(lines.iter().any(|line| line.contains("Tag(42)")), "{lines:#?}");

    pair.receive(Tag(42), LONG);
    pair.finish(A, send);
}
