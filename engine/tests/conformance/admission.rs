//! Who may connect: a holder of the address or the job key, and nobody else.

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use crate::addressing::greet;
use crate::harness::*;

suite! {
    every_fabric: [
        the_full_address_admits_without_a_key,
        the_job_key_admits_by_host_and_port,
        an_endpoint_can_admit_anyone,
        host_and_port_without_the_key_is_refused_with_the_reason,
        an_address_with_the_wrong_secret_is_refused,
    ],
    unsimulated: [
        strangers_are_turned_away_and_disturb_nothing,
        silent_strangers_do_not_keep_peers_out,
        a_stranger_may_not_announce_a_long_message,
        another_version_is_refused_by_number_on_both_sides,
    ],
}

/// Where the secret lies in a serialised address.
const SECRET: std::ops::Range<usize> = 16..32;

fn keyed(builder: Builder, key: Option<&str>) -> Context {
    open_one(key.into_iter().fold(builder, Builder::job_key))
}

fn by_port(all: &[Context]) -> Peer {
    all[0].endpoint().insert_host(&all[1].endpoint().local_addr().to_string()).unwrap()
}

fn by_address(all: &[Context]) -> Peer {
    all[0].endpoint().insert(&all[1].endpoint().address()).unwrap()
}

#[track_caller]
fn refusal(all: &mut Vec<Context>, peer: Peer) -> Error {
    let send = all[0].send(peer, vec![1]).post();
    let error = all.failure(0, send);
    assert_eq!(error.kind(), ErrorKind::NotSent);
    assert_names(&error, &[&all[1].endpoint().local_addr().to_string()]);
    assert_eq!(all[1].peek(Filter::untagged()).unwrap(), None);
    error
}

fn the_full_address_admits_without_a_key(fabric: Fabric) {
    for (ours, theirs) in [(None, Some("one")), (Some("one"), None), (Some("one"), Some("other"))] {
        let mut all = vec![keyed(fabric.builder(A), ours), keyed(fabric.builder(B), theirs)];
        let peer = by_address(&all);
        greet(&mut all, peer);
    }
}

fn the_job_key_admits_by_host_and_port(fabric: Fabric) {
    let mut all = Vec::from([A, B].map(|side| keyed(fabric.builder(side), Some("shared"))));
    let peer = by_port(&all);
    greet(&mut all, peer);
}

fn an_endpoint_can_admit_anyone(fabric: Fabric) {
    let mut all = vec![open_one(fabric.builder(A)), open_one(fabric.builder(B).admit_anyone())];
    let peer = by_port(&all);
    greet(&mut all, peer);
}

fn host_and_port_without_the_key_is_refused_with_the_reason(fabric: Fabric) {
    let log = Log::capture();
    let (one, other) = ("hunter2-one", "hunter2-other");
    for (ours, theirs) in
        [(None, None), (None, Some(one)), (Some(one), None), (Some(one), Some(other))]
    {
        let mut all = vec![keyed(fabric.builder(A), ours), keyed(fabric.builder(B), theirs)];
        let peer = by_port(&all);
        let error = refusal(&mut all, peer);
        assert_names(&error, &["key"]);
        assert!(!error.to_string().contains("hunter2") && !log.mentions("hunter2"));

        let peer = by_address(&all);
        greet(&mut all, peer);
    }
}

fn an_address_with_the_wrong_secret_is_refused(fabric: Fabric) {
    let log = Log::capture();
    let mut all = vec![open_one(fabric.builder(A)), open_one(fabric.builder(B))];
    let mut bytes = all[1].endpoint().address().to_bytes();
    bytes[SECRET.end - 1] ^= 1;
    let peer = all[0].endpoint().insert(&Address::from_bytes(&bytes).unwrap()).unwrap();
    let error = refusal(&mut all, peer);
    let secret = hex::encode(&bytes[SECRET.start..SECRET.end - 1]);
    assert!(!error.to_string().contains(&secret) && !log.mentions(&secret));
}

fn stranger(context: &Context) -> TcpStream {
    let stream = TcpStream::connect(context.endpoint().local_addr()).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream
        .read(&mut [0; 256])
        .map_or_else(|error| error.kind() != IoKind::WouldBlock, |len| len == 0)
}

fn strangers_are_turned_away_and_disturb_nothing(fabric: Fabric) {
    let log = Log::capture();
    let mut pair = Pair::new(fabric).linked();
    let http = b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n".to_vec();
    for bytes in [http, pattern(1, 4 * KIB), pattern(2, 200), vec![0xff; 64], vec![0; 64]] {
        let mut stream = stranger(&pair.b);
        stream.write_all(&bytes).unwrap();
        let name = stream.local_addr().unwrap().to_string();
        pair.until("the stranger is turned away", |_| is_closed(&stream));
        pair.until("the refusal is logged", |_| log.mentions(&name));
        pair.assert_carries(LONG);
    }
    assert_eq!(pair.b.poll(), 0);
}

fn silent_strangers_do_not_keep_peers_out(fabric: Fabric) {
    let log = Log::capture();
    let mut pair = Pair::open(fabric.builder(A), fabric.builder(B).timeout(fabric.short_timeout()));
    let mut strangers: Vec<_> = (0..40).map(|_| stranger(&pair.b)).collect();
    strangers[0].write_all(b"W").unwrap();
    pair.assert_carries(LONG);
    for stream in &strangers {
        pair.doze_until("the stranger is turned away", |_| is_closed(stream).then_some(()));
        let name = stream.local_addr().unwrap();
        assert!(log.mentions(&format!("{name}: it did not finish the handshake in time")));
    }
    pair.assert_carries(LONG);
}

/// Says `bytes` to B, and waits until it hangs up for a reason that starts with `why`.
#[track_caller]
fn assert_refuses(pair: &mut Pair, bytes: &[u8], why: &str) {
    let (log, mut stream) = (Log::capture(), stranger(&pair.b));
    stream.write_all(bytes).unwrap();
    pair.doze_until("the stranger is turned away", |_| is_closed(&stream).then_some(()));
    let line = format!("{}: {why}", stream.local_addr().unwrap());
    assert!(log.mentions(&line), "{line:?} is not in the log");
}

fn another_version_is_refused_by_number_on_both_sides(fabric: Fabric) {
    const PREAMBLE: &[u8] = b"WEFTLINE\x63\0";
    let mut pair = Pair::new(fabric).linked();
    assert_refuses(&mut pair, PREAMBLE, "its wire protocol is version 99");

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let place = listener.local_addr().unwrap().to_string();
    let newer = pair.a.endpoint().insert_host(&place).unwrap();
    let send = pair.a.send(newer, vec![1]).post();
    listener.set_nonblocking(true).unwrap();
    let (mut stream, _) = pair.doze_until("the endpoint dials", |_| listener.accept().ok());
    stream.write_all(PREAMBLE).unwrap();
    let error = pair.failure(A, send);
    assert_eq!(error.kind(), ErrorKind::NotSent);
    assert_names(&error, &[&place, "version 99", "upgrade"]);
    pair.assert_carries(LONG);
}

fn a_stranger_may_not_announce_a_long_message(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    // A refusal starts with the listener's own preamble.
    let mut greeter = stranger(&pair.b);
    greeter.write_all(b"?").unwrap();
    let mut preamble = [0; 10];
    greeter.set_nonblocking(false).unwrap();
    greeter.read_exact(&mut preamble).unwrap();
    for len in [513, u16::MAX] {
        let why = format!("it sent a control message of {len} bytes");
        assert_refuses(&mut pair, &[&preamble[..], &len.to_le_bytes()].concat(), &why);
    }
    pair.assert_carries(LONG);
}
