//! What the flags mean together: the part that this process plays, and its plan.

use std::time::Duration;

use anyhow::{bail, ensure};
use weftline::Transport;

use super::Args;
use crate::flow::Flow;
use crate::gpu;
use crate::loops::{Operation, Test};
use crate::manner::{Domain, Manner};
use crate::measure::{Metric, Quota};
use crate::plan::{self, Connection, IoChoice, Plan, Wire};
use crate::ranks::Traffic;

/// The time between the rows of `--run_infinitely`.
const ROW_INTERVAL: Duration = Duration::from_secs(5);

/// The part that this process plays.
pub enum Mode {
    /// Of one test, or of any.
    Server(Option<&'static Test>),
    /// With a stock perftest: the client of a host, or else the server.
    Perftest(Plan, Option<String>),
    Client(Plan, String),
    Local(Plan),
    Child(&'static Test),
    Rank(Traffic, Plan),
}

impl Args {
    /// Fills in what the flags imply.
    pub(super) fn imply(&mut self, is_linked: bool) -> anyhow::Result<()> {
        let stands_in = is_linked || self.perftest;
        if stands_in && self.test.starts_with("atomic_") {
            let domain = self.manner.atomic_domain.get_or_insert(Domain::Nic);
            ensure!(*domain == Domain::Nic, "perftest's atomics are the NIC's; drop --atomics");
        }
        if stands_in && self.connection == Some(Connection::Ud) {
            let sends = self.test.starts_with("send_");
            ensure!(sends, "perftest has only send tests on UD; drop -c UD");
            self.unreliable |= self.local;
        } else if stands_in && !self.unreliable {
            self.connection = Some(Connection::Rc);
        }
        let names_port =
            self.ib_dev.is_some() || self.ib_port.is_some() || self.gid_index.is_some();
        let asker = (names_port.then_some("-d, -i and -x are".to_owned()))
            .or(self.fabric.flag().map(|flag| format!("{flag} is")))
            .or((!self.style.report_counters.is_empty()).then_some("-W is".to_owned()))
            .or(stands_in.then_some("perftest's tests are".to_owned()));
        if let Some(asker) = asker {
            if let Some(other @ (Transport::Tcp | Transport::Shm)) = self.transport.required() {
                bail!("{asker} for verbs; drop that, or --transport {other}");
            }
            self.transport = Wire::Verbs;
        }
        let needs_verbs = self.manner.nic_flag().is_some() || self.connection.is_some();
        if needs_verbs && self.transport == Wire::Auto {
            self.transport = Wire::Verbs;
        }
        if self.io != IoChoice::Auto {
            if let Some(other @ (Transport::Verbs | Transport::Shm)) = self.transport.required() {
                bail!("--io is for TCP; drop it, or the flags that ask for {other}");
            }
            self.transport = Wire::Tcp;
        }
        Ok(())
    }

    pub(super) fn mode(&self) -> anyhow::Result<Mode> {
        if let Some(traffic) = Traffic::named(&self.test) {
            return Ok(Mode::Rank(traffic, self.plan_for_a_group(traffic)?));
        }
        let test = Test::named(&self.test);
        self.style.check(test)?;
        let Some(test) = test else {
            let name = &self.test;
            let has_peer = self.host.is_some() || self.local || self.perftest;
            ensure!(
                !has_peer,
                "{name} waits for weft's clients; drop HOST, --local and --perftest"
            );
            let amounts = [self.size, self.tx_depth, self.rx_depth];
            let has_quota = self.iters.is_some() || self.duration.is_some();
            let shapes_a_test = amounts.iter().any(Option::is_some)
                || has_quota
                || self.all
                || self.verify
                || self.unreliable
                || self.connection.is_some()
                || self.flow != Flow::default()
                || self.manner != Manner::default();
            ensure!(
                !shapes_a_test,
                "{name} has no test of its own; drop the flags that describe one"
            );
            self.fabric.check()?;
            return Ok(Mode::Server(None));
        };
        let plan = self.plan(test);
        plan.check(test)?;
        if self.use_cuda.is_some() {
            gpu::check(&plan, test)?;
        }
        let has_port = self.host.is_none() || self.port != Some(0);
        ensure!(has_port, "a client cannot use port 0; give the server's port");
        if self.host.is_some() || self.local || self.perftest {
            let can_list = !(self.flow.reversed && self.style.lists()) || self.perftest;
            ensure!(
                can_list,
                "with --reversed the server has the samples; give it -H or -U, or use --histogram"
            );
            let is_timed = matches!(plan.quota, Quota::Time(_));
            ensure!(is_timed || !self.style.cpu_util, "--cpu_util needs a timed run; add -D");
            ensure!(
                !(is_timed && self.style.lists()),
                "-H and -U list every sample, which -D does not keep; use -n, or --histogram"
            );
        }
        Ok(if self.perftest {
            let name = test.name;
            ensure!(
                test.is_perftests(),
                "perftest has no {name}; run a send, write, read or atomic test"
            );
            ensure!(!self.persist, "perftest's server takes one client; drop --persist");
            Mode::Perftest(plan, self.host.clone())
        } else if let Some(host) = &self.host {
            Mode::Client(plan, host.clone())
        } else if self.local {
            let enough = self.cores.as_ref().is_none_or(|cores| cores.len() >= 2);
            ensure!(enough, "--local splits --cores between two sides; name at least two CPUs");
            Mode::Local(plan)
        } else if self.child {
            Mode::Child(test)
        } else {
            Mode::Server(Some(test))
        })
    }

    fn plan_for_a_group(&self, traffic: Traffic) -> anyhow::Result<Plan> {
        let (name, manner) = (&self.test, self.manner);
        let sides = [
            ("HOST", self.host.is_some()),
            ("--local", self.local),
            ("--persist", self.persist),
            ("--perftest", self.perftest),
            ("--child", self.child),
            ("--port", self.port.is_some()),
        ];
        for (flag, given) in sides {
            ensure!(
                !given,
                "{flag} does not apply to {name}, which a launcher starts; try weft run -n 4 weft {name}"
            );
        }
        let others = [
            ("--all", self.all),
            ("--threads", self.threads != 1),
            ("--unreliable", self.unreliable),
            ("--completion", manner.completion.is_some()),
            ("-A", manner.atomic_type.is_some()),
            ("--atomics", manner.atomic_domain.is_some()),
            ("--notify-method", manner.notify_method.is_some()),
            ("--counters", manner.counters.is_some()),
            ("--recv-delay", manner.recv_delay.is_some()),
            ("--touch", manner.touch),
            ("--use_cuda", self.use_cuda.is_some()),
            ("--memory-limit", self.memory_limit.is_some()),
        ];
        let is_meshs =
            |flag| traffic == Traffic::Mesh && matches!(flag, "--limit_bw" | "--limit_lat");
        let styles = self.style.flags().map(|(flag, _)| (flag, !is_meshs(flag)));
        let flows = self.flow.flags().map(|flag| (flag, true));
        for (flag, given) in others.into_iter().chain(styles).chain(flows) {
            ensure!(!given, "{flag} does not apply to {name}; drop it");
        }
        let stream = Test::named("tag_bw").expect("it is one of the tests");
        let plan = self.plan(stream);
        plan.check(stream)?;
        Ok(plan)
    }

    fn plan(&self, test: &Test) -> Plan {
        let sizes = match (self.all, test.metric) {
            (true, _) => plan::all_sizes(),
            _ if test.operation == Operation::Atomic => {
                vec![self.size.unwrap_or(plan::ATOMIC_SIZE)]
            }
            (false, Metric::Bandwidth) => vec![self.size.unwrap_or(65536)],
            (false, _) => vec![self.size.unwrap_or(2)],
        };
        let count = Quota::Count(self.iters.unwrap_or(test.iterations));
        Plan {
            test: test.name.to_owned(),
            sizes,
            quota: self
                .duration
                .or(self.flow.run_infinitely.then_some(ROW_INTERVAL))
                .map_or(count, Quota::Time),
            tx_depth: self.tx_depth,
            rx_depth: self.rx_depth,
            threads: self.threads,
            verify: self.verify,
            manner: self.manner,
            flow: self.flow,
            fabric: self.fabric,
            perftest: self.perftest,
            transport: self.transport,
            connection: self.connection,
            unreliable: self.unreliable,
            size_is_named: self.size.is_some(),
            timeout: self.timeout(),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn defaults_are_those_of_perftest() {
        let plan = |name| Args::parse_from(["weft", name]).plan(Test::named(name).unwrap());
        let shape = |name| (plan(name).sizes, plan(name).quota);
        assert_eq!(shape("send_lat"), (vec![2], Quota::Count(1000)));
        assert_eq!(shape("read_bw"), (vec![65536], Quota::Count(1000)));
        assert_eq!(shape("write_bw"), (vec![65536], Quota::Count(5000)));
    }
}
