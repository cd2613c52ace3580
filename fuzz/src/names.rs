//! What users copy and type: addresses, window keys, `host:port` and tag formats.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use weftline::sim::Simulation;
use weftline::{Address, Endpoint, Error, ErrorKind, Filter, TagFormat, WindowKey};

use crate::input::Input;
use crate::{assert_plain, heap};

/// A name is refused in plain words, or survives a round trip.
pub fn names(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    match input.below(4) {
        0 => heap::within(1 << 16, || address(input)),
        1 => heap::within(1 << 16, || window_key(input)),
        2 => heap::within(1 << 16, || tag_format(input)),
        _ => host_and_port(input),
    }
}

fn accepted<T>(result: Result<T, Error>) -> Option<T> {
    let check = |error: &Error| {
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert_plain(error);
    };
    result.inspect_err(check).ok()
}

/// Checks that the text form of `bytes` reads as they do, and that other text is safe to read.
fn check_text<T>(input: &mut Input, prefix: &str, bytes: &[u8], value: Option<&T>)
where
    T: Debug + Display + PartialEq + FromStr<Err = Error>,
{
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let text = format!("{prefix}{hex}");
    assert_eq!(accepted(text.parse::<T>()).as_ref(), value);
    let forms = [format!("*{text}*"), format!("{prefix}*"), text.to_uppercase()];
    if let Some(other) = accepted(input.text(&forms.each_ref().map(|it| &it[..])).parse::<T>()) {
        assert_eq!(other.to_string().parse::<T>().unwrap(), other);
    }
}

fn address(input: &mut Input) -> bool {
    let (v4, v6) = (input.below(10), input.pick(&[0, 0, 1, 2, 15]));
    let mut bytes = vec![1, (v4 | v6 << 4) as u8];
    bytes.extend((0..30 + 4 * v4 + 16 * v6).map(|_| input.byte()));
    bytes.resize(bytes.len() + input.pick(&[0, 0, 1, 28]), 0);
    input.damage(&mut bytes);
    let address = accepted(Address::from_bytes(&bytes));
    check_text(input, "weft:", &bytes, address.as_ref());
    let Some(address) = address else { return false };

    let mut again = address.to_bytes();
    assert!(bytes.len() <= Address::MAX_LEN && again.len() <= bytes.len());
    again.resize(bytes.len(), 0);
    assert_eq!(again, bytes);
    true
}

fn window_key(input: &mut Input) -> bool {
    let mut bytes = vec![1];
    bytes.extend((input.number() as u16).to_le_bytes());
    bytes.extend(input.word().to_le_bytes());
    input.damage(&mut bytes);
    let key = accepted(WindowKey::from_bytes(&bytes));
    check_text(input, "weft-window:", &bytes, key.as_ref());
    key.inspect(|key| assert_eq!(key.to_bytes()[..], bytes[..])).is_some()
}

/// The endpoint is simulated and is never polled, so no name is looked up or dialled.
fn host_and_port(input: &mut Input) -> bool {
    let forms =
        ["localhost:#", "127.0.0.#:#", "[::#]:#", "[::1%#]:#", "::#", "weft:#*", "*:#", "*"];
    let text = input.text(&forms);
    let sim = Simulation::new(0);
    let endpoint = sim.host().open(Endpoint::builder()).unwrap();
    let Some(peer) = accepted(heap::within(1 << 16, || endpoint.insert_host(&text))) else {
        return false;
    };
    assert_plain(&text.trim());
    let (host, port) = text.trim().rsplit_once(':').expect("it has a port");
    assert!(!host.is_empty() && port.parse::<u16>().is_ok_and(|port| port != 0), "{text:?}");
    assert_eq!(endpoint.insert_host(&format!(" {text}\n")).unwrap(), peer);
    endpoint.remove(peer).unwrap();
    assert_ne!(endpoint.insert_host(&text).unwrap(), peer);
    true
}

fn tag_format(input: &mut Input) -> bool {
    let names: Vec<_> = (0..input.below(5)).map(|_| input.text(&["field#", "*"])).collect();
    let mut width = || if input.one_in(8) { input.number() } else { input.below(33) as u64 };
    let fields: Vec<_> = names.iter().map(|name| (&name[..], width() as u32)).collect();
    let total: u64 = fields.iter().map(|&(_, width)| u64::from(width)).sum();
    let distinct = (0..names.len()).all(|at| !names[..at].contains(&names[at]));
    let format = accepted(TagFormat::new(&fields));
    assert_eq!(format.is_some(), total <= 64 && distinct && fields.iter().all(|it| it.1 > 0));
    let Some(format) = format else { return false };

    let values: Vec<_> = fields.iter().map(|&(name, _)| (name, input.number())).collect();
    let expected = fields.iter().zip(&values).try_fold(0, |tag, (&(_, width), &(_, value))| {
        (u128::from(value) >> width == 0).then_some(tag << width | u128::from(value))
    });
    let tag = accepted(format.tag(&values));
    assert_eq!(tag.map(|tag| u128::from(tag.0)), expected);
    let Some(tag) = tag else { return false };
    for &(name, value) in &values {
        assert_eq!(format.field(tag, name).unwrap(), value);
    }
    assert_eq!(format.filter(&values).unwrap(), Filter::tagged(tag));
    let other = input.text(&["*"]);
    assert_eq!(accepted(format.field(tag, &other)).is_some(), names.contains(&other));
    true
}
