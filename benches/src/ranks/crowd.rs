//! `incast` and `alltoall`: many streams at once, and how the receivers divide themselves among them.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Traffic;
use super::sheet::Sheet;
use super::station::{Pace, Station};
use super::stream::{Flow, Streams};

const COLUMNS: [&str; 7] = [
    "#rank",
    "transport",
    "#iterations",
    "BW average[MiB/sec]",
    "MsgRate[Mpps]",
    "share[%]",
    "host",
];

/// One rank's part.
#[derive(Serialize, Deserialize)]
struct Outcome {
    flow: Option<Flow>,
    /// What came from each rank while all were still sending to this one.
    contested: Vec<u64>,
}

pub fn run(station: &mut Station, sheet: &Sheet, traffic: Traffic) -> Result<()> {
    let (rank, step) = (station.rank(), station.step);
    let (receivers, receives) = match traffic {
        Traffic::Incast => (if rank == 0 { Vec::new() } else { vec![0] }, rank == 0),
        _ => (station.others(), true),
    };
    sheet.row(&COLUMNS, &COLUMNS)?;
    if receives {
        station.listen()?;
    }
    let sends = !receivers.is_empty();
    let mut streams = sends.then(|| Streams::new(station, receivers.len())).transpose()?;
    let mut send = |station: &mut Station, quota| {
        streams.as_mut().map(|it| it.run(station, &receivers, quota)).transpose()
    };
    let afterwards = if receives { Pace::Eager } else { Pace::Drowsy };
    station.meet(Pace::Drowsy)?;
    step.warm(|quota| send(station, quota))?;
    station.meet(afterwards)?;
    // Nobody sends between these two meetings.
    let before = Vec::from_iter(station.neighbours.iter().map(|it| it.received));
    station.at_first_end = None;
    let start = station.meet(Pace::Eager)?;
    let flow = send(station, step.quota)?;
    let seconds = (station.meet(afterwards)? - start).as_secs_f64();

    let counts = station.at_first_end.take().unwrap_or_default();
    let contested = counts.iter().zip(before).map(|(count, before)| count - before).collect();
    let outcomes = station.gather(&Outcome { flow, contested })?;
    station.has_finished = true;
    if rank == 0 { report(station, sheet, traffic, &outcomes, seconds) } else { Ok(()) }
}

fn report(
    station: &Station,
    sheet: &Sheet,
    traffic: Traffic,
    outcomes: &[Outcome],
    seconds: f64,
) -> Result<()> {
    let (step, shares) = (&station.step, shares(outcomes));
    let row = |name: String, transport: &str, flow: Flow, share: f64, host: &str| {
        let (bandwidth, rate) = (flow.bandwidth(step.size), flow.rate());
        let figures = [format!("{bandwidth:.2}"), format!("{rate:.6}"), format!("{share:.1}")];
        let cells =
            [&[name, transport.into(), flow.messages.to_string()][..], &figures, &[host.into()]];
        sheet.row(&COLUMNS, &cells.concat())?;
        anyhow::Ok(
            json!({ "n_iterations": flow.messages, "BW_average": bandwidth, "MsgRate": rate }),
        )
    };
    let (mut senders, mut all) = (Vec::new(), Flow { messages: 0, seconds });
    for (rank, outcome) in outcomes.iter().enumerate() {
        let Some(flow) = outcome.flow else { continue };
        let reach = if traffic == Traffic::Incast { 1 } else { outcomes.len() };
        let ways = (0..reach).filter(|&to| to != rank).map(|to| sheet.way(rank, to).label());
        let transport = super::sheet::distinct(ways).unwrap_or_default();
        let host = &sheet.members[rank].host;
        let mut sender = row(rank.to_string(), &transport, flow, shares[rank], host)?;
        (sender["rank"], sender["share_percent"]) = (rank.into(), shares[rank].into());
        sender["transport"] = transport.into();
        senders.push(sender);
        all.messages = all.messages.saturating_add(flow.messages);
    }
    let mut results = row("all".into(), "-", all, 100.0, "-")?;
    let fairness = fairness(&shares, senders.len());
    (results["MsgSize"], results["fairness"]) = (step.size.into(), fairness.into());
    (results["tx_depth"], results["rx_depth"]) = (step.tx_depth.into(), step.rx_depth.into());
    sheet.rule()?;
    sheet
        .field("Fairness", &format!("{fairness:.3} (Jain's index: 1 when the shares are equal)"))?;
    sheet.finish(json!({ "results": results, "senders": senders }))
}

/// Each rank's percentage of the messages that came while all senders competed.
fn shares(outcomes: &[Outcome]) -> Vec<f64> {
    let from = |rank| outcomes.iter().filter_map(move |it| it.contested.get(rank));
    let counts =
        Vec::from_iter((0..outcomes.len()).map(|it| from(it).map(|&n| n as f64).sum::<f64>()));
    let total = counts.iter().sum::<f64>().max(1.0);
    counts.iter().map(|count| 100.0 * count / total).collect()
}

fn fairness(shares: &[f64], senders: usize) -> f64 {
    let squares: f64 = shares.iter().map(|share| share * share).sum();
    shares.iter().sum::<f64>().powi(2) / (senders as f64 * squares)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_of_what_all_receivers_took_while_contested() {
        let outcome = |counts: &[u64]| Outcome { flow: None, contested: counts.to_vec() };
        let shares = shares(&[outcome(&[0, 50, 10]), outcome(&[25, 0, 15]), outcome(&[])]);
        assert_eq!(shares, [25.0, 50.0, 25.0]);
        assert_eq!([fairness(&[0.0, 50.0, 50.0], 2), fairness(&[0.0, 100.0, 0.0], 2)], [1.0, 0.5]);
    }
}
