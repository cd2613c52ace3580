//! No borrow of a buffer outlasts its post.

pub fn run(context: &mut weftline::Context, buffer: weftline::Buffer) {
    let bytes = &buffer[..];
    println!("{bytes:?}");
    context.recv(weftline::Tag(1), buffer).post().unwrap();
    #[cfg(misuse)]
    println!("{bytes:?}");
}
