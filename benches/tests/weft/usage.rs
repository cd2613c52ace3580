//! The command line, and `info`.

use crate::process::Weft;
use crate::{ATOMIC_TESTS, TESTS};

#[test]
fn bad_usage_exits_with_2_and_one_line() {
    let cases = [
        ("", "name a command or a test"),
        ("tag_latency --local", "tag_lat,"),
        ("survy", "choose from survey, info,"),
        ("tag_lat --local --csv out.csv", "--csv=FILE"),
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
        ("tag_lat --local --transport shm -x 1", "or --transport shm"),
        ("tag_lat --local --transport shm -c RC", "or --transport shm"),
        ("tag_lat --local --transport shm --io epoll", "--io is for TCP"),
        ("send_lat --local --transport shm --unreliable", "--unreliable does not run on shm"),
        ("tag_lat --local -c XRC", "RC, UD"),
        ("tag_lat --local -c UD --transport tcp", "-c needs verbs"),
        ("atomic_bw --local -c UD --atomics nic", "--atomics nic needs RC"),
        ("notify_bw --local -c UD --notify-method nic", "--notify-method nic needs RC"),
        ("tag_lat --local --unreliable", "--unreliable does not apply to tag_lat"),
        ("send_bw --local --unreliable -c RC", "-c UD"),
        ("send_bw --local --unreliable --completion delivery", "inject or transmit"),
        ("tag_lat --local --cores 3-1", "--cores"),
        ("tag_lat --local --cores 0", "two CPUs"),
        ("tag_lat -p 0 127.0.0.1", "port"),
        ("tag_lat --local -t 4", "--tx-depth does not apply to tag_lat"),
        ("notify_bw --local -r 4", "--rx-depth does not apply to notify_bw"),
        ("tag_lat --local --completion soon", "delivery"),
        ("read_bw --local --completion inject", "--completion does not apply to read_bw"),
        ("atomic_lat --local --completion delivery", "--completion does not apply to atomic_lat"),
        ("write_bw --local --completion match", "match does not apply to write_bw"),
        ("notify_lat --local --completion match", "match does not apply to notify_lat"),
        ("atomic_lat --local -s 4", "8 bytes"),
        ("atomic_bw --local -a", "8 bytes"),
        ("atomic_bw --local -A XOR", "CMP_AND_SWAP"),
        ("atomic_bw --local --atomics nic --transport tcp", "--atomics nic needs verbs"),
        ("write_lat --local -A CMP_AND_SWAP", "-A does not apply"),
        ("notify_lat --local --atomics cpu", "--atomics does not apply"),
        ("write_bw --local --notify-method poll", "--notify-method does not apply"),
        ("atomic_bw --local --counters fixed", "--counters does not apply"),
        ("notify_bw --local --notify-method nic --transport tcp", "nic needs verbs"),
        ("notify_bw --local --notify-method flush-send --counters fixed", "drop --counters"),
        ("notify_bw --local --notify-method flush-send --completion delivery", "drop --completion"),
        ("tag_lat --local --io select", "epoll"),
        ("tag_lat --local --io epoll -d rxe0", "--io is for TCP"),
        ("tag_lat --local --persist", "--persist"),
        ("tag_lat --persist 127.0.0.1", "--persist"),
        ("tag_lat --local --touch", "--touch does not apply to tag_lat"),
        ("tag_bw --local --touch --verify", "cannot be used with"),
        ("write_bw --local --recv-delay 5", "--recv-delay does not apply to write_bw"),
        ("tag_bw --local --recv-delay 60000001", "--recv-delay must be"),
        ("mesh --local", "weft run -n 4 weft mesh"),
        ("incast 127.0.0.1", "HOST does not apply to incast"),
        ("alltoall -a", "--all does not apply to alltoall"),
        ("mesh --threads 2", "--threads does not apply to mesh"),
        ("incast --completion match", "--completion does not apply to incast"),
        ("incast -t 0", "--tx-depth"),
        ("incast --limit_bw 5", "--limit_bw does not apply to incast"),
        ("tag_bw --local --limit_lat 5", "--limit_lat does not apply to tag_bw"),
        ("write_bw --local --odp", "perftest's --odp is not supported: the engine decides"),
        ("write_bw --local -f 2", "-f (--margin) is not supported"),
        ("write_lat --local -e", "-e does not apply to write_lat"),
        ("send_bw --local -e --unreliable", "-e does not apply to raw datagrams"),
        ("send_lat --local -q 2", "-q does not apply to send_lat"),
        ("send_bw --local -q 0", "-q must be from 1"),
        ("read_bw --local -Q 2", "-Q does not apply to read_bw"),
        ("send_bw --local -m 1000", "256, 512"),
        ("send_bw --local -S 1 --transport tcp", "-S is for verbs"),
        ("send_bw --local --rate_limit nan", "--rate_limit must be"),
        ("send_bw --local --cpu_util", "add -D"),
        ("send_lat --local -U -D 1", "use -n"),
        ("atomic_bw --local --use_cuda 0", "--use_cuda does not apply"),
        ("serve -s 8", "no test of its own"),
        ("mesh -b", "-b does not apply to mesh"),
        ("mesh --limit_bw nan", "above 0"),
        ("run true", "--ranks"),
        ("run -n 0 true", "1..=4096"),
        ("run -n 2", "<PROGRAM>"),
        ("info --persist", "runs no test"),
        ("info --completion match", "runs no test"),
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
    assert_eq!(Weft::run("help").stdout, ended.stdout);
    assert_eq!(ended.status, Some(0));
    assert!(
        TESTS.iter().chain(&ATOMIC_TESTS).all(|test| ended.stdout.contains(test)),
        "{}",
        ended.stdout
    );
}

#[test]
fn info_says_what_would_be_chosen_and_why() {
    let ended = Weft::run("info --transport tcp");
    assert_eq!(ended.status, Some(0), "{ended:?}");
    for words in ["RDMA ports", "node ", "locked memory", "tcp, on io_uring", "rules it out"] {
        assert!(ended.stdout.contains(words), "{words}: {}", ended.stdout);
    }
}
