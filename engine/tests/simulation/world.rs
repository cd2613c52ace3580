//! What a seed's world is made of: its hosts, their devices and settings, and the program's habits.
//! No other module chooses hardware or a transport, or knows which a link should get.

use std::time::Duration;

use weftline::sim::{Atomics, Host, Nic, Simulation};
use weftline::{Builder, Endpoint, Level, LinkKind, Transport};

use crate::dice::Dice;

pub const LEVELS: [Level; 4] = [Level::Inject, Level::Transmit, Level::Delivery, Level::Match];
pub const MOST_HOSTS: usize = 4;

#[derive(Debug)]
pub struct HostPlan {
    nic: Option<Nic>,
    tcp_only: bool,
    pub contexts: usize,
    pub tx_depth: usize,
    pub rx_depth: usize,
    holding_budget: usize,
    pub level: Level,
}

/// How often, in percent, the program does each thing. They differ widely between seeds, since a
/// bug that needs much of one thing hides in an even mix.
#[derive(Debug)]
pub struct Habits {
    pub long: usize,
    pub fence: usize,
    pub silent: usize,
    pub batch: usize,
    pub notify: usize,
    pub pool: usize,
    /// Leaving completions in their queues after a poll.
    pub neglect: usize,
}

/// A host, and the index of one of its contexts. It outlasts a restart.
pub type Seat = (usize, usize);

#[derive(Debug)]
pub struct World {
    pub hosts: Vec<HostPlan>,
    pub timeout: Duration,
    pub faulty: bool,
    /// Who talks to whom, most of the time. Few pairs make deep queues.
    pub couples: Vec<(Seat, Seat)>,
    pub habits: Habits,
    pub steps: usize,
    /// Whether UD is the only kind of link, and how many RC links a context makes otherwise.
    only_ud: bool,
    rc_limit: usize,
}

fn choose_nic(dice: &mut Dice, infiniband: bool) -> Nic {
    Nic {
        infiniband,
        mtu: dice.pick(&[256, 1024, 4096]),
        atomics: match dice.below(8) {
            0 => Atomics::None,
            1 => Atomics::BigEndian,
            _ => Atomics::HostOrder,
        },
        thread_domains: dice.percent(50),
        never_gives_up: dice.percent(30),
        max_qp_wr: dice.pick(&[16, 24, 24, 128]),
        max_cqe: dice.pick(&[127, 255, 1023]),
        max_srq_wr: dice.pick(&[32, 32, 48, 100]),
        max_sge: dice.pick(&[1, 2, 4]),
        max_rd_atomic: dice.pick(&[1, 2, 16]),
        max_msg_sz: dice.pick(&[16 << 10, 64 << 10]),
        max_inline: dice.pick(&[0, 96, 256]),
        ..Nic::default()
    }
}

impl World {
    pub fn choose(dice: &mut Dice) -> Self {
        let (rdma, infiniband) = (dice.pick(&[0, 70, 100, 100]), dice.percent(20));
        let hosts: Vec<_> = (0..dice.pick(&[2, 2, 2, 3, 3, MOST_HOSTS]))
            .map(|_| HostPlan {
                nic: dice.percent(rdma).then(|| choose_nic(dice, infiniband)),
                tcp_only: dice.percent(4),
                contexts: dice.pick(&[1, 1, 2, 3]),
                tx_depth: dice.pick(&[2, 8, 32, 256, 256]),
                rx_depth: dice.pick(&[3, 16, 256, 256]),
                holding_budget: dice.pick(&[0, 20_000, 100_000, 1 << 20, 64 << 20]),
                level: dice.pick(&LEVELS),
            })
            .collect();
        let mut world = Self {
            hosts,
            timeout: Duration::from_millis(dice.pick(&[200, 300, 400])),
            faulty: dice.percent(50),
            couples: Vec::new(),
            habits: Habits {
                long: dice.pick(&[0, 10, 10, 40]),
                fence: dice.pick(&[0, 10, 25, 50]),
                silent: dice.pick(&[0, 15, 50]),
                batch: dice.pick(&[0, 10, 50]),
                notify: dice.pick(&[10, 40, 80]),
                pool: dice.pick(&[0, 40, 90]),
                neglect: dice.pick(&[0, 0, 10, 60]),
            },
            steps: dice.between(60, 130),
            only_ud: false,
            rc_limit: usize::MAX,
        };
        for _ in 0..dice.between(1, 3) {
            let (from, mut to) = (world.any_seat(dice), world.any_seat(dice));
            if from.0 == to.0 {
                to = world.any_seat(dice);
            }
            world.couples.push((from, to));
        }
        world
    }

    /// Puts a third of the worlds wholly or partly on UD, where a tenth of the datagrams are lost, a tenth
    /// doubled and a tenth held back.
    pub fn with_datagrams(mut self, seed: u64) -> Self {
        if seed.is_multiple_of(3) {
            (self.only_ud, self.rc_limit) = (seed.is_multiple_of(2), 1);
            // A run of losses must not outlast it.
            self.timeout *= 4;
            for nic in self.hosts.iter_mut().filter_map(|host| host.nic.as_mut()) {
                (nic.loss, nic.duplication, nic.reordering) = (10, 10, 10);
            }
        }
        self
    }

    /// Whether every verbs link is sure to be RC.
    pub fn is_all_rc(&self) -> bool {
        self.rc_limit == usize::MAX
    }

    pub fn any_seat(&self, dice: &mut Dice) -> Seat {
        let host = dice.below(self.hosts.len());
        (host, dice.below(self.hosts[host].contexts))
    }

    pub fn build(&self, sim: &Simulation) -> Vec<Host> {
        let build = |plan: &HostPlan| match plan.nic {
            Some(nic) => sim.rdma_host_with(nic),
            None => sim.host(),
        };
        self.hosts.iter().map(build).collect()
    }

    /// The settings of a host's endpoint. Its port is fixed, so that a restart takes the same one.
    pub fn settings(&self, index: usize, host: &Host) -> Builder {
        let plan = &self.hosts[index];
        let builder = Endpoint::builder()
            .listen((host.ip(), 7000))
            .contexts(plan.contexts)
            .tx_depth(plan.tx_depth)
            .rx_depth(plan.rx_depth)
            .holding_budget(plan.holding_budget)
            .level(plan.level)
            .rc_limit(self.rc_limit)
            .timeout(self.timeout);
        let builder = if self.only_ud { builder.link_kind(LinkKind::Ud) } else { builder };
        if plan.tcp_only { builder.transports([Transport::Tcp]) } else { builder }
    }

    fn nic(&self, host: usize) -> Option<Nic> {
        self.hosts[host].nic.filter(|_| !self.hosts[host].tcp_only)
    }

    pub fn has_port(&self, host: usize) -> bool {
        self.nic(host).is_some()
    }

    /// The transport between two hosts that no fault has touched.
    pub fn transport(&self, a: usize, b: usize) -> Transport {
        if self.has_port(a) && self.has_port(b) { Transport::Verbs } else { Transport::Tcp }
    }

    /// Whether a host that no fault has touched is sure to have NIC atomics.
    pub fn has_nic_atomics(&self, host: usize) -> bool {
        self.nic(host).is_some_and(|nic| nic.atomics == Atomics::HostOrder)
    }
}
