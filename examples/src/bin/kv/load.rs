//! The load generator. One thread keeps each connection full, and finds the server again if it restarts.

use std::error::Error;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use weftline::{Builder, Completion, Context, Filter, Kind, Peer, Pool, RemoteWindow, WindowKey};

use crate::record::{self, Found, VALUE_LEN};
use crate::{DIRECTORY, PUT};

const PATIENCE: Duration = Duration::from_secs(30);
const KEYS: u64 = 10_000;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(clap::Args)]
pub struct Flags {
    /// The server, as host:port
    server: String,
    /// Contexts, each with a link to every shard
    #[arg(short, long, default_value_t = 1)]
    connections: usize,
    /// Requests in flight on each
    #[arg(short, long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    depth: u8,
    /// How many in a hundred are gets
    #[arg(short, long, default_value_t = 50, value_parser = clap::value_parser!(u8).range(..=100))]
    gets: u8,
    /// How long to run, from when the server first answers
    #[arg(short, long, default_value_t = 5)]
    seconds: u16,
}

/// A get in flight: its key, and when it was asked for.
type Get = (u64, u64);

struct Connection {
    context: Context,
    windows: Vec<RemoteWindow>,
    pool: Pool,
    in_flight: u8,
    gets: Vec<Option<Get>>,
}

struct Tally {
    /// When the server first answered.
    start: Instant,
    nanos: Histogram<u64>,
    asked: u64,
    hits: u64,
    torn: u64,
}

impl Connection {
    /// Waits out what was asked of an earlier server, and gets each shard's window.
    fn meet(&mut self, server: Peer) -> Result<weftline::Transport> {
        let context = &mut self.context;
        while self.in_flight > 0 {
            context.idle(PATIENCE);
            let done = context.take().filter(|done| done.kind != Kind::Send);
            self.in_flight -= u8::from(done.is_some());
        }
        self.gets.fill(None);
        self.windows.drain(..).try_for_each(|window| context.detach(window))?;
        let link = context.connect(server)?;
        for shard in 0..link.rx_contexts {
            context.inject(server.context(shard), &[]).tag(DIRECTORY).post()?;
            let filter = Filter::tagged(DIRECTORY).source(server);
            let answer = context.recv(filter, vec![0; 64]).post()?;
            let key = WindowKey::from_bytes(context.wait(answer, PATIENCE)?.ok()?.data())?;
            self.windows.push(context.attach(server, &key)?);
        }
        // Only failures of the earlier server can be left.
        while context.take().is_some() {}
        Ok(link.transport)
    }

    fn get(&mut self, get @ (key, _): Get) -> Result<()> {
        let (shard, offset) = record::place(key, self.windows.len());
        let slot = self.gets.iter().position(Option::is_none).expect("each request has a slot");
        let buffer = self.pool.take().expect("each request has a buffer");
        self.context.read(self.windows[shard], offset, buffer).user(slot as u64).batch().post()?;
        self.gets[slot] = Some(get);
        self.in_flight += 1;
        Ok(())
    }

    fn put(&mut self, server: Peer, key: u64, now: u64) -> Result<()> {
        let shard = server.context(record::place(key, self.windows.len()).0);
        let record = record::encode(key, &[now as u8; VALUE_LEN]);
        // It names the server, and so fails if that is lost.
        self.context.recv(Filter::tagged(PUT).source(server), Vec::new()).post()?;
        self.in_flight += 1;
        Ok(self.context.inject(shard, &record).tag(PUT).immediate(now).batch().post()?)
    }

    fn finish(&mut self, done: Completion, now: u64, tally: &mut Tally) -> Result<()> {
        // An inject completes only if it fails.
        self.in_flight -= u8::from(done.kind != Kind::Send);
        let done = done.ok()?;
        let get = (done.kind == Kind::Read).then(|| self.gets[done.user as usize].take()).flatten();
        match get.map(|get| (get, record::decode(get.0, done.data()))) {
            Some((get, Found::Torn)) => {
                tally.torn += 1;
                drop(done);
                return self.get(get);
            }
            Some((_, Found::Value(value))) => {
                assert_eq!(value, [value[0]; VALUE_LEN], "a torn value passed for whole");
                tally.hits += 1;
            }
            _ => {}
        }
        let asked = get.map(|get| get.1).or(done.immediate).unwrap_or(now);
        tally.nanos.saturating_record(now.saturating_sub(asked));
        Ok(())
    }

    fn turn(&mut self, server: Peer, flags: &Flags, tally: &mut Tally) -> Result<()> {
        // Only a thread with one context can sleep on it.
        let may_sleep = flags.connections == 1 && self.in_flight > 0;
        let ready = if may_sleep { self.context.idle(PATIENCE) } else { self.context.poll() };
        if ready == 0 && self.in_flight > 0 {
            return Ok(());
        }
        let now = tally.start.elapsed().as_nanos() as u64;
        while let Some(done) = self.context.take() {
            self.finish(done, now, tally)?;
        }
        while self.in_flight < flags.depth {
            tally.asked += 1;
            let dice = foldhash::quality::FixedState::default().hash_one(tally.asked);
            match (dice >> 32) % 100 < flags.gets.into() {
                true => self.get((dice % KEYS, now))?,
                false => self.put(server, dice % KEYS, now)?,
            }
        }
        self.context.submit();
        Ok(())
    }
}

pub fn run(builder: Builder, flags: &Flags) -> Result<()> {
    let endpoint = builder.contexts(flags.connections).open()?;
    let mut all = Vec::new();
    for index in 0..flags.connections {
        let (context, depth) = (endpoint.token(index)?.open()?, flags.depth.into());
        let (pool, gets) = (context.pool(depth, record::LEN)?, vec![None; depth]);
        all.push(Connection { context, windows: Vec::new(), pool, in_flight: 0, gets });
    }
    let nanos = Histogram::new_with_max(PATIENCE.as_nanos() as u64, 3)?;
    let mut tally = Tally { start: Instant::now(), nanos, asked: 0, hits: 0, torn: 0 };
    let (length, mut meetings) = (Duration::from_secs(flags.seconds.into()), 0);
    let mut seen = Instant::now();
    loop {
        let server = endpoint.insert_host(&flags.server)?;
        let met: Result<Vec<_>> = all.iter_mut().map(|it| it.meet(server)).collect();
        let outcome = met.and_then(|transports| {
            println!("connected over {}", transports[0]);
            meetings += 1;
            if meetings == 1 {
                tally.start = Instant::now();
            }
            // It asks each server something, even if the time is up.
            let before = tally.nanos.len();
            while tally.start.elapsed() < length || tally.nanos.len() == before {
                seen = Instant::now();
                all.iter_mut().try_for_each(|it| it.turn(server, flags, &mut tally))?;
            }
            Ok(())
        });
        match outcome {
            Ok(()) => break,
            Err(error) if seen.elapsed() > PATIENCE => return Err(error),
            Err(error) => eprintln!("kv: {error}; trying again"),
        }
        endpoint.remove(server)?;
        std::thread::sleep(Duration::from_millis(200));
    }
    let Tally { start, nanos, hits, torn, .. } = tally;
    let rate = nanos.len() as f64 / start.elapsed().as_secs_f64();
    println!("{rate:.0} requests/s, {hits} hits, {torn} torn, {} restarts", meetings - 1);
    let tails = [50.0, 99.0, 99.9, 100.0]
        .map(|it| format!("p{it} {:.1}", nanos.value_at_percentile(it) as f64 / 1e3));
    println!("latency in us: {}", tails.join(", "));
    Ok(())
}
