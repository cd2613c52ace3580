//! Pinning and leases on the machine that runs the tests.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::{env, fs, io, thread};

use weftline_topology::{
    Topology, confine_current_thread, current_cpu, current_node, parse_cpu_list, pin_current_thread,
};

/// Runs `test` on a thread of its own, so that its pin does not outlast it.
fn on_scratch_thread(test: impl FnOnce() + Send + 'static) {
    thread::spawn(test).join().unwrap();
}

fn kernel_mask() -> Vec<usize> {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    parse_cpu_list(status.lines().find_map(|l| l.strip_prefix("Cpus_allowed_list:")).unwrap())
        .unwrap()
}

#[test]
fn pinned_thread_runs_on_its_cpu_and_node_until_it_is_let_go() {
    on_scratch_thread(|| {
        let topology = Topology::discover().unwrap();
        for &cpu in topology.allowed() {
            pin_current_thread(cpu).unwrap();
            assert_eq!((current_cpu(), current_node()), (Some(cpu), topology.node_of_cpu(cpu)));
            assert_eq!(kernel_mask(), [cpu]);
        }
        confine_current_thread(topology.allowed()).unwrap();
        assert_eq!(kernel_mask(), topology.allowed());
    });
}

#[test]
fn pin_to_a_missing_cpu_fails_and_changes_nothing() {
    let before = kernel_mask();
    let absent = Topology::discover().unwrap().cpus().last().unwrap().id + 1;
    for cpu in [absent, 8191, usize::MAX] {
        let message = pin_current_thread(cpu).unwrap_err().to_string();
        assert!(message.contains(&format!("CPU {cpu}:")), "{message}");
    }
    assert!(confine_current_thread(&[]).is_err());
    assert_eq!(kernel_mask(), before);
}

/// This test binary, set to run the child's half of one test.
fn child(test: &str, launcher: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.arg("WEFT_TEST_CHILD=1").args(launcher).arg(env::current_exe().unwrap());
    command.args([test, "--exact", "--include-ignored", "--nocapture"]);
    command
}

fn is_child() -> bool {
    env::var_os("WEFT_TEST_CHILD").is_some()
}

fn assert_passes(mut child: Command) {
    let output = child.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

#[test]
fn first_discovery_sees_past_a_pin_made_by_other_code() {
    if !is_child() {
        return assert_passes(child("first_discovery_sees_past_a_pin_made_by_other_code", &[]));
    }
    let before = kernel_mask();
    on_scratch_thread(move || {
        assert!(core_affinity::set_for_current(core_affinity::CoreId { id: before[0] }));
        assert_eq!(Topology::discover().unwrap().allowed(), before);
    });
}

#[test]
fn placement_stays_inside_a_taskset() {
    if !is_child() {
        let cpu = kernel_mask().last().unwrap().to_string();
        return assert_passes(child("placement_stays_inside_a_taskset", &["taskset", "-c", &cpu]));
    }
    let placement = Topology::discover().unwrap().place(2, None, None).unwrap();
    assert_eq!(placement.cpus(), kernel_mask().repeat(2));
    assert!(placement.is_crowded());
}

// Leases are shared by the whole host, so this needs a machine where nothing else holds one.
#[test]
#[ignore = "needs two NUMA nodes: scripts/test runs it in the guest"]
fn two_nodes_process_keeps_others_off_its_cpu_until_it_is_killed() {
    let topology = Topology::discover().unwrap();
    let place = || topology.place(1, None, None).unwrap();
    if is_child() {
        let placement = place();
        eprintln!("{}", placement.cpus()[0]);
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let mut holder = child("two_nodes_process_keeps_others_off_its_cpu_until_it_is_killed", &[]);
    holder.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    let line = BufReader::new(holder.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let while_held = place().cpus()[0];
    holder.kill().unwrap();
    holder.wait().unwrap();
    assert_ne!(while_held.to_string(), line);
    assert_eq!(place().cpus()[0].to_string(), line);
}

#[test]
#[ignore = "needs two NUMA nodes: scripts/test runs it in the guest"]
fn two_nodes_placement_follows_the_node_asked_for() {
    on_scratch_thread(|| {
        let topology = Topology::discover().unwrap();
        let nodes = Vec::from_iter(topology.nodes().iter().filter(|node| !node.cpus.is_empty()));
        assert!(nodes.len() >= 2);
        for node in nodes {
            let placement = topology.place(1, Some(node.id), None).unwrap();
            pin_current_thread(placement.cpus()[0]).unwrap();
            assert_eq!(current_node(), Some(node.id));
        }
    });
}
