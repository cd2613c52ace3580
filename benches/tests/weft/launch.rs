//! `weft run` gives each rank its place, names the one that fails, and leaves no process behind.

use std::collections::BTreeSet;
use std::fs;

use crate::process::{Ended, Weft, eventually};

/// Starts three ranks of a shell script.
fn start(flags: &str, script: &str) -> Weft {
    Weft::start_with(&format!("run -n 3 {flags} sh -c"), |it| _ = it.arg(script))
}

/// Checks that every process whose id the ranks printed has ended.
fn assert_all_gone(ended: &Ended, count: usize) {
    let ids = Vec::from_iter(ended.stdout.split_whitespace());
    assert_eq!(ids.len(), count, "{ended:?}");
    for id in ids {
        let stat = || fs::read_to_string(format!("/proc/{id}/stat"));
        let is_gone = || stat().ok().is_none_or(|it| it.contains(") Z "));
        eventually("a rank to end", || is_gone().then_some(()));
    }
}

#[test]
fn ranks_share_a_root_and_a_key_that_no_other_run_has() {
    let keys = [(); 2].map(|()| {
        let ended = start("", "echo $WEFT_RANK $WEFT_SIZE $WEFT_ROOT $WEFT_KEY").wait();
        assert_eq!((ended.status, &*ended.stderr), (Some(0), ""));
        let lines = ended.stdout.lines().map(|line| line.split_once(' ').unwrap());
        let (ranks, rest): (BTreeSet<_>, BTreeSet<_>) = lines.unzip();
        assert_eq!((Vec::from_iter(ranks), rest.len()), (vec!["0", "1", "2"], 1));
        let words = Vec::from_iter(rest.first().unwrap().split(' '));
        assert!(matches!(words[..], ["3", root, _] if root.starts_with("127.0.0.1:")), "{words:?}");
        words[2].to_owned()
    });
    assert!(keys[0] != keys[1] && keys[0].len() == 32, "{keys:?}");
}

#[test]
fn a_failed_rank_is_named_and_the_others_may_report_before_they_are_ended() {
    let script = "echo $$; case $WEFT_RANK in
        0) trap '' TERM; exec sleep 600;;
        1) exit 7;;
        2) sleep 0.1; echo noticed >&2; exit 1;;
    esac";
    let ended = start("--grace 1", script).wait();
    ended.assert_failed(7, "rank 1 exited with status 7");
    assert!(ended.stderr.starts_with("noticed\n"), "{ended:?}");
    assert_all_gone(&ended, 3);
}

#[test]
fn a_killed_rank_is_named_before_those_that_merely_failed() {
    let ended = start("--grace 60", "[ $WEFT_RANK = 2 ] && sleep 0.1 && kill -9 $$").wait();
    ended.assert_failed(137, "rank 2 was killed by signal 9");
}

#[test]
fn no_rank_or_child_of_one_outlives_the_launcher() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        // A shell starts its background jobs, and so perhaps this test, with SIGINT ignored.
        // SAFETY: it installs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        let launcher = start("", "sleep 600 & echo $$ $!; wait");
        eventually("the ranks", || (launcher.read("stdout").lines().count() == 3).then_some(()));
        launcher.signal(signal);
        let ended = launcher.wait();
        assert_eq!(ended.status, (signal != libc::SIGKILL).then_some(128 + signal), "{ended:?}");
        assert_all_gone(&ended, 6);
    }
}

#[test]
fn a_program_that_cannot_start_is_named() {
    Weft::run("run -n 2 ./absent").assert_failed(1, "cannot start \"./absent\" as rank 0");
}
