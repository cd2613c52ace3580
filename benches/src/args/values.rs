//! Sizes, limits and times, as the flags spell them.

use std::time::Duration;

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let (digits, shift) = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((text.strip_suffix(suffix)?, shift)))
        .unwrap_or((text, 0));
    let size = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    size.ok_or("give a whole number of bytes, such as 512, 64K, 1M or 2G")
}

pub fn parse_limit(text: &str) -> Result<f64, &'static str> {
    let limit = text.parse().ok().filter(|limit: &f64| limit.is_finite() && *limit > 0.0);
    limit.ok_or("give a number above 0, such as 1000 or 2.5")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("give a number of seconds, such as 10 or 0.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes() {
        let sizes = ["7", "64K", "1m", "2G"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [7, 65536, 1 << 20, 2 << 30]);
        for text in ["", "K", "1.5M", "-1", "1T", "1KK", "99999999999999G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
