//! A buffer moves into its send.

pub fn run(context: &mut weftline::Context, peer: weftline::Peer, mut buffer: weftline::Buffer) {
    buffer[0] = 1;
    context.send(peer, buffer).post().unwrap();
    #[cfg(misuse)]
    buffer.fill(2);
}
