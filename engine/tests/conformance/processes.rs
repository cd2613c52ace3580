//! Peers in other processes, which can exit, be killed, be stopped and come back.

use std::net::SocketAddr;

use crate::harness::*;
use crate::rma::await_contents;

suite! {
    with_processes: [
        two_processes_exchange_messages,
        two_processes_read_and_write_each_others_memory,
        a_sender_may_exit_as_soon_as_its_last_transmit_completes,
        what_is_delivered_is_there_when_a_side_channel_says_so,
        a_killed_peer_fails_what_is_pending,
        a_peer_that_exits_fails_what_is_pending,
        a_stopped_peer_is_lost_after_the_timeout,
        a_receiver_that_resumes_after_its_timeout_never_succeeds_with_wrong_bytes,
        a_restarted_peer_is_a_new_peer,
    ],
}

/// One side of a test: its context, and the other side's window and handle.
struct Side {
    context: Context,
    peer: Peer,
    window: Window,
    key: WindowKey,
}

impl Side {
    /// Opens an endpoint with a window, and swaps its address and key for the other side's.
    fn meet(builder: Builder, seed: usize, channel: &mut Channel) -> Self {
        let mut context = open_one(builder);
        let window = context
            .window(&Memory::new(pattern(seed, LONG)), Rights::READ | Rights::WRITE)
            .unwrap();
        channel.say(context.endpoint().address());
        channel.say(window.key());
        let peer = context.endpoint().insert(&channel.hear()).unwrap();
        Self { context, peer, window, key: channel.hear() }
    }

    fn parent(builder: Builder, child: &mut Process, port: &Port) -> Self {
        child.channel.say(port.address());
        Self::meet(builder, A, &mut child.channel)
    }

    fn child(builder: Builder, parent: &mut Channel) -> Self {
        Self::meet(builder.listen(parent.hear::<SocketAddr>()), B, parent)
    }

    /// Polls until the other side has come to its own call of this.
    fn keep_step(&mut self, channel: &mut Channel) {
        channel.say("step");
        assert_eq!(
            self.context.until_some("the other process catches up", |_| channel.try_hear()),
            "step"
        );
    }

    fn send(&mut self, bytes: Vec<u8>) -> Request {
        self.context.insist(bytes, |context, buffer| context.send(self.peer, buffer).post())
    }

    fn recv(&mut self, len: usize) -> Request {
        self.context.recv(Filter::untagged().source(self.peer), vec![0; len]).post().unwrap()
    }

    fn attach(&mut self) -> RemoteWindow {
        let remote = self.context.attach(self.peer, &self.key).unwrap();
        self.context
            .until_some("the key is traded", |context| context.window_info(remote).unwrap());
        remote
    }
}

/// Runs `story` in this process and in a child.
fn on_both_sides(fabric: Fabric, story: impl Fn(&mut Side, usize, usize)) {
    let program = Program::new(|parent| {
        let mut side = Side::child(fabric.builder(B), parent);
        story(&mut side, B, A);
        side.keep_step(parent);
    });
    let (mut child, port) = (program.start(), Port::reserve());
    let mut side = Side::parent(fabric.builder(A), &mut child, &port);
    story(&mut side, A, B);
    side.keep_step(&mut child.channel);
    child.assert_succeeds();
}

fn two_processes_exchange_messages(fabric: Fabric) {
    on_both_sides(fabric, |side, ours, theirs| {
        for len in [0, 1, 600, EAGER_LIMIT, EAGER_LIMIT + 1, MIB] {
            let (send, recv) = (side.send(pattern(ours, len)), side.recv(len));
            assert_bytes(side.context.finish(0, recv).data(), &pattern(theirs, len));
            side.context.finish(0, send);
        }
        assert_eq!(side.context.link(side.peer).unwrap().unwrap().transport, fabric.transport());
    });
}

fn two_processes_read_and_write_each_others_memory(fabric: Fabric) {
    on_both_sides(fabric, |side, ours, theirs| {
        let remote = side.attach();
        let read = side.context.read(remote, 0, vec![0; LONG]).post().unwrap();
        assert_bytes(side.context.finish(0, read).data(), &pattern(theirs, LONG));
        let write = side.context.write(remote, 0, pattern(ours + 2, LONG)).post().unwrap();
        side.context.finish(0, write);
        await_contents(&mut side.context, side.window.memory(), &pattern(theirs + 2, LONG));
    });
}

/// Ends the process with no destructor run.
fn exit_at_once() -> ! {
    std::process::exit(0)
}

fn a_sender_may_exit_as_soon_as_its_last_transmit_completes(fabric: Fabric) {
    let lens: Vec<_> = (0..fabric.scale(500, 100)).map(|index| index * 37 % 2000).collect();
    let program = Program::new(|parent| {
        let mut side = Side::child(fabric.builder(B), parent);
        let (remote, long) = (side.attach(), side.send(pattern(0, LONG)));
        let write = side.context.write(remote, 0, pattern(7, LONG)).post().unwrap();
        let sends: Vec<_> = lens.iter().map(|&len| side.send(pattern(len, len))).collect();
        for request in [long, write].into_iter().chain(sends) {
            side.context.finish(0, request);
        }
        exit_at_once();
    });
    let (mut child, port) = (program.start(), Port::reserve());
    let mut side = Side::parent(fabric.builder(A), &mut child, &port);
    let long = side.recv(LONG);
    let gone = side.context.recv(Filter::any_tag().source(side.peer), vec![]).post();
    assert_eq!(side.context.failure(0, gone).kind(), ErrorKind::PeerLost);
    child.assert_succeeds();

    assert_bytes(side.context.finish(0, long).data(), &pattern(0, LONG));
    assert_bytes(&contents(side.window.memory()), &pattern(7, LONG));
    for len in lens {
        let recv = side.recv(len);
        assert_bytes(side.context.finish(0, recv).data(), &pattern(len, len));
    }
}

fn what_is_delivered_is_there_when_a_side_channel_says_so(fabric: Fabric) {
    let lens = || [1, 600, EAGER_LIMIT, LONG].repeat(fabric.scale(25, 4)).into_iter().enumerate();
    let program = Program::new(|parent| {
        let mut side = Side::child(fabric.builder(B), parent);
        let remote = side.attach();
        side.context.set_level(Level::Delivery);
        for (round, len) in lens() {
            let posted = match round % 3 {
                0 if len < LONG => side.send(pattern(round, len)),
                _ => side.context.write(remote, 0, pattern(round, len)).post().unwrap(),
            };
            side.context.finish(0, posted);
            parent.say("there");
            side.context.until_some("the parent has looked", |_| parent.try_hear());
        }
    });
    let (mut child, port) = (program.start(), Port::reserve());
    let mut side = Side::parent(fabric.builder(A), &mut child, &port);
    for (round, len) in lens() {
        side.context.until_some("the child speaks", |_| child.channel.try_hear());
        // Nothing polls between the word and the look.
        if round % 3 == 0 && len < LONG {
            let recv = side.recv(len);
            assert_bytes(side.context.take_request(recv).unwrap().data(), &pattern(round, len));
        } else {
            assert_bytes(&contents(side.window.memory())[..len], &pattern(round, len));
        }
        child.channel.say("seen");
    }
    child.assert_succeeds();
}

/// Leaves every kind of operation pending on a child, and then has `end` put it out of reach.
fn losing_a_peer_fails_what_is_pending(
    fabric: Fabric,
    timeout: Duration,
    end: impl Fn(&mut Process),
) {
    let program = Program::new(|parent| {
        let mut side = Side::child(fabric.builder(B), parent);
        side.attach();
        side.context.send(side.peer, vec![1; LONG]).tag(Tag(1)).post().unwrap();
        side.keep_step(parent);
        parent.say("idle");
        parent.expect("exit");
        exit_at_once();
    });
    let (mut child, port) = (program.start(), Port::reserve());
    let mut side = Side::parent(fabric.builder(A).timeout(timeout), &mut child, &port);
    let remote = side.attach();
    let claim = side.context.until_some("it is claimed", |context| context.claim(Tag(1)).unwrap());
    side.keep_step(&mut child.channel);
    child.channel.expect("idle");

    let (send, recv) = (side.send(vec![1; LONG]), side.recv(8));
    let Side { mut context, peer, window, .. } = side;
    let anyone = context.recv(Filter::untagged(), vec![0; 8]).post().unwrap();
    let close = context.close_window(&window).unwrap();
    let racing = [(); 8].map(|()| context.read(remote, 0, vec![0; LONG]).post().unwrap());
    end(&mut child);

    for (request, kind) in [(send, ErrorKind::OutcomeUnknown), (recv, ErrorKind::PeerLost)] {
        let done = context.outcome(0, request);
        let error = done.result.unwrap_err();
        assert_eq!((error.kind(), done.buffer.is_some()), (kind, true), "{error}");
        assert_names(&error, &[&peer.to_string()]);
    }
    for read in racing {
        // A NIC serves reads by itself for as long as the process exists.
        match context.outcome(0, read).ok() {
            Ok(done) => assert_bytes(done.data(), &pattern(B, LONG)),
            Err(error) => assert_lost(&error),
        }
    }
    context.finish(0, close);
    let afterwards = [
        context.recv_claimed(claim, vec![0; LONG]).post(),
        context.recv(Filter::untagged().source(peer), vec![0]).post(),
        context.send(peer, vec![0]).post(),
        context.read(remote, 0, vec![0]).post(),
    ];
    for posted in afterwards {
        assert_lost(&context.failure(0, posted));
    }

    let mut all = vec![context, open_one(fabric.builder(B))];
    let survivor = all[1].endpoint().insert(&all[0].endpoint().address()).unwrap();
    all[1].inject(survivor, b"alive").post().unwrap();
    assert_eq!(all.finish(0, anyone).data(), b"alive");
}

fn a_killed_peer_fails_what_is_pending(fabric: Fabric) {
    losing_a_peer_fails_what_is_pending(fabric, PATIENCE * 2, |child| child.signal(libc::SIGKILL));
}

fn a_peer_that_exits_fails_what_is_pending(fabric: Fabric) {
    losing_a_peer_fails_what_is_pending(fabric, PATIENCE * 2, |child| child.channel.say("exit"));
}

fn a_stopped_peer_is_lost_after_the_timeout(fabric: Fabric) {
    losing_a_peer_fails_what_is_pending(fabric, fabric.short_timeout(), |child| {
        child.signal(libc::SIGSTOP)
    });
}

fn a_receiver_that_resumes_after_its_timeout_never_succeeds_with_wrong_bytes(fabric: Fabric) {
    let len = fabric.scale(16 * MIB, MIB);
    let program = Program::new(|parent| {
        let Side { mut context, .. } = Side::child(fabric.builder(B), parent);
        let claims = [(); 2].map(|()| {
            context.until_some("it is claimed", |it| it.claim(Filter::untagged()).unwrap())
        });
        let before = context.recv_claimed(claims[0], vec![0; len]).post();
        context.poll();
        parent.say("stopping");
        // SAFETY: it touches no memory.
        unsafe { libc::raise(libc::SIGSTOP) };
        let after = context.recv_claimed(claims[1], vec![0; len]).post();
        for recv in [before, after] {
            match recv.map_err(Error::from).and_then(|recv| context.outcome(0, recv).ok()) {
                Ok(got) => assert_bytes(got.data(), &pattern(0, len)),
                Err(error) => assert_lost(&error),
            }
        }
    });
    let (mut child, port) = (program.start(), Port::reserve());
    let mut side =
        Side::parent(fabric.builder(A).timeout(fabric.short_timeout()), &mut child, &port);
    let sends = [(); 2].map(|()| {
        let buffer = Backing::Pool.buffer(&side.context, &pattern(0, len));
        side.context.send(side.peer, buffer).post().unwrap()
    });
    side.context.until_some("the child has both envelopes", |_| child.channel.try_hear());
    child.wait_until_stopped();

    let mut done = sends.map(|send| side.context.outcome(0, send));
    assert_lost(done[1].result.as_ref().unwrap_err());
    done.iter_mut().for_each(|done| done.buffer.as_mut().unwrap().fill(0));
    child.signal(libc::SIGCONT);
    side.context.until("the child ends", |_| child.has_ended());
    child.assert_succeeds();
}

fn a_restarted_peer_is_a_new_peer(fabric: Fabric) {
    // Each run answers one message, and checks that no other comes.
    let program = Program::new(|parent| {
        let mut side = Side::child(fabric.builder(B), parent);
        let recv = side.recv(8);
        let echo = side.context.finish(0, recv).data().to_vec();
        side.send(echo);
        side.keep_step(parent);
        assert_eq!(side.context.peek(Filter::untagged()).unwrap(), None);
    });
    let (mut first, port) = (program.start(), Port::reserve());
    let mut side = Side::parent(fabric.builder(A), &mut first, &port);
    let (old_peer, old_key) = (side.peer, side.key);
    let echo = |side: &mut Side, word: &[u8]| {
        side.send(word.to_vec());
        let recv = side.recv(8);
        assert_eq!(side.context.finish(0, recv).data(), word);
    };
    echo(&mut side, b"first");
    let stranded = side.send(vec![1; LONG]);
    drop(first);

    let mut second = program.start();
    second.channel.say(port.address());
    second.channel.say(side.context.endpoint().address());
    second.channel.say(side.window.key());
    side.peer = side.context.endpoint().insert(&second.channel.hear()).unwrap();
    side.key = second.channel.hear();
    assert_ne!(side.peer, old_peer);

    assert_lost(&side.context.failure(0, Ok(stranded)));
    assert_lost(&side.context.connect(old_peer).unwrap_err());
    let misdirected = side.context.send(old_peer, b"old".to_vec()).post();
    assert_eq!(side.context.failure(0, misdirected).kind(), ErrorKind::NotSent);
    let stale = side.context.attach(side.peer, &old_key).unwrap();
    let read = side.context.read(stale, 0, vec![0]).post();
    assert_eq!(side.context.failure(0, read).kind(), ErrorKind::Access);

    echo(&mut side, b"second");
    side.attach();
    side.keep_step(&mut second.channel);
    second.assert_succeeds();
}
