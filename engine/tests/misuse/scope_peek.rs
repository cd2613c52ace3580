//! A slice that is received into cannot be read until its scope has ended.

pub fn run(context: &mut weftline::Context, mut bytes: [u8; 8]) {
    let _ = context.scope(|scope| {
        scope.recv(weftline::Tag(1), &mut bytes).post()?;
        #[cfg(misuse)]
        println!("{bytes:?}");
        Ok(())
    });
    println!("{bytes:?}");
}
