//! Tests a small service in the simulator: a client that retries, against a server that is killed and
//! restarted. Each seed is another run, and a seed that fails will fail again in the same way.

use std::time::Duration;

use weftline::sim::{Host, Simulation};
use weftline::{Context, Endpoint, Filter, Kind, Peer, Result, Tag};

const PORT: u16 = 7000;
const QUESTIONS: u64 = 50;

fn open(host: &Host) -> Result<Context> {
    host.open(Endpoint::builder().listen((host.ip(), PORT)).job_key("a test"))?.token(0)?.open()
}

/// Answers each question with its square.
fn serve(server: &mut Context) -> Result<()> {
    server.poll();
    while let Some(claim) = server.claim(Filter::any_tag())? {
        let question = claim.envelope();
        server.recv_claimed(claim, Vec::new()).post()?;
        let tag = question.tag.expect("the filter takes only tagged messages");
        // A client that has gone needs no answer.
        let _ = server.inject(question.source, &tag.0.pow(2).to_le_bytes()).tag(tag).post();
    }
    while server.take().is_some() {}
    Ok(())
}

struct Client {
    context: Context,
    address: String,
    server: Option<Peer>,
    waiting: bool,
    answers: Vec<u64>,
}

impl Client {
    /// Asks the next question, and asks again, of whoever listens then, if the server is lost.
    fn step(&mut self) -> Result<()> {
        if !self.waiting {
            let found = || self.context.endpoint().insert_host(&self.address);
            let server = *self.server.insert(self.server.map_or_else(found, Ok)?);
            let tag = Tag(self.answers.len() as u64);
            let answer = self.context.recv(Filter::tagged(tag).source(server), vec![0; 8]);
            self.waiting = answer.timeout(Duration::from_secs(1)).post().is_ok();
            if self.context.inject(server, &[]).tag(tag).post().is_err() && !self.waiting {
                self.forget_server()?;
            }
        }
        self.context.poll();
        while let Some(done) = self.context.take() {
            self.waiting &= done.kind != Kind::Recv;
            match (done.kind, done.data().try_into()) {
                (Kind::Recv, Ok(bytes)) => self.answers.push(u64::from_le_bytes(bytes)),
                (Kind::Recv, Err(_)) => self.forget_server()?,
                _ => {}
            }
        }
        Ok(())
    }

    fn forget_server(&mut self) -> Result<()> {
        self.server.take().map_or(Ok(()), |server| self.context.endpoint().remove(server))
    }
}

/// Returns how often the server was killed.
fn run(seed: u64) -> Result<u32> {
    let sim = Simulation::new(seed);
    let (here, there) = (sim.rdma_host(), if seed % 2 == 1 { sim.host() } else { sim.rdma_host() });
    let (context, address) = (open(&here)?, format!("{}:{PORT}", there.ip()));
    let mut client = Client { context, address, server: None, waiting: false, answers: Vec::new() };
    let (mut server, mut kills) = (open(&there)?, 0);
    while (client.answers.len() as u64) < QUESTIONS {
        client.step()?;
        serve(&mut server)?;
        if kills < 3 && sim.rng(200) == 0 {
            there.kill();
            drop(server);
            there.restart();
            (server, kills) = (open(&there)?, kills + 1);
        }
        assert!(sim.now() < Duration::from_secs(60), "it is stuck:\n{}", client.context.report());
    }
    assert!(client.answers.into_iter().eq((0..QUESTIONS).map(|n| n * n)));
    Ok(kills)
}

#[test]
fn every_answer_is_right_though_the_server_is_killed() -> Result<()> {
    let kills = (0..20).map(run).sum::<Result<u32>>()?;
    assert!(kills >= 20, "only {kills} kills, so the runs show little");
    Ok(())
}
