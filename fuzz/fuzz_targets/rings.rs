//! Runs [`weftline_fuzz::rings`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::rings(bytes);
});
