//! Request and reply with deadlines, as an ordinary tokio program.
//!
//! A request's tag names its call, and the reply carries the same tag. The server squares numbers. It is
//! slow with one of them, so that call passes its deadline while the others go on.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};
use weftline::asynchronous::AsyncContext;
use weftline::{Completion, Endpoint, Filter, Peer, Pool, Tag, Token, Waiting};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CALLS: u64 = 200;
const DEADLINE: Duration = Duration::from_secs(30);
/// This call takes the server longer than its own, short deadline.
const SLOW: u64 = 13;
const SHORT_DEADLINE: Duration = Duration::from_millis(20);

/// Runs `main` and the tasks that it spawns on this thread, with the token's context.
fn run<T>(token: Token, main: impl AsyncFnOnce(AsyncContext) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (context, tasks) = (AsyncContext::new(token.open()?), LocalSet::new());
    runtime.block_on(context.run_on_tokio(tasks.run_until(main(context.clone()))))?
}

/// Answers each request in a task of its own. A task holds its request's buffer, so the pool bounds them.
async fn serve(context: AsyncContext) -> Result<()> {
    let pool = context.with(|it| it.pool(64, 8))?;
    context.retry(|it| it.recv_many(Filter::any_tag(), &pool).post()).await?;
    loop {
        let (context, request) = (context.clone(), context.next_completion().await);
        spawn_local(async move {
            if let Err(error) = answer(&context, request).await {
                eprintln!("rpc: a request went unanswered: {error}");
            }
        });
    }
}

async fn answer(context: &AsyncContext, request: Completion) -> Result<()> {
    let request = request.ok()?;
    let (client, tag) = request.source.zip(request.tag).ok_or("it is no tagged message")?;
    let number = u64::from_le_bytes(request.data().try_into()?);
    if number == SLOW {
        sleep(50 * SHORT_DEADLINE).await;
    }
    let square = number.wrapping_mul(number).to_le_bytes();
    Ok(context.retry(|it| it.inject(client, &square).tag(tag).post()).await?)
}

struct Client {
    context: AsyncContext,
    server: Peer,
    replies: Pool,
    calls: Cell<u64>,
}

impl Client {
    /// `None` means that the deadline passed. The exchange is a task, which outlives the deadline: its
    /// receive takes the late reply, or fails with the server, so nothing is left unmatched.
    async fn square(self: Rc<Self>, number: u64, deadline: Duration) -> Result<Option<u64>> {
        match timeout(deadline, spawn_local(self.exchange(number))).await {
            Ok(reply) => reply?.map(Some),
            Err(_elapsed) => Ok(None),
        }
    }

    async fn exchange(self: Rc<Self>, number: u64) -> Result<u64> {
        let Self { context, server, replies, calls } = &*self;
        let buffer = replies.take().ok_or("too many calls are in flight")?;
        let tag = Tag(calls.replace(calls.get() + 1));
        context.retry(|it| it.inject(*server, &number.to_le_bytes()).tag(tag).post()).await?;
        let filter = Filter::tagged(tag).source(*server);
        let reply = context.post_with(buffer, |it, buffer| it.recv(filter, buffer).post()).await?;
        Ok(u64::from_le_bytes(reply.ok()?.data().try_into()?))
    }
}

async fn call(context: AsyncContext, server: Peer) -> Result<()> {
    println!("calling over {}", context.connect(server).await?.transport);
    let replies = context.with(|it| it.pool(CALLS as usize, 8))?;
    let client = Rc::new(Client { context, server, replies, calls: Cell::new(0) });

    let mut calls = JoinSet::new();
    for number in 0..CALLS {
        let deadline = if number == SLOW { SHORT_DEADLINE } else { DEADLINE };
        let call = Rc::clone(&client).square(number, deadline);
        calls.spawn_local(async move { (number, call.await) });
    }
    let (mut replies, mut sum) = (0, 0);
    for (number, reply) in calls.join_all().await {
        match reply? {
            Some(square) => (replies, sum) = (replies + 1, sum + square),
            None => println!("call {number} passed its deadline"),
        }
    }
    println!("{replies} replies add up to {sum}");

    while client.replies.available() < CALLS as usize {
        sleep(SHORT_DEADLINE).await;
    }
    let report = client.context.with(|it| it.report());
    let (receives, unmatched) = (report.receives.count, report.unmatched.count);
    println!("{receives} receives and {unmatched} unmatched messages are left");
    Ok(())
}

fn main() -> Result<()> {
    let open = || Endpoint::builder().listen(([127, 0, 0, 1], 0)).waiting(Waiting::Sleep).open();
    let (server, client) = (open()?, open()?);
    let (peer, token) = (client.insert(&server.address())?, server.token(0)?);

    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let serving = std::thread::spawn(|| {
        run(token, async |context| {
            tokio::select! {
                failure = serve(context) => failure,
                _ = stopped => Ok(()),
            }
        })
    });
    let called = run(client.token(0)?, async |context| call(context, peer).await);
    drop(stop);
    serving.join().map_err(|_| "the server panicked")?.and(called)
}
