//! A token crosses threads. The context that it opens does not.

pub fn run(token: weftline::Token) {
    #[cfg(not(misuse))]
    std::thread::spawn(move || token.open_pinned().unwrap().poll());
    #[cfg(misuse)]
    {
        let mut context = token.open_pinned().unwrap();
        std::thread::spawn(move || context.poll());
    }
}
