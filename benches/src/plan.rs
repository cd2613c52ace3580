//! The parameters of a run, which the client sends to the server, and the depths that follow.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use weftline::{Io, Level, LinkKind, MAX_CONTEXTS, Transport};

use crate::fabric::Fabric;
use crate::flow::Flow;
use crate::loops::{Operation, Test};
use crate::manner::{Manner, spelling};
use crate::measure::{Metric, Quota};

/// The bytes of an atomic.
pub const ATOMIC_SIZE: usize = 8;
const MIB: usize = 1 << 20;
/// A side's buffers cycle through about this many bytes, so that they stay in the cache.
const FOOTPRINT: usize = 2 * MIB;
/// The same for the receives of a latency test, which has no pipe to fill.
const LATENCY_FOOTPRINT: usize = MIB / 4;
/// The bytes in flight from one shared buffer. More would only make a timed run overshoot.
const IN_FLIGHT: usize = 64 * MIB;
const WARM_UP_BYTES: usize = 32 * MIB;
/// What a context with its link is taken to need, besides the test's buffers.
const LINK_BYTES: u64 = 4 << 20;
/// A sample is kept in order for `-U`, and copied as threads are joined and to be sorted.
const SAMPLE_BYTES: u64 = 3 * size_of::<u64>() as u64;
const MAX_DEPTH: u64 = 1 << 15;
/// The timeouts that either side may ask for.
pub const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(1_000_000);

/// The value of `--transport`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    #[default]
    Auto,
    Shm,
    Verbs,
    Tcp,
}

impl Wire {
    /// The transport that it requires.
    pub fn required(self) -> Option<Transport> {
        match self {
            Self::Auto => None,
            Self::Shm => Some(Transport::Shm),
            Self::Verbs => Some(Transport::Verbs),
            Self::Tcp => Some(Transport::Tcp),
        }
    }
}

/// The value of `-c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
#[value(rename_all = "UPPER")]
pub enum Connection {
    Rc,
    Ud,
}

impl Connection {
    /// The kind of link that it requires.
    pub fn required(self) -> LinkKind {
        match self {
            Self::Rc => LinkKind::Rc,
            Self::Ud => LinkKind::Ud,
        }
    }
}

/// The value of `--io`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum IoChoice {
    #[default]
    Auto,
    IoUring,
    Epoll,
}

impl IoChoice {
    /// What it requires TCP to run on.
    pub fn required(self) -> Option<Io> {
        match self {
            Self::Auto => None,
            Self::IoUring => Some(Io::IoUring),
            Self::Epoll => Some(Io::Epoll),
        }
    }
}

/// What both sides must agree on. One from a peer means nothing until it is checked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub test: String,
    pub sizes: Vec<usize>,
    /// For each thread, at each size.
    pub quota: Quota,
    pub tx_depth: Option<usize>,
    pub rx_depth: Option<usize>,
    pub threads: usize,
    pub verify: bool,
    pub manner: Manner,
    #[serde(default)]
    pub flow: Flow,
    #[serde(default)]
    pub fabric: Fabric,
    /// Whether the peer is a stock perftest.
    #[serde(skip)]
    pub perftest: bool,
    pub transport: Wire,
    pub connection: Option<Connection>,
    #[serde(default)]
    pub unreliable: bool,
    /// Whether the size is the user's, and so may not be lowered to fit a datagram.
    #[serde(default)]
    pub size_is_named: bool,
    pub timeout: Duration,
}

/// One size of a plan, as one thread runs it.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub test: &'static Test,
    pub size: usize,
    /// The most iterations of the warm-up.
    pub warm_up: u64,
    pub quota: Quota,
    /// How many operations may be in flight.
    pub tx_depth: usize,
    /// How many receives stay posted: none in a test without messages.
    pub rx_depth: usize,
    pub verify: bool,
    pub manner: Manner,
    pub flow: Flow,
}

/// The sizes of `-a`.
pub fn all_sizes() -> Vec<usize> {
    (1..=23).map(|power| 1 << power).collect()
}

impl Plan {
    /// Checks that every parameter is in range and applies to the test, and fills in its manner.
    pub fn check(&self, test: &Test) -> Result<Manner> {
        self.check_ranges()?;
        self.fabric.check()?;
        self.flow.check(test)?;
        let links = self.threads * self.flow.lanes();
        ensure!(
            links <= MAX_CONTEXTS,
            "--threads, -q and -b make {links} links; ask for at most {MAX_CONTEXTS}"
        );
        let has_rows = matches!(self.quota, Quota::Time(_)) && self.sizes.len() == 1;
        ensure!(has_rows || !self.flow.run_infinitely, "--run_infinitely takes -D and one size");
        if !self.perftest {
            self.flow.check_own(self, test)?;
        }
        let (name, manner) = (test.name, self.manner.settle(test)?);
        ensure!(
            self.tx_depth.is_none() || test.metric == Metric::Bandwidth,
            "--tx-depth does not apply to {name}, which has one operation in flight; drop it"
        );
        ensure!(
            self.rx_depth.is_none() || test.sends_messages() || manner.flushes(),
            "--rx-depth does not apply to {name}, which posts no receives; drop it"
        );
        ensure!(
            test.operation != Operation::Atomic || self.sizes == [ATOMIC_SIZE],
            "{name} works on {ATOMIC_SIZE} bytes; drop --size and --all"
        );
        let wire = spelling(Some(self.transport)).unwrap_or_default();
        if let Some(flag) = manner.nic_flag() {
            ensure!(
                self.transport == Wire::Verbs,
                "{flag} needs verbs; drop it, or --transport {wire}"
            );
            ensure!(self.connection != Some(Connection::Ud), "{flag} needs RC; drop it, or -c UD");
        }
        ensure!(
            self.connection.is_none() || self.transport == Wire::Verbs,
            "-c needs verbs; drop it, or --transport {wire}"
        );
        if self.unreliable {
            ensure!(
                test.operation == Operation::Send,
                "--unreliable does not apply to {name}; drop it, or run send_lat or send_bw"
            );
            ensure!(
                self.transport != Wire::Shm,
                "--unreliable does not run on shm, which loses nothing; use --transport verbs or tcp"
            );
            ensure!(
                self.connection != Some(Connection::Rc),
                "--unreliable does not run on RC; use -c UD, or --transport tcp for UDP"
            );
            ensure!(
                manner.level() <= Level::Transmit,
                "nothing acknowledges a datagram, so --unreliable takes --completion inject or transmit"
            );
        }
        Ok(manner)
    }

    /// Those of its `steps` that fit in a datagram, or else one that fills a datagram.
    pub fn fit(&self, steps: &[Step], max_len: usize) -> Result<Vec<Step>> {
        let fitting = Vec::from_iter(steps.iter().copied().filter(|step| step.size <= max_len));
        if !fitting.is_empty() {
            return Ok(fitting);
        }
        let Step { test, manner, size, .. } = steps[0];
        ensure!(
            !self.size_is_named,
            "--size {size} is above the MTU, which holds {max_len} bytes; lower it, or drop --unreliable"
        );
        Ok(vec![self.step(test, manner, max_len)])
    }

    fn check_ranges(&self) -> Result<()> {
        let within = |name: &str, value: u64, most: u64| {
            ensure!((1..=most).contains(&value), "{name} must be from 1 to {most}, not {value}");
            Ok(())
        };
        within("the number of sizes", self.sizes.len() as u64, 64)?;
        self.sizes.iter().try_for_each(|&size| within("--size", size as u64, 1 << 40))?;
        within("--threads", self.threads as u64, MAX_CONTEXTS as u64)?;
        within("--tx-depth", self.tx_depth.unwrap_or(1) as u64, MAX_DEPTH)?;
        within("--rx-depth", self.rx_depth.unwrap_or(1) as u64, MAX_DEPTH)?;
        ensure!(TIMEOUTS.contains(&self.timeout), "--timeout must be from 0.1 to 1000000 seconds");
        match self.quota {
            Quota::Count(count) => within("--iters", count, 1 << 48),
            Quota::Time(time) => {
                let fits = (0.001..=1e7).contains(&time.as_secs_f64());
                ensure!(fits, "--duration must be from 0.001 to 10000000 seconds");
                Ok(())
            }
        }
    }

    /// Checks a plan, and that one side of it fits in half of a host's `memory` bytes.
    pub fn steps(&self, memory: u64) -> Result<Vec<Step>> {
        self.steps_within(memory / 2, &format!("half of this host's {} MiB", memory >> 20))
    }

    /// The same for a `limit` in bytes, which an error calls `name`.
    pub fn steps_within(&self, limit: u64, name: &str) -> Result<Vec<Step>> {
        let test = Test::named(&self.test).context("this weft has no such test; upgrade it")?;
        let manner = self.check(test)?;
        let steps: Vec<Step> =
            self.sizes.iter().map(|&size| self.step(test, manner, size)).collect();
        let most = steps.iter().map(Step::memory).max().unwrap_or(0);
        let need = (most + LINK_BYTES).saturating_mul((self.threads * self.flow.lanes()) as u64);
        ensure!(
            need <= limit,
            "the test needs {} MiB, more than {name}; \
             lower -s, -t, -r, -q or --threads, or use -D in place of a large -n",
            need.div_ceil(1 << 20),
        );
        Ok(steps)
    }

    fn step(&self, test: &'static Test, manner: Manner, size: usize) -> Step {
        let fit = |most: usize, bytes: usize| (bytes / size).clamp(2, most);
        let own_buffers = self.verify || manner.touch || test.operation == Operation::Read;
        let (tx_depth, rx_footprint) = match test.metric {
            Metric::Bandwidth => {
                let bytes = if own_buffers { FOOTPRINT } else { IN_FLIGHT };
                // With only two receives, the sender waits for each to be posted again.
                let footprint = size.saturating_mul(4).clamp(FOOTPRINT, 2 * FOOTPRINT);
                (self.tx_depth.unwrap_or(fit(128, bytes)), footprint)
            }
            Metric::HalfRoundTrip | Metric::RoundTrip => (1, LATENCY_FOOTPRINT),
        };
        let rx_depth = match test.operation {
            Operation::Send | Operation::Tag => self.rx_depth.unwrap_or(fit(512, rx_footprint)),
            _ if manner.flushes() => self.rx_depth.unwrap_or(512),
            _ => 0,
        };
        let warm_up = match self.quota {
            Quota::Count(count) => (count / 10).min(10_000),
            Quota::Time(_) => 1000,
        };
        let warm_up = warm_up.min((WARM_UP_BYTES / size) as u64).max(1);
        Step {
            test,
            size,
            warm_up,
            quota: self.quota,
            tx_depth,
            rx_depth,
            verify: self.verify,
            manner,
            flow: self.flow,
        }
    }
}

impl Step {
    /// Warms up through `run`. Before a timed run it goes in rounds that double, and starts none
    /// once a tenth of that time has passed.
    pub fn warm<T>(&self, mut run: impl FnMut(Quota) -> Result<T>) -> Result<()> {
        let (mut round, time) = match self.quota {
            Quota::Count(_) => (self.warm_up, Duration::MAX),
            Quota::Time(time) => (1, time / 10),
        };
        let (mut left, mut start) = (self.warm_up, None);
        loop {
            run(Quota::Count(round))?;
            left -= round;
            round = left.min(2 * round);
            // The first round pays for what is set up lazily, such as the clock's calibration.
            if left == 0 || start.get_or_insert_with(Instant::now).elapsed() >= time {
                return Ok(());
            }
        }
    }

    /// How many posts share a completion.
    pub fn moderation(&self) -> usize {
        self.flow.cq_mod.unwrap_or(1).min(self.tx_depth)
    }

    /// At least the bytes that one link of either side allocates.
    fn memory(&self) -> u64 {
        let own_buffers =
            self.verify || self.manner.touch || self.test.operation == Operation::Read;
        let receives = if self.test.sends_messages() { self.rx_depth } else { 0 };
        let in_flight = if self.flow.rate.is_some() { receives.max(1) } else { self.tx_depth };
        let buffers = if own_buffers { in_flight } else { 1 } + receives + 2;
        let samples = match (self.test.metric, self.quota) {
            (Metric::Bandwidth, _) | (_, Quota::Time(_)) => 0,
            (_, Quota::Count(count)) => count * SAMPLE_BYTES,
        };
        self.size.next_multiple_of(64) as u64 * buffers as u64 + samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loops::TESTS;

    fn plan(test: &str, size: usize) -> Plan {
        Plan {
            test: test.into(),
            sizes: vec![size],
            quota: Quota::Count(1000),
            tx_depth: None,
            rx_depth: None,
            threads: 1,
            verify: false,
            manner: Manner::default(),
            flow: Flow::default(),
            fabric: Fabric::default(),
            perftest: false,
            transport: Wire::Auto,
            connection: None,
            unreliable: false,
            size_is_named: false,
            timeout: Duration::from_secs(10),
        }
    }

    #[test]
    fn default_depths_shrink_with_size_but_named_ones_do_not() {
        let depths = |plan: Plan| plan.steps(u64::MAX).map(|s| (s[0].tx_depth, s[0].rx_depth));
        assert_eq!(depths(plan("tag_bw", 8)).unwrap(), (128, 512));
        assert_eq!(depths(plan("tag_bw", 8 * MIB)).unwrap(), (8, 2));
        let named = Plan { tx_depth: Some(3), rx_depth: Some(9), ..plan("tag_bw", 8 * MIB) };
        assert_eq!(depths(named).unwrap(), (3, 9));
    }

    #[test]
    fn default_sizes_leave_room_in_8_mib_of_locked_memory() {
        for test in TESTS {
            let size = if test.operation == Operation::Atomic { ATOMIC_SIZE } else { 65536 };
            let plan = Plan { verify: true, ..plan(test.name, size) };
            assert!(plan.steps(u64::MAX).unwrap()[0].memory() < 5 << 20, "{}", test.name);
        }
    }

    #[test]
    fn a_warm_up_stops_at_its_count_or_at_a_tenth_of_a_timed_run() {
        let iterations = |quota, pause| {
            let (step, mut all) =
                (Plan { quota, ..plan("tag_lat", 8) }.steps(u64::MAX).unwrap()[0], 0);
            let round = |quota| {
                let Quota::Count(count) = quota else { unreachable!() };
                std::thread::sleep(Duration::from_millis(pause));
                all += count;
                Ok(())
            };
            step.warm(round).unwrap();
            all
        };
        assert_eq!(iterations(Quota::Count(1000), 2), 100);
        assert_eq!(iterations(Quota::Time(Duration::from_secs(10_000)), 0), 1000);
        assert!(iterations(Quota::Time(Duration::from_millis(10)), 2) <= 3);
    }

    #[test]
    fn a_plan_beyond_the_hosts_memory_is_refused() {
        let huge = Plan { threads: 1024, rx_depth: Some(32768), ..plan("send_bw", 1 << 40) };
        let many = Plan { quota: Quota::Count(1 << 48), ..plan("send_lat", 2) };
        for plan in [huge, many] {
            assert!(plan.steps(8 << 30).unwrap_err().to_string().contains("8192 MiB"));
        }
    }
}
