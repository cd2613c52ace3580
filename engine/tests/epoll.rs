//! TCP falls back to epoll where io_uring cannot be used, and says so.

mod harness;

use harness::*;

fn automatic() -> Builder {
    Fabric::Tcp.mixed(A).transports([Transport::Tcp])
}

#[track_caller]
fn assert_on_epoll(context: &Context, words: &[&str]) {
    let info = context.io().unwrap();
    assert_eq!(info.io, Io::Epoll);
    assert_names(info.passed_over.as_ref().unwrap(), words);
}

#[test]
fn io_uring_is_preferred_and_either_can_be_required() {
    let mut pair = Pair::open(automatic(), automatic().io(Io::Epoll));
    for (context, io) in [(&pair.a, Io::IoUring), (&pair.b, Io::Epoll)] {
        assert_eq!(context.io().map(|it| (it.io, it.passed_over.clone())), Some((io, None)));
    }
    pair.assert_carries(MIB);
}

#[test]
fn epoll_stands_in_where_any_call_of_io_uring_is_forbidden() {
    enter(module_path!(), "epoll_stands_in_where_any_call_of_io_uring_is_forbidden");
    let program = Program::new(|parent| {
        seccomp::forbid(&[parent.hear()]);
        let mut pair = Pair::open(automatic(), automatic());
        pair.assert_carries(MIB);
        assert_on_epoll(&pair.a, &["io_uring", "seccomp"]);
        assert_names(&automatic().io(Io::IoUring).open().unwrap_err(), &["io_uring", "seccomp"]);
    });
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register] {
        let mut child = program.start();
        child.channel.say(call);
        child.assert_succeeds();
    }
}

#[test]
fn a_context_whose_own_ring_is_refused_uses_epoll_unless_io_uring_is_required() {
    enter(
        module_path!(),
        "a_context_whose_own_ring_is_refused_uses_epoll_unless_io_uring_is_required",
    );
    alone(|| {
        let [free, bound] = [automatic(), automatic().io(Io::IoUring)].map(|it| it.open().unwrap());
        seccomp::forbid(&[libc::SYS_io_uring_setup]);
        assert_on_epoll(&free.token(0).unwrap().open().unwrap(), &["io_uring"]);
        assert_names(&bound.token(0).unwrap().open().unwrap_err(), &["io_uring"]);
    });
}
