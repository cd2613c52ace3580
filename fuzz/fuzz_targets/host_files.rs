//! Runs [`weftline_fuzz::host_files`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weftline_fuzz::host_files(bytes);
});
