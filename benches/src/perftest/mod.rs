//! Speaks to a stock perftest on the other host. `docs/perftest.md` is the manual.
//!
//! The two sides trade [`record`]s over a TCP [`line`](mod@line), in the order of the [`script`]. One pinned
//! thread drives its [`side`]'s bare queue pairs through [`trips`] or a [`stream`].

mod line;
mod meeting;
mod record;
mod script;
mod setup;
mod side;
mod stream;
mod trips;

use anyhow::{Result, anyhow};
use weftline_topology::{Topology, pin_current_thread};
use weftline_verbs::bare::{Layout, Pairs, Verb};
use weftline_verbs::{Choice, Device, Library};

use crate::args::Args;
use crate::loops::Operation;
use crate::measure::Metric;
use crate::plan::Plan;
use crate::report::{Facts, Output, Report};
use crate::{session, terminal};
use script::Script;
use setup::Geometry;
use side::Side;

/// Runs `plan` as the client of `host`, or else as the server.
pub fn run(args: &Args, plan: &Plan, host: Option<&str>) -> Result<()> {
    let steps = setup::steps(args, plan).unwrap_or_else(|bad_usage| {
        terminal::say(bad_usage);
        std::process::exit(2)
    });
    session::check_requirements(args)?;
    let output = Output::of(args)?;
    let mut line = match host {
        Some(host) => meeting::dial(host, args.port(), args.timeout())?,
        None => meeting::wait(args)?,
    };
    line.versions(record::version(plan, &steps[0]))?;

    let near = Some(line.local_ip()?);
    let choice = Choice { near, ..setup::choice(args, plan, &steps[0]) };
    let device = Library::system().and_then(|library| Device::open(library, &choice));
    let device = device.map_err(|error| anyhow!("cannot use verbs: {error}"))?;
    let (port, topology) = (device.port(), Topology::discover()?);
    let node = topology.node_of_rdma_device(&port.device);
    let placement = topology.place(1, node, args.cores.as_deref())?;
    let cores = placement.cpus().to_vec();
    pin_current_thread(cores[0])?;

    let geometry = Geometry { page: line.greater_size(4096)?, cache_line: line.greater_size(64)? };
    let mtu = line.lesser_mtu(port.mtu)?;
    let mut steps = setup::within(plan, &steps, mtu)?;
    let last = steps[steps.len() - 1];
    let only_sends =
        line.is_client && last.test.metric == Metric::Bandwidth && !plan.flow.bidirectional;
    let has_messages = last.test.operation == Operation::Send;
    let layout = setup::layout(plan, &last, geometry, mtu, has_messages && !only_sends);
    let (node, huge_pages) = (node.or(topology.node_of_cpu(cores[0])), args.use_hugepages);
    let pairs = Pairs::new(&device, Layout { near, node, huge_pages, ..layout })?;
    setup::adopt(plan, &pairs, &mut steps)?;

    let mut side = Side::new(pairs, line, placement, plan.flow.events);
    script::connect(&mut side, &last)?;
    if !has_messages {
        side.line.heed(port);
    }
    let facts = Facts {
        device: port.device.clone(),
        port: port.number,
        connection_type: if matches!(layout.verb, Verb::Datagram(_)) { "UD" } else { "RC" }.into(),
        gid_index: side.pairs.gid().map(|gid| gid.index),
        mtu,
    };
    let mut report = Report::new(Some(output), plan, &steps, &cores);
    report.begin_plain(facts, &steps)?;
    let (all_sizes, in_gigabits) = (plan.sizes.len() > 1, args.style.report_gbits);
    Script { side, report: &mut report, geometry, all_sizes, in_gigabits }.run(&steps)?;
    report.finish()
}
