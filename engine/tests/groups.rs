//! Groups. Ranks are threads, or child processes where one must die, stop or have its own environment.

mod harness;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use harness::*;

fn settings() -> Builder {
    Endpoint::builder().listen(([127, 0, 0, 1], 0)).job_key("the job's key")
}

fn join(settings: Builder, rank: usize, size: usize, root: &Port) -> Result<Group> {
    Group::join_at(settings, rank, size, &root.address().to_string())
}

/// Runs `body` on each rank of a new group.
fn on_ranks(size: usize, settings: Builder, body: impl Fn(&mut Group, &mut Context) + Sync) {
    let (root, settings, body) = (&Port::reserve(), &settings, &body);
    thread::scope(|scope| {
        for rank in (0..size).rev() {
            scope.spawn(move || {
                let mut group = join(settings.clone(), rank, size, root).unwrap();
                let mut context = group.endpoint().token(0).unwrap().open().unwrap();
                body(&mut group, &mut context);
            });
        }
    });
}

/// In a child: joins by the variables that its parent sends.
fn join_as_told(parent: &mut Channel, settings: Builder) -> Result<Group> {
    for (name, value) in parent.hear::<String>().split(' ').filter_map(|it| it.split_once('=')) {
        // SAFETY: the only other thread is the test runner's, which is waiting for this one.
        unsafe { std::env::set_var(name, value) };
    }
    Group::join(settings)
}

/// Starts a child for each of `ranks`, and only then lets them join.
fn launch(
    program: &Program,
    ranks: &[usize],
    size: usize,
    root: &Port,
    more: &str,
) -> Vec<Process> {
    let mut children: Vec<_> = ranks.iter().map(|_| program.start()).collect();
    for (child, rank) in children.iter_mut().zip(ranks) {
        let root = root.address();
        child.channel.say(format!("WEFT_RANK={rank} WEFT_SIZE={size} WEFT_ROOT={root} {more}"));
    }
    children
}

fn connect(root: &Port) -> TcpStream {
    let start = Instant::now();
    loop {
        if let Ok(socket) = TcpStream::connect(root.address()) {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            return socket;
        }
        assert!(start.elapsed() < PATIENCE, "the root never listened");
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn all_gather_gives_each_rank_every_part_in_order() {
    on_ranks(4, settings(), |group, context| {
        for round in 0..20 {
            let part = |rank: usize| {
                vec![(rank + round) as u8; rank * if round == 19 { MIB / 4 } else { round }]
            };
            let all = group.all_gather(context, &part(group.rank())).unwrap();
            assert!(all == [0, 1, 2, 3].map(part));
        }
    });
}

#[test]
fn a_message_names_the_rank_that_sent_it() {
    on_ranks(3, settings(), |group, context| {
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        let receive = context.recv(Tag(1), vec![0; 8]).post().unwrap();
        context.send(group.peer(next), vec![group.rank() as u8]).tag(Tag(1)).post().unwrap();
        let done = context.wait(receive, PATIENCE).unwrap().ok().unwrap();
        assert_eq!(done.data(), [previous as u8]);
        assert_eq!(group.rank_of(done.source.unwrap().peer()), Some(previous));
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert_eq!(group.host_of(next), host.trim());
        let outsider = group.endpoint().insert(&settings().open().unwrap().address()).unwrap();
        assert_eq!(group.rank_of(outsider), None);
        group.barrier(context).unwrap();
    });
}

#[test]
fn a_barrier_waits_past_the_timeout_for_a_rank_that_computes() {
    let arrived = std::sync::OnceLock::new();
    on_ranks(3, settings().timeout(Duration::from_secs(1)), |group, context| {
        if group.rank() != 1 {
            thread::sleep(Duration::from_millis(if group.rank() == 0 { 1800 } else { 2000 }));
        }
        if group.rank() == 2 {
            arrived.set(()).unwrap();
        }
        group.barrier(context).unwrap();
        assert!(arrived.get().is_some());
    });
}

#[test]
fn collectives_poll_the_context_and_take_nothing_from_it() {
    on_ranks(2, settings().transports([Transport::Tcp]), |group, context| {
        let wildcard = context.recv(Filter::any_tag(), vec![0; 8]).post().unwrap();
        let untagged = context.recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
        if group.rank() == 1 {
            // It moves only if rank 0, which is in the barrier, polls.
            let send =
                context.send(group.peer(0), vec![7; LONG]).level(Level::Match).post().unwrap();
            context.wait(send, PATIENCE).unwrap().ok().unwrap();
        }
        group.barrier(context).unwrap();
        let _window = group.allocate_window(context, 8, Rights::ALL).unwrap();
        group.all_gather(context, b"part").unwrap();
        if group.rank() == 0 {
            assert!(context.wait(untagged, PATIENCE).unwrap().data() == [7; LONG]);
        }
        assert!(context.take().is_none() && context.take_event().is_none());
        assert_eq!(context.wait(wildcard, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        group.barrier(context).unwrap();
    });
}

#[test]
fn flushed_writes_to_a_group_window_are_visible_after_a_barrier() {
    on_ranks(3, settings(), |group, context| {
        let (own, memory) = (group.rank(), Memory::new(vec![0; 3]));
        let window = group.window(context, &memory, Rights::WRITE).unwrap();
        for rank in 0..3 {
            let byte = vec![(10 * rank + own) as u8];
            context.write(window.remote(rank), own as u64, byte).post().unwrap();
        }
        let flush = context.flush_all().unwrap();
        context.wait(flush, PATIENCE).unwrap().ok().unwrap();
        group.barrier(context).unwrap();
        let mut landed = [0; 3];
        memory.read(0, &mut landed).unwrap();
        assert_eq!(landed, [0, 1, 2].map(|from| (10 * own + from) as u8));
        assert_names(&window.memory(0).unwrap_err(), &["shared_window"]);
        let remote = window.remote(0);
        window.detach(context).unwrap();
        assert_names(&context.window_info(remote).unwrap_err(), &["detached"]);
    });
}

#[test]
fn ranks_on_one_host_store_straight_into_each_others_shared_windows() {
    on_ranks(3, settings(), |group, context| {
        let (own, options) = (group.rank(), WindowOptions::new(Rights::ALL).counters(1));
        let window = group.shared_window(context, 8 * (own + 2), options).unwrap();
        for rank in 0..3 {
            let memory = window.memory(rank).unwrap();
            assert_eq!(memory.len(), 8 * (rank + 2));
            memory.write(8 + own, &[(10 * rank + own) as u8]).unwrap();
            memory.fetch_atomic(0, AtomicOp::Add, 1_u64 << own).unwrap();
            context.notify(window.remote(rank), 0).post().unwrap();
        }
        context.wait_counter(&window.local().counter(0).unwrap(), 3, PATIENCE).unwrap();
        let (mut landed, memory) = ([0; 3], window.local().memory());
        memory.read(8, &mut landed).unwrap();
        assert_eq!(landed, [0, 1, 2].map(|from| (10 * own + from) as u8));
        assert_eq!(memory.fetch_atomic(0, AtomicOp::Add, 0_u64).unwrap(), 7);
        assert_names(&window.memory(3).unwrap_err(), &["no rank 3"]);
        group.barrier(context).unwrap();
    });
}

#[test]
fn a_shared_window_says_why_a_ranks_memory_is_out_of_reach() {
    let root = &Port::reserve();
    let rank = |rank: usize| {
        let transports =
            if rank == 0 { &[Transport::Shm, Transport::Tcp][..] } else { &[Transport::Tcp] };
        let mut group = join(settings().transports(transports.to_vec()), rank, 2, root).unwrap();
        let context = &mut group.endpoint().token(0).unwrap().open().unwrap();
        if rank == 0 {
            let window = group.shared_window(context, 8, Rights::ALL).unwrap();
            assert_eq!(window.memory(0).unwrap().len(), 8);
            assert_eq!(window.memory(1).unwrap_err().kind(), ErrorKind::Unsupported);
        } else {
            group.allocate_window(context, 8, Rights::ALL).unwrap();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| rank(1));
        rank(0);
    });
}

#[test]
fn one_ranks_mistake_fails_the_collective_on_all_and_the_group_goes_on() {
    on_ranks(3, settings(), |group, context| {
        let errs = group.rank() == 1;
        let blame = if errs { "" } else { "rank 1 failed" };
        let part = vec![0; if errs { MAX_GATHER / 3 + 1 } else { 1 }];
        assert_names(&group.all_gather(context, &part).unwrap_err(), &[blame, "at most"]);

        let options =
            WindowOptions::new(Rights::ALL).counters(usize::from(errs) * (MAX_COUNTERS + 1));
        assert_names(
            &group.allocate_window(context, 8, options).unwrap_err(),
            &[blame, "counters"],
        );

        let mut other = settings().open().unwrap().token(0).unwrap().open().unwrap();
        let error = group.barrier(if errs { &mut other } else { context }).unwrap_err();
        assert_names(&error, &[blame, "the group's endpoint"]);

        let mixed =
            if errs { group.barrier(context) } else { group.all_gather(context, &[]).map(drop) };
        assert_names(&mixed.unwrap_err(), &["rank 1 called barrier", "all_gather"]);
        group.barrier(context).unwrap();
    });
}

#[test]
fn a_rank_that_leaves_fails_later_collectives_but_not_the_last() {
    for leaver in [0, 2] {
        on_ranks(3, settings(), |group, context| {
            group.barrier(context).unwrap();
            if group.rank() != leaver {
                let error = group.barrier(context).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::PeerLost);
                assert_names(&error, &[&format!("rank {leaver} has left")]);
                assert_eq!(group.check().unwrap_err().to_string(), error.to_string());
            }
        });
    }
}

/// Rank `victim` gets `signal` while rank 1 is in a barrier and the others compute.
fn assert_all_name_the_victim(signal: i32, timeout: Duration, verdict: &str) {
    let program = Program::new(|parent| {
        let mut group = join_as_told(parent, settings().timeout(timeout)).unwrap();
        let mut context = group.endpoint().token(0).unwrap().open().unwrap();
        parent.say("joined");
        parent.expect("enter");
        parent.say(group.barrier(&mut context).unwrap_err());
    });
    for victim in [0, 2] {
        let mut children = launch(&program, &[0, 1, 2, 3], 4, &Port::reserve(), "");
        children.iter_mut().for_each(|child| child.channel.expect("joined"));
        children[1].channel.say("enter");
        children[victim].signal(signal);
        for rank in [1, 3, 2 - victim] {
            if rank != 1 {
                children[rank].channel.say("enter");
            }
            let error = children[rank].channel.hear::<String>();
            assert_names(&error, &[&format!("rank {victim} {verdict}")]);
        }
    }
}

#[test]
fn a_killed_rank_is_named_by_all_without_waiting_for_the_timeout() {
    enter(module_path!(), "a_killed_rank_is_named_by_all_without_waiting_for_the_timeout");
    assert_all_name_the_victim(libc::SIGKILL, Duration::from_secs(3600), "has died");
}

#[test]
fn a_stopped_rank_is_named_by_all() {
    enter(module_path!(), "a_stopped_rank_is_named_by_all");
    assert_all_name_the_victim(libc::SIGSTOP, Duration::from_secs(1), "has been silent for 1s");
}

#[test]
fn a_group_that_is_suspended_as_a_whole_goes_on() {
    enter(module_path!(), "a_group_that_is_suspended_as_a_whole_goes_on");
    let program = Program::new(|parent| {
        let mut group = join_as_told(parent, settings().timeout(Duration::from_secs(1))).unwrap();
        parent.say("joined");
        parent.expect("enter");
        group.barrier(&mut group.endpoint().token(0).unwrap().open().unwrap()).unwrap();
    });
    let mut children = launch(&program, &[0, 1], 2, &Port::reserve(), "");
    children.iter_mut().for_each(|child| child.channel.expect("joined"));
    children.iter().for_each(|child| child.signal(libc::SIGSTOP));
    thread::sleep(Duration::from_millis(1500));
    children.iter().for_each(|child| child.signal(libc::SIGCONT));
    children.iter_mut().for_each(|child| child.channel.say("enter"));
    children.into_iter().for_each(Process::assert_succeeds);
}

#[test]
fn ranks_that_never_arrive_are_named_by_all() {
    enter(module_path!(), "ranks_that_never_arrive_are_named_by_all");
    let program = Program::new(|parent| {
        let error = join_as_told(parent, settings()).unwrap_err();
        parent.say(format!("{error:?}"));
    });
    let roots = [Port::reserve(), Port::reserve()];
    let without_two = launch(&program, &[0, 2], 4, &roots[0], "WEFT_JOIN_TIMEOUT=1.5");
    let without_root = launch(&program, &[1, 2], 3, &roots[1], "WEFT_JOIN_TIMEOUT=1.5");
    for (children, words) in [(without_two, "ranks 1, 3 did not"), (without_root, "rank 0 did not")]
    {
        for mut child in children {
            assert_names(&child.channel.hear::<String>(), &["TimedOut", words, "1.5s"]);
        }
    }
}

#[test]
fn the_key_in_the_environment_keeps_out_a_rank_without_it() {
    enter(module_path!(), "the_key_in_the_environment_keeps_out_a_rank_without_it");
    let keyless = || Endpoint::builder().listen(([127, 0, 0, 1], 0));
    let program = Program::new(|parent| drop(join_as_told(parent, keyless()).unwrap()));
    let root = Port::reserve();
    let first = launch(&program, &[0], 2, &root, "WEFT_KEY=secret");
    assert_names(&join(keyless(), 1, 2, &root).unwrap_err(), &["refused", "job key"]);
    let second = launch(&program, &[1], 2, &root, "WEFT_KEY=secret");
    first.into_iter().chain(second).for_each(Process::assert_succeeds);
}

#[test]
fn strangers_and_misfits_are_refused_with_a_reason_and_the_group_still_forms() {
    let root = &Port::reserve();
    let (results, joined) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        for rank in [0, 1, 1] {
            let results = results.clone();
            scope.spawn(move || results.send(join(settings(), rank, 3, root)).unwrap());
        }
        let _silent = connect(root);
        for (noise, reason) in [
            (&b"GET / HTTP/1.1\r\n\r\n"[..], "does not speak"),
            (b"WEFTGRUP\x02\0", "version 2"),
            (b"WEFTGRUP\x01\0\xff\xff\xff\xff", "4294967295 bytes"),
            (b"WEFTGRUP\x01\0\x01\0\0\0\x63", "damaged"),
            (b"WEFTGRUP\x01\0\x01\0\0\0\x07", "greeting"),
        ] {
            let (mut stranger, mut answer) = (connect(root), Vec::new());
            stranger.write_all(noise).unwrap();
            stranger.read_to_end(&mut answer).unwrap();
            assert_names(&String::from_utf8_lossy(&answer), &[reason]);
        }
        assert_names(&joined.recv().unwrap().unwrap_err(), &["rank 1 has joined already"]);
        assert_names(&join(settings().job_key("other"), 2, 3, root).unwrap_err(), &["job key"]);
        assert_names(&join(settings(), 2, 4, root).unwrap_err(), &["size of 4", "rank 0 of 3"]);
        let _last = join(settings(), 2, 3, root).unwrap();
        assert_eq!(joined.iter().take(2).map(|group| group.unwrap().rank()).sum::<usize>(), 1);
    });
}

#[test]
fn a_listener_that_is_not_the_root_gets_no_address() {
    let challenge = [&b"WEFTGRUP\x01\0\x11\0\0\0\0"[..], &[0; 16]].concat();
    let false_welcome = [&challenge[..], b"\x22\0\0\0\x02\x64", &[0; 32]].concat();
    for (speech, reason) in
        [(&b"SSH-2.0\r\n"[..], "not its root"), (&false_welcome, "cannot prove")]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let root = listener.local_addr().unwrap().to_string();
        let rank = thread::spawn(move || Group::join_at(settings(), 1, 2, &root).unwrap_err());
        let (mut socket, mut heard) = (listener.accept().unwrap().0, Vec::new());
        socket.write_all(speech).unwrap();
        socket.read_to_end(&mut heard).unwrap();
        assert!(heard.len() < 80, "more than a greeting came: {heard:?}");
        assert_names(&rank.join().unwrap(), &[reason]);
    }
}

#[test]
fn a_wrong_rank_size_or_root_fails_at_once() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (rank, size, root, words) in [
        (2, 2, &*taken, "no rank 2"),
        (0, MAX_RANKS + 1, &taken, "65537"),
        (0, 2, &taken, "cannot listen"),
        (1, 2, "localhost", "host:port"),
        (1, 2, "127.0.0.1:0", "host:port"),
        (1, 2, ":80", "host:port"),
    ] {
        assert_names(&Group::join_at(settings(), rank, size, root).unwrap_err(), &[words]);
    }
}

#[test]
fn a_root_serves_a_second_group_while_the_first_lives() {
    let port = Port::reserve();
    let root = &format!("localhost:{}", port.address().port());
    let twice = |rank| move || [(); 2].map(|()| Group::join_at(settings(), rank, 2, root).unwrap());
    let groups = thread::scope(|scope| {
        [0, 1].map(twice).map(|it| scope.spawn(it)).map(|it| it.join().unwrap())
    });
    groups.iter().flatten().for_each(|group| group.check().unwrap());
}

#[test]
fn ranks_that_start_at_once_on_one_host_take_different_cores() {
    enter(module_path!(), "ranks_that_start_at_once_on_one_host_take_different_cores");
    // Leases reach as far as the network namespace, so other tests hold none in this one.
    sandboxed(Fabric::Tcp, || {
        let cpus = weftline_topology::Topology::discover().unwrap().allowed().len().min(4);
        on_ranks(cpus, settings(), |group, context| {
            group.barrier(context).unwrap();
            let core = group.endpoint().cores().unwrap()[0].to_le_bytes();
            let cores = group.all_gather(context, &core).unwrap();
            assert_eq!(cores.iter().collect::<std::collections::HashSet<_>>().len(), cpus);
        });
    });
}
