//! A prefill server moves a request's pages, which are scattered over its inference cache, into the
//! free slots of a decode server's pool. The decoder learns from one counter that all have landed.
//!
//! Each side has its own endpoint and thread. `WEFTLINE_TRANSPORT=tcp|shm|verbs` chooses the wire.

#![forbid(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use weftline::{Context, Endpoint, Gather, Memory, Ranges, Rights, Tag, WindowKey, WindowOptions};

const PAGE_LEN: usize = 16 << 10;
const LAYERS: usize = 4;
/// The pages of one layer, in the cache and in the pool.
const LAYER_PAGES: usize = 16;
/// Where the request's pages are in each layer of the cache, and where they go in the pool.
const CACHED: [usize; 6] = [11, 2, 7, 14, 0, 5];
const SLOTS: [usize; 6] = [3, 15, 8, 1, 12, 6];

const POOL_KEY: Tag = Tag(1);
const PATIENCE: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> ExitCode {
    run().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("pages: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<()> {
    let open = || Endpoint::builder().listen(([127, 0, 0, 1], 0)).open();
    let (prefiller, decoder) = (open()?, open()?);
    let token = prefiller.token(0)?;
    let prefilling = std::thread::spawn(move || prefill(token.open()?));

    let mut context = decoder.token(0)?.open()?;
    let peer = decoder.insert(&prefiller.address())?;
    let transport = context.connect(peer)?.transport;
    let options = WindowOptions::new(Rights::WRITE).counters(1);
    let pool = context.allocate_window(LAYERS * LAYER_PAGES * PAGE_LEN, options)?;
    context.inject(peer, &pool.key().to_bytes()).tag(POOL_KEY).post()?;

    // Each layer is one write, and counts once all of its pages are there.
    context.wait_counter_from(peer, &pool.counter(0)?, LAYERS as u64, PATIENCE)?;
    let mut landed = vec![0; PAGE_LEN];
    for layer in 0..LAYERS {
        for (page, slot) in CACHED.into_iter().zip(SLOTS) {
            pool.memory().read(offset(layer, slot), &mut landed)?;
            if landed != contents(layer, page) {
                return Err(format!("slot {slot} of layer {layer} has the wrong bytes").into());
            }
        }
    }
    context.close(PATIENCE)?;
    prefilling.join().expect("it does not panic")?;
    println!("{} pages of {PAGE_LEN} bytes landed over {transport}", LAYERS * SLOTS.len());
    Ok(())
}

fn prefill(mut context: Context) -> Result<()> {
    let cache = Memory::new(vec![0; LAYERS * LAYER_PAGES * PAGE_LEN]);
    context.register(&cache)?;

    let receive = context.recv(POOL_KEY, vec![0; 256]).post()?;
    let request = context.wait(receive, PATIENCE)?.ok()?;
    let decoder = request.source.expect("a message has a source").peer();
    let pool = context.attach(decoder, &WindowKey::from_bytes(request.data())?)?;

    for layer in 0..LAYERS {
        let mut pages = Vec::new();
        for page in CACHED {
            let start = offset(layer, page);
            cache.write(start, &contents(layer, page))?;
            pages.push(cache.slice(start..start + PAGE_LEN)?);
        }
        let slots = SLOTS.map(|slot| offset(layer, slot) as u64).map(|at| at..at + PAGE_LEN as u64);
        context.write(pool, Ranges::list(slots), Gather::new(pages)?).notify(0).silent().post()?;
        // This layer is on its way while the next is computed.
        context.poll();
    }
    Ok(context.close(PATIENCE)?)
}

fn offset(layer: usize, page: usize) -> usize {
    (layer * LAYER_PAGES + page) * PAGE_LEN
}

/// What the model computes for a page: no two are alike.
fn contents(layer: usize, page: usize) -> Vec<u8> {
    let start = offset(layer, page);
    (start..start + PAGE_LEN).map(|at| (at % 251) as u8).collect()
}
