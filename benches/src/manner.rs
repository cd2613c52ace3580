//! The flags that only some tests have: the completion level, how to notify or do atomics, how
//! slowly to receive, and whether to touch the bytes.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use weftline::Level;

use crate::loops::{Operation, Test};
use crate::measure::Metric;

/// The longest `--recv-delay`, in microseconds.
pub const MAX_RECV_DELAY: u64 = 60_000_000;

/// The value of `--completion`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Completion {
    Inject,
    Transmit,
    Delivery,
    Match,
}

/// The value of `-A`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

/// The value of `--atomics`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Domain {
    Cpu,
    Nic,
}

/// The value of `--notify-method`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Poll,
    Nic,
    FlushSend,
}

/// The value of `--counters`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Counters {
    Fixed,
    Resized,
}

/// What was asked for. Once [settled](Self::settle), it has exactly the values that its test uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
pub struct Manner {
    /// What a send's, write's or put's completion promises [default: inject]
    #[arg(long, value_enum, value_name = "LEVEL", help_heading = "How")]
    pub completion: Option<Completion>,
    /// The operation of an atomic test [default: FETCH_AND_ADD]
    #[arg(
        short = 'A',
        long = "atomic_type",
        value_enum,
        value_name = "TYPE",
        help_heading = "How"
    )]
    pub atomic_type: Option<AtomicType>,
    /// Who carries out atomics; nic implies --transport verbs [default: cpu]
    #[arg(long = "atomics", value_enum, value_name = "DOMAIN", help_heading = "How")]
    pub atomic_domain: Option<Domain>,
    /// How a target learns of a put; nic implies --transport verbs [default: poll]
    #[arg(long, value_enum, value_name = "METHOD", help_heading = "How")]
    pub notify_method: Option<Method>,
    /// Whether a window is made with its 4096 counters, or grows to them [default: fixed]
    #[arg(long, value_enum, value_name = "KIND", help_heading = "How")]
    pub counters: Option<Counters>,
    /// Make the server a slow consumer, which keeps polling but waits this long before each receive
    #[arg(long, value_name = "MICROSECONDS", help_heading = "How")]
    pub recv_delay: Option<u64>,
    /// Have the sender write and the receiver read every byte, in send_bw or tag_bw
    #[arg(long, conflicts_with_all = ["verify", "unreliable"], help_heading = "How")]
    #[serde(default)]
    pub touch: bool,
}

impl Manner {
    /// Fills in the defaults of `test`, and refuses what it has no use for.
    pub fn settle(self, test: &Test) -> Result<Self> {
        use Operation::{Atomic, Notify, Read, Write};
        let (name, operation) = (test.name, test.operation);
        let (atomic, notify) = (operation == Atomic, operation == Notify);
        let flags = [
            ("-A", self.atomic_type.is_some(), atomic),
            ("--atomics", self.atomic_domain.is_some(), atomic),
            ("--notify-method", self.notify_method.is_some(), notify),
            ("--counters", self.counters.is_some(), notify),
            ("--recv-delay", self.recv_delay.is_some(), test.sends_messages()),
            ("--touch", self.touch, test.sends_messages() && test.metric == Metric::Bandwidth),
        ];
        for (flag, given, applies) in flags {
            ensure!(applies || !given, "{flag} does not apply to {name}; drop it");
        }
        ensure!(
            self.recv_delay.is_none_or(|delay| delay <= MAX_RECV_DELAY),
            "--recv-delay must be from 0 to {MAX_RECV_DELAY} microseconds"
        );
        match (operation, self.completion) {
            (Read | Atomic, Some(_)) => bail!(
                "--completion does not apply to {name}, whose operations complete with their \
                 data; drop it"
            ),
            (Write | Notify, Some(Completion::Match)) => {
                bail!("--completion match does not apply to {name}, which writes; use delivery")
            }
            _ => {}
        }
        if self.flushes() {
            ensure!(self.counters.is_none(), "flush-send uses no counter; drop --counters");
            ensure!(!self.waits(), "flush-send puts at the inject level; drop --completion");
        }
        let has_level = !matches!(operation, Read | Atomic);
        Ok(Self {
            completion: self.completion.or(has_level.then_some(Completion::Inject)),
            atomic_type: self.atomic_type.or(atomic.then_some(AtomicType::FetchAndAdd)),
            atomic_domain: self.atomic_domain.or(atomic.then_some(Domain::Cpu)),
            notify_method: self.notify_method.or(notify.then_some(Method::Poll)),
            counters: self.counters.or((notify && !self.flushes()).then_some(Counters::Fixed)),
            recv_delay: self.recv_delay,
            touch: self.touch,
        })
    }

    /// The level of sends, writes and puts.
    pub fn level(self) -> Level {
        match self.completion {
            None | Some(Completion::Inject) => Level::Inject,
            Some(Completion::Transmit) => Level::Transmit,
            Some(Completion::Delivery) => Level::Delivery,
            Some(Completion::Match) => Level::Match,
        }
    }

    /// Whether a completion tells of the peer, so that a round trip must wait for it.
    pub fn waits(self) -> bool {
        self.level() > Level::Inject
    }

    /// How long the server waits before each receive.
    pub fn delay(self) -> Option<Duration> {
        self.recv_delay.map(Duration::from_micros)
    }

    /// Whether a flush and a message stand in for each notification.
    pub fn flushes(self) -> bool {
        self.notify_method == Some(Method::FlushSend)
    }

    /// The flag, if any, that gives work to the target's NIC.
    pub fn nic_flag(self) -> Option<&'static str> {
        let atomics = (self.atomic_domain == Some(Domain::Nic)).then_some("--atomics nic");
        atomics.or((self.notify_method == Some(Method::Nic)).then_some("--notify-method nic"))
    }
}

/// A value as the command line spells it.
pub fn spelling(value: Option<impl ValueEnum>) -> Option<String> {
    Some(value?.to_possible_value()?.get_name().to_owned())
}
