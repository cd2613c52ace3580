//! Runs [`weftline_fuzz::handshake`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::handshake(bytes);
});
