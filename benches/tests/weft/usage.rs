//! The command line, and `info`.

use crate::TESTS;
use crate::process::Weft;

#[test]
fn bad_usage_exits_with_2_and_one_line() {
    let cases = [
        ("", "<TEST>"),
        ("tag_latency --local", "tag_lat,"),
        ("tag_lat --local --frobnicate", "--frobnicate"),
        ("tag_lat --local 127.0.0.1", "--local"),
        ("tag_lat --local -s 1X", "64K"),
        ("tag_lat --local -s \u{7}", "64K"),
        ("tag_lat --local -s 0", "--size"),
        ("tag_lat --local -s 8 -a", "--all"),
        ("tag_lat --local -n 0", "--iters"),
        ("tag_lat --local -n 5 -D 1", "--duration"),
        ("tag_lat --local -D nan", "seconds"),
        ("tag_bw --local -t 0", "--tx-depth"),
        ("tag_lat --local --threads 5000", "1024"),
        ("tag_lat --local --timeout 0", "--timeout"),
        ("tag_lat --local --transport pigeon", "verbs"),
        ("tag_lat --local --transport tcp -d rxe0", "-d"),
        ("tag_lat --local --cores 3-1", "--cores"),
        ("tag_lat --local --cores 0", "two CPUs"),
        ("tag_lat -p 0 127.0.0.1", "port"),
        ("info --local", "no peer"),
    ];
    for (arguments, words) in cases {
        let ended = Weft::run(arguments);
        ended.assert_failed(2, words);
        assert_eq!((ended.stderr.lines().count(), &*ended.stdout), (1, ""), "{ended:?}");
    }
}

#[test]
fn help_names_every_test() {
    let ended = Weft::run("--help");
    assert_eq!(ended.status, Some(0));
    assert!(TESTS.iter().all(|test| ended.stdout.contains(test)), "{}", ended.stdout);
}

#[test]
fn info_says_what_would_be_chosen_and_why() {
    let ended = Weft::run("info --transport tcp");
    assert_eq!(ended.status, Some(0), "{ended:?}");
    for words in ["RDMA ports", "node ", "locked memory", "tcp, on io_uring", "rules it out"] {
        assert!(ended.stdout.contains(words), "{words}: {}", ended.stdout);
    }
}
