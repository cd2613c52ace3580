//! One thread's datagram endpoint, set up for one size.
//!
//! A datagram starts with a stamp: the low bytes of its number, in half of its length and at most
//! four. With `--verify` the rest is the pattern of that stamp, so it can be checked in any order.

use std::time::Duration;

use anyhow::{Result, ensure};
use weftline::{Buffer, DatagramAddress, DatagramCompletion, DatagramEndpoint, Level, Request};

use super::bandwidth::ANSWER_LEN;
use crate::loops::sender::was_injected;
use crate::pattern::Pattern;
use crate::plan::Step;
use crate::worker::Worker;

/// A thread looks whether the run is off, or its core is wanted, once in this many polls.
const POLLS_A_LOOK: u32 = 64;
/// Where the clock is a device, reading it often would delay the answer that is being timed.
const POLLS_A_READING: u32 = 2048;

pub struct Port<'e> {
    endpoint: &'e mut DatagramEndpoint,
    partner: DatagramAddress,
    /// What is injected. Its length is the step's size.
    bytes: Vec<u8>,
    /// Above the inject level, the buffers that are not in flight, and how many there are in all.
    lent: Option<(Vec<Buffer>, usize)>,
    stamp_len: usize,
    own_pattern: Option<Pattern>,
    partner_pattern: Option<Pattern>,
    /// Each buffer's latest receive.
    posted: Vec<Request>,
    /// The buffer that was posted last.
    newest: usize,
    polls: u32,
}

impl<'e> Port<'e> {
    /// Posts the step's depth of receives.
    pub fn open(
        endpoint: &'e mut DatagramEndpoint,
        partner: DatagramAddress,
        worker: &Worker,
        step: &Step,
    ) -> Result<Self> {
        // Not zeroes, so that the pages are touched now.
        let post = |slot| endpoint.recv(vec![1; step.size.max(ANSWER_LEN)]).user(slot).post();
        let posted = (0..step.rx_depth as u64).map(post).collect::<Result<_, _>>()?;
        let buffers = || (0..step.tx_depth).map(|_| vec![1; step.size].into()).collect();
        Ok(Self {
            endpoint,
            partner,
            bytes: vec![0; step.size],
            lent: step.manner.waits().then(|| (buffers(), step.tx_depth)),
            stamp_len: step.size.div_ceil(2).min(4),
            own_pattern: worker.own_pattern(step),
            partner_pattern: worker.partner_pattern(step),
            posted,
            newest: step.rx_depth - 1,
            polls: 0,
        })
    }

    /// The stamp of the datagram `number`.
    #[inline]
    pub fn stamp(&self, number: u64) -> u64 {
        number & ((1 << (8 * self.stamp_len)) - 1)
    }

    /// Posts the datagram `number`, unless there is no room for it until after a poll.
    #[inline]
    pub fn try_send(&mut self, number: u64, batch: bool) -> Result<bool> {
        let stamp = self.stamp(number);
        let fill = |bytes: &mut [u8]| {
            let (head, rest) = bytes.split_at_mut(self.stamp_len);
            head.iter_mut().zip(stamp.to_le_bytes()).for_each(|(place, byte)| *place = byte);
            if let Some(pattern) = &self.own_pattern {
                pattern.fill(stamp, rest);
            }
        };
        let Some((free, _)) = &mut self.lent else {
            fill(&mut self.bytes);
            let inject = self.endpoint.inject(self.partner, &self.bytes);
            return was_injected(if batch { inject.batch() } else { inject }.post());
        };
        let Some(mut buffer) = free.pop() else { return Ok(false) };
        fill(&mut buffer);
        let send = self.endpoint.send(self.partner, buffer).level(Level::Transmit);
        let Err(refused) = if batch { send.batch() } else { send }.post() else { return Ok(true) };
        free.extend(refused.buffer);
        was_injected(Err(refused.error))
    }

    /// Posts the datagram `number`, and polls first if it must.
    #[inline]
    pub fn send(&mut self, worker: &mut Worker, number: u64) -> Result<()> {
        while !self.try_send(number, false)? {
            worker.poll()?;
            self.poll(worker)?;
        }
        Ok(())
    }

    /// Sends bytes that are no part of the test. If there is no room, they count as lost.
    pub fn say(&mut self, bytes: &[u8]) -> Result<()> {
        was_injected(self.endpoint.inject(self.partner, bytes).post()).map(drop)
    }

    /// Polls once. Returns `true` now and then, as a time to read the clock.
    #[inline]
    pub fn poll(&mut self, worker: &mut Worker) -> Result<bool> {
        if self.endpoint.poll() > 0
            && let Some((free, _)) = &mut self.lent
        {
            while let Some(done) = self.endpoint.take_tx() {
                free.push(done.ok()?.buffer);
            }
        }
        self.polls = (self.polls + 1) % POLLS_A_READING;
        if self.polls.is_multiple_of(POLLS_A_LOOK) {
            worker.poll()?;
        }
        Ok(self.polls == 0)
    }

    /// The next datagram that has arrived. [`recycle`](Self::recycle) it.
    #[inline]
    pub fn take(&mut self) -> Option<DatagramCompletion> {
        self.endpoint.take_rx()
    }

    /// The stamp of a datagram of the test. One of another length may be late from an earlier size.
    #[inline]
    pub fn read(&self, done: &DatagramCompletion) -> Option<u64> {
        let head = (done.len == self.bytes.len()).then(|| &done.buffer[..self.stamp_len])?;
        Some(head.iter().rev().fold(0, |stamp, &byte| stamp << 8 | u64::from(byte)))
    }

    /// With `--verify`, checks a datagram of the test.
    #[inline]
    pub fn check(&self, done: &DatagramCompletion) -> Result<()> {
        let Some(pattern) = &self.partner_pattern else { return Ok(()) };
        self.read(done).map_or(Ok(()), |stamp| pattern.check(stamp, &done.data()[self.stamp_len..]))
    }

    /// Posts a datagram's buffer again. If the endpoint has failed, that says so.
    #[inline]
    pub fn recycle(&mut self, done: DatagramCompletion) -> Result<()> {
        self.newest = done.user as usize;
        self.posted[self.newest] = self.endpoint.recv(done.buffer).user(done.user).post()?;
        Ok(())
    }

    /// Waits for the sends, and takes the receives back.
    pub fn close(mut self, worker: &mut Worker) -> Result<()> {
        while self.lent.as_ref().is_some_and(|(free, all)| free.len() < *all) {
            self.poll(worker)?;
        }
        // The oldest first, which the endpoint finds at once.
        self.posted.rotate_left(self.newest + 1);
        self.posted.iter().for_each(|&request| _ = self.endpoint.cancel(request));
        let returned = std::iter::from_fn(|| self.endpoint.take_rx()).count();
        ensure!(returned == self.posted.len(), "the engine kept a receive");
        Ok(())
    }
}

/// How long a datagram's answer is waited for.
pub fn patience(worker: &Worker, step: &Step) -> Duration {
    Duration::from_millis(100).min(worker.timeout() / 4) + step.manner.delay().unwrap_or_default()
}
