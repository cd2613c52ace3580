//! Two scopes cannot change places, which would let one post on a context whose scope has ended.

pub fn run(context: &mut weftline::Context, other: &mut weftline::Context) {
    let _ = context.scope(|outer| {
        other.scope(|inner| {
            #[cfg(misuse)]
            std::mem::swap(outer, inner);
            Ok(outer.poll() + inner.poll())
        })
    });
}
