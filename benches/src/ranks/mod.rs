//! The tests over a group: `incast`, `alltoall` and `mesh`. A launcher starts every rank with the same
//! line, and each is one pinned thread that sends tagged messages.

mod crowd;
mod mesh;
mod sheet;
mod signal;
mod station;
mod stream;
mod verdict;

use anyhow::{Context as _, Result, bail, ensure};
use weftline::{Context, Group};
use weftline_topology::{Topology, pin_current_thread};

use crate::args::Args;
use crate::measure::Quota;
use crate::plan::{Plan, Wire};
use crate::report::Output;
use crate::session;
use sheet::Sheet;
use station::Station;
pub use verdict::Limits;

/// Who sends to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Incast,
    AllToAll,
    Mesh,
}

impl Traffic {
    pub const ALL: [Self; 3] = [Self::Incast, Self::AllToAll, Self::Mesh];

    pub fn name(self) -> &'static str {
        match self {
            Self::Incast => "incast",
            Self::AllToAll => "alltoall",
            Self::Mesh => "mesh",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|traffic| traffic.name() == name)
    }
}

/// The whole life of a rank. Each of its streams follows `plan`, which is one of `tag_bw`.
pub fn run(args: &Args, traffic: Traffic, plan: &Plan) -> Result<()> {
    session::check_requirements(args)?;
    let mut settings = session::settings(args, plan);
    if let Some(ip) = args.bind {
        settings = settings.listen((ip, 0));
    }
    let mut group = Group::join(settings)?;
    let (name, rank, size) = (traffic.name(), group.rank(), group.size());
    ensure!(size > 1, "{name} needs two ranks or more; start it as weft run -n 4 weft {name}");
    let on_this_host = |other: &usize| group.host_of(*other) == group.host_of(rank);
    let (place, here) =
        ((0..rank).filter(on_this_host).count(), (0..size).filter(on_this_host).count());
    let token = group.endpoint().token(0)?;
    // The endpoint was opened before the rank was known, so it cannot choose among named cores.
    let named = args.cores.as_ref().and_then(|cores| cores.iter().copied().cycle().nth(place));
    let (core, mut context, _lease) = match named {
        Some(core) => {
            let lease = Topology::discover()?.place(1, None, Some(&[core]))?;
            pin_current_thread(core)?;
            (core, token.open()?, Some(lease))
        }
        None => (group.endpoint().cores()?[0], token.open_pinned()?, None),
    };
    agree(&mut group, &mut context, traffic, plan)?;
    let memory = session::host_memory()? / here as u64;
    let step = |plan: &Plan| {
        plan.steps(memory).with_context(|| format!("with {here} ranks to share the memory"))
    };
    if traffic == Traffic::Mesh {
        // It keeps each round trip's time.
        let (test, sizes) = ("tag_lat".into(), vec![station::PING_LEN]);
        step(&Plan { test, sizes, tx_depth: None, ..plan.clone() })?;
    }
    let step = step(plan)?[0];
    let mut station = Station::open(group, context, step, plan.timeout)?;
    match measure(&mut station, args, traffic, core) {
        Err(error) if !station.has_finished => Err(station.fail(error)),
        result => result,
    }
}

fn measure(station: &mut Station, args: &Args, traffic: Traffic, core: usize) -> Result<()> {
    let is_root = station.rank() == 0;
    let partners = if traffic == Traffic::Incast && !is_root { vec![0] } else { station.others() };
    let links = Vec::from_iter(partners.iter().copied().zip(station.connect(&partners)?));
    let output = is_root.then(|| Output::open(args.json_path())).transpose()?;
    let sheet =
        Sheet::begin(station, (traffic, core, args.transport == Wire::Auto), &links, output)?;
    match traffic {
        Traffic::Mesh => mesh::run(station, &sheet, args.limits()),
        _ => crowd::run(station, &sheet, traffic),
    }
}

/// Fails on every rank, unless all were given the same test.
fn agree(group: &mut Group, context: &mut Context, traffic: Traffic, plan: &Plan) -> Result<()> {
    let depth = |flag, depth: Option<usize>| {
        depth.map_or(format!("no {flag}"), |it| format!("{flag} {it}"))
    };
    let terms = [
        format!("weft {}", env!("CARGO_PKG_VERSION")),
        traffic.name().to_owned(),
        format!("-s {}", plan.sizes[0]),
        match plan.quota {
            Quota::Count(count) => format!("-n {count}"),
            Quota::Time(time) => format!("-D {}", time.as_secs_f64()),
        },
        depth("-t", plan.tx_depth),
        depth("-r", plan.rx_depth),
        if plan.verify { "--verify" } else { "no --verify" }.to_owned(),
        format!("--timeout {}", plan.timeout.as_secs_f64()),
    ];
    let all = group.all_gather(context, terms.join("\n").as_bytes())?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
    let (first, other) =
        first.lines().zip(other.lines()).find(|(a, b)| a != b).unwrap_or(("", "more"));
    bail!(
        "rank {rank} has {other:.40} and rank 0 has {first:.40}; give every rank the same test and flags"
    )
}
