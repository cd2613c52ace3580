//! The figures that a result can hold: their keys, their units, and which way is better.

/// How many MiB/sec make a Gbit/sec.
pub const MIB_PER_GBIT: f64 = 1e9 / 8.0 / (1 << 20) as f64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// Always held in MiB/sec, whatever the file had.
    Bandwidth,
    Mpps,
    Microseconds,
    Index,
    Percent,
}

impl Unit {
    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Bandwidth | Self::Mpps | Self::Index)
    }

    /// Its name, and what to divide a held value by.
    pub fn shown(self, gbits: bool) -> (&'static str, f64) {
        match self {
            Self::Bandwidth if gbits => ("Gbit/sec", MIB_PER_GBIT),
            Self::Bandwidth => ("MiB/sec", 1.0),
            Self::Mpps => ("Mpps", 1.0),
            Self::Microseconds => ("usec", 1.0),
            Self::Index => ("index", 1.0),
            Self::Percent => ("%", 1.0),
        }
    }
}

pub struct Figure {
    pub key: &'static str,
    pub unit: Unit,
    /// The title of its panel, if it is drawn.
    pub title: Option<&'static str>,
}

const fn figure(key: &'static str, unit: Unit, title: Option<&'static str>) -> Figure {
    Figure { key, unit, title }
}

pub const FIGURES: [Figure; 15] = [
    figure("BW_peak", Unit::Bandwidth, None),
    figure("BW_average", Unit::Bandwidth, Some("Bandwidth")),
    figure("MsgRate", Unit::Mpps, Some("Message rate")),
    figure("fairness", Unit::Index, Some("Fairness")),
    figure("BW_min", Unit::Bandwidth, Some("Slowest pair's bandwidth")),
    figure("t_typical_max", Unit::Microseconds, Some("Slowest pair's latency")),
    figure("t_min", Unit::Microseconds, None),
    figure("t_typical", Unit::Microseconds, Some("Median latency")),
    figure("t_avg", Unit::Microseconds, Some("Mean latency")),
    figure("t_stdev", Unit::Microseconds, None),
    figure("percentile_99", Unit::Microseconds, Some("99th percentile")),
    figure("percentile_99.9", Unit::Microseconds, Some("99.9th percentile")),
    figure("percentile_99.99", Unit::Microseconds, Some("99.99th percentile")),
    figure("t_max", Unit::Microseconds, Some("Worst latency")),
    figure("loss_percent", Unit::Percent, Some("Loss")),
];

/// A value to four significant digits, or to the unit if it has more.
pub fn rounded(value: f64) -> String {
    let decimals = if value > 0.0 { (3.0 - value.log10().floor()).max(0.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// A size as `-s` takes it.
pub fn size_name(size: u64) -> String {
    let mut units = [(30, "G"), (20, "M"), (10, "K")].into_iter();
    let unit = units.find(|&(shift, _)| size > 0 && size.trailing_zeros() >= shift);
    unit.map_or(size.to_string(), |(shift, suffix)| format!("{}{suffix}", size >> shift))
}
