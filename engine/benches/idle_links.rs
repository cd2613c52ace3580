//! One busy link's latency beside thousands of idle ones, against its latency alone.
//!
//! One thread drives both ends. The lone context and the crowded one take turns, a batch at a time. The
//! idle peers are stopped, since on a real fabric they would not be using this host's CPUs.

#[path = "../tests/crowd/mod.rs"]
mod crowd;

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crowd::{Hub, Simulated};
use weftline::{Buffer, Context, Peer, Tag};

const TCP_PEERS: usize = 1000;
const UD_PEERS: usize = 10_000;
const TURNS: usize = 200;
const TRIPS_A_TURN: usize = 500;
const POLLS_A_TURN: u32 = 5000;
/// Longer than the run, in which the stopped peers send no heartbeat.
const TIMEOUT: Duration = Duration::from_secs(120);
const HUB: &str = "WEFT_BENCH_HUB";

struct Busy {
    ends: [(Context, Peer); 2],
    buffer: Option<Buffer>,
    trips: Vec<Duration>,
    polls: Vec<Duration>,
}

impl Busy {
    fn new(hub: Context, partner: Context) -> Self {
        let [to_partner, to_hub] = [(&hub, &partner), (&partner, &hub)]
            .map(|(from, to)| from.endpoint().insert(&to.endpoint().address()).unwrap());
        let ends = [(hub, to_partner), (partner, to_hub)];
        let mut busy = Self { ends, buffer: Some(vec![0; 8].into()), trips: vec![], polls: vec![] };
        let [(hub, to_partner), (partner, _)] = &mut busy.ends;
        hub.start_connect(*to_partner).unwrap();
        while hub.link(*to_partner).unwrap().is_none() {
            hub.poll();
            partner.poll();
        }
        busy
    }

    fn pass(&mut self, from: usize) {
        self.ends[1 - from].0.recv(Tag(2), self.buffer.take().unwrap()).post().unwrap();
        let (sender, to) = &mut self.ends[from];
        sender.inject(*to, &[0; 8]).tag(Tag(2)).post().unwrap();
        while self.buffer.is_none() {
            self.ends.iter_mut().for_each(|(context, _)| _ = context.poll());
            self.buffer =
                self.ends[1 - from].0.take_rx().and_then(|done| done.ok().unwrap().buffer);
        }
    }

    fn take_turn(&mut self) {
        for _ in 0..TRIPS_A_TURN {
            let start = Instant::now();
            [0, 1].into_iter().for_each(|from| self.pass(from));
            self.trips.push(start.elapsed() / 2);
        }
    }

    fn time_polls(&mut self) {
        let start = Instant::now();
        (0..POLLS_A_TURN).for_each(|_| _ = self.ends[0].0.poll());
        self.polls.push(start.elapsed());
    }
}

fn percentile(times: &mut [Duration], share: f64) -> f64 {
    times.sort_unstable();
    times[(times.len() as f64 * share) as usize].as_secs_f64() * 1e9
}

fn report(what: &str, [alone, crowded]: [f64; 2]) {
    let ratio = crowded / alone;
    println!("  {what:<26} {alone:>9.1} ns alone {crowded:>9.1} ns crowded  ratio {ratio:.2}");
}

/// Idle polls would run a simulated clock on, so they are timed only on TCP.
fn compare(title: &str, mut both: [Busy; 2], polls_timed: bool) {
    for _ in 0..TURNS {
        both.iter_mut().for_each(Busy::take_turn);
        both.iter_mut().filter(|_| polls_timed).for_each(Busy::time_polls);
    }
    println!("{title}");
    for (what, share) in [("median latency", 0.5), ("99th percentile", 0.99)] {
        report(what, both.each_mut().map(|busy| percentile(&mut busy.trips, share)));
    }
    if polls_timed {
        let poll = |busy: &mut Busy| percentile(&mut busy.polls, 0.5) / f64::from(POLLS_A_TURN);
        report("idle poll", both.each_mut().map(poll));
    }
    std::mem::forget(both);
}

fn over_tcp() {
    crowd::allow_descriptors(2 * TCP_PEERS);
    let open = || crowd::open(crowd::on_tcp(TIMEOUT).open());
    let mut hub = Hub::new(open());
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.env(HUB, hub.context.endpoint().address().to_string()).stdin(Stdio::piped());
    let mut child = child.spawn().unwrap();
    while hub.answered < TCP_PEERS
        || !hub.context.report().links.iter().all(|it| it.operations == 0)
    {
        assert!(child.try_wait().unwrap().is_none(), "the idle peers have ended");
        hub.serve();
    }
    // SAFETY: it touches no memory, and the id is the child's until that is waited for.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGSTOP) };
    let both = [Busy::new(open(), open()), Busy::new(hub.context, open())];
    compare(&format!("TCP, beside {TCP_PEERS} idle links"), both, true);
    child.kill().unwrap();
    child.wait().unwrap();
}

fn over_ud() {
    let both = [0, UD_PEERS].map(|count| {
        let Simulated { hub, peers, hosts, sim } = Simulated::over_ud(count, TIMEOUT);
        hosts[1..].iter().for_each(|host| host.stop());
        std::mem::forget(peers);
        Busy::new(hub.context, crowd::open(sim.rdma_host().open(crowd::on_ud(TIMEOUT))))
    });
    let title =
        format!("Simulated UD, beside {UD_PEERS} idle links (CPU time, with the simulator's)");
    compare(&title, both, false);
}

fn main() {
    if let Ok(hub) = std::env::var(HUB) {
        let _peers = crowd::tcp_peers(&hub.parse().unwrap(), TCP_PEERS, TIMEOUT);
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        std::process::exit(0);
    }
    over_tcp();
    over_ud();
}
