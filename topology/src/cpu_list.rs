//! The kernel's notation for a list of CPUs, such as `0-3,8`.

use crate::Error;

/// The most CPUs that Linux can be built for. It bounds both a CPU's number and a list's length.
pub(crate) const MAX_CPUS: usize = 8192;

/// Parses a list of CPU numbers and ranges, keeping its order and its repeats.
///
/// A list has between 1 and 8192 entries, each below 8192.
///
/// ```
/// assert_eq!(weftline_topology::parse_cpu_list("8,0-2")?, [8, 0, 1, 2]);
/// # Ok::<(), weftline_topology::Error>(())
/// ```
pub fn parse_cpu_list(text: &str) -> Result<Vec<usize>, Error> {
    parse(text).map_err(|reason| Error::CpuList { text: text.chars().take(64).collect(), reason })
}

fn parse(text: &str) -> Result<Vec<usize>, &'static str> {
    let mut cpus = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (parse_number(first)?, parse_number(last)?);
        if first > last {
            return Err("a range runs backwards");
        }
        if cpus.len() + (last - first) >= MAX_CPUS {
            return Err("it has more than 8192 entries");
        }
        cpus.extend(first..=last);
    }
    Ok(cpus)
}

fn parse_number(text: &str) -> Result<usize, &'static str> {
    let text = text.trim();
    if text.is_empty() {
        return Err("a number is missing");
    }
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("an entry is not a number");
    }
    text.parse().ok().filter(|&cpu| cpu < MAX_CPUS).ok_or("CPU numbers end at 8191")
}

/// Writes `cpus` as [`parse_cpu_list`] reads them.
pub fn format_cpu_list(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_keeps_its_order_and_repeats() {
        assert_eq!(parse_cpu_list("8, 0-2,1\n").unwrap(), [8, 0, 1, 2, 1]);
        assert_eq!(format_cpu_list(&[8, 0, 1, 2, 1]), "8,0-2,1");
    }

    #[test]
    fn malformed_list_is_refused_without_control_characters() {
        for text in ["", "1,", "-1", "1-", "3-1", "1-2-3", "+1", "x", "\x1b[2J"] {
            let message = parse_cpu_list(text).unwrap_err().to_string();
            assert!(message.contains("such as 0-3,8"), "{message}");
            assert!(!message.contains(char::is_control), "{message:?}");
        }
    }

    #[test]
    fn list_is_bounded() {
        assert_eq!(parse_cpu_list("0-8191").unwrap().len(), MAX_CPUS);
        for text in ["8192", "0-8191,0", "0-99999999999999999999999"] {
            assert!(parse_cpu_list(text).is_err(), "{text}");
        }
    }
}
