//! The records of perftest's handshake, as bytes.

use std::fmt::Write;

use anyhow::{Result, bail};
use weftline_verbs::bare::Key;

use crate::loops::{Operation, TESTS};
use crate::measure::{Bandwidth, Metric, Quota};
use crate::plan::{Connection, Plan, Step};

/// A key's length without a GID, and with one. Each ends in a zero byte.
pub const SHORT_KEY_LEN: usize = 59;
pub const LONG_KEY_LEN: usize = 108;
/// Later versions trade a block of parameters, but not with a peer that claims this one. perftest
/// reads no further than the zero byte, so what follows is for another weft.
const VERSION: &[u8; 6] = b"6.06\0W";
const OLDEST_VERSION: f64 = 5.7;
/// What each byte after that stands for.
const TRAITS: [&str; 8] = ["test", "-c", "-b", "-a", "-q", "-s", "-n or -D", "--run_infinitely"];

/// The first record, with a digest of each setting that the two sides must share.
pub fn version(plan: &Plan, step: &Step) -> [u8; 16] {
    let (test, flow) = (step.test, &plan.flow);
    let both_work = flow.bidirectional
        || test.operation == Operation::Send
        || test.metric == Metric::HalfRoundTrip;
    let if_shared = |value: u64| if both_work { value } else { 0 };
    let traits = [
        TESTS.iter().position(|it| it.name == test.name).unwrap_or(0) as u64,
        (plan.connection == Some(Connection::Ud)).into(),
        flow.bidirectional.into(),
        if_shared((plan.sizes.len() > 1).into()),
        flow.links() as u64,
        if_shared(step.size as u64),
        if_shared(match plan.quota {
            Quota::Count(count) => count,
            Quota::Time(time) => time.as_nanos() as u64,
        }),
        if_shared(flow.run_infinitely.into()),
    ];
    let mut record = [0; 16];
    record[..6].copy_from_slice(VERSION);
    record[6..14].copy_from_slice(&traits.map(|value| (value % 251) as u8));
    record
}

/// Says what is wrong with the peer's first record, as the rest of a sentence about the peer.
pub fn check_version(ours: &[u8; 16], theirs: &[u8; 16]) -> Result<()> {
    let text = theirs.split(|&byte| byte == 0).next().unwrap_or_default();
    match str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok()) {
        Some(version) if version >= OLDEST_VERSION => {}
        Some(version) => bail!("speaks version {version} of perftest's protocol; upgrade it"),
        None => bail!("is not perftest; check the port, and run it without --dont_xchg_versions"),
    }
    let differs = |&index: &usize| ours[6 + index] != theirs[6 + index];
    match (0..TRAITS.len()).find(differs).filter(|_| theirs.starts_with(VERSION)) {
        Some(0) => {
            let name = TESTS.get(usize::from(theirs[6])).map_or("another test", |test| test.name);
            bail!("runs {name}; name the same test on both sides")
        }
        Some(index) => bail!("differs in {}; give both sides the same", TRAITS[index]),
        None => Ok(()),
    }
}

pub fn write_key(key: &Key) -> Vec<u8> {
    let Key { lid, reads, number, first_psn, remote_key, address, gid } = *key;
    let mut text = format!(
        "{lid:04x}:{reads:04x}:{number:06x}:{first_psn:06x}:{remote_key:08x}:{address:016x}:"
    );
    gid.iter().flatten().for_each(|byte| _ = write!(text, "{byte:02x}:"));
    text += if gid.is_some() { "00000000:\0" } else { "00000000\0" };
    text.into_bytes()
}

pub fn read_key(record: &[u8]) -> Option<Key> {
    let fields = str::from_utf8(record).ok()?.trim_end_matches(['\0', ':']).split(':');
    let fields: Option<Vec<u64>> = fields.map(|hex| u64::from_str_radix(hex, 16).ok()).collect();
    let &[lid, reads, number, first_psn, remote_key, address, ref gid @ .., _] = &fields?[..]
    else {
        return None;
    };
    let gid: Vec<u8> = gid.iter().map(|&byte| byte.try_into().ok()).collect::<Option<_>>()?;
    Some(Key {
        lid: lid.try_into().ok()?,
        gid: if gid.is_empty() { None } else { Some(gid.try_into().ok()?) },
        number: u32::try_from(number).ok().filter(|number| number >> 24 == 0)?,
        first_psn: first_psn.try_into().ok()?,
        reads: reads.min(u8::MAX.into()) as u8,
        address,
        remote_key: remote_key.try_into().ok()?,
    })
}

/// One side's result in a bandwidth test.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub size: usize,
    pub iterations: u64,
    pub rates: Bandwidth,
}

impl Outcome {
    /// Its five records. perftest prints bandwidths as they come, so they go in the user's unit.
    pub fn write(&self, in_gigabits: bool) -> [u64; 5] {
        let unit = if in_gigabits { f64::from(8 << 20) / 1e9 } else { 1.0 };
        let Bandwidth { peak, average, message_rate } = self.rates;
        let [peak, average, rate] = [peak * unit, average * unit, message_rate].map(f64::to_bits);
        [self.size as u64, self.iterations, peak, average, rate]
    }

    /// The records do not name their unit, so the bandwidths follow from the message rate.
    pub fn read([size, iterations, peak, average, rate]: [u64; 5]) -> Option<Self> {
        let figures @ [peak, average, message_rate] = [peak, average, rate].map(f64::from_bits);
        let sane = figures.iter().all(|figure| (0.0..1e15).contains(figure)) && size >> 40 == 0;
        let excess = if average > 1e-9 { (peak / average).max(1.0) } else { 1.0 };
        let average = message_rate * 1e6 * size as f64 / f64::from(1 << 20);
        let rates = Bandwidth { peak: average * excess, average, message_rate };
        sane.then_some(Self { size: size as usize, iterations, rates })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_and_written_as_perftest_has_them() {
        let traced = b"0000:0001:000014:e44c09:00000505:0000558ae96ba000:\
            00:00:00:00:00:00:00:00:00:00:ff:ff:0a:4d:00:02:00000000:\0";
        let key = read_key(traced).unwrap();
        assert_eq!((key.number, key.address, key.gid.unwrap()[13]), (0x14, 0x558a_e96b_a000, 77));
        assert_eq!((write_key(&key), traced.len()), (traced.to_vec(), LONG_KEY_LEN));
        let short = Key { lid: 7, gid: None, ..key };
        let record = write_key(&short);
        assert_eq!((read_key(&record), record.len()), (Some(short), SHORT_KEY_LEN));
        for damaged in [&traced[..70], &traced[..30], b"", b"\xff:0", b"10000:1:1:1:1:1:0"] {
            assert_eq!(read_key(damaged), None);
        }
    }

    #[test]
    fn a_result_means_the_same_in_either_unit_and_text_is_not_one() {
        let rates = Bandwidth { peak: 3e6, average: 2e6, message_rate: 2.0 };
        let outcome = Outcome { size: 1 << 20, iterations: 9, rates };
        for in_gigabits in [false, true] {
            let rates = Outcome::read(outcome.write(in_gigabits)).unwrap().rates;
            assert_eq!((rates.peak.round(), rates.average), (3e6, 2e6));
        }
        assert!(Outcome::read([u64::from_be_bytes(*b"0000:000"); 5]).is_none());
        assert!(Outcome::read([8, 1, 0, 0, f64::NAN.to_bits()]).is_none());
    }
}
