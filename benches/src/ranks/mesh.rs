//! `mesh`: the latency and both bandwidths of every pair, one pair at a time while the rest sleep.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sheet::Sheet;
use super::signal::Word;
use super::station::{PING_LEN, Pace, Station};
use super::stream::{Flow, Streams};
use super::verdict::{self, Limits, Pair};
use crate::measure::{Quota, Samples};

const COLUMNS: [&str; 7] = [
    "#rank a",
    "#rank b",
    "transport",
    "t_typical[usec]",
    "99% percentile[usec]",
    "BW a>b[MiB/sec]",
    "BW b>a[MiB/sec]",
];

/// What one rank measured towards another. Only the lower of the two has latencies.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Reading {
    flow: Flow,
    typical: f64,
    tail: f64,
}

pub fn run(station: &mut Station, sheet: &Sheet, limits: Limits) -> Result<()> {
    let (rank, size) = (station.rank(), station.peers.len());
    let pairs = || (0..size).flat_map(|a| (a + 1..size).map(move |b| (a, b)));
    sheet.row(&COLUMNS, &COLUMNS)?;
    station.listen()?;
    let mut streams = Streams::new(station, 1)?;
    let mut readings = vec![Reading::default(); size];
    for (a, b) in pairs() {
        // Before the meeting, since a quick partner's word may overtake rank 0's.
        let turns = station.turns;
        station.meet(Pace::Drowsy)?;
        if rank == a {
            readings[b] = ping(station, b)?;
            readings[b].flow = stream(station, &mut streams, b)?;
            station.wait_for(b, |station| station.turns > turns)?;
        } else if rank == b {
            station.wait_for(a, |station| station.turns > turns)?;
            readings[a].flow = stream(station, &mut streams, a)?;
        }
    }
    let all = station.gather(&readings)?;
    station.has_finished = true;
    if rank != 0 {
        return Ok(());
    }
    ensure!(
        all.iter().all(|it| it.len() == size),
        "a rank makes no sense; run one version of weft"
    );
    let pair = |(a, b): (usize, usize)| {
        let (way, ends) = (sheet.way(a, b), [a, b].map(|rank| &sheet.members[rank]));
        let (there, back, same_host) = (all[a][b], all[b][a], ends[0].host == ends[1].host);
        Pair {
            ranks: [a, b],
            hosts: ends.map(|end| end.host.clone()),
            transport: way.transport.clone(),
            connection: way.connection.clone(),
            fallback_reason: way.fallback_reason.clone(),
            label: way.label(),
            shares_core: same_host && ends[0].core == ends[1].core,
            t_typical: there.typical,
            percentile_99: there.tail,
            bandwidths: [there, back].map(|it| it.flow.bandwidth(station.step.size)),
        }
    };
    report(station, sheet, &Vec::from_iter(pairs().map(pair)), limits)
}

fn ping(station: &mut Station, partner: usize) -> Result<Reading> {
    let quota = station.step.quota;
    let mut trips = |quota| {
        Samples::take(quota, || {
            let pongs = station.pongs;
            station.say(partner, Word::Ping, 0)?;
            station.wait_for(partner, |station| station.pongs > pongs)
        })
    };
    trips(match quota {
        Quota::Count(count) => Quota::Count((count / 10).clamp(1, 10_000)),
        Quota::Time(time) => Quota::Time(time / 10),
    })?;
    let latency = trips(quota)?.summarise(0.5);
    Ok(Reading { typical: latency.t_typical, tail: latency.percentile_99, ..Reading::default() })
}

/// Measures one direction, and gives the partner its turn.
fn stream(station: &mut Station, streams: &mut Streams, partner: usize) -> Result<Flow> {
    let step = station.step;
    let warm_up = match step.quota {
        Quota::Count(_) => Quota::Count(step.warm_up),
        Quota::Time(time) => Quota::Time(time / 10),
    };
    streams.run(station, &[partner], warm_up)?;
    let flow = streams.run(station, &[partner], step.quota)?;
    station.say(partner, Word::Turn, 0)?;
    Ok(flow)
}

fn report(station: &Station, sheet: &Sheet, pairs: &[Pair], limits: Limits) -> Result<()> {
    for pair in pairs {
        let figures = [pair.t_typical, pair.percentile_99, pair.bandwidths[0], pair.bandwidths[1]];
        let mut cells = Vec::from_iter(pair.ranks.map(|rank| rank.to_string()));
        cells.push(pair.label.clone());
        cells.extend(figures.map(|figure| format!("{figure:.2}")));
        sheet.row(&COLUMNS, &cells)?;
    }
    sheet.rule()?;
    let (outliers, failures) = (verdict::outliers(pairs), limits.failures(pairs));
    if outliers.is_empty() {
        sheet.field("Outliers", "none")?;
    }
    outliers.iter().try_for_each(|it| sheet.field("Outlier", &it.text))?;
    failures.iter().try_for_each(|it| sheet.field("Past the limit", &it.text))?;
    let step = &station.step;
    let results = json!({
        "MsgSize": step.size,
        "ping_size": PING_LEN,
        "tx_depth": step.tx_depth,
        "rx_depth": step.rx_depth,
        "BW_min": pairs.iter().map(Pair::bandwidth).reduce(f64::min),
        "t_typical_max": pairs.iter().map(|pair| pair.t_typical).reduce(f64::max),
    });
    sheet.finish(
        json!({ "results": results, "pairs": pairs, "outliers": outliers, "failures": failures }),
    )?;
    match &failures[..] {
        [] => Ok(()),
        [only] => bail!("{}", only.text),
        [worst, rest @ ..] => bail!("{}; the report has {} more", worst.text, rest.len()),
    }
}
