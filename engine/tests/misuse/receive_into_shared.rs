//! A shared buffer is only ever a source.

pub fn run(context: &mut weftline::Context, peer: weftline::Peer, shared: weftline::SharedBuffer) {
    context.send(peer, &shared).post().unwrap();
    #[cfg(misuse)]
    context.recv(weftline::Tag(1), shared).post().unwrap();
}
