//! A scope's context cannot be swapped for another, and so cannot be forgotten.

pub fn run(context: &mut weftline::Context, other: &mut weftline::Context) {
    let _ = context.scope(|scope| {
        #[cfg(misuse)]
        std::mem::swap(&mut **scope, other);
        Ok(scope.index() + other.index())
    });
}
