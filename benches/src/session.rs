//! One side of a run, from the side channel's first message to the last line of the report.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use weftline::{Builder, Endpoint, Peer, Threads, Waiting};
use weftline_topology::Topology;
use weftline_verbs::Library;

use crate::args::Args;
use crate::channel::{Channel, Listener, Message, StockPerftest};
use crate::conductor::Conductor;
use crate::loops::Test;
use crate::manner::MAX_RECV_DELAY;
use crate::plan::{Plan, Step, TIMEOUTS, Wire};
use crate::report::{Output, Report};
use crate::worker::{Job, Seat, Worker};
use crate::{gpu, interrupt, terminal};

/// What a host is taken to have if the kernel does not say.
const ASSUMED_MEMORY: u64 = 8 << 30;

/// The most that a server which stays takes from its client as a timeout.
const LONGEST_LENT_TIMEOUT: Duration = Duration::from_secs(60);

/// The deepest tx queue that the engine allows.
const MAX_TX_DEPTH: usize = 1 << 16;

/// The longest time between two looks at the workers' progress, by which a stall may be seen late.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// One side's workers, and the peer that they talk to.
struct Crew {
    endpoint: Endpoint,
    peer: Peer,
    _threads: Threads<()>,
}

/// What the two sides have settled, as one of them sees it.
struct Agreement {
    is_client: bool,
    plan: Plan,
    steps: Vec<Step>,
    endpoint: Endpoint,
    gpu: Option<gpu::Gpu>,
    /// The endpoint's settings, for those that `--unreliable`, `-b` and `-q` add.
    builder: Builder,
    peer_address: String,
    peer_timeout: Duration,
}

/// Serves one client, or with `--persist` one after another.
pub fn serve(args: &Args, test: Option<&Test>) -> Result<()> {
    check_requirements(args)?;
    let output = Output::of(args)?;
    let listener = Listener::bind(args.bind, args.port())?;
    let announce =
        || listener.address().map(|it| terminal::say(format_args!("waiting for a client on {it}")));
    let accept = |patience| loop {
        let client = match listener.accept(patience, args.timeout()) {
            Err(error) if !error.is::<StockPerftest>() => return Err(error),
            channel => channel.and_then(|channel| first_word(channel, args)),
        };
        match client {
            Ok(None) => {}
            Ok(Some(client)) => return Ok(client),
            Err(error) if args.persist => {
                terminal::say(format_args!("{error:#}"));
                announce()?;
            }
            Err(error) => return Err(error),
        }
    };
    announce()?;
    if !args.persist {
        let (channel, hello) = accept(args.timeout)?;
        drop(listener);
        return run(channel, Some(output), |channel| welcome(channel, hello, args, test));
    }
    drop(output);
    terminal::say(format_args!("a test may take up to {}", memory_limit(args)?.1));
    loop {
        let (channel, hello) = accept(None)?;
        let output = Some(Output::of(args)?);
        match run(channel, output, |channel| welcome(channel, hello, args, test)) {
            result if interrupt::was_pressed() => return result,
            Err(error) => terminal::say(format_args!("{error:#}")),
            Ok(()) => {}
        }
        announce()?;
    }
}

/// The bytes that a test may take on this side, and the same in words.
fn memory_limit(args: &Args) -> Result<(u64, String)> {
    let limit =
        args.memory_limit.map_or_else(|| host_memory().map(|all| all / 2), |it| Ok(it as u64))?;
    let source = if args.memory_limit.is_some() { "" } else { ", half of this host's" };
    Ok((limit, format!("the --memory-limit of {} MiB{source}", limit >> 20)))
}

/// Checks a plan against this side's own flags too.
fn steps(args: &Args, plan: &Plan) -> Result<Vec<Step>> {
    let (limit, name) = memory_limit(args)?;
    let steps = plan.steps_within(limit, &name)?;
    if args.gpu().is_some() {
        gpu::check(plan, steps[0].test)?;
    }
    Ok(steps)
}

/// A client's first message, unless that was an inquiry, which is answered here.
fn first_word(mut channel: Channel, args: &Args) -> Result<Option<(Channel, Message)>> {
    let message = channel.receive(args.timeout());
    let failed = |channel: &mut Channel, error: &anyhow::Error| {
        channel.send(&Message::Failed(format!("{error:#}")));
    };
    let question = match message.inspect_err(|error| failed(&mut channel, error))? {
        Message::Inquiry(question) => question,
        other => return Ok(Some((channel, other))),
    };
    match channel.local_address().and_then(|local| crate::info::answer(args, question, local)) {
        Ok(answer) => channel.send(&Message::Answer(answer)),
        Err(error) => {
            failed(&mut channel, &error);
            tracing::warn!("cannot answer {}: {error:#}", channel.peer());
        }
    }
    Ok(None)
}

/// Runs `plan` against the server on `host`.
pub fn call(args: &Args, plan: &Plan, host: &str) -> Result<()> {
    check_requirements(args)?;
    let steps = steps(args, plan)?;
    let output = Output::of(args)?;
    let channel = Channel::connect(host, args.port(), plan.timeout)?;
    run(channel, Some(output), |channel| propose(channel, args, plan.clone(), steps))
}

/// Serves the client at the other end of `channel`. Without an output it reports nothing.
pub fn run_server(
    channel: Channel,
    args: &Args,
    test: Option<&Test>,
    output: Option<Output>,
) -> Result<()> {
    run(channel, output, |channel| {
        let hello = channel.receive(args.timeout())?;
        welcome(channel, hello, args, test)
    })
}

/// Fails at once, rather than when a peer turns up, if what is required cannot be had.
pub fn check_requirements(args: &Args) -> Result<()> {
    if args.transport == Wire::Verbs {
        let ports = Library::system().and_then(Library::ports);
        let chosen = ports.and_then(|ports| args.choice().choose(&ports).map(drop));
        chosen.or_else(|error| bail!("cannot use verbs: {error}"))?;
    }
    if args.transport == Wire::Shm {
        weftline_shm::Card::new().or_else(|error| bail!("cannot use shared memory: {error}"))?;
    }
    if let Some(gpu) = args.gpu() {
        gpu.memory(1)?;
    }
    if let Some(io) = args.io.required() {
        weftline_uring::probe(io).or_else(|error| bail!("{error}"))?;
    }
    Ok(())
}

/// The bytes of memory that this host has.
pub fn host_memory() -> Result<u64> {
    let total = Topology::discover()?.nodes().iter().map(|node| node.memory_bytes).sum();
    Ok(if total == 0 { ASSUMED_MEMORY } else { total })
}

fn propose(
    channel: &mut Channel,
    args: &Args,
    plan: Plan,
    mut steps: Vec<Step>,
) -> Result<Agreement> {
    let (endpoint, builder) = open_endpoint(channel, args, &plan)?;
    channel.send(&Message::Hello { plan: plan.clone(), address: endpoint.address().to_string() });
    match channel.receive(plan.timeout)? {
        Message::Welcome { address, transport, timeout, recv_delay }
            if TIMEOUTS.contains(&timeout) && recv_delay <= Some(MAX_RECV_DELAY) =>
        {
            steps.iter_mut().for_each(|step| step.manner.recv_delay = recv_delay);
            let (plan, peer_address, peer_timeout) = (Plan { transport, ..plan }, address, timeout);
            Ok(Agreement {
                is_client: true,
                plan,
                steps,
                endpoint,
                builder,
                gpu: args.gpu(),
                peer_address,
                peer_timeout,
            })
        }
        _ => Err(channel.out_of_turn()),
    }
}

fn welcome(
    channel: &mut Channel,
    hello: Message,
    args: &Args,
    test: Option<&Test>,
) -> Result<Agreement> {
    let Message::Hello { mut plan, address: peer_address } = hello else {
        return Err(channel.out_of_turn());
    };
    if let Some(Test { name, .. }) = test {
        ensure!(
            plan.test == *name,
            "the server runs {name} and the client {:.40}; name the same test on both sides",
            plan.test
        );
    }
    plan.fabric = args.fabric.or(plan.fabric);
    let recv_delay = plan.manner.recv_delay.or(args.manner.recv_delay);
    plan.manner.recv_delay = recv_delay;
    match (args.transport.required(), plan.transport.required()) {
        (Some(ours), Some(theirs)) if ours != theirs => {
            bail!("the server requires {ours} and the client {theirs}; use one transport")
        }
        (Some(_), _) => plan.transport = args.transport,
        (None, _) => {}
    }
    let steps = steps(args, &plan)?;
    let peer_timeout = plan.timeout;
    plan.timeout = args.timeout.unwrap_or(if args.persist {
        peer_timeout.min(LONGEST_LENT_TIMEOUT)
    } else {
        peer_timeout
    });
    let (endpoint, builder) = open_endpoint(channel, args, &plan)?;
    let address = endpoint.address().to_string();
    channel.send(&Message::Welcome {
        address,
        transport: plan.transport,
        timeout: plan.timeout,
        recv_delay,
    });
    Ok(Agreement {
        is_client: false,
        plan,
        steps,
        endpoint,
        builder,
        gpu: args.gpu(),
        peer_address,
        peer_timeout,
    })
}

/// With `--unreliable` the endpoint makes no link, and only places the threads.
fn open_endpoint(channel: &Channel, args: &Args, plan: &Plan) -> Result<(Endpoint, Builder)> {
    let mut builder = settings(args, plan).listen(channel.local_address()?);
    if let Some(cores) = &args.cores {
        builder = builder.cores(cores.iter().copied());
    }
    Ok((builder.clone().open()?, builder))
}

/// The engine's settings that follow from the flags, but for where to listen and to pin.
pub fn settings(args: &Args, plan: &Plan) -> Builder {
    // What is measured must be what the flags, which both sides have agreed on, say.
    static WARNED: std::sync::Once = std::sync::Once::new();
    let mut names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    if let Some(name) = names.find(|name| name.starts_with("WEFTLINE_")) {
        WARNED.call_once(|| tracing::warn!("weft ignores {name:?} and its like; use the flags"));
    }
    let mut builder = Endpoint::builder().ignore_environment();
    builder = builder.contexts(plan.threads).timeout(plan.timeout);
    builder = plan.fabric.apply(builder);
    if plan.flow.events {
        builder = builder.waiting(Waiting::Sleep);
    }
    if args.use_hugepages {
        builder = builder.require_huge_pages();
    }
    if let Some(depth) = plan.tx_depth {
        // The queue must never be the limit, even with a control message in it.
        let flushes = if plan.manner.flushes() { depth } else { 0 };
        builder = builder.tx_depth((depth + flushes + 1024).min(MAX_TX_DEPTH));
    }
    if let Some(transport) = plan.transport.required() {
        builder = builder.transports([transport]);
    }
    if let Some(connection) = plan.connection {
        builder = builder.link_kind(connection.required());
    }
    if let Some(io) = args.io.required() {
        builder = builder.io(io);
    }
    if let Some(device) = &args.ib_dev {
        builder = builder.device(device);
    }
    if let Some(port) = args.ib_port {
        builder = builder.device_port(port);
    }
    if let Some(index) = args.gid_index {
        builder = builder.gid_index(index);
    }
    builder
}

/// Runs this side. The peer hears of a failure before the links close, so it can name the cause.
fn run(
    mut channel: Channel,
    output: Option<Output>,
    agree: impl FnOnce(&mut Channel) -> Result<Agreement>,
) -> Result<()> {
    let mut crew = None;
    let result = agree(&mut channel).and_then(|deal| work(&mut channel, deal, output, &mut crew));
    if let Err(error) = &result {
        channel.send(&Message::Failed(format!("{error:#}")));
        if let Some(Crew { endpoint, peer, .. }) = &crew {
            // Or else each context would linger over what a stopped peer has not taken.
            let _ = endpoint.remove(*peer);
        }
    }
    // In this order, so that no worker is left waiting to be heard.
    drop(channel);
    drop(crew);
    result
}

fn work(
    channel: &mut Channel,
    agreement: Agreement,
    output: Option<Output>,
    crew: &mut Option<Crew>,
) -> Result<()> {
    let Agreement { is_client, plan, steps, endpoint, gpu, builder, peer_address, peer_timeout } =
        agreement;
    let address =
        peer_address.parse().with_context(|| format!("{} sent a bad address", channel.peer()))?;
    let mut report = Report::new(output, &plan, &steps, endpoint.cores()?);
    let others = plan.threads * (plan.flow.lanes() - 1);
    let job = Arc::new(Job {
        leads: is_client != plan.flow.reversed,
        annex: (others > 0).then(|| builder.clone().contexts(others).open()).transpose()?,
        gpu,
        sleeps: plan.flow.events,
        peer: endpoint.insert(&address)?,
        steps,
        datagrams: plan.unreliable.then(|| (builder, plan.clone())),
        timeout: plan.timeout,
        seats: (0..plan.threads).map(|_| Seat::default()).collect(),
        events: channel.sender(),
    });
    let _armed = interrupt::arm();
    let shared = Arc::clone(&job);
    let threads = endpoint.spawn(move |context, stop| {
        Worker::run(context, stop, &shared);
        Ok(())
    })?;
    *crew = Some(Crew { endpoint, peer: job.peer, _threads: threads });
    let tick = (plan.timeout.min(peer_timeout) / 4).min(LONGEST_TICK);
    Conductor::new(channel, &mut report, &job).run(tick)?;
    let is_cut = interrupt::Cut::watch().is_raised() && !plan.flow.run_infinitely;
    if is_cut {
        report.note_interruption();
    }
    report.finish()?;
    let who = if interrupt::was_pressed() { "the run" } else { channel.peer() };
    ensure!(!is_cut, "{who} was interrupted; the figures are of what ran until then");
    Ok(())
}
