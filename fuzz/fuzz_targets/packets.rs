//! Runs [`weftline_fuzz::packets`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::packets(bytes);
});
