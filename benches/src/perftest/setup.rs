//! What the flags mean on bare queue pairs, with perftest's defaults.

use anyhow::{Result, bail, ensure};
use weftline_verbs::Choice;
use weftline_verbs::bare::{Layout, Pairs, Verb, Work};

use crate::args::Args;
use crate::flow::Flow;
use crate::loops::Operation;
use crate::manner::AtomicType;
use crate::measure::{Metric, Quota};
use crate::plan::{Connection, Plan, Step};
use crate::session;

const QUEUE_KEY: u32 = 0x1111_1111;
const TX_DEPTH: usize = 128;
const RX_DEPTH: usize = 512;
/// A datagram that finds no receive is lost, so a stream of them has more.
const DATAGRAM_RX_DEPTH: u64 = 16_000;
const LATENCY_INLINE_LEN: usize = 236;
/// Requests of up to this many bytes share a completion among `CQ_MOD`.
const SMALL_LEN: usize = 8192;
const CQ_MOD: usize = 100;

/// The two sides' sizes of a page and of a cache line, within which small requests cycle.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub page: usize,
    pub cache_line: usize,
}

/// The plan's steps. It refuses each flag that this mode would not act on.
pub fn steps(args: &Args, plan: &Plan) -> Result<Vec<Step>> {
    let steps = plan.steps(u64::MAX)?;
    let (Plan { flow, fabric, manner, .. }, test) = (plan, steps[0].test);
    let on_ud = plan.connection == Some(Connection::Ud);
    // Such a run never comes to its report.
    let (endless, style) = (flow.run_infinitely, &args.style);
    let ours = [
        ("--verify", plan.verify),
        ("--threads", plan.threads > 1),
        ("--touch", manner.touch),
        ("--completion", manner.completion.is_some()),
        ("--recv-delay", manner.recv_delay.is_some()),
        ("--rate", flow.rate.is_some()),
        ("--reversed", flow.reversed),
        ("--use_cuda", args.use_cuda.is_some()),
        ("--unreliable without -c UD", plan.unreliable && !on_ud),
        ("-a with -D", steps.len() > 1 && matches!(plan.quota, Quota::Time(_))),
        ("-b with --run_infinitely", endless && flow.bidirectional),
        ("--out_json with --run_infinitely", endless && args.json_path().is_some()),
        ("--limit_bw with --run_infinitely", endless && style.limit_bw.is_some()),
        ("--limit_msgrate with --run_infinitely", endless && style.limit_msgrate.is_some()),
    ];
    if let Some((flag, _)) = ours.into_iter().find(|&(_, given)| given) {
        bail!("{flag} does not work over perftest's protocol; drop it, or run weft on both sides");
    }
    let (name, fetches) =
        (test.name, matches!(test.operation, Operation::Read | Operation::Atomic));
    ensure!(fetches || fabric.outs.is_none(), "-o does not apply to {name}; drop it");
    ensure!(!fetches || fabric.inline_size < Some(1), "-I does not apply to {name}; drop it");
    ensure!(!on_ud || fabric.qp_timeout.is_none(), "-u does not apply to UD; drop it");
    ensure!(
        test.metric != Metric::HalfRoundTrip || plan.quota != Quota::Count(1),
        "{name} does not time its first trip; raise -n"
    );
    let samples = match (test.metric, plan.quota) {
        (Metric::Bandwidth, _) | (_, Quota::Time(_)) => 0,
        (_, Quota::Count(count)) => count * 8,
    };
    let need = (flow.links() as u64 + 1) * steps[steps.len() - 1].size as u64 + samples;
    let limit = args.memory_limit.map_or(session::host_memory()? / 2, |limit| limit as u64);
    ensure!(
        need <= limit,
        "the test needs {need} bytes of memory, and the limit is {limit}; lower -s, -q or -n, or \
         raise --memory-limit"
    );
    Ok(steps)
}

pub fn choice(args: &Args, plan: &Plan, step: &Step) -> Choice {
    let mut choice = args.choice();
    if plan.fabric.inline_size.is_none() {
        let streams = step.test.metric == Metric::Bandwidth;
        choice.tuning.inline_limit = if streams { 0 } else { LATENCY_INLINE_LEN };
    }
    choice
}

/// Those of `steps` that a path carries. On UD an unnamed size falls to the MTU.
pub fn within(plan: &Plan, steps: &[Step], mtu: u32) -> Result<Vec<Step>> {
    if plan.connection != Some(Connection::Ud) {
        return Ok(steps.to_vec());
    }
    let size = steps[0].size;
    ensure!(
        !plan.size_is_named || size <= mtu as usize,
        "--size {size} is above the MTU, and a datagram holds {mtu} bytes; lower it, or use -c RC"
    );
    plan.fit(steps, mtu as usize)
}

/// The queue pairs for steps up to `last`, in no particular place.
pub fn layout(plan: &Plan, last: &Step, geometry: Geometry, mtu: u32, receives: bool) -> Layout {
    let verb = match (last.test.operation, last.manner.atomic_type) {
        (Operation::Write, _) => Verb::Write,
        (Operation::Read, _) => Verb::Read,
        (Operation::Atomic, Some(AtomicType::CmpAndSwap)) => Verb::CompareSwap,
        (Operation::Atomic, _) => Verb::FetchAdd,
        _ if plan.connection == Some(Connection::Ud) => Verb::Datagram(QUEUE_KEY),
        _ => Verb::Send,
    };
    let rx_depth = match (verb, last.test.metric, plan.quota) {
        (Verb::Datagram(_), Metric::Bandwidth, Quota::Count(count)) => {
            count.min(DATAGRAM_RX_DEPTH) as usize
        }
        _ => RX_DEPTH,
    };
    let pairs = plan.flow.links();
    Layout {
        verb,
        pairs,
        send_depth: plan.tx_depth.unwrap_or(TX_DEPTH),
        receive_depth: if receives { plan.rx_depth.unwrap_or(rx_depth) * pairs } else { 0 },
        span: last.size.max(geometry.page).max(geometry.cache_line),
        mtu,
        near: None,
        node: None,
        huge_pages: false,
    }
}

/// Gives `steps` the real depths and `-Q`, and fails if the device gave less than a flag asked for.
pub fn adopt(plan: &Plan, pairs: &Pairs, steps: &mut [Step]) -> Result<()> {
    let Layout { send_depth, receive_depth, .. } = *pairs.layout();
    let rx_depth = receive_depth / plan.flow.links();
    let asked = [
        ("-t", plan.tx_depth, send_depth),
        ("-r", plan.rx_depth.filter(|_| receive_depth > 0), rx_depth),
        ("-I", plan.fabric.inline_size.map(usize::from), pairs.inline_len()),
        ("-o", plan.fabric.outs.map(usize::from), pairs.key(0).reads.into()),
    ];
    for (flag, asked, given) in asked {
        ensure!(asked <= Some(given), "this device does not take so large a {flag}; try {given}");
    }
    ensure!(plan.flow.post_list <= Some(send_depth), "-l is above the tx depth; raise -t");
    for step in steps {
        step.rx_depth = rx_depth;
        step.tx_depth = 1;
        if step.test.metric == Metric::Bandwidth {
            let Flow { cq_mod, post_list, .. } = step.flow;
            let usual = if step.size <= SMALL_LEN { CQ_MOD } else { 1 };
            step.tx_depth = send_depth;
            step.flow.cq_mod = cq_mod.or(post_list.filter(|&list| list > 1)).or(Some(usual));
        }
    }
    Ok(())
}

pub fn work(step: &Step, geometry: Geometry) -> Work {
    let (len, flow) = (step.size, &step.flow);
    if step.test.metric != Metric::Bandwidth {
        return Work { len, signal_every: 16, stride: 0, cycle: 0 };
    }
    let signal_every = flow.cq_mod.unwrap_or(1);
    let stride =
        if len <= geometry.page / 2 { len.next_multiple_of(geometry.cache_line) } else { 0 };
    Work { len, signal_every, stride: stride.min(geometry.page), cycle: geometry.page }
}
