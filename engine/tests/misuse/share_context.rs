//! Threads share an endpoint, and never a context.

pub fn run(context: &weftline::Context) {
    let endpoint = context.endpoint();
    std::thread::scope(|scope| {
        scope.spawn(|| endpoint.contexts());
        #[cfg(misuse)]
        scope.spawn(|| context.index());
    });
}
