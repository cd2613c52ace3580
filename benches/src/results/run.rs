//! One stored run, under weft's names and in one set of units, whichever tool wrote it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::figure::{FIGURES, MIB_PER_GBIT, Unit};
use super::syntax::{self, NO_RESULT};
use crate::report::FORMAT_VERSION;

/// perftest's settings, and weft's names for them.
const SYNONYMS: [(&str, &str); 5] = [
    ("Mtu", "mtu"),
    ("GID_index", "gid_index"),
    ("TX_depth", "tx_depth"),
    ("RX_depth", "rx_depth"),
    ("Number_of_qps", "qp"),
];
/// What `test_info` holds beside the settings.
const NOT_SETTINGS: [&str; 4] = ["format_version", "test", "report_gbits", "bidirectional"];
/// No measurement lies outside this, and an axis needs finite ratios.
const PLAUSIBLE: std::ops::Range<f64> = 1e-12..1e15;

/// The figures at one size, by their keys.
pub type Figures = BTreeMap<&'static str, f64>;

pub struct Run {
    pub name: String,
    pub by_perftest: bool,
    /// Such as `write_bw`, or `write_bw -b`.
    pub test: String,
    /// Whether the file's bandwidth was in Gbit/sec.
    pub gbits: bool,
    /// Those that are null or false are `None`.
    pub settings: BTreeMap<String, Option<String>>,
    pub sizes: BTreeMap<u64, Figures>,
    /// The depths fall as the size grows.
    depths: BTreeMap<u64, Map<String, Value>>,
}

impl Run {
    pub fn read(path: &Path) -> Result<Self> {
        let run = syntax::read(path).and_then(|json| Self::of(path.display().to_string(), &json));
        run.with_context(|| format!("cannot read {path:?}"))
    }

    fn of(name: String, json: &Value) -> Result<Self> {
        let info = &json["test_info"];
        let version = &info["format_version"];
        ensure!(
            version.is_null() || version.as_f64().is_some_and(|it| it <= FORMAT_VERSION.into()),
            "it has format_version {version}, and this weft reads up to {FORMAT_VERSION}; use a newer weft"
        );
        let (Some(object), Some(test)) = (info.as_object(), info["test"].as_str()) else {
            bail!("it has no test_info.test; {NO_RESULT}");
        };
        let setting = |(key, value): (&String, &Value)| {
            let synonym = SYNONYMS.iter().find(|(theirs, _)| theirs == key);
            let text = match value {
                Value::Array(ranks) if key == "ranks" => Some(ranks.len().to_string()),
                other => spelling(other),
            };
            (synonym.map_or(key.as_str(), |(_, ours)| ours).to_owned(), text)
        };
        let settings = object.iter().filter(|(key, _)| !NOT_SETTINGS.contains(&key.as_str()));
        let mut run = Self {
            name,
            by_perftest: version.is_null(),
            test: test.to_owned(),
            gbits: info["report_gbits"] == true,
            settings: settings.map(setting).collect(),
            sizes: BTreeMap::new(),
            depths: BTreeMap::new(),
        };
        if run.by_perftest {
            run.translate_test()?;
        }
        if info["bidirectional"] == true || test.contains("_Bidirectional_") {
            run.test += " -b";
        }
        let rows = json["all_results"].as_array().filter(|rows| !rows.is_empty());
        let rows = rows.map_or(std::slice::from_ref(&json["results"]), Vec::as_slice);
        let mut rows = Vec::from_iter(rows);
        if info["run_infinitely"] == true {
            // They are all of one size, so the median stands for them.
            let rate = |row: &Value| row["MsgRate"].as_f64().unwrap_or(0.0);
            rows.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
            rows = vec![rows[rows.len() / 2]];
        }
        rows.into_iter().try_for_each(|row| run.add(row))?;
        Ok(run)
    }

    /// Reads a name such as `Atomic_FETCH_AND_ADD_Post_List_BW_Test`.
    fn translate_test(&mut self) -> Result<()> {
        let test = self.test.to_lowercase();
        let test = test.trim_start_matches("rdma_");
        let mut verbs = ["send_imm", "send", "write_imm", "write", "read", "atomic"].into_iter();
        let mut metrics = [("_bw_", "bw"), ("_latency_", "lat")].into_iter();
        let verb = verbs.find(|verb| test.starts_with(verb));
        let Some((verb, (_, metric))) = verb.zip(metrics.find(|(it, _)| test.contains(it))) else {
            bail!(
                "{:?} is no test of perftest's, and there is no format_version; {NO_RESULT}",
                self.test
            );
        };
        let atomic =
            ["FETCH_AND_ADD", "CMP_AND_SWAP"].into_iter().find(|it| self.test.contains(it));
        self.settings.insert("atomic_type".into(), atomic.map(Into::into));
        self.settings.insert("transport".into(), Some("verbs".into()));
        self.test = format!("{verb}_{metric}");
        Ok(())
    }

    fn add(&mut self, row: &Value) -> Result<()> {
        ensure!(row.is_object(), "it has no results; repeat the run");
        let size = match &row["MsgSize"] {
            Value::Null if self.by_perftest => {
                bail!("it has no MsgSize; run perftest without --output")
            }
            size => {
                size.as_u64().with_context(|| format!("MsgSize is {size}, not a count of bytes"))?
            }
        };
        let mut figures = Figures::new();
        for key in FIGURES.iter().map(|it| it.key).filter(|&key| !row[key].is_null()) {
            let value = row[key].as_f64().filter(|it| *it == 0.0 || PLAUSIBLE.contains(it));
            let complaint =
                || format!("{key} is {}, which is no measurement; repeat the run", row[key]);
            figures.insert(key, value.with_context(complaint)?);
        }
        // perftest writes 0 where it did not look for the peak.
        figures.retain(|&key, value| key != "BW_peak" || *value > 0.0);
        ensure!(!figures.is_empty(), "it has no figures at {size} bytes; {NO_RESULT}");
        if self.by_perftest {
            self.settle_unit(size, &mut figures)?;
        }
        for figure in FIGURES.iter().filter(|it| it.unit == Unit::Bandwidth && self.gbits) {
            figures.entry(figure.key).and_modify(|value| *value *= MIB_PER_GBIT);
        }
        ensure!(
            self.sizes.insert(size, figures).is_none(),
            "it has {size} bytes twice; {NO_RESULT}"
        );
        let depths = ["tx_depth", "rx_depth"].into_iter();
        let depths = depths.filter_map(|key| Some((key.to_owned(), row.get(key)?.clone())));
        self.depths.insert(size, depths.collect());
        Ok(())
    }

    /// perftest does not record `--report_gbits`, but size times rate is the bandwidth, and the two
    /// units are a factor of 119 apart.
    fn settle_unit(&mut self, size: u64, figures: &mut Figures) -> Result<()> {
        let rate = figures.get("MsgRate").copied().unwrap_or(0.0);
        let Some(written) = figures.get_mut("BW_average") else { return Ok(()) };
        ensure!(
            *written > 0.0 || rate > 0.0,
            "its figures are all 0, so perftest measured nothing; repeat the run"
        );
        let mib = size as f64 * rate * 1e6 / f64::from(1 << 20);
        // It rounds bandwidth to two decimals, and the rate to six.
        let fits = |it: f64| (*written - it).abs() <= 0.005 + it * (0.02 + 0.5e-6 / rate);
        let units = [(false, mib), (true, mib / MIB_PER_GBIT)];
        let Some((gbits, product)) = units.into_iter().find(|&(_, it)| rate > 0.0 && fits(it))
        else {
            bail!(
                "the unit of BW_average is unknown, since {written} is MsgSize times MsgRate in \
                 neither MiB/sec nor Gbit/sec; repeat the run"
            );
        };
        self.gbits = gbits;
        // Else a step from 0.02 to 0.01 would pass for a regression by half.
        if *written < 5.0 && rate * 1e4 > *written && (*written - product).abs() < 0.006 {
            *written = product;
        }
        Ok(())
    }

    /// Its settings, with the depths that it had at `size`.
    pub fn settings_at(&self, size: u64) -> BTreeMap<String, Option<String>> {
        let depths = self.depths[&size].iter().map(|(key, it)| (key.clone(), spelling(it)));
        self.settings.clone().into_iter().chain(depths).collect()
    }

    /// Such as `perftest write_bw, verbs/RC on mlx5_0`.
    pub fn summary(&self) -> String {
        let setting = |key: &str| self.settings.get(key).and_then(Option::as_deref);
        let tool = if self.by_perftest { "perftest" } else { "weft" };
        let on_verbs = setting("transport") == Some("verbs");
        let parts = [
            setting("transport").map(|it| format!(", {it}")),
            setting("Connection_type").filter(|_| on_verbs).map(|it| format!("/{it}")),
            setting("Device").or(setting("io")).map(|it| format!(" on {it}")),
            setting("threads").filter(|&it| it != "1").map(|it| format!(", {it} threads")),
            setting("ranks").map(|it| format!(", {it} ranks")),
        ];
        format!("{tool} {}{}", self.test, String::from_iter(parts.into_iter().flatten()))
    }
}

fn spelling(value: &Value) -> Option<String> {
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}
