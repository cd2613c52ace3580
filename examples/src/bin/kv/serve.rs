//! The server: each context is a shard, and owns a window of records.

use std::time::Duration;

use weftline::{Builder, Context, Event, Filter, Result, Rights, Stop};

use crate::{DIRECTORY, PUT, record};

pub fn run(builder: Builder) -> Result<()> {
    let endpoint = builder.open()?;
    let shards = endpoint.spawn(shard)?;
    println!("serving on {}", endpoint.local_addr());
    shards.join().map(drop)
}

fn shard(context: &mut Context, stop: &Stop) -> Result<()> {
    let shards = context.endpoint().contexts();
    let window = context.allocate_window(record::SLOTS as usize * record::LEN, Rights::READ)?;
    let pool = context.pool(1024, record::LEN)?;
    context.recv_many(Filter::any_tag(), &pool).post()?;

    while !stop.is_raised() {
        for _ in 0..context.idle(Duration::MAX) {
            let Some(done) = context.take() else { break };
            let Some(client) = done.source.filter(|_| done.result.is_ok()) else { continue };
            let place = record::key_of(done.data()).map(|key| record::place(key, shards));
            let answered = match (done.tag, place, done.immediate) {
                (Some(PUT), Some((shard, offset)), Some(ticket)) if shard == context.index() => {
                    window.memory().write(offset as usize, done.data())?;
                    context.inject(client, &[]).tag(PUT).immediate(ticket).batch().post().is_ok()
                }
                (Some(DIRECTORY), ..) => {
                    context.inject(client, &window.key().to_bytes()).tag(DIRECTORY).post().is_ok()
                }
                _ => false,
            };
            if !answered {
                // It talks nonsense, takes no answers, or has gone already.
                let _ = context.endpoint().remove(client.peer());
            }
        }
        while let Some(event) = context.take_event() {
            if let Event::PeerJoined { .. } | Event::PeerLost { .. } = event {
                eprintln!("shard {}: {event}", context.index());
            }
        }
    }
    Ok(())
}
