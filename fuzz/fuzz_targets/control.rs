//! Runs [`weftline_fuzz::control`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::control(bytes);
});
