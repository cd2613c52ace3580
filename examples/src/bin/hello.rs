//! Two endpoints exchange a tagged message, over the best transport that works between them.

use std::time::Duration;

use weftline::{Endpoint, Tag};

const GREETING: Tag = Tag(1);
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> weftline::Result<()> {
    let server = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    let client = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
    // Between processes, the address travels as text or bytes.
    let peer = client.insert(&server.address())?;

    // One pinned thread for each of the server's contexts.
    let serving = server.spawn(|context, _stop| {
        let receive = context.recv(GREETING, vec![0; 64]).post()?;
        let done = context.wait(receive, PATIENCE)?.ok()?;
        Ok(String::from_utf8_lossy(done.data()).into_owned())
    })?;

    let mut context = client.token(0)?.open_pinned()?;
    let link = context.connect(peer)?;
    let send = context.send(peer, b"hello".to_vec()).tag(GREETING).post()?;
    context.wait(send, PATIENCE)?.ok()?;

    println!("{:?} arrived over {}", serving.join()?[0], link.transport);
    Ok(())
}
