//! A gather list may hold read-only bytes, so it is only ever a source.

pub fn run(context: &mut weftline::Context, peer: weftline::Peer, list: weftline::Gather) {
    context.send(peer, &list).post().unwrap();
    #[cfg(misuse)]
    context.recv(weftline::Tag(1), list).post().unwrap();
}
