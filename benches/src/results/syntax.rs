//! Turns a file into a JSON value, also if it is in the form that perftest wrote until 2024.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

/// Room for a mesh of a thousand ranks.
const MAX_MIB: u64 = 256;
const CUT_SHORT: &str = "it is cut short; copy it again, or repeat the run";
pub const NO_RESULT: &str = "give a file that weft or perftest wrote with --out_json";

pub fn read(path: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|it| it.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes));
    read.map_err(|error| anyhow!("{error}; {NO_RESULT}"))?;
    ensure!(bytes.len() as u64 <= MAX_MIB << 20, "it is over {MAX_MIB} MiB; {NO_RESULT}");
    let text = decode(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    ensure!(!text.trim().is_empty(), "it is empty, as a failed run leaves it; repeat the run");
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    if lines.next() == Some("{") && lines.next() == Some("test_info: {") {
        return unquoted(text);
    }
    match serde_json::from_str(text) {
        Ok(value) => Ok(value),
        Err(error) if error.is_eof() => bail!(CUT_SHORT),
        // With --output, newer perftest still leaves a comma before a brace.
        Err(error) => unquoted(text).map_err(|_| anyhow!("it is not JSON ({error}); {NO_RESULT}")),
    }
}

/// PowerShell's `>` writes UTF-16, with a mark.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.chunks_exact(2).map(|it| unit([it[0], it[1]]))))
}

/// Reads objects of one `key: value` a line. Keys may hold spaces and dots, and words lack quotes,
/// so it is not JSON5 either.
fn unquoted(text: &str) -> Result<Value> {
    let (mut root, mut open, mut depth) = (Map::new(), None::<(String, Map<_, _>)>, 0);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.trim().trim_end_matches(',');
        let pair = line.split_once(':').map(|(key, it)| (key.trim().trim_matches('"'), it.trim()));
        match (line, pair, depth, &mut open) {
            ("", ..) => {}
            ("{", _, 0, _) if root.is_empty() => depth = 1,
            ("}", _, 1, None) => depth = 0,
            ("}", _, 1, Some(_)) => root.extend(open.take().map(|(key, it)| (key, it.into()))),
            (_, Some((key, "{")), 1, None) => open = Some((key.to_owned(), Map::new())),
            (_, Some((key, value)), _, Some((_, object))) => {
                let value = serde_json::from_str(value).unwrap_or_else(|_| value.into());
                object.insert(key.to_owned(), value);
            }
            _ if depth > 0 && number == text.lines().count() => bail!(CUT_SHORT),
            _ => bail!("line {number} is not as perftest writes it; {NO_RESULT}"),
        }
    }
    ensure!(depth == 0, CUT_SHORT);
    Ok(root.into())
}
