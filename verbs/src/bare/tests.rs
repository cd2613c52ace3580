//! Bare queue pairs on the strict NIC, which checks what Soft-RoCE forgives.

use std::time::Duration;

use super::*;
use crate::Choice;
use crate::strict::{Network, Nic};

const DATAGRAM: Verb = Verb::Datagram(0x1111_1111);

fn open(network: Network, device: usize, verb: Verb, gid_index: Option<u8>) -> Pairs {
    let choice =
        Choice { device: Some(Network::device_name(device)), gid_index, ..Choice::default() };
    let layout = Layout {
        verb,
        pairs: 2,
        send_depth: 128,
        receive_depth: 512,
        span: 4096,
        mtu: 4096,
        near: Some([127, 77, 0, device as u8 + 1].into()),
        node: None,
        huge_pages: false,
    };
    Pairs::new(&Device::open(network.library(), &choice).unwrap(), layout).unwrap()
}

fn connect(client: &mut Pairs, server: &mut Pairs) -> Result<(), Error> {
    server.face(&client.key(0))?;
    (0..2).try_for_each(|pair| {
        server.connect(pair, &client.key(pair))?;
        client.connect(pair, &server.key(pair))
    })
}

#[test]
fn every_verb_streams_within_a_small_nics_limits_on_roce_and_infiniband() {
    let verbs = [Verb::Send, DATAGRAM, Verb::Write, Verb::Read, Verb::FetchAdd, Verb::CompareSwap];
    let fabrics = [(false, None), (true, None), (true, Some(0))];
    for (verb, (infiniband, gid)) in verbs.into_iter().flat_map(|it| fabrics.map(|on| (it, on))) {
        let nic = Nic { infiniband, ..Nic::default() };
        let network = Network::new(7, &[Nic { max_rd_atomic: 8, ..nic }, nic]);
        let (mut client, mut server) = (open(network, 0, verb, gid), open(network, 1, verb, None));
        connect(&mut client, &mut server).unwrap();
        assert_eq!(server.key(0).gid.is_some(), !infiniband || gid.is_some());
        for len in if verb.is_atomic() { [8, 8] } else { [96, 1024] } {
            // Completions are asked for more rarely than the send queue could bear.
            let work = Work { len, signal_every: 100, stride: 1024, cycle: 4096 };
            client.set_work(work).and(server.set_work(work)).unwrap();
            let (mut left, mut completed, mut received) = ([9, 9], 0, 0);
            for tick in 0..5000 {
                for (pair, left) in left.iter_mut().enumerate() {
                    if *left > 0 && client.room(pair) >= 5 {
                        *left -= 1;
                        client.post(pair, 5, *left == 0).unwrap();
                    }
                }
                network.step(Duration::from_micros(tick));
                completed += client.poll().unwrap().completed;
                let harvest = server.poll().unwrap();
                assert_eq!(harvest.odd_len, None);
                received += harvest.received;
            }
            let messages = if [Verb::Send, DATAGRAM].contains(&verb) { 90 } else { 0 };
            assert_eq!((completed, received), (90, messages), "{verb:?}");
        }
        drop((client, server));
        assert_eq!((network.take_violations(), network.live_objects()), (vec![], vec![]));
    }
}

#[test]
fn what_cannot_cross_is_refused_with_the_reason() {
    let network = Network::new(7, &[Nic::default(), Nic { infiniband: true, ..Nic::default() }]);
    let [mut roce, mut infiniband] = [0, 1].map(|device| open(network, device, DATAGRAM, None));
    let complaint = |result: Result<(), Error>| result.unwrap_err().to_string();
    assert!(complaint(connect(&mut roce, &mut infiniband)).contains("InfiniBand and the other"));
    assert!(complaint(roce.set_work(Work { len: 1025, ..Work::default() })).contains("1024 bytes"));
    let link_local = open(network, 0, DATAGRAM, Some(1)).key(0);
    assert!(complaint(roce.connect(0, &link_local)).contains("one IP version"));
    roce.face(&link_local).unwrap();
    assert_eq!(roce.gid().map(|gid| gid.index), Some(1));
}
