//! `send_lat` and `send_bw` with `--unreliable`: the same tests on raw datagrams.
//!
//! Each thread has a datagram endpoint, and learns its partner's at a barrier. A wait for an answer
//! is not progress, so a dead path ends at the timeout.

mod bandwidth;
mod latency;
mod port;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use weftline::{Builder, DatagramAddress, DatagramEndpoint, DatagramInfo, Io, Transport};

use crate::measure::Metric;
use crate::plan::Plan;
use crate::worker::{Job, News, Worker};
use port::Port;

/// How a worker's datagrams reach its partner.
#[derive(Clone)]
pub struct Path {
    pub info: DatagramInfo,
    /// The smaller of the two sides' limits.
    pub max_len: usize,
    pub partner_io: Option<Io>,
}

/// What a worker tells its partner of its endpoint.
#[derive(Serialize, Deserialize)]
struct Card {
    address: String,
    max_len: usize,
    io: Option<String>,
}

/// The whole of a worker's job.
pub fn run(worker: &mut Worker, job: &Job, settings: &Builder, plan: &Plan) -> Result<()> {
    let (mut endpoint, partner, path) = open(worker, settings, plan)?;
    let steps = plan.fit(&job.steps, path.max_len)?;
    worker.tell(News::Opened(path, steps.clone()));
    for (step, index) in steps.iter().zip(0..) {
        let mut port = Port::open(&mut endpoint, partner, worker, step)?;
        worker.barrier(None)?;
        let streams = step.test.metric == Metric::Bandwidth;
        if job.leads {
            let (record, tally) = match streams {
                true => bandwidth::client(worker, &mut port, step, index)?,
                false => latency::client(worker, &mut port, step)?,
            };
            worker.barrier(None)?;
            worker.tell(News::Measured(record, Some(tally)));
        } else {
            worker.arrive(None);
            let serve = if streams { bandwidth::server } else { latency::server };
            serve(worker, &mut port, step)?;
        }
        port.close(worker)?;
        worker.barrier(None)?;
        if worker.post().is_ending() {
            break;
        }
    }
    Ok(())
}

/// Opens an endpoint on the transport that both sides have.
fn open(
    worker: &mut Worker,
    settings: &Builder,
    plan: &Plan,
) -> Result<(DatagramEndpoint, DatagramAddress, Path)> {
    let mut endpoint = settings.clone().open_datagrams()?;
    let mut info = endpoint.info().clone();
    let (mut partner, mut card) = introduce(worker, &endpoint)?;
    if partner.transport() != info.transport {
        if info.transport == Transport::Verbs && plan.transport.required().is_none() {
            endpoint = settings.clone().transports([Transport::Tcp]).open_datagrams()?;
            info = endpoint.info().clone();
            info.passed_over = Some("the peer cannot use it".into());
        }
        (partner, card) = introduce(worker, &endpoint)?;
    }
    let partner_io =
        [Io::IoUring, Io::Epoll].into_iter().find(|io| Some(io.to_string()) == card.io);
    let max_len = endpoint.max_len().min(card.max_len.max(bandwidth::ANSWER_LEN));
    Ok((endpoint, partner, Path { info, max_len, partner_io }))
}

fn introduce(worker: &mut Worker, endpoint: &DatagramEndpoint) -> Result<(DatagramAddress, Card)> {
    let ours = Card {
        address: endpoint.address().to_string(),
        max_len: endpoint.max_len(),
        io: endpoint.info().io.as_ref().map(|info| info.io.to_string()),
    };
    let note = worker.barrier(Some(serde_json::to_string(&ours)?))?;
    let theirs = note.and_then(|note| serde_json::from_str::<Card>(&note).ok());
    let parsed = theirs.and_then(|card| Some((card.address.parse().ok()?, card)));
    parsed.context("the peer sent a bad datagram address; run the same weft on both sides")
}
