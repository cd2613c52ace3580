//! Processes on one host that may not share memory.

use crate::harness::*;
use crate::side::{Side, descriptors};

suite! {
    on_shared_memory: [
        peers_in_two_pid_namespaces_use_tcp_and_say_why,
        a_peer_of_another_user_is_reached_by_tcp_with_the_reason,
        another_user_cannot_open_the_files,
    ],
}

/// Passes each child's lines to the other, until both have said `last`.
pub fn relay(a: &mut Process, b: &mut Process, last: &str) {
    loop {
        let lines: [String; 2] = [a.channel.hear(), b.channel.hear()];
        if lines == [last; 2] {
            return;
        }
        a.channel.say(&lines[B]);
        b.channel.say(&lines[A]);
    }
}

/// Runs `story` in two children, which each say as many lines as they hear.
fn in_two_children(starts: usize, prepare: fn(), story: impl FnOnce(usize, &mut Channel)) {
    let program = Program::new(|parent| {
        prepare();
        story(parent.hear(), parent);
        parent.say("done");
        parent.expect("exit");
    });
    let [mut a, mut b] = [A, B].map(|side| {
        let mut child = program.start();
        (1..starts).for_each(|_| child.channel.expect("started"));
        child.channel.say(side);
        child
    });
    relay(&mut a, &mut b, "done");
    for mut child in [a, b] {
        child.channel.say("exit");
        child.assert_succeeds();
    }
}

fn assert_falls_through_to_tcp(fabric: Fabric, index: usize, other: &mut Channel) {
    let builder = fabric.mixed(index).transports([Transport::Shm, Transport::Tcp]);
    let mut side = Side::meet(builder, other);
    let Side { context, peer } = &mut side;
    let link = context.link(*peer).unwrap().unwrap();
    assert_eq!((link.transport, link.passed_over[0].0), (Transport::Tcp, Transport::Shm));
    assert_names(&link.passed_over[0].1, &["one user", "one PID namespace"]);
    assert!(matches!(context.take_event(), Some(Event::FellBack { .. })));

    let buffer = Backing::Pool.buffer(context, &pattern(index, LONG));
    let send = context.send(*peer, buffer).post().unwrap();
    let recv = context.recv(Filter::untagged(), vec![0; LONG]).post().unwrap();
    assert_bytes(context.finish(0, recv).data(), &pattern(1 - index, LONG));
    context.finish(0, send);
    side.keep_step(other);
}

/// Each is process 1, as in two containers, so each finds files of its own under the other's numbers.
fn peers_in_two_pid_namespaces_use_tcp_and_say_why(fabric: Fabric) {
    let contain = || {
        if std::process::id() != 1 {
            restart_under_unshare(&["--pid", "--fork", "--kill-child", "--mount-proc"]);
        }
    };
    in_two_children(2, contain, |side, other| assert_falls_through_to_tcp(fabric, side, other));
}

/// Only root can change its user. Anyone else becomes undumpable, which the kernel guards with the
/// same check.
fn become_a_stranger() {
    // SAFETY: these calls change only this process's identity.
    unsafe {
        let is_root = libc::geteuid() == 0;
        if is_root {
            assert_eq!(libc::setuid(61_000 + std::process::id() % 4000), 0);
        }
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, libc::c_ulong::from(is_root)), 0);
    }
}

fn a_peer_of_another_user_is_reached_by_tcp_with_the_reason(fabric: Fabric) {
    in_two_children(
        1,
        || (),
        |side, other| {
            if side == B {
                become_a_stranger();
            }
            assert_falls_through_to_tcp(fabric, side, other);
        },
    );
}

fn another_user_cannot_open_the_files(fabric: Fabric) {
    in_two_children(
        1,
        || (),
        |side, other| {
            let mut pair = Pair::new(fabric).linked();
            let _kept =
                (pair.a.pool(1, LONG).unwrap(), pair.a.shared_window(8, Rights::ALL).unwrap());
            let ours = descriptors();
            assert!(ours.len() >= 4 && ours.iter().all(|path| std::fs::File::open(path).is_ok()));
            become_a_stranger();
            other.say(ours.join(" "));
            for path in other.hear::<String>().split(' ') {
                let error = std::fs::File::open(path).unwrap_err();
                assert_eq!(
                    error.kind(),
                    std::io::ErrorKind::PermissionDenied,
                    "side {side}, {path}"
                );
            }
            other.say("tried");
            other.expect("tried");
        },
    );
}
