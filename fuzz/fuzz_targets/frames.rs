//! Runs [`weftline_fuzz::frames`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::frames(bytes);
});
