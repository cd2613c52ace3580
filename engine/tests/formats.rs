//! What earlier releases have written can still be read. `data/` has a file for each version of each
//! format. A new version adds a file, and none is ever edited.

use std::fmt::Display;
use std::str::FromStr;

use weftline::{Address, DatagramAddress, Error, Transport, WindowKey};

/// Parses a stored text, and checks that none of it was lost.
#[track_caller]
fn open<T: FromStr<Err = Error> + Display>(text: &str) -> T {
    let value: T = text.parse().unwrap();
    assert_eq!(value.to_string(), text.trim_end());
    value
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.trim_end().split_once(':').unwrap().1).unwrap()
}

#[test]
fn an_address_of_version_1_opens() {
    let text = include_str!("data/address-v1.txt");
    let address: Address = open(text);
    assert_eq!(Address::from_bytes(&bytes(text)).unwrap(), address);
    let fields = format!("{address:?}");
    assert!(fields.contains("[127.0.0.1, ::1]") && fields.contains("port: 7000"), "{fields}");
}

#[test]
fn datagram_addresses_of_version_1_open() {
    let udp = include_str!("data/datagram-address-v1-udp.txt");
    let ud = include_str!("data/datagram-address-v1-ud.txt");
    for (text, transport, socket) in
        [(udp, Transport::Tcp, Some(([127, 0, 0, 1], 7000).into())), (ud, Transport::Verbs, None)]
    {
        let address: DatagramAddress = open(text);
        assert_eq!(DatagramAddress::from_bytes(&bytes(text)).unwrap(), address);
        assert_eq!((address.transport(), address.socket_addr()), (transport, socket));
    }
}

#[test]
fn a_window_key_of_version_1_opens() {
    let text = include_str!("data/window-key-v1.txt");
    let key: WindowKey = open(text);
    assert_eq!(WindowKey::from_bytes(&bytes(text)).unwrap(), key);
    assert!(format!("{key:?}").contains("context: 3"), "{key:?}");
}
