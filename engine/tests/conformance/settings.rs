//! What an endpoint checks when it opens: capabilities, ranges and its port.

use crate::harness::*;

suite! {
    every_fabric: [
        capabilities_that_can_be_met_work,
        a_capability_that_cannot_be_met_fails_at_open_by_name,
    ],
}

fn capabilities_that_can_be_met_work(fabric: Fabric) {
    let origin =
        fabric.builder(A).rx_contexts(0).require(Capability::Send).require(Capability::Rma);
    let target = fabric
        .builder(B)
        .tx_contexts(0)
        .require(Capability::Receive)
        .require(Capability::RmaTarget);
    let mut pair = Pair::open(origin, target);
    pair.assert_carries(8);
    let (_window, remote) = pair.window(vec![3], Rights::READ);
    assert_eq!(pair.read(remote, 0, 1), [3]);
}

fn a_capability_that_cannot_be_met_fails_at_open_by_name(fabric: Fabric) {
    let cases = [
        (Capability::Send, fabric.builder(A).tx_contexts(0)),
        (Capability::Rma, fabric.builder(A).tx_contexts(0)),
        (Capability::Receive, fabric.builder(A).rx_contexts(0)),
        (Capability::RmaTarget, fabric.builder(A).rx_contexts(0)),
        (Capability::NativeRma, Fabric::Tcp.builder(A)),
    ];
    for (capability, builder) in cases {
        let error = builder.require(capability).open().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_names(&error, &[&format!("{capability:?}")]);
    }
}

#[test]
fn a_setting_out_of_range_is_named() {
    let builder = || Fabric::Tcp.builder(A);
    let cases = [
        ("contexts", builder().contexts(0)),
        ("contexts", builder().contexts(MAX_CONTEXTS + 1)),
        ("tx_depth", builder().tx_depth(0)),
        ("rx_depth", builder().rx_depth(usize::MAX)),
        ("holding_budget", builder().holding_budget(usize::MAX)),
        ("timeout", builder().timeout(Duration::ZERO)),
        ("timeout", builder().timeout(Duration::MAX)),
        ("transport", builder().transports([])),
        ("job key", builder().job_key("")),
        ("99999", builder().cores([99_999])),
    ];
    for (name, builder) in cases {
        let error = builder.open().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert_names(&error, &[name]);
    }
}

#[test]
fn a_port_in_use_is_named() {
    let first = Fabric::Tcp.builder(A).open().unwrap();
    let error = Fabric::Tcp.builder(B).listen(first.local_addr()).open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Resources);
    assert_names(&error, &[&first.local_addr().to_string()]);
}

#[test]
fn a_named_device_that_is_missing_is_an_error_and_not_a_fallback() {
    let error = Fabric::Tcp.mixed(A).device("no_such_device").open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_names(&error, &["verbs"]);
}

#[test]
fn a_pool_that_cannot_exist_is_an_error() {
    let context = open_one(Fabric::Tcp.builder(A));
    for (count, len) in [(0, 64), (usize::MAX, 64), (1, usize::MAX), (1, 1 << 60)] {
        assert!(context.pool(count, len).is_err(), "{count} buffers of {len} bytes");
    }
}
