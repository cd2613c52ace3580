//! Tests that change their machine, and so run only in the guest of `scripts/rxe-vm`.

use std::process::Command;

use crate::hosts::confined;
use crate::process::{eventually, turn};
use crate::soft_roce::{Server, counters};

const CAP_DAC_OVERRIDE: u64 = 1;

#[track_caller]
fn assert_in_guest() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    assert!(
        mounts.lines().any(|line| line.starts_with("job /run/job 9p ")),
        "this test changes its machine; run it under scripts/rxe-vm, or pass --skip guest::"
    );
}

/// Runs a script, but only in the guest.
#[track_caller]
pub fn shell(script: &str) -> String {
    assert_in_guest();
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success() || std::thread::panicking(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A change to the guest, and the script that undoes it when this is dropped.
pub struct Change(&'static str);

impl Change {
    #[track_caller]
    pub fn make(script: &str, undo: &'static str) -> Self {
        assert_in_guest();
        let change = Self(undo);
        shell(script);
        change
    }

    /// Passes the packets between `rxe0` and `rxe1` through netem, both ways.
    fn netem(settings: &str) -> Self {
        let add = |name| format!("tc qdisc add dev {name} root netem {settings}");
        let undo = "tc qdisc del dev veth0 root; tc qdisc del dev veth1 root";
        Self::make(&["veth0", "veth1"].map(add).join(";"), undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(self.0);
    }
}

/// How many packets netem has dropped.
fn dropped() -> u64 {
    let text = shell("tc -s qdisc show");
    let netems = text.split("qdisc ").filter(|qdisc| qdisc.starts_with("netem"));
    let counts = netems.map(|it| it.split_once("(dropped ").unwrap().1.split_once(',').unwrap().0);
    counts.map(|count| count.parse::<u64>().unwrap()).sum()
}

/// How many packets have reached a device ahead of their turn, or been sent again.
fn recovered() -> u64 {
    let names = ["out_of_seq_request", "duplicate_request"];
    ["rxe0", "rxe1"].map(counters).iter().flat_map(|all| names.map(|name| all[name])).sum()
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn rc_verifies_with_loss_and_with_reordering() {
    let _turn = turn();
    // Each run is of a thousand packets or more, so that one percent of them is never none.
    let runs = [
        ("tag_bw", "-s 8K -n 600 -t 8 -r 8"),
        ("write_bw", "-s 64K -n 80 -t 4"),
        ("read_bw", "-s 64K -n 80 -t 4"),
        ("notify_bw", "-s 32K -n 150 -t 8"),
    ];
    let servers = runs.map(|(test, flags)| (Server::start(test, "-x 1"), flags));
    for (settings, drops) in [("loss 1%", true), ("delay 1ms reorder 98%", false)] {
        let _netem = Change::netem(settings);
        let mut before = [0, recovered()];
        for (server, flags) in &servers {
            server.verify(&format!("-x 1 {flags}"));
            let after = [dropped(), recovered()];
            println!(
                "{settings}, {}: dropped and recovered went from {before:?} to {after:?}",
                server.test
            );
            assert_eq!([after[0] > before[0], after[1] > before[1]], [drops, true]);
            before = after;
        }
    }
}

/// The type of each queue pair that a process has, such as `RC`.
fn queue_pairs_of(pid: u32) -> Vec<String> {
    // The kernel names the thread that made it.
    let is_ours = |id: &str| std::fs::exists(format!("/proc/{pid}/task/{id}")).unwrap();
    let field = |line: &str, name| {
        line.split_whitespace().skip_while(|&word| word != name).nth(1).map(str::to_owned)
    };
    let text = shell("rdma res show qp");
    let ours = text.lines().filter(|line| field(line, "pid").is_some_and(|id| is_ours(&id)));
    ours.map(|line| field(line, "type").unwrap()).collect()
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn ud_verifies_with_loss_and_reordering_and_holds_no_rc_queue_pair() {
    let _turn = turn();
    let servers = ["tag_bw", "write_bw", "notify_bw"].map(|test| Server::start(test, "-x 1"));
    let netem = Change::netem("loss 2% delay 1ms reorder 98%");
    for server in &servers {
        // A thousand packets or more, so that two percent of them is never none.
        let before = dropped();
        server.verify_over("UD", "-x 1 -c UD -s 100000 -n 40 -t 4");
        assert!(dropped() > before, "{} lost no packet", server.test);
    }
    drop(netem);

    let mut client = servers[0].start_client("-x 1 -c UD -s 100000 -D 600");
    client.await_header();
    // The probe of the path has an RC pair for a moment.
    let types = eventually("the client to hold no RC queue pair", || {
        Some(queue_pairs_of(client.child.id())).filter(|types| !types.iter().any(|it| it == "RC"))
    });
    assert_eq!(types, ["UD"]);
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn unreliable_tests_end_and_report_what_the_network_lost() {
    let _turn = turn();
    let servers = ["send_lat", "send_bw"].map(|test| Server::start(test, "-x 1"));
    let _netem = Change::netem("loss 10%");
    for (server, count) in servers.iter().zip([80, 300]) {
        let before = dropped();
        let ended = server.verify_over("UD", &format!("-x 1 -c UD --unreliable -s 1K -n {count}"));
        let (json, dropped) = (ended.json(), dropped() - before);
        let lost = json["results"]["n_lost"].as_u64().unwrap();
        println!("{}: netem dropped {dropped}\n{}", server.test, ended.stdout);
        assert!(dropped > 0 && (1..count / 2).contains(&lost), "{ended:?}");
    }
}

#[test]
#[ignore = "needs the guest: scripts/test runs it there"]
fn info_names_a_port_that_is_down_a_closed_device_node_and_a_cpu_quota() {
    let _turn = turn();
    let _spare = Change::make(
        "ip link add spare0 type veth peer name spare1; rdma link add spare type rxe netdev spare0",
        "rdma link delete spare; ip link delete spare0",
    );
    let _node =
        Change::make("chmod 0 /dev/infiniband/uverbs0", "chmod 666 /dev/infiniband/uverbs0");
    let _quota = Change::make(
        "cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir weft
         echo 150000 100000 >weft/cpu.max; echo $PPID >weft/cgroup.procs",
        "cd /sys/fs/cgroup; echo $PPID >cgroup.procs; echo $$ >cgroup.procs
         rmdir weft; echo -cpu >cgroup.subtree_control",
    );
    let info = confined("info", || {
        // SAFETY: it only takes a capability from this thread's children.
        let lost =
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0_u64, 0_u64, 0_u64) };
        assert_eq!(lost, 0);
    });
    info.assert_obstacle("port down", &["spare port 1", "ip link set"]);
    info.assert_obstacle("device node", &["/dev/infiniband/uverbs0", "Permission denied", "udev"]);
    info.assert_obstacle("CPU quota", &["1.50 CPUs", "cpu.max"]);
}
