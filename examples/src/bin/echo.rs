//! The service of `docs/services.md`, and its client.

use std::time::Duration;

use weftline::{Context, Endpoint, Filter, Stop, Waiting};

const PATIENCE: Duration = Duration::from_secs(10);

fn answer(context: &mut Context, stop: &Stop) -> weftline::Result<()> {
    let pool = context.pool(256, 1024)?;
    context.recv_many(Filter::untagged(), &pool).post()?;
    while !stop.is_raised() {
        context.idle(Duration::MAX);
        while let Some(done) = context.take() {
            if let (Ok(()), Some(client)) = (&done.result, done.source)
                && let Err(error) = context.inject(client, done.data()).post()
            {
                eprintln!("cannot answer: {error}");
            }
        }
        while let Some(event) = context.take_event() {
            eprintln!("context {}: {event}", context.index());
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let key = std::env::var("ECHO_KEY").map_err(|_| "set ECHO_KEY, the same on both sides")?;
    let waiting = Waiting::SpinThenSleep(Duration::from_micros(50));
    let builder = Endpoint::builder().job_key(key).waiting(waiting);
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => {
            let address: std::net::SocketAddr = address.parse()?;
            let endpoint = builder.listen(address).contexts(2).open()?;
            let threads = endpoint.spawn(answer)?;
            println!("serving on {}", endpoint.local_addr());
            threads.join()?;
        }
        [server, words] => {
            let endpoint = builder.spread().open()?;
            let server = endpoint.insert_host(server)?;
            let mut context = endpoint.token(0)?.open()?;
            // It names the server, and so fails if that is lost.
            let reply = context.recv(Filter::untagged().source(server), vec![0; 1024]).post()?;
            context.inject(server, words.as_bytes()).post()?;
            println!("{:?}", String::from_utf8_lossy(context.wait(reply, PATIENCE)?.ok()?.data()));
        }
        _ => return Err("give: serve ADDRESS, or: HOST:PORT WORDS".into()),
    }
    Ok(())
}
