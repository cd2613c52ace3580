//! What a scope borrows outlives it.

pub fn run(context: &mut weftline::Context, peer: weftline::Peer, outer: &[u8]) {
    let _ = context.scope(|scope| {
        #[cfg(misuse)]
        scope.send(peer, &outer.to_vec()).post()?;
        Ok(scope.send(peer, outer).post()?)
    });
}
