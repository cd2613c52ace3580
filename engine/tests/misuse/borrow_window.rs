//! Peers may write to a window at any time, so its bytes are copied and never borrowed.

pub fn run(window: &weftline::Window, out: &mut [u8]) {
    window.memory().read(0, out).unwrap();
    #[cfg(misuse)]
    out.copy_from_slice(&window.memory()[..]);
}
