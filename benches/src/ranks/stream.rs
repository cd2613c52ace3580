//! A rank's streams of messages to others. Each ends when its receiver confirms the last byte.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use weftline::{EAGER_LIMIT, Payload, SharedBuffer};

use super::signal::{self, Word};
use super::station::Station;
use crate::loops::sender::was_injected;
use crate::measure::Quota;
use crate::pattern::Pattern;

/// What a rank sent, to all its receivers together, and how long until they had it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Flow {
    pub messages: u64,
    pub seconds: f64,
}

impl Flow {
    /// In MiB a second.
    pub fn bandwidth(self, size: usize) -> f64 {
        self.messages as f64 * size as f64 / f64::from(1 << 20) / self.seconds
    }

    /// In millions of messages a second.
    pub fn rate(self) -> f64 {
        self.messages as f64 / 1e6 / self.seconds
    }
}

enum Bytes {
    Injected(Vec<u8>),
    Shared(SharedBuffer),
    /// The station's spare buffers.
    Distinct,
}

/// The sending half of a rank.
pub struct Streams {
    bytes: Bytes,
    /// For each receiver.
    depth: usize,
}

impl Streams {
    /// For streams to so many `receivers` at once, which divide the tx depth.
    pub fn new(station: &mut Station, receivers: usize) -> Result<Self> {
        let (step, context) = (station.step, &station.context);
        let depth = (step.tx_depth / receivers).max(1);
        let bytes = match (step.size, step.verify) {
            (..=EAGER_LIMIT, _) => Bytes::Injected(vec![0; step.size]),
            (_, false) => Bytes::Shared(SharedBuffer::new(context.buffer(step.size)?)),
            (_, true) => {
                let pool = context.pool(depth * receivers, step.size)?;
                station.spare.extend(std::iter::from_fn(|| pool.take()));
                Bytes::Distinct
            }
        };
        Ok(Self { bytes, depth })
    }

    /// Sends `quota` to each of `receivers`, by turns.
    pub fn run(
        &mut self,
        station: &mut Station,
        receivers: &[usize],
        quota: Quota,
    ) -> Result<Flow> {
        let (count, time) = match quota {
            Quota::Count(count) => (count, None),
            Quota::Time(time) => (u64::MAX, Some(time)),
        };
        let mut open = Vec::from_iter(receivers.iter().map(|&to| (to, count)));
        let (start, mut messages) = (Instant::now(), 0);
        station.progressed();
        while !open.is_empty() {
            for _ in 0..self.depth {
                let before = messages;
                for (to, left) in open.iter_mut().filter(|(_, left)| *left > 0) {
                    let posted = self.try_send(station, *to);
                    let posted = posted.with_context(|| format!("cannot send to rank {to}"))?;
                    *left -= u64::from(posted);
                    messages += u64::from(posted);
                }
                if messages == before {
                    break;
                }
            }
            let is_over = time.is_some_and(|time| start.elapsed() >= time);
            for (to, _) in open.extract_if(.., |(_, left)| is_over || *left == 0) {
                station.neighbours[to].owes = true;
                station.say(to, Word::Sent, station.neighbours[to].sent)?;
            }
            // Or the first would always get what little room the engine has.
            let turn = open.len().min(1);
            open.rotate_left(turn);
            station.poll_for(|_| open.first().map_or(receivers[0], |&(to, _)| to))?;
        }
        for &to in receivers {
            station.wait_for(to, |station| !station.neighbours[to].owes)?;
        }
        Ok(Flow { messages, seconds: start.elapsed().as_secs_f64() })
    }

    /// Posts the next message, unless there is no room for it until after a poll.
    #[inline]
    fn try_send(&mut self, station: &mut Station, to: usize) -> Result<bool> {
        let (rank, peer, step) = (station.rank(), station.peers[to], &station.step);
        let neighbour = &mut station.neighbours[to];
        let (number, user) = (signal::wrap(neighbour.sent), to as u64);
        let tag = signal::data_tag(rank, number);
        let fill = |bytes: &mut [u8]| {
            if step.verify {
                Pattern::between(rank, to, step.size).fill(number, bytes);
            }
        };
        let payload: Option<Payload> = match &mut self.bytes {
            Bytes::Injected(bytes) => {
                fill(bytes);
                if !was_injected(station.context.inject(peer, bytes).tag(tag).user(user).post())? {
                    return Ok(false);
                }
                None
            }
            _ if neighbour.in_flight == self.depth => return Ok(false),
            Bytes::Shared(shared) => Some((&*shared).into()),
            Bytes::Distinct => {
                let Some(mut buffer) = station.spare.pop() else { return Ok(false) };
                fill(&mut buffer);
                Some(buffer.into())
            }
        };
        match payload.map(|it| station.context.send(peer, it).tag(tag).user(user).post()) {
            Some(Err(refused)) if refused.is_full() => {
                station.spare.extend(refused.buffer);
                return Ok(false);
            }
            Some(Err(refused)) => return Err(refused.error.into()),
            Some(Ok(_)) => neighbour.in_flight += 1,
            None => {}
        }
        neighbour.sent += 1;
        station.progressed();
        Ok(true)
    }
}
