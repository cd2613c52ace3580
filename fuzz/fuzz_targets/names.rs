//! Runs [`weftline_fuzz::names`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::names(bytes);
});
